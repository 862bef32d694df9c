"""A user's `RLModule`, made to look like one of our networks."""

import logging
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.layout import Layouts, Leaf
from pgkq_protos.settings import RolloutSettings
from pgkq_protos.user_code import load_function

# RLlib warns of its own use of this class whenever a module is made.
logging.getLogger("ray._common.deprecation").addFilter(
    lambda record: "RLModuleConfig object" not in record.getMessage()
)


class OwnModule(nn.Module):
    """The module gets raw observations in the space's own structure, as RLlib gives them.

    Its training pass also acts, so that the two can never differ.
    """

    def __init__(self, layouts: Layouts, settings: RolloutSettings, outputs: int, seed: int):
        super().__init__()
        self._name, self._spans, self._outputs = settings.policy, layouts.observation.spans, outputs
        make = load_function(settings.policy or "", settings.workdir)
        parts = {leaf.keys: _space(leaf) for leaf, _ in self._spans}
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                self.module: Any = make(
                    observation_space=_nested(parts, spaces.Dict, spaces.Tuple),
                    action_space=_space(layouts.action, layouts.low, layouts.high),
                    model_config=dict(settings.policy_kwargs),
                )
        except Exception as error:
            raise PgkqError(f"cannot make policy {self._name}: {describe(error)}") from error
        if not all(hasattr(self.module, name) for name in ("forward_train", "parameters")):
            raise PgkqError(f"policy {self._name} is not a TorchRLModule")
        if self.module.is_stateful():
            raise PgkqError(f"policy {self._name} is recurrent, which is not supported")
        # Dropout and batch statistics would make an action's chance depend on the batch.
        self.module.eval()
        with torch.enable_grad():
            if not self(torch.zeros(2, layouts.observation.width)).requires_grad:
                raise PgkqError(f"policy {self._name}: no gradient reaches its outputs")

    def forward(self, rows: Tensor) -> Tensor:
        parts = {leaf.keys: _decoded(leaf, rows[:, span]) for leaf, span in self._spans}
        try:  # the public method would switch dropout on again
            result = self.module._forward_train({"obs": _nested(parts, dict, tuple)})
        except Exception as error:
            raise PgkqError(f"policy {self._name}: {describe(error)}") from error
        outputs = result.get("action_dist_inputs") if isinstance(result, dict) else None
        if not isinstance(outputs, Tensor) or outputs.shape[1:] != (self._outputs,):
            raise PgkqError(
                f"policy {self._name} must return 'action_dist_inputs' of shape "
                f"[batch, {self._outputs}], got {getattr(outputs, 'shape', 'none')}"
            )
        return outputs.clamp(min=-1e9)  # a module that masks actions may give minus infinity


def _decoded(leaf: Leaf, columns: Tensor) -> Tensor:
    if leaf.choices:
        chosen = torch.stack([part.argmax(1) for part in columns.split(list(leaf.choices), 1)], 1)
        columns = chosen + chosen.new_tensor(leaf.starts)
    return columns.reshape(-1, *leaf.shape)


def _space(leaf: Leaf, low: Any = (), high: Any = ()) -> spaces.Space[Any]:
    if not leaf.choices:
        bounds = [np.reshape(end, leaf.shape) for end in (low, high)] if low else [-np.inf, np.inf]
        return spaces.Box(np.float32(bounds[0]), np.float32(bounds[1]), leaf.shape)
    if not leaf.shape:
        return spaces.Discrete(leaf.choices[0], start=leaf.starts[0])
    choices, starts = np.reshape([leaf.choices, leaf.starts], (2, *leaf.shape))
    return spaces.MultiDiscrete(choices, start=starts)


def _nested(parts: dict[tuple[str | int, ...], Any], mapping: Any, sequence: Any) -> Any:
    """Rebuild Dicts and Tuples from values by their paths."""
    if () in parts:
        return parts[()]
    children = {
        first: _nested({k[1:]: v for k, v in parts.items() if k[0] == first}, mapping, sequence)
        for first in dict.fromkeys(keys[0] for keys in parts)
    }
    is_tuple = list(children) == list(range(len(children)))
    return sequence(children.values()) if is_tuple else mapping(children)
