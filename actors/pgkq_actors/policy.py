"""The policy: raw observations in, actions for `env.step` out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from pgkq_actors.dual import Dual, Values, as_array
from pgkq_actors.heads import ChoiceHead, GaussianHead, Head, SquashedHead
from pgkq_actors.networks import Network, Normaliser
from pgkq_actors.own_module import OwnModule
from pgkq_protos.episode import Array
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts
from pgkq_protos.settings import RolloutSettings

Weights = Mapping[str, Array]


class Policy(Dual):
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

    def inputs(self, rows: Values) -> Values:
        """Return what the network takes for encoded observations. A user's takes them raw."""
        return rows if isinstance(self.network, OwnModule) else self.normaliser.forward(rows)

    def log_prob(self, inputs: Values, draws: Values) -> Values:
        return self.head.scored(self.network(inputs), draws)[0]

    def forward(
        self, rows: Values, variates: Values | None = None, allowed: Values | None = None
    ) -> tuple[Values, Values]:
        """Return draws and flat actions for encoded observations. No variates give the mode."""
        draws = self.head.draw(self.network.forward(self.inputs(rows)), variates, allowed)
        return draws, self.head.action(draws)

    def act(
        self, rows: Array, variates: Array | None = None, allowed: Array | None = None
    ) -> tuple[Array, Array]:
        """As `forward`, on arrays, with the actions in their space's shape and type."""
        given, leaf = (rows, variates, allowed), self.layouts.action
        if self.xp is np:
            draws, actions = self.forward(*given)
        else:
            with torch.inference_mode():
                tensors = (None if part is None else torch.from_numpy(part) for part in given)
                draws, actions = map(as_array, self.forward(*tensors))
        return draws, actions.astype(leaf.dtype).reshape(len(rows), *leaf.shape)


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
