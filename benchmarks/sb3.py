"""The outside rival: Stable-Baselines3, paying for every episode."""

import time
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from benchmarks.curves import RESULTS, Point, final_return, has_reached, load_or_run
from benchmarks.tasks import SUITE, Step, Task

STEPS_PER_POINT = 2_000
_WIDE = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": [256, 256],
}
# The values of hyperparams/ppo.yml in DLR-RM/rl-baselines3-zoo, for the nearest task that it has.
# fmt: off
ZOO: dict[str, dict[str, Any]] = {
    "HalfCheetah": dict(
        normalize=True, n_steps=512, batch_size=64, n_epochs=20, gamma=0.98, gae_lambda=0.92,
        learning_rate=2.0633e-5, ent_coef=4.01762e-4, clip_range=0.1, max_grad_norm=0.8,
        vf_coef=0.58096, policy_kwargs=_WIDE),
    "Hopper": dict(
        normalize=True, n_steps=512, batch_size=32, n_epochs=5, gamma=0.999, gae_lambda=0.99,
        learning_rate=9.80828e-5, ent_coef=2.29519e-3, max_grad_norm=0.7, vf_coef=0.835671,
        policy_kwargs=_WIDE),
    "Reacher": dict(
        normalize=True, n_steps=512, batch_size=32, n_epochs=5, gamma=0.9, gae_lambda=1.0,
        learning_rate=1.04019e-4, ent_coef=7.52585e-8, clip_range=0.3, max_grad_norm=0.9,
        vf_coef=0.950368),
    "InvertedDoublePendulum": dict(
        normalize=True, n_steps=128, batch_size=128, gamma=0.98, gae_lambda=0.8,
        learning_rate=1.55454e-4, ent_coef=1.05057e-6, clip_range=0.4, vf_coef=0.695929),
    "MuJoCo": dict(normalize=True),
    "Swimmer": dict(normalize=True, gamma=0.9999),
    "Pendulum": dict(
        n_envs=4, n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4),
    "CartPole": dict(
        n_envs=8, n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left),
}
# fmt: on


class Credit(gym.Wrapper):
    """Shows PPO the reward in the form that was bought: `steps`, `last` or `spread`.

    A spread score is unknown until the episode ends, so steps first get the last episode's share,
    and `info["correction"]` later says what each of them is still owed.
    """

    def __init__(self, task: Task, credit: str, seed: int) -> None:
        super().__init__(task.make())
        self._task, self._credit = task, credit
        self._rng = np.random.default_rng(seed)
        self._total, self._length, self._share = 0.0, 0, 0.0

    def step(self, action: Any) -> Step:
        observation, true_reward, terminated, truncated, _ = self.env.step(action)
        self._total += float(true_reward)
        self._length += 1
        reward = {"steps": float(true_reward), "last": 0.0, "spread": self._share}[self._credit]
        info: dict[str, Any] = {}
        if terminated or truncated:
            score = self._total + self._task.noise * self._rng.normal()
            info = {"true_return": self._total, "length": self._length, "correction": 0.0}
            if self._credit == "last":
                reward, terminated = score, True  # nothing follows a score
            if self._credit == "spread":
                info["correction"] = score / self._length - self._share
                self._share = score / self._length
            self._total, self._length = 0.0, 0
        return observation, reward, terminated, truncated, info


class Recorder(BaseCallback):
    """Keeps the curve, and ends the run at a return of `until`."""

    def __init__(self, steps_per_point: int = STEPS_PER_POINT, until: float = np.inf) -> None:
        super().__init__()
        self._until = until
        self.points: list[Point] = []
        self._returns: list[float] = []
        self._paid, self._started, self._spacing = 0, time.process_time(), steps_per_point

    def _on_step(self) -> bool:
        ended = [info["true_return"] for info in self.locals["infos"] if "true_return" in info]
        self._returns += ended
        self._paid += len(ended)
        if self._returns and self.num_timesteps >= self._spacing * (len(self.points) + 1):
            seconds, mean = time.process_time() - self._started, float(np.mean(self._returns))
            self.points.append(Point(self._paid, self._paid, self.num_timesteps, seconds, mean))
            self._returns = []
            return not has_reached(self.points, self._until)
        return True


class Settler(BaseCallback):
    """Settles spread credit before each of PPO's updates."""

    model: PPO

    def _on_rollout_start(self) -> None:
        self._owed = np.zeros_like(self.model.rollout_buffer.rewards)

    def _on_step(self) -> bool:
        end = self.model.rollout_buffer.pos + 1
        for column, info in enumerate(self.locals["infos"]):
            if "true_return" in info:
                self._owed[max(0, end - info["length"]) : end, column] = info["correction"]
        return True

    def _on_rollout_end(self) -> None:
        normaliser = self.model.get_vec_normalize_env()
        buffer = self.model.rollout_buffer
        buffer.rewards += normaliser.normalize_reward(self._owed) if normaliser else self._owed
        buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])


def train(task: Task, settings: str, credit: str, seed: int, until: float = np.inf) -> list[Point]:
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    options = dict(ZOO[task.family]) if settings == "zoo" else {}
    options["policy_kwargs"] = {
        **options.get("policy_kwargs", {}),
        "optimizer_kwargs": {"fused": True, "eps": 1e-5},
    }
    env: VecEnv = DummyVecEnv([lambda: Credit(task, credit, seed)] * options.pop("n_envs", 1))
    if options.pop("normalize", False):
        env = VecNormalize(env, gamma=options.get("gamma", 0.99))
    recorder = Recorder(until=until)
    model = PPO("MlpPolicy", env, seed=seed, device="cpu", **options)
    model.learn(task.sb3_steps, [recorder, Settler()])
    return recorder.points


def train_sac(task: Task, steps: int, steps_per_point: int, seed: int) -> list[Point]:
    """rl-zoo raises the step size on Pendulum, and leaves the rest at the defaults."""
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    options: dict[str, Any] = {"learning_rate": 1e-3} if task.family == "Pendulum" else {}
    options["policy_kwargs"] = {"optimizer_kwargs": {"fused": True}}
    recorder, env = Recorder(steps_per_point), Credit(task, "steps", seed)
    SAC("MlpPolicy", env, seed=seed, device="cpu", **options).learn(steps, recorder)
    return recorder.points


def best_curves(name: str, seeds: range) -> tuple[str, list[np.ndarray]]:
    """Choose settings and credit on the first seed, and return that choice with its curves."""
    task = SUITE[name]

    def curve(settings: str, credit: str, seed: int) -> np.ndarray:
        path = RESULTS / "suite" / name / f"sb3-{settings}-{credit}.{seed}.csv"
        return load_or_run(path, lambda: train(task, settings, credit, seed))

    choices = product(["default", "zoo"], ["last", "spread"] if task.one_score else ["steps"])
    best = max(choices, key=lambda choice: final_return(curve(*choice, seeds[0])))
    return ", ".join(best), [curve(*best, seed) for seed in seeds]
