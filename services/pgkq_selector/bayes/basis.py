"""Functions of one input at a time: the building blocks of the additive kernels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pgkq_protos.episode import Array

LINEAR, SQUARE, MAGNITUDE, WAVE = range(4)
WAVES = 6
MAX_WAVY_INPUTS, MAX_CURVED_INPUTS = 32, 128  # more inputs get simpler shapes
MARGIN = 1.25  # how far the waves reach beyond the sample, in half-ranges
FAR = 8.0  # inputs are cut off this many half-ranges out


@dataclass(frozen=True)
class Basis:
    """x, x^2, |x| and a few cosines of each input, standardised on a sample.

    The cosines' amplitudes fall off as those of a Matern kernel do, so together they stand for
    any smooth function of that input.
    """

    centre: Array
    radius: Array
    curved: Array  # the inputs that take more than two values
    waves: int
    shift: Array
    gain: Array

    @classmethod
    def fit(cls, sample: Array) -> "Basis":
        low, high = sample.min(axis=0), sample.max(axis=0)
        varies = high - low > 1e-6 * np.maximum(np.abs(low), np.abs(high))
        curved = np.flatnonzero(varies & ((sample > low) & (sample < high)).any(axis=0))
        curved = curved[: 0 if len(curved) > MAX_CURVED_INPUTS else None]
        waves = WAVES if len(curved) <= MAX_WAVY_INPUTS else 0
        radius = np.where(varies, (high - low) / 2, np.maximum(np.abs(high), 1))
        raw = cls((low + high) / 2, radius, curved, waves, np.zeros(1, "f4"), np.ones(1, "f4"))
        values = raw(torch.as_tensor(sample)).numpy(force=True)
        gain = 1 / np.maximum(values.std(axis=0), 0.15)
        falloff = np.arange(1, waves + 1) ** -1.0
        amplitudes = np.repeat(falloff / np.sqrt(np.sum(falloff**2) / 2), len(curved))
        gain[len(gain) - len(amplitudes) :] = amplitudes
        return cls(raw.centre, radius, curved, waves, values.mean(axis=0), gain)

    def scaled(self, rows: Tensor) -> Tensor:
        """Return the inputs with the sample's range as [-1, 1]."""
        return ((rows - torch.as_tensor(self.centre)) / torch.as_tensor(self.radius)).clamp_(
            -FAR, FAR
        )

    def __call__(self, rows: Tensor) -> Tensor:
        scaled = self.scaled(rows)
        bent = scaled[:, self.curved]
        # Penalties are mostly on an input's distance from zero, so these two keep its origin.
        origin = torch.as_tensor(self.centre / self.radius)[self.curved]
        size = (bent + origin).abs_() / (origin.abs() + 1)
        phase = (bent.clamp(-MARGIN, MARGIN) + MARGIN) * (torch.pi / (2 * MARGIN))
        waves = (phase[:, None] * torch.arange(2, self.waves + 2)[:, None]).cos_().flatten(1)
        values = torch.cat([scaled, size.square(), size, waves], 1)
        return values.sub_(torch.as_tensor(self.shift)).mul_(torch.as_tensor(self.gain))

    def columns(self) -> tuple[Array, Array]:
        """Return each column's input and shape."""
        inputs = np.concatenate([np.arange(len(self.centre)), np.tile(self.curved, 2 + self.waves)])
        bent = np.repeat([SQUARE, MAGNITUDE, *[WAVE] * self.waves], len(self.curved))
        return inputs, np.concatenate([np.full(len(self.centre), LINEAR), bent])
