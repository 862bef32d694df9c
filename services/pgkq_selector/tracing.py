"""Turns episodes into rows of numbers, few enough for the reward models."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from pgkq_protos.episode import Episode
from pgkq_protos.layout import Layouts, Leaf
from pgkq_selector.method import Trace

MAX_WIDTH = 384  # the models see wider observations or features through a random projection
MAX_CELLS = 192  # a picture is averaged down to this many numbers


class Tracer:
    def __init__(self, layouts: Layouts) -> None:
        self._layouts, self._projection = layouts, None
        leaves, width = layouts.observation.leaves, layouts.observation.width
        if width > MAX_WIDTH or any(leaf.image_axes for leaf in leaves):
            self._projection = sparse.block_diag(list(map(_pooling, leaves)), "csr", np.float32)
            if self._projection.shape[1] > MAX_WIDTH:
                self._projection @= _count_sketch(self._projection.shape[1])
            width = self._projection.shape[1]
        self.step_width = width + layouts.action.width

    def __call__(self, episode: Episode, features: ArrayLike | None) -> Trace:
        states = self._layouts.observation.encode(episode.observations)
        if self._projection is not None:
            states = np.ascontiguousarray(states @ self._projection)
        own = np.asarray([] if features is None else features, np.float32)
        if len(own) > MAX_WIDTH:
            own = own @ _count_sketch(len(own))
        actions = self._layouts.action.encode(episode.actions)
        return Trace(episode.id, states, actions, episode.terminated, own)


def _pooling(leaf: Leaf) -> sparse.csr_array:
    """Return the projection of a picture onto a coarse grid, or of anything else onto itself."""
    if not leaf.image_axes:
        return sparse.eye_array(leaf.width, format="csr")
    channel, row, column = np.indices(leaf.image_shape).reshape(3, -1)[list(leaf.image_axes)]
    side = int(np.sqrt(MAX_CELLS / (channel.max() + 1)))
    row, column = (place * side // (place.max() + 1) for place in (row, column))
    cells = (channel * side + row) * side + column
    return sparse.csr_array((1 / np.bincount(cells)[cells], (np.arange(leaf.width), cells)))


@cache
def _count_sketch(width: int) -> sparse.csr_array:
    """Return a projection that adds each input, with a random sign, to one random column."""
    rng = np.random.default_rng(0)
    signs = rng.choice(np.array([-1, 1], np.float32), width)
    columns = rng.integers(MAX_WIDTH, size=width)
    return sparse.csr_array((signs, (np.arange(width), columns)), (width, MAX_WIDTH))
