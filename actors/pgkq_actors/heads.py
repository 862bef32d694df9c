"""Action distributions. The policy samples a draw, and the environment gets it as an action.

Every draw is an inverse CDF of uniform numbers, one for each entry of the action.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn.functional import mse_loss

from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts

INITIAL_LOG_STD = -0.5  # in half-widths of the action's range
FORBIDDEN = -1e9  # a logit


class GaussianHead(nn.Module):
    """Independent normals, scaled to the Box and clipped to it.

    The network gives the means, and with `network_spreads` the log deviations after them.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    reach: Tensor

    def __init__(self, layouts: Layouts, network_spreads: bool) -> None:
        super().__init__()
        low, high = np.array(layouts.low), np.array(layouts.high)
        self.is_bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
        bottom, top = np.where(self.is_bounded, low, -1), np.where(self.is_bounded, high, 1)
        constants = {
            "low": low,
            "high": high,
            "centre": np.clip((top + bottom) / 2, low, high),
            "radius": (top - bottom) / 2,
            "reach": np.where(self.is_bounded, 1.2, np.inf).astype(np.float32),
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.from_numpy(value), persistent=False)
        self._whole = np.dtype(layouts.action.dtype).kind != "f"
        self.entries = layouts.action.width
        self.outputs = self.entries * (1 + network_spreads)
        self.log_std = (
            None if network_spreads else nn.Parameter(torch.full((self.entries,), INITIAL_LOG_STD))
        )

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means and the log deviations."""
        if self.log_std is not None:
            return outputs, self.log_std
        return outputs[:, : self.entries], outputs[:, self.entries :].clamp(-10, 2)

    def draw(self, outputs: Tensor, uniforms: Tensor | None, allowed: Tensor | None) -> Tensor:
        mean, log_std = self.moments(outputs)
        if uniforms is None:
            return mean
        return mean.addcmul(log_std.exp(), torch.special.ndtri(uniforms).float())

    def action(self, draws: Tensor) -> Tensor:
        actions = self.centre.addcmul(self.radius, draws).clamp(self.low, self.high)
        return actions.round() if self._whole else actions

    def distribution(self, outputs: Tensor, draws: Tensor) -> Normal:
        mean, log_std = self.moments(outputs)
        return Normal(mean, log_std.exp(), validate_args=False)

    def log_prob(self, outputs: Tensor, draws: Tensor) -> Tensor:
        """As the distribution's, in a third of the operations."""
        mean, log_std = self.moments(outputs)
        squares = mse_loss(mean, draws, reduction="none")
        constant = log_std.sum(-1) + self.entries * math.log(2 * math.pi) / 2
        return torch.linalg.vecdot(squares, (-2 * log_std).exp() / -2) - constant

    def excess(self, outputs: Tensor, draws: Tensor) -> Tensor:
        """Return the squared overshoot of means past the bounds, where no gradient reaches."""
        return _overshoot(self.moments(outputs)[0], self.reach)


class SquashedHead(GaussianHead):
    """SAC's: the normals go through tanh, so that an action is a smooth function of its draw."""

    def __init__(self, layouts: Layouts) -> None:
        super().__init__(layouts, network_spreads=True)
        if not self.is_bounded.all():
            raise PgkqError("sac needs a Box action space with finite bounds")

    def action(self, draws: Tensor) -> Tensor:
        return super().action(draws.tanh())

    def squashed(self, outputs: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions in [-1, 1] and their log densities, for normals [..., rows, entries]."""
        mean, log_std = self.moments(outputs)
        draws = mean + log_std.exp() * normals
        log_slopes = 2 * (math.log(2) - draws - nn.functional.softplus(-2 * draws))
        log_densities = -(normals.square() + math.log(2 * math.pi)) / 2 - log_std
        return draws.tanh(), (log_densities - log_slopes).sum(-1)


class ChoiceHead(nn.Module):
    """One softmax for each entry of a Discrete, MultiDiscrete or MultiBinary action.

    Under a mask, a draw has the choices and then the mask, since their chances depend on it.
    """

    columns: Tensor
    padding: Tensor
    starts: Tensor

    def __init__(self, layouts: Layouts) -> None:
        super().__init__()
        choices = torch.tensor(layouts.action.choices)[:, None]
        offsets = torch.arange(int(choices.max()))
        constants = {
            "columns": choices.cumsum(0) - choices + offsets.minimum(choices - 1),
            "padding": offsets >= choices,
            "starts": torch.tensor(layouts.action.starts),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        self.entries, self.outputs = len(choices), layouts.action.width

    def _logits(self, outputs: Tensor, allowed: Tensor | None) -> Tensor:
        """Return [rows, entries, choices], padded to the entry with the most choices."""
        if allowed is not None:
            outputs = outputs.masked_fill(~allowed, FORBIDDEN)
        return outputs[:, self.columns].masked_fill(self.padding, FORBIDDEN)

    def _allowed(self, draws: Tensor) -> Tensor | None:
        return draws[:, self.entries :] != 0 if draws.shape[1] > self.entries else None

    def draw(self, outputs: Tensor, uniforms: Tensor | None, allowed: Tensor | None) -> Tensor:
        logits = self._logits(outputs, allowed)
        if uniforms is None:
            choices = logits.argmax(-1)
        else:
            below = logits.double().softmax(-1).cumsum(-1)
            choices = (below < uniforms[..., None] * below[..., -1:]).sum(-1)
        return choices if allowed is None else torch.cat([choices, allowed.long()], 1)

    def action(self, draws: Tensor) -> Tensor:
        return draws[:, : self.entries] + self.starts

    def distribution(self, outputs: Tensor, draws: Tensor) -> Categorical:
        return Categorical(logits=self._logits(outputs, self._allowed(draws)), validate_args=False)

    def log_prob(self, outputs: Tensor, draws: Tensor) -> Tensor:
        return self.distribution(outputs, draws).log_prob(draws[:, : self.entries]).sum(-1)

    def excess(self, outputs: Tensor, draws: Tensor) -> Tensor:
        """Return the squared overshoot of logits past near-certainty, where no gradient reaches.

        Chance spent on forbidden choices counts too, so that the policy learns its mask.
        """
        excess = _overshoot(outputs, 4)
        if (allowed := self._allowed(draws)) is None:
            return excess
        whole, part = (self._logits(outputs, mask).logsumexp(-1) for mask in (None, allowed))
        return excess + (whole - part).sum()


def _overshoot(values: Tensor, reach: Any) -> Tensor:
    return mse_loss(values, values.detach().clamp(-reach, reach), reduction="sum")


Head = GaussianHead | ChoiceHead
