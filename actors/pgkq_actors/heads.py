"""Action distributions. The policy samples a draw, and the environment gets it as an action.

Every draw is an inverse CDF of uniform numbers, one for each entry of the action.
A slope is a derivative in the network's outputs, with a row for each draw.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from pgkq_actors.dual import Dual, Values
from pgkq_protos.episode import Array
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts

INITIAL_LOG_STD = -0.5  # in half-widths of the action's range
FARTHEST_LOG = 20  # of a mean or a deviation; much further, and float32 overflows downstream
FORBIDDEN, NEAR_CERTAIN = -1e9, 4  # logits


class GaussianHead(Dual):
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

    def moments(self, outputs: Values) -> tuple[Values, Values]:
        """Return the means and the log deviations."""
        if self.log_std is not None:
            return outputs, self.log_std
        return outputs[:, : self.entries], outputs[:, self.entries :].clip(-10, 2)

    def variates(self, uniforms: Array) -> Array:
        """Return what `draw` takes for these uniform numbers."""
        return torch.special.ndtri(torch.from_numpy(uniforms)).float().numpy()

    def draw(self, outputs: Values, variates: Values | None, allowed: Values | None) -> Values:
        mean, log_std = self.moments(outputs)
        return mean if variates is None else mean + self.xp.exp(log_std) * variates

    def action(self, draws: Values) -> Values:
        actions = (self.centre + self.radius * draws).clip(self.low, self.high)
        return actions.round() if self._whole else actions

    def distribution(self, outputs: Tensor, draws: Tensor) -> Normal:
        mean, log_std = self.moments(outputs)
        return Normal(mean, log_std.exp(), validate_args=False)

    def is_sound(self, outputs: Tensor) -> bool:
        mean, log_std = self.moments(outputs)
        return bool(mean.abs().max().log() < FARTHEST_LOG and log_std.abs().max() < FARTHEST_LOG)

    def scored(self, outputs: Values, draws: Values) -> tuple[Values, Values]:
        """Return log pi, and its slopes. Those in the head's own `log_std` follow the outputs'."""
        mean, log_std = self.moments(outputs)
        sharpness = self.xp.exp(-log_std)
        normals = (draws - mean) * sharpness
        squares = normals * normals
        constant = log_std.sum(-1) + self.entries * math.log(2 * math.pi) / 2
        in_spreads = squares - 1
        if self.log_std is None:
            in_spreads *= log_std == outputs[:, self.entries :]  # a clipped one has no slope
        slopes = self.xp.concatenate([normals * sharpness, in_spreads], 1)
        return squares.sum(-1) / -2 - constant, slopes

    def excess_slopes(self, outputs: Values, draws: Values) -> Values:
        """Of the means' squared overshoot past the bounds, where no other gradient reaches."""
        return _overshoot_slopes(self.moments(outputs)[0], self.reach)


class SquashedHead(GaussianHead):
    """SAC's: the normals go through tanh, so that an action is a smooth function of its draw."""

    def __init__(self, layouts: Layouts) -> None:
        super().__init__(layouts, network_spreads=True)
        if not self.is_bounded.all():
            raise PgkqError("sac needs a Box action space with finite bounds")

    def action(self, draws: Values) -> Values:
        return super().action(self.xp.tanh(draws))

    def squashed(self, outputs: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions in [-1, 1] and their log densities, for normals [..., rows, entries]."""
        mean, log_std = self.moments(outputs)
        draws = mean + log_std.exp() * normals
        log_slopes = 2 * (math.log(2) - draws - nn.functional.softplus(-2 * draws))
        log_densities = -(normals.square() + math.log(2 * math.pi)) / 2 - log_std
        return draws.tanh(), (log_densities - log_slopes).sum(-1)


class ChoiceHead(Dual):
    """One softmax for each entry of a Discrete, MultiDiscrete or MultiBinary action.

    Under a mask, a draw has the choices and then the mask, since their chances depend on it.
    """

    offsets: Tensor
    columns: Tensor
    padding: Tensor
    starts: Tensor

    def __init__(self, layouts: Layouts) -> None:
        super().__init__()
        choices = torch.tensor(layouts.action.choices)[:, None]
        offsets = torch.arange(int(choices.max()))
        constants = {
            "offsets": offsets,
            "columns": choices.cumsum(0) - choices + offsets.minimum(choices - 1),
            "padding": offsets >= choices,
            "starts": torch.tensor(layouts.action.starts),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        self.entries, self.outputs = len(choices), layouts.action.width

    def _logits(self, outputs: Values, allowed: Values | None) -> Values:
        """Return [rows, entries, choices], padded to the entry with the most choices."""
        if allowed is not None:
            outputs = self.xp.where(allowed, outputs, FORBIDDEN)
        return self.xp.where(self.padding, FORBIDDEN, outputs[:, self.columns])

    def _chances(self, outputs: Values, allowed: Values | None) -> tuple[Values, Values]:
        """Return the softmax of `_logits`, and its logarithm."""
        logits = self._logits(outputs, allowed)
        logits = logits - self.xp.amax(logits, -1)[..., None]
        odds = self.xp.exp(logits)
        totals = odds.sum(-1)[..., None]
        return odds / totals, logits - self.xp.log(totals)

    def _allowed(self, draws: Values) -> Values | None:
        return draws[:, self.entries :] != 0 if draws.shape[1] > self.entries else None

    def variates(self, uniforms: Array) -> Array:
        return uniforms

    def draw(self, outputs: Values, variates: Values | None, allowed: Values | None) -> Values:
        if variates is None:
            choices = self._logits(outputs, allowed).argmax(-1)
        else:
            below = self._chances(outputs, allowed)[0].cumsum(-1, dtype=self.xp.float64)
            choices = (below < variates[..., None] * below[..., -1:]).sum(-1)
        return choices if allowed is None else self.xp.concatenate([choices, 1 * allowed], 1)

    def action(self, draws: Values) -> Values:
        return draws[:, : self.entries] + self.starts

    def distribution(self, outputs: Tensor, draws: Tensor) -> Categorical:
        return Categorical(logits=self._logits(outputs, self._allowed(draws)), validate_args=False)

    def is_sound(self, outputs: Tensor) -> bool:
        return bool(outputs.min() >= FORBIDDEN and outputs.max() < -FORBIDDEN)

    def scored(self, outputs: Values, draws: Values) -> tuple[Values, Values]:
        """Return log pi, and its slopes."""
        chances, logs = self._chances(outputs, self._allowed(draws))
        is_chosen = draws[:, : self.entries, None] == self.offsets
        slopes = self.xp.where(is_chosen, 1 - chances, -chances)
        return (logs * is_chosen).sum((1, 2)), slopes[:, ~self.padding]

    def entropy(self, outputs: Values, draws: Values) -> tuple[Values, Values]:
        """Return each row's entropy, and its slopes."""
        chances, logs = self._chances(outputs, self._allowed(draws))
        entropies = -(chances * logs).sum(-1)
        return entropies.sum(-1), (-chances * (logs + entropies[..., None]))[:, ~self.padding]

    def excess_slopes(self, outputs: Values, draws: Values) -> Values:
        """Of the logits' squared overshoot past near-certainty, where no other gradient reaches.

        Minus the log chance of an allowed choice counts too, so that the policy learns its mask.
        """
        slopes = _overshoot_slopes(outputs, NEAR_CERTAIN)
        if (allowed := self._allowed(draws)) is None:
            return slopes
        unmasked, masked = (self._chances(outputs, mask)[0] for mask in (None, allowed))
        return slopes + (unmasked - masked)[:, ~self.padding]


def _overshoot_slopes(values: Values, reach: Values) -> Values:
    return 2 * (values - values.clip(-reach, reach))


Head = GaussianHead | ChoiceHead
