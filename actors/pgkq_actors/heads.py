"""Action distributions. The policy samples a draw, and the environment gets it as an action."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_protos.episode import Array
from pgkq_protos.layout import Layouts

INITIAL_LOG_STD = -0.5  # in half-widths of the action's range


class GaussianHead(nn.Module):
    """Independent normals, scaled to the Box and clipped to it."""

    def __init__(self, layouts: Layouts) -> None:
        super().__init__()
        self._leaf = layouts.action
        self._low, self._high = np.array(layouts.low), np.array(layouts.high)
        bounded = (np.abs(self._low) < 1e30) & (np.abs(self._high) < 1e30)
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self._centre = np.clip((high + low) / 2, self._low, self._high)
        self._radius = (high - low) / 2
        self._reach = torch.from_numpy(np.where(bounded, 1.2, np.inf)).float()
        self._whole = np.dtype(self._leaf.dtype).kind != "f"
        self.log_std = nn.Parameter(torch.full((self._leaf.width,), INITIAL_LOG_STD))

    def noise(self, rng: np.random.Generator, rows: int) -> Array:
        spread = np.exp(self.log_std.detach().numpy())
        return spread * rng.standard_normal((rows, len(spread)), np.float32)

    def draw(self, perturbed: Array) -> Array:
        return perturbed

    def action(self, draws: Array) -> Array:
        actions = np.minimum(np.maximum(self._centre + self._radius * draws, self._low), self._high)
        actions = actions.round() if self._whole else actions
        return actions.astype(self._leaf.dtype).reshape(len(draws), *self._leaf.shape)

    def log_prob(self, outputs: Tensor, draws: Tensor) -> Tensor:
        gaps = (draws - outputs) * torch.exp(-self.log_std)
        return -0.5 * gaps.square().sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum()

    def excess(self, outputs: Tensor) -> Tensor:
        """Return the squared overshoot of means past the bounds, where no gradient reaches."""
        return (outputs.abs() - self._reach).relu().square().sum()


class ChoiceHead(nn.Module):
    """One softmax for each entry of a Discrete, MultiDiscrete or MultiBinary action."""

    def __init__(self, layouts: Layouts) -> None:
        super().__init__()
        self._leaf = layouts.action
        self._ends = np.cumsum(self._leaf.choices)

    def noise(self, rng: np.random.Generator, rows: int) -> Array:
        return rng.gumbel(size=(rows, self._leaf.width))

    def draw(self, perturbed: Array) -> Array:
        return np.stack([part.argmax(1) for part in np.split(perturbed, self._ends[:-1], 1)], 1)

    def action(self, draws: Array) -> Array:
        actions: Array = (draws + self._leaf.starts).astype(self._leaf.dtype)
        return actions.reshape(len(draws), *self._leaf.shape)

    def log_prob(self, outputs: Tensor, draws: Tensor) -> Tensor:
        parts = [part.log_softmax(-1) for part in outputs.split(self._leaf.choices, -1)]
        columns = draws + torch.from_numpy(self._ends - self._leaf.choices)
        return torch.cat(parts, -1).gather(-1, columns).sum(-1)

    def excess(self, outputs: Tensor) -> Tensor:
        """Return the squared overshoot of logits past near-certainty, where no gradient reaches."""
        return (outputs.abs() - 4).relu().square().sum()
