"""The policy: raw observations in, actions for `env.step` out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_actors.heads import ChoiceHead, GaussianHead, Head, SquashedHead
from pgkq_actors.networks import Network, Normaliser
from pgkq_actors.own_module import OwnModule
from pgkq_protos.episode import Array
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts
from pgkq_protos.settings import RolloutSettings

Weights = Mapping[str, Array]


class Policy(nn.Module):
    def __init__(self, layouts: Layouts, settings: RolloutSettings, seed: int = 0) -> None:
        super().__init__()
        self.layouts, self.head = layouts, _head(layouts, settings)
        self.normaliser = Normaliser(layouts.observation)
        self.network: Network | OwnModule = (
            OwnModule(layouts, settings, self.head.outputs, seed)
            if settings.policy
            else Network(
                layouts.observation,
                0,
                settings.hidden,
                self.head.outputs,
                np.random.default_rng(seed),
            )
        )

    def inputs(self, rows: Tensor) -> Tensor:
        """Return what the network takes for encoded observations. A user's takes them raw."""
        return rows if isinstance(self.network, OwnModule) else self.normaliser.forward(rows)

    def log_prob(self, inputs: Tensor, draws: Tensor) -> Tensor:
        return self.head.log_prob(self.network(inputs), draws)

    def forward(
        self, rows: Tensor, uniforms: Tensor | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return draws and flat actions for encoded observations. No uniforms give the mode."""
        draws = self.head.draw(self.network.forward(self.inputs(rows)), uniforms, allowed)
        return draws, self.head.action(draws)

    @torch.inference_mode()
    def act(
        self, rows: Array, uniforms: Array | None = None, allowed: Array | None = None
    ) -> tuple[Array, Array]:
        """As `forward`, in NumPy, with the actions in their space's shape and type."""
        extras = (None if part is None else torch.from_numpy(part) for part in (uniforms, allowed))
        draws, actions = self.forward(torch.from_numpy(rows), *extras)
        leaf = self.layouts.action
        return draws.numpy(), actions.numpy().astype(leaf.dtype).reshape(len(rows), *leaf.shape)


def _head(layouts: Layouts, settings: RolloutSettings) -> Head:
    if settings.algo == "sac":
        if layouts.action.choices:
            raise PgkqError("sac needs a Box action space: use ppo for discrete actions")
        return SquashedHead(layouts)
    if layouts.action.choices:
        return ChoiceHead(layouts)
    return GaussianHead(layouts, network_spreads=bool(settings.policy))


def weights_of(module: nn.Module) -> dict[str, Array]:
    return {name: value.numpy(force=True).copy() for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Weights) -> None:
    try:
        module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise PgkqError(f"the saved weights are those of another network: {cause}") from None
