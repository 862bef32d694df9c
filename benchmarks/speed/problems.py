"""Environments and a reward that cost next to nothing, so that pgkq's own time shows."""

from typing import Any

import gymnasium as gym
import numpy as np


class Sliders(gym.Env):
    """One step, whose action is a design of twelve numbers."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (12,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return np.ones(1, np.float32), -float(np.square(action - 0.3).sum()), True, False, {}


class Dot(gym.Env):
    """Steer a dot to the middle of a 64 x 64 colour picture, in 25 steps."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._place, self._steps = self.np_random.uniform(0, 56, 2), 0
        return self._picture(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._place, self._steps = (self._place + 4 * action).clip(0, 56), self._steps + 1
        return self._picture(), -float(abs(self._place - 28).sum()), False, self._steps == 25, {}

    def _picture(self) -> np.ndarray:
        picture, (row, column) = np.zeros((64, 64, 3), np.uint8), self._place.astype(int)
        picture[row : row + 8, column : column + 8] = 255
        return picture


def effort(episode: Any) -> float:
    return -float(np.square(episode.actions).sum())
