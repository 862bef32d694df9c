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


class Lamp(gym.Env):
    """One step: say which half of a picture has the bright square."""

    def __init__(self, shape=(24, 32, 3), nested=False):
        picture = spaces.Box(0, 255, tuple(shape), np.uint8)
        self.observation_space = (
            spaces.Dict(eye=picture, hint=spaces.Discrete(2)) if nested else picture
        )
        self.action_space, self.shape, self.nested = spaces.Discrete(2), shape, nested

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        picture = self.np_random.integers(40, size=self.shape, dtype=np.uint8)
        view = np.moveaxis(picture, 0, -1) if self.shape[0] < 16 else picture
        self.side, row = self.np_random.integers(2), self.np_random.integers(len(view) - 5)
        column = self.side * view.shape[1] // 2 + self.np_random.integers(view.shape[1] // 2 - 5)
        view[row : row + 5, column : column + 5] = 255
        self.seen = {"eye": picture, "hint": 0} if self.nested else picture
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.side), True, False, {}


class Shop(gym.Env):
    """Take three of five items, each once. Item k is worth k, and two are out of stock."""

    def __init__(self, mask="info", stock=None):
        self.action_space, self.mask, self.stock = spaces.Discrete(7), mask, stock
        self.observation_space = spaces.MultiBinary(7)
        if mask == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(7))
        if mask == "method":
            self.action_masks = lambda: self.left.astype(bool)

    def reset(self, *, seed=None, options=None):
        self.left, self.basket = np.int8(self.stock or [1, 1, 1, 1, 1, 0, 0]), []
        return self._seen()

    def step(self, action):
        assert self.left[action], "that item is not there"
        self.left[action] = 0
        self.basket.append(str(action))
        seen, info = self._seen()
        return (
            seen,
            float(action),
            len(self.basket) == 3,
            False,
            info | {"name": "=" + "+".join(self.basket)},
        )

    def _seen(self):
        seen = {"action_mask": self.left} if self.mask == "observation" else self.left
        return seen, {"action_mask": self.left} if self.mask == "info" else {}
