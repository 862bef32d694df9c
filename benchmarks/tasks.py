"""The benchmark's tasks. Each is a Gymnasium environment whose own reward is the true one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

Step = tuple[Any, float, bool, bool, dict[str, Any]]

mujoco.set_mju_user_warning(lambda message: None)


class Gait(gym.Wrapper):
    """HalfCheetah should hold 2.5 m/s, level, on little power."""

    def __init__(self) -> None:
        super().__init__(gym.make("HalfCheetah-v5", max_episode_steps=200))

    def step(self, action: Any) -> Step:
        observation, _, terminated, truncated, info = self.env.step(action)
        pace = np.exp(-((info["x_velocity"] - 2.5) ** 2) / 4)
        power = np.abs(action * observation[11:]).sum()
        reward = 2 * pace * np.cos(observation[1]) ** 2 - 0.01 * power
        return observation, float(reward), terminated, truncated, info


class Park(gym.Wrapper):
    """HalfCheetah should end 6 m from its start. It cannot see its position."""

    def __init__(self) -> None:
        super().__init__(gym.make("HalfCheetah-v5", max_episode_steps=200))

    def step(self, action: Any) -> Step:
        observation, _, terminated, truncated, info = self.env.step(action)
        reward = -20 * abs(info["x_position"] - 6) if truncated else 0
        return observation, float(reward), terminated, truncated, info


class LastDistance(gym.Wrapper):
    """Reacher, scored only by the centimetres between fingertip and target at the end."""

    def __init__(self) -> None:
        super().__init__(gym.make("Reacher-v5"))

    def step(self, action: Any) -> Step:
        observation, _, terminated, truncated, info = self.env.step(action)
        reward = -100 * np.linalg.norm(observation[-2:]) if truncated else 0
        return observation, float(reward), terminated, truncated, info


class Design(gym.Env):
    """Fill 10 slots with one of 4 parts each. Parts score alone, and in 15 coupled slot pairs."""

    SLOTS, PARTS, COUPLINGS = 10, 4, 15

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (self.SLOTS * self.PARTS,), np.float32)
        self.action_space = gym.spaces.Discrete(self.PARTS)
        rng = np.random.default_rng(0)
        pairs = np.transpose(np.triu_indices(self.SLOTS, 1))
        self._pairs = rng.choice(pairs, self.COUPLINGS, replace=False)
        self._alone = rng.normal(size=(self.SLOTS, self.PARTS))
        self._together = rng.normal(size=(self.COUPLINGS, self.PARTS, self.PARTS))
        self._parts: list[int] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._parts = []
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self._parts.append(int(action))
        done = len(self._parts) == self.SLOTS
        return self._observe(), self._score() if done else 0.0, done, False, {}

    def _observe(self) -> np.ndarray:
        filled = np.zeros((self.SLOTS, self.PARTS), np.float32)
        filled[range(len(self._parts)), self._parts] = 1
        return filled.ravel()

    def _score(self) -> float:
        parts = np.array(self._parts)
        first, second = parts[self._pairs.T]
        together = self._together[range(self.COUPLINGS), first, second].sum()
        return float(self._alone[range(self.SLOTS), parts].sum() + together)


@dataclass(frozen=True)
class Task:
    make: Callable[[], gym.Env]
    family: str = ""  # which of rl-zoo's settings apply
    sb3_steps: int = 0
    batch: int = 0  # episodes, for the methods whose batch size is fixed
    iterations: int = 100
    one_score: bool = False
    noise: float = 0.0  # standard deviation added to a paid score
    wild: float = 0.0  # the share of paid scores that are replaced by -1e6
    held_out: bool = False


reacher = partial(gym.make, "Reacher-v5")
hopper = partial(gym.make, "Hopper-v5")
cheetah = partial(gym.make, "HalfCheetah-v5")
pusher = partial(gym.make, "Pusher-v5")
pendulum = partial(gym.make, "Pendulum-v1")
double_pendulum = partial(gym.make, "InvertedDoublePendulum-v5")
swimmer = partial(gym.make, "Swimmer-v5", max_episode_steps=200)

SUITE = {
    "gait": Task(Gait, "HalfCheetah", 200_000, 12),
    "reacher": Task(reacher, "Reacher", 150_000, 40),
    "hopper": Task(hopper, "Hopper", 150_000, 8, 160),
    "pusher": Task(pusher, "MuJoCo", 200_000, 24),
    "gait-score": Task(Gait, "HalfCheetah", 200_000, 12, one_score=True),
    "reacher-score": Task(reacher, "Reacher", 150_000, 40, one_score=True),
    "hopper-score": Task(hopper, "Hopper", 150_000, 8, 160, one_score=True),
    "pusher-score": Task(pusher, "MuJoCo", 200_000, 24, one_score=True),
    "gait-noisy": Task(Gait, "HalfCheetah", 200_000, 12, one_score=True, noise=15.0),
    "park": Task(Park, "HalfCheetah", 200_000, 12, one_score=True),
    "reacher-last": Task(LastDistance, "Reacher", 150_000, 40, one_score=True),
    "design": Task(Design, "CartPole", 40_000, 32, 60, one_score=True),
    "pendulum": Task(pendulum, "Pendulum", 100_000, 12),
    "double-pendulum": Task(double_pendulum, "InvertedDoublePendulum", 150_000, 16, held_out=True),
    "swimmer-score": Task(swimmer, "Swimmer", 100_000, 12, one_score=True, held_out=True),
}
