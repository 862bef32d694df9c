"""Small tasks on which a reward model goes wrong, or could."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.tasks import Step, Task


class Line(gym.Env):
    """A point on a line, moved by at most 0.5 a step. `reward` sees its position and the time."""

    def __init__(
        self, reward: Callable[["Line"], float], steps: int = 20, is_hidden: bool = False
    ) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
        self._reward, self._steps, self._is_hidden = reward, steps, is_hidden

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(-0.1, 0.1), 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self.position += 0.5 * float(action[0])
        self.time += 1
        return self._observe(), self._reward(self), False, self.is_over, {}

    @property
    def is_over(self) -> bool:
        return self.time == self._steps

    def _observe(self) -> np.ndarray:
        return np.array([0 if self._is_hidden else self.position, self.time], np.float32)


class Door(gym.Env):
    """The first of many steps picks one of three doors. Only the last step says if it was right."""

    def __init__(self, steps: int) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (4,), np.float32)
        self.action_space = gym.spaces.Discrete(3)
        self._steps = steps

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._time, self._seen = 0, np.array([0, 0, 0, 1], np.float32)
        return self._seen, {}

    def step(self, action: Any) -> Step:
        if self._time == 0:
            self._seen = np.eye(4, dtype=np.float32)[action]
        self._time += 1
        is_over = self._time == self._steps
        return self._seen, float(is_over * self._seen[2]), is_over, False, {}


def near_three(line: Line) -> float:
    return -abs(line.position - 3)


def cliff(line: Line) -> float:
    """Further is better, up to a drop that early episodes never reach. The best return is 90."""
    return line.position if line.position < 6 else -20


def past_two(line: Line) -> float:
    """About one untrained episode in fifteen gets anything."""
    return float(line.is_over and line.position > 2)


def traps(door_steps: int) -> dict[str, Task]:
    """Each is there with one reward a step, and with one score."""
    makers: dict[str, Callable[[], gym.Env]] = {
        "hidden": lambda: Line(near_three, is_hidden=True),
        "cliff": lambda: Line(cliff),
        "noise": lambda: Line(lambda line: line.np_random.normal()),
        "constant": lambda: Line(lambda line: 1.0),
        "sparse": lambda: Line(past_two),
        "wild": lambda: Line(near_three),
        "door": lambda: Door(door_steps),
    }
    return {
        name + "-score" * one_score: Task(make, one_score=one_score, wild=0.02 * (name == "wild"))
        for name, make in makers.items()
        for one_score in (False, True)
    }
