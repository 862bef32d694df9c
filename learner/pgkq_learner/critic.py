"""The baseline. It is the same for any scale or offset of the rewards."""

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_actors.networks import Network
from pgkq_protos.episode import Array
from pgkq_protos.layout import Layout


def with_time(rows: Tensor, counts: list[int], horizon: int) -> Tensor:
    """Append the time to episodes' rows, where the time left matters, and otherwise zero."""
    steps = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    times = steps * (2 / horizon) - 1 if horizon else 0 * steps
    return torch.cat([rows, torch.as_tensor(times).float()[:, None]], 1)


class Critic(nn.Module):
    """Predicts two columns, the reward-to-go and the episode's bonus, as trend + scale * network.

    The trend is a line in time, fitted to each batch. It takes up the offset, and the steady fall
    of an undiscounted return, which would otherwise swamp what the state contributes.
    """

    trend: Tensor
    scale: Tensor

    def __init__(self, layout: Layout, hidden: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.network = Network(layout, 1, hidden, 2, rng)
        self.register_buffer("trend", torch.zeros(2, 2, dtype=torch.float64))
        self.register_buffer("scale", torch.zeros(2, dtype=torch.float64))

    @torch.no_grad()
    def values(self, inputs: Tensor) -> Array:
        """Return [rows, 2] for rows of a normalised observation and the time."""
        return (self._trend_at(inputs) + self.scale * self.network(inputs)).numpy(force=True)

    def refit_trend(self, inputs: Tensor, targets: Array, weights: Array) -> Tensor:
        """Fit trend and scale to targets [rows, 2], and return what is left for the network."""
        roots = np.sqrt(weights / weights.sum())[:, None]
        line = np.stack([np.ones(len(targets)), inputs[:, -1].numpy(force=True)], 1)
        self.trend.copy_(torch.as_tensor(np.linalg.lstsq(roots * line, roots * targets)[0]))
        left = torch.as_tensor(targets) - self._trend_at(inputs)
        self.scale.copy_((torch.as_tensor(roots) * left).norm(dim=0))
        return (left / self.scale.clamp(min=1e-300)).float()

    def shares(self) -> Tensor:
        """Return each column's part of the variance, so that a negligible one is not learned."""
        return (self.scale / self.scale.norm().clamp(min=1e-300)).square().float()

    def _trend_at(self, inputs: Tensor) -> Tensor:
        return self.trend[0] + inputs[:, -1:] * self.trend[1]
