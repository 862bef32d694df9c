"""Small environments, named in tests as `tests/support/envs.py:name`."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Point(gym.Env):
    """Walk to 1 on a line. It reuses its observation buffer, and ends early below -0.6."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, steps=8, poison=False, blank=False, note=None, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.steps, self.poison, self.blank, self.note = steps, poison, blank, note
        self.render_mode, self.seen = render_mode, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.seen[0] = 0, self.np_random.uniform(-0.1, 0.1)
        return self.seen, {}

    def step(self, action):
        self.time += 1
        self.seen += 0.3 * action
        reward = np.nan if self.poison else -abs(float(self.seen[0]) - 1) + 2
        info = {"reward": reward, "side": "right" if self.seen[0] > 0 else "left"}
        info |= {"home": os.environ.get("HOME"), "note": self.note}
        return self.seen, reward, bool(self.seen[0] < -0.6), self.time == self.steps, info

    def render(self):
        picture = np.full((120, 240, 3), 255, np.uint8)
        if not self.blank:
            column = int(np.clip(80 + 60 * self.seen[0], 0, 220))
            picture[50:70, column : column + 20] = (30, 90, 200)
        return picture


class Spaces(gym.Env):
    """Random observations in a nested space, with the named kind of action."""

    def __init__(self, action="discrete"):
        self.observation_space = spaces.Dict(
            grid=spaces.Box(0, 255, (2, 3), np.uint8),
            pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
        )
        self.action_space = {
            "discrete": spaces.Discrete(3, start=5),
            "multi": spaces.MultiDiscrete([2, 4]),
            "binary": spaces.MultiBinary(3),
            "unbounded": spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
            "narrow": spaces.Box(np.float32([0.1, 10]), np.float32([0.3, 20])),
            "text": spaces.Text(3),
        }[action]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), float(np.sum(action)), True, False, {}


class Broken(Point):
    def __init__(self, how):
        super().__init__(steps=None if how == "endless" else 8)
        self.how = how

    def step(self, action):
        if self.how == "raises":
            raise RuntimeError("the solver diverged")
        seen, *rest = super().step(np.abs(action))
        jitter = {"nan": np.nan, "unseeded": np.random.default_rng().random()}.get(self.how, 0)
        return seen + np.float32(jitter), *rest


class Huge(gym.Env):
    def __init__(self, megabytes):
        self.observation_space = spaces.Box(0, 255, (2**20,), np.uint8)
        self.action_space, self.steps = spaces.Discrete(2), megabytes

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2**20, np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.ones(2**20, np.uint8), 0.0, self.time == self.steps, False, {}
