"""The baseline. It is the same for any scale or offset of the rewards."""

from collections.abc import Sequence

import numpy as np
import torch

from pgkq_actors.dual import Dual, Values, as_array
from pgkq_actors.networks import Network, linearised
from pgkq_protos.episode import Array
from pgkq_protos.layout import Layout


def times(counts: list[int], horizon: int) -> Array:
    """Return a column for episodes' rows: the time, where the time left matters, or else zero."""
    steps = np.arange(sum(counts)) - np.repeat(np.cumsum(counts) - counts, counts)
    return (steps * (2 / horizon) - 1 if horizon else 0 * steps).astype(np.float32)[:, None]


class Critic(Dual):
    """Predicts two columns, the reward-to-go and the episode's bonus, as trend + scale * network.

    The trend is a line in time, fitted to each batch. It takes up the offset, and the steady fall
    of an undiscounted return, which would otherwise swamp what the state contributes.
    """

    trend: Values
    scale: Values

    def __init__(self, layout: Layout, hidden: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.network = Network(layout, 1, hidden, 2, rng)
        self.register_buffer("trend", torch.zeros(2, 2, dtype=torch.float64))
        self.register_buffer("scale", torch.zeros(2, dtype=torch.float64))

    @torch.no_grad()
    def values(self, inputs: Values) -> Array:
        """Return [rows, 2] for rows of a normalised observation and the time."""
        return as_array(self._trend_at(inputs) + self.scale * self.network(inputs))

    def refit_trend(self, inputs: Values, targets: Array, weights: Array) -> Array:
        """Fit trend and scale to targets [rows, 2], and return what is left for the network."""
        roots = np.sqrt(weights / weights.sum())[:, None]
        line = np.stack([np.ones(len(targets)), as_array(inputs[:, -1])], 1)
        self.trend[:] = self.xp.asarray(np.linalg.lstsq(roots * line, roots * targets)[0])
        left = targets - as_array(self._trend_at(inputs))
        scale = np.linalg.norm(roots * left, axis=0)
        self.scale[:] = self.xp.asarray(scale)
        return left / scale.clip(min=1e-300)

    def shares(self) -> Array:
        """Return each column's part of the variance, so that a negligible one is not learned."""
        scale = as_array(self.scale)
        return np.square(scale / max(float(np.linalg.norm(scale)), 1e-300))

    def gradients(self, inputs: Values, targets: Values, weights: Values) -> Sequence[Values]:
        """Of the network's weighted sum of squared errors. Targets and weights are [rows, 2]."""
        outputs, chain_rule = linearised(self.network, inputs)
        return chain_rule(2 * weights * (outputs - targets))

    def _trend_at(self, inputs: Values) -> Values:
        return self.trend[0] + inputs[:, -1:] * self.trend[1]
