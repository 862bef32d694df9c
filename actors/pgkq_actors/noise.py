"""Uniform numbers for a batch's actions: independent, or one scrambled Sobol point set.

Any episode's numbers follow from the batch's key and the episode's place, so shards need not talk.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from pgkq_protos.episode import Array

SOBOL_DIMENSIONS = 21_201  # all that have direction numbers
BLOCK_NUMBERS = 256  # an episode's numbers are made about this many at a time
_MIRRORED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# Even multipliers, from Burley, "Practical Hash-based Owen Scrambling" (2020).
_MIXERS = np.array([0x6C50B47C, 0xB82F1E52, 0xC7AFE638, 0x8D22F6E6], np.uint32)


def _mirrored(words: Array) -> Array:
    """Reverse the bits of each 32-bit word."""
    return _MIRRORED_BYTES[np.ascontiguousarray(words).view(np.uint8)].view(np.uint32).byteswap()


@cache
def _directions() -> Array:
    """Return Sobol's direction numbers, [bits, dimensions], mirrored."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(SOBOL_DIMENSIONS)
    return _mirrored((engine.sobolstate.numpy().T << (32 - engine.MAXBIT)).astype(np.uint32))


def sobol(points: Array, dimensions: Array, keys: Array) -> Array:
    """Return these coordinates of Sobol's sequence, [points, dimensions], with Owen's scrambling.

    `keys` are random 32-bit words, one a dimension. Leading axes give independent scrambles.
    """
    directions = _directions()[:, dimensions]
    words = np.zeros((len(points), len(dimensions)), np.uint32)
    for bit in range(int(points.max()).bit_length()):
        words[(points >> bit) % 2 == 1] ^= directions[bit]
    # Mirrored, a digit is changed only by the key and the digits before it, as Owen's must be.
    words = words + keys[..., None, :]
    for mixer in _MIXERS:
        words ^= words * mixer
    return (_mirrored(words) + 0.5) / 2**32


def random_keys(rng: np.random.Generator, *shape: int) -> Array:
    return rng.integers(2**32, size=shape, dtype=np.uint32)


class Noise:
    """Gives step t's numbers, [places, width], for some places in a batch of `total` episodes."""

    def __init__(
        self,
        key: list[int],
        places: range,
        total: int,
        width: int,
        rqmc: bool,
        transform: Callable[[Array], Array] = np.asarray,
    ) -> None:
        self._key, self._places, self._total, self._width = key, places, total, width
        self._steps = max(BLOCK_NUMBERS // width, 1)
        self._rqmc, self._transform, self._start = rqmc, transform, -1
        self._block: Array = np.empty(0)

    def at(self, step: int) -> Array:
        start = step - step % self._steps
        if start != self._start:
            dimensions = np.arange(start * self._width, (start + self._steps) * self._width)
            block = self._of_sobol(dimensions) if self._rqmc else self._independent(dimensions)
            self._start = start
            self._block = self._transform(block).reshape(len(block), -1, self._width)
        return self._block[:, step - start]

    def _independent(self, dimensions: Array) -> Array:
        source = np.random.PCG64([*self._key, dimensions[0], 1])
        source.advance(self._places.start * len(dimensions))
        words = source.random_raw((len(self._places), len(dimensions))) >> np.uint64(32)
        return (words + 0.5) / 2**32

    def _of_sobol(self, dimensions: Array) -> Array:
        """Past the last dimension the sequence starts again, with its points in a new order."""
        keys = random_keys(np.random.default_rng([*self._key, dimensions[0], 2]), len(dimensions))
        laps, within = np.divmod(dimensions, SOBOL_DIMENSIONS)
        parts = []
        for lap in np.unique(laps):
            order = np.random.default_rng([*self._key, lap, 3]).permutation(self._total)
            here = laps == lap
            parts.append(sobol(order[self._places], within[here], keys[here]))
        return np.concatenate(parts, axis=1)
