"""The experiment of Policy Gradient with Kernel Quadrature: 64 rolled out, 8 paid."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import ours
from benchmarks.curves import RESULTS, Job, load
from benchmarks.tasks import Task

MAX_STEPS = 500_000
# Iterations for VPG and PPO. With 64 episodes each, the best runs take about MAX_STEPS.
ITERATIONS = {
    "InvertedDoublePendulum-v5": {"vpg": 100, "ppo": 30},
    "Hopper-v5": {"vpg": 40, "ppo": 30},
    "HalfCheetah-v5": {"vpg": 8, "ppo": 8},
    "Walker2d-v5": {"vpg": 40, "ppo": 30},
}
# Paying for all is the paper's baseline too, so it gets the same loss as the two kq methods.
_ALL = {"method": "all", "gamma": 0.995, "gae_lambda": 1, "discount_steps": True}
ARMS: dict[str, dict[str, Any]] = {
    "8 paid": {**_ALL, "episodes": 8},
    "kq-return": {"method": "kq-return"},
    "kq-reward": {"method": "kq-reward"},
    "64 paid": {**_ALL, "episodes": 64},
}


def path_of(env: str, algo: str, arm: str, seed: int) -> Path:
    return RESULTS / "paper" / env / f"{algo}-{arm.replace(' ', '-')}.{seed}.csv"


def jobs(envs: list[str], seeds: range) -> list[Job]:
    return [
        Job(
            path_of(env, algo, arm, seed),
            partial(
                ours.train,
                Task(partial(gym.make, env)),
                MAX_STEPS,
                algo=algo,
                iterations=ITERATIONS[env][algo],
                seed=seed,
                **ARMS[arm],
            ),
        )
        for seed, env, algo, arm in product(seeds, envs, ["ppo", "vpg"], ARMS)
    ]


def returns(env: str, algo: str, seeds: range) -> dict[str, np.ndarray]:
    """Return [seeds, iterations] for each arm, up to the last iteration that every run reached."""
    runs = {arm: [load(path_of(env, algo, arm, s))["true_return"] for s in seeds] for arm in ARMS}
    length = min(len(run) for arm in runs.values() for run in arm)
    return {arm: np.array([run[:length] for run in runs[arm]]) for arm in ARMS}


def report(envs: list[str], seeds: range) -> str:
    """Plot the curves, and return a table of the mean return over the last fifth of each."""
    from benchmarks.plots import band, figure, save

    lines = [f"| Task | Update | Iterations | {' | '.join(ARMS)} | Gap closed by kq-reward |"]
    lines.append("|---" * (len(ARMS) + 4) + "|")
    cases = list(product(envs, ["vpg", "ppo"]))
    sheet, axes = figure(2, len(cases))
    for column, (env, algo) in enumerate(cases):
        curves = returns(env, algo, seeds)
        length = curves["8 paid"].shape[1]
        for arm, values in curves.items():
            iterations = np.arange(1, length + 1)
            band(axes[0, column], iterations, values, arm)
            band(axes[1, column], iterations * (64 if arm == "64 paid" else 8), values, arm)
        axes[0, column].set(title=f"{env}, {algo.upper()}", xlabel="iterations")
        axes[1, column].set(xlabel="paid episodes", xscale="log")
        ends = {arm: values[:, -max(1, length // 5) :].mean(1) for arm, values in curves.items()}
        low, high, middle = (ends[arm].mean() for arm in ("8 paid", "64 paid", "kq-reward"))
        cells = [f"{end.mean():.0f} ({end.min():.0f} to {end.max():.0f})" for end in ends.values()]
        share = f"{(middle - low) / (high - low):.0%}"
        lines.append(f"| {' | '.join([env, algo.upper(), str(length), *cells, share])} |")
    save(sheet, axes, "paper")
    return "\n".join(lines)
