"""The baseline. It is the same for any scale or offset of the rewards."""

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_actors.policy import Network
from pgkq_protos.episode import Array


class Critic(nn.Module):
    """Predicts two columns, the reward-to-go and the episode's bonus, as trend + scale * network.

    The trend is a line in time, fitted to each batch. It takes up the offset, and the steady fall
    of an undiscounted return, which would otherwise swamp what the state contributes.
    """

    trend: Tensor
    scale: Tensor

    def __init__(self, inputs: int, hidden: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.network = Network(inputs + 1, hidden, 2, 0.01, rng)
        self.register_buffer("trend", torch.zeros(2, 2, dtype=torch.float64))
        self.register_buffer("scale", torch.zeros(2, dtype=torch.float64))

    @torch.no_grad()
    def values(self, inputs: Tensor) -> Array:
        """Return [rows, 2] for rows of a normalised observation and the time."""
        return (self._trend_at(inputs) + self.scale * self.network(inputs)).numpy()

    def refit_trend(self, inputs: Tensor, targets: Array, weights: Array) -> Tensor:
        """Fit trend and scale to targets [rows, 2], and return what is left for the network."""
        roots = np.sqrt(weights / weights.sum())[:, None]
        line = np.stack([np.ones(len(targets)), inputs[:, -1].numpy()], 1)
        self.trend.copy_(torch.from_numpy(np.linalg.lstsq(roots * line, roots * targets)[0]))
        left = torch.from_numpy(targets) - self._trend_at(inputs)
        self.scale.copy_((torch.from_numpy(roots) * left).norm(dim=0))
        return (left / self.scale.clamp(min=1e-300)).float()

    def shares(self) -> Tensor:
        """Return each column's part of the variance, so that a negligible one is not learned."""
        return (self.scale / self.scale.norm().clamp(min=1e-300)).square().float()

    def _trend_at(self, inputs: Tensor) -> Tensor:
        return self.trend[0] + inputs[:, -1:] * self.trend[1]
