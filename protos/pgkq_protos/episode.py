"""An episode without its rewards."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Observations = Array | dict[str, Array]


@dataclass(frozen=True, eq=False)
class Episode:
    """T steps in an environment, as a reward function sees them.

    Attributes:
        id: unique across runs, and safe as a file name.
        seed: the seed that was passed to `env.reset`.
        observations: [T + 1, ...], raw. A dict of such arrays for Dict and Tuple spaces.
        actions: [T, ...], exactly as passed to `env.step`.
        terminated: whether the environment ended the episode, and not a time limit.
        info: for each key that the user named, T values, with None where a step had none.
    """

    id: str
    seed: int
    observations: Any
    actions: Array
    terminated: bool
    info: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def truncated(self) -> bool:
        return not self.terminated

    @property
    def last_info(self) -> dict[str, Any]:
        """For each key, the last value that any step had."""
        return {
            key: next((value for value in reversed(values) if value is not None), None)
            for key, values in self.info.items()
        }

    def __len__(self) -> int:
        return len(self.actions)


def episode_id(run_id: str, iteration: int, evaluation: bool, place: int, digest: str) -> str:
    return f"{run_id}-{iteration:05d}-{'e' * evaluation}{place:04d}-{digest[:8]}"


def place_of(episode_id: str) -> tuple[int, int]:
    """Return the iteration in an episode's id, and its place in that iteration's batch."""
    _, iteration, place, _ = episode_id.split("-")
    return int(iteration), int(place.removeprefix("e"))


def observation_parts(observations: Observations) -> dict[str, Array]:
    """Return the arrays by path. A space with no parts has the empty path."""
    return observations if isinstance(observations, dict) else {"": observations}


def summed_to_end(values: Array, discount: float) -> Array:
    """Return y_t = sum_{u >= t} discount^(u - t) values_u along the first axis."""
    from scipy.linalg.lapack import dtbtrs  # slow to import, and reward workers never need it

    # y_t - discount * y_{t + 1} = values_t is a banded triangular system.
    return dtbtrs(np.full((2, len(values)), -discount, order="F"), values, diag="U")[0]
