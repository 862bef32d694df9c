"""What is timed. `python probes.py NAME JSON` runs a function, which prints a mark an iteration.

Each imports only what a user's own script would.
"""

from __future__ import annotations  # Ray's pickling of `_make` loses the names in its annotations

import json
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from typing import Any

EPOCHS, MINIBATCH, HIDDEN = 10, 256, [64, 64]  # pgkq's defaults, which the peers are given too


def mark(env_steps: int, **more: Any) -> None:
    print(json.dumps({"at": time.time(), "env_steps": env_steps, **more}), flush=True)


def pgkq_train(**settings: Any) -> None:
    import psutil

    import pgkq

    def note(progress: Any) -> None:
        mark(**progress.model_dump(), megabytes=psutil.Process().memory_info().rss / 2**20)

    with tempfile.TemporaryDirectory() as folder:
        pgkq.train(**{"out": folder, "quiet": True, **settings}, on_iteration=note)


def pgkq_algorithm(env: str, runners: int, **settings: Any) -> None:
    from pgkq.rllib import PGKQConfig

    with tempfile.TemporaryDirectory() as folder:
        config = PGKQConfig().environment(env).env_runners(num_env_runners=runners)
        algorithm, is_done = config.pgkq(out=folder, **settings).build_algo(), False
        while not is_done:
            result = algorithm.train()
            mark(**result["pgkq"])
            is_done = result["done"]
        algorithm.stop()


def _make(env: str, delay: float) -> Any:
    """Return the environment, with a wait for the reward at the end of each episode."""
    import gymnasium as gym
    import mujoco

    class Slow(gym.Wrapper):
        def step(self, action: Any) -> Any:
            result = self.env.step(action)
            if result[2] or result[3]:
                time.sleep(delay)
            return result

    mujoco.set_mju_user_warning(lambda message: None)
    made = gym.make(env, disable_env_checker=True)
    return Slow(made) if delay else made


def sb3(
    env: str, batch: int, iterations: int, envs: int, threads: int = 1, processes: bool = False
) -> None:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    makers = [partial(_make, env, 0)] * envs
    model = PPO(
        "MlpPolicy",
        SubprocVecEnv(makers, "fork") if processes else DummyVecEnv(makers),
        n_steps=batch // envs,
        batch_size=MINIBATCH,
        n_epochs=EPOCHS,
        policy_kwargs={"net_arch": HIDDEN, "optimizer_kwargs": {"fused": True}},
        device="cpu",
    )
    for _ in range(iterations):
        model.learn(1, reset_num_timesteps=False)
        mark(model.num_timesteps)


def sb3_on_slow_reward(task: str, delay: float, target: float) -> None:
    """With its settings from the suite."""
    from dataclasses import replace

    from benchmarks import sb3 as rival
    from benchmarks.tasks import SUITE

    slow = replace(SUITE[task], make=partial(_make, SUITE[task].make().spec.id, delay))
    last = rival.train(slow, "zoo", "steps", 0, until=target)[-1]
    mark(last.env_steps, paid=last.paid)


def pgkq_on_slow_reward(task: str, delay: float, target: float) -> None:
    from benchmarks import ours, suite
    from benchmarks.tasks import SUITE

    options = {"budget": suite.budget_of(SUITE[task]), "iterations": SUITE[task].iterations}
    last = ours.train(SUITE[task], until=target, reward_delay=delay, workers=1, **options)[-1]
    mark(last.env_steps, paid=last.paid)


def _rllib_config(env: str, runners: int, envs: int, delay: float = 0) -> Any:
    from ray import tune
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    tune.register_env("task", lambda config: _make(env, delay))
    model = DefaultModelConfig(fcnet_hiddens=HIDDEN, free_log_std=True, vf_share_layers=False)
    return (
        PPOConfig()
        .environment("task")
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=envs, sample_timeout_s=None)
        .rl_module(model_config=model)
    )


def rllib(
    env: str,
    batch: int,
    iterations: int,
    runners: int,
    envs: int,
    delay: float = 0,
    target: float = float("inf"),
    **training: Any,
) -> None:
    import torch

    from pgkq_actors.local_ray import ray_session

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    sizes = {"num_epochs": EPOCHS, "minibatch_size": MINIBATCH, "use_kl_loss": False}
    with ray_session(None, 2):
        config = _rllib_config(env, runners, envs, delay).reporting(
            metrics_num_episodes_for_smoothing=50
        )
        config.training(train_batch_size_per_learner=batch, **sizes | training)
        algorithm, paid = config.build_algo(), 0
        for _ in range(iterations):
            result = algorithm.train()["env_runners"]
            paid, mean = paid + result.get("num_episodes", 0), result.get("episode_return_mean")
            reached = mean is not None and bool(mean >= target)
            mark(int(result["num_env_steps_sampled_lifetime"]), paid=int(paid), reached=reached)
            if reached:
                break
        algorithm.stop()


def samplers(env: str, episodes: int, rounds: int) -> None:
    """Take turns, so that each meets the same machine. Bare stepping replays pgkq's episodes."""
    import torch
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    from pgkq_actors.policy import weights_of
    from pgkq_actors.rollout import Batch, LocalSampler
    from pgkq_protos.settings import RolloutSettings

    torch.set_num_threads(1)
    ours, bare = LocalSampler(RolloutSettings(env=env)), _make(env, 0)
    runners = [SingleAgentEnvRunner(config=_rllib_config(env, 0, envs)) for envs in (16, 64)]
    for turn in range(rounds):
        ticks = [time.perf_counter()]
        rollouts = ours.sample(weights_of(ours.policy), Batch("speed", 0, turn, episodes))
        ticks.append(time.perf_counter())
        for rollout in rollouts:
            bare.reset(seed=rollout.episode.seed)
            for action in rollout.episode.actions:
                bare.step(action)
        ticks.append(time.perf_counter())
        steps = sum(len(rollout.episode) for rollout in rollouts)
        for runner in runners:
            runner.sample(num_timesteps=steps)
            ticks.append(time.perf_counter())
        mark(steps, seconds=[end - start for start, end in pairwise(ticks)])


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
