"""Two tasks whose values are known exactly, and a linear policy for them."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core.rl_module.torch import TorchRLModule

from benchmarks.tasks import Step

HORIZON, STATES, ACTIONS = 20, 8, 6
LOG_STD = -0.5
_rng = np.random.default_rng(0)
A = 0.95 * np.linalg.qr(_rng.normal(size=(STATES, STATES)))[0]
B = 0.2 * _rng.normal(size=(STATES, ACTIONS))
START, ACTION_COST = np.ones(STATES), 0.1


class Brownian(gym.Env):
    """A point moves by a tenth of its action, and earns its distance from the origin."""

    observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._state, self._time = np.zeros(1), 0
        return self._state, {}

    def step(self, action: Any) -> Step:
        self._state, self._time = self._state + 0.1 * action, self._time + 1
        return self._state, abs(self._state[0]), False, self._time == HORIZON, {}

    @staticmethod
    def value() -> float:
        spreads = 0.1 * np.exp(LOG_STD) * np.sqrt(np.arange(1, HORIZON + 1))
        return float(spreads.sum() * np.sqrt(2 / np.pi))


class Lqr(gym.Env):
    """s' = As + Ba from a fixed start, at a cost of |s'|^2 + 0.1 |a|^2."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (STATES,), np.float64)
    action_space = gym.spaces.Box(-np.inf, np.inf, (ACTIONS,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._state, self._time = START, 0
        return self._state, {}

    def step(self, action: Any) -> Step:
        self._state, self._time = A @ self._state + B @ action, self._time + 1
        cost = self._state @ self._state + ACTION_COST * action @ action
        return self._state, -cost, False, self._time == HORIZON, {}

    @staticmethod
    def value() -> float:
        """Of the untrained policy, whose actions are pure noise."""
        moment, variance, cost = np.outer(START, START), np.exp(2 * LOG_STD), 0.0
        for _ in range(HORIZON):
            moment = A @ moment @ A.T + variance * B @ B.T
            cost += moment.trace() + ACTION_COST * ACTIONS * variance
        return -cost


class LinearPolicy(TorchRLModule):
    """Its mean starts at zero, and its spread stays as it is."""

    def setup(self) -> None:
        shape = self.observation_space.shape + self.action_space.shape
        self.gain = torch.nn.Parameter(torch.zeros(shape))

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        means = batch["obs"] @ self.gain
        return {"action_dist_inputs": torch.cat([means, torch.full_like(means, LOG_STD)], 1)}
