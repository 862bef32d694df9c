"""A space, reduced to what is needed to turn its raw values into rows of numbers."""

import math
import reprlib
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel

from pgkq_protos.episode import Array, Observations, observation_parts
from pgkq_protos.errors import PgkqError

SMALLEST_IMAGE, MOST_CHANNELS = 16, 12


class Leaf(BaseModel, frozen=True):
    """One array of a space: real numbers if `choices` is empty, and otherwise whole ones."""

    keys: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()  # how many values each entry can take
    starts: tuple[int, ...] = ()  # and the lowest of them

    @property
    def path(self) -> str:
        return "/".join(map(str, self.keys))

    @property
    def width(self) -> int:
        return sum(self.choices) or math.prod(self.shape)

    @property
    def image_axes(self) -> tuple[int, int, int] | None:
        """If it is a picture, where the channels, rows and columns are in `image_shape`."""
        if self.choices or len(self.shape) not in (2, 3):
            return None
        for axes in (2, 0, 1), (0, 1, 2):
            channels, *sides = (self.image_shape[axis] for axis in axes)
            if channels <= MOST_CHANNELS and min(sides) >= SMALLEST_IMAGE:
                return axes
        return None

    @property
    def image_shape(self) -> tuple[int, ...]:
        return (*self.shape, 1)[:3]

    def encode(self, values: Array) -> Array:
        """Return [rows, width] float32 for values [rows, *shape]; choices become one-hot."""
        flat = values.reshape(len(values), -1)
        if not self.choices:
            return flat.astype(np.float32)
        chosen = flat.astype(np.int64) - self.starts
        if ((chosen < 0) | (chosen >= self.choices)).any():
            raise PgkqError(f"the environment gave a value outside its discrete space {self.path}")
        rows = np.zeros((len(flat), self.width), np.float32)
        np.put_along_axis(rows, chosen + np.cumsum(self.choices) - self.choices, 1, axis=1)
        return rows


class Layout(BaseModel, frozen=True):
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Layout":
        return cls(leaves=tuple(_leaves(space, ())))

    @property
    def width(self) -> int:
        return sum(leaf.width for leaf in self.leaves)

    @property
    def spans(self) -> list[tuple[Leaf, slice]]:
        """Each leaf, with its columns in an encoded row."""
        ends = np.cumsum([leaf.width for leaf in self.leaves]).tolist()
        pairs = zip(self.leaves, ends, strict=True)
        return [(leaf, slice(end - leaf.width, end)) for leaf, end in pairs]

    def stack(self, values: list[Any]) -> dict[str, Array]:
        """Return copies of raw values by path, each [len(values), *shape]."""
        parts = {}
        for leaf in self.leaves:
            try:
                part = np.array(
                    [reduce(getitem, leaf.keys, v) for v in values] if leaf.keys else values
                )
            except (LookupError, TypeError):
                raise PgkqError(
                    f"the observation has no part {leaf.path!r}: {reprlib.repr(values[0])}"
                ) from None
            except ValueError:
                part = np.array(None)
            if part.dtype.kind not in "biuf":
                raise PgkqError(
                    f"expected numbers of shape {leaf.shape} as observation {leaf.path}, "
                    f"got {reprlib.repr(values[0])}"
                )
            if part.shape[1:] != leaf.shape:
                raise PgkqError(
                    f"expected observation {leaf.path} of shape {leaf.shape}, got {part.shape[1:]}"
                )
            parts[leaf.path] = part
        return parts

    def encode(self, values: Observations) -> Array:
        parts = observation_parts(values)
        rows = [leaf.encode(parts[leaf.path]) for leaf in self.leaves]
        return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)


class Layouts(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """An environment's two spaces. The bounds are those of a Box action, flattened."""

    observation: Layout
    action: Leaf
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    mask: Literal["", "observation", "method", "info"] = ""  # what says which actions are allowed

    @classmethod
    def of(cls, observation: spaces.Space[Any], action: spaces.Space[Any]) -> "Layouts":
        if isinstance(action, spaces.Dict | spaces.Tuple):
            raise PgkqError(f"{type(action).__name__} action spaces are not supported")
        bounds = {}
        if isinstance(action, spaces.Box):
            bounds = {"low": action.low.ravel().tolist(), "high": action.high.ravel().tolist()}
        return cls(observation=Layout.of(observation), action=next(_leaves(action, ())), **bounds)


def _leaves(space: spaces.Space[Any], keys: tuple[str | int, ...]) -> Iterator[Leaf]:
    choices: Any
    match space:
        case spaces.Dict() | spaces.Tuple():
            items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            for key, part in items:
                yield from _leaves(part, (*keys, key))
            return
        case spaces.Box():
            choices, starts = [], []
        case spaces.Discrete():
            choices, starts = [space.n], [int(space.start)]
        case spaces.MultiDiscrete():
            choices, starts = space.nvec.ravel(), space.start.ravel().tolist()
        case spaces.MultiBinary():
            choices, starts = [2] * math.prod(space.shape), [0] * math.prod(space.shape)
        case _:
            raise PgkqError(f"{type(space).__name__} spaces are not supported")
    yield Leaf(
        keys=keys,
        shape=space.shape or (),
        dtype=str(space.dtype),
        choices=tuple(map(int, choices)),
        starts=tuple(starts),
    )
