"""The stock MuJoCo tasks at full length, against CleanRL's published PPO returns."""

from functools import partial
from itertools import product

import gymnasium as gym

from benchmarks import ours
from benchmarks.curves import RESULTS, Job, load, smoothed
from benchmarks.tasks import Task

# CleanRL's ppo_continuous_action.py on the v4 tasks, after a million steps.
PUBLISHED = {"Hopper-v5": 2383, "HalfCheetah-v5": 1443, "Walker2d-v5": 2288}
ITERATIONS = 200  # at most 1.6 million steps
CASES = list(product(PUBLISHED, [False, True]))


def jobs() -> list[Job]:
    return [
        Job(
            RESULTS / "full-length" / f"{env}{'-score' * one_score}.csv",
            partial(
                ours.train,
                Task(partial(gym.make, env), one_score=one_score),
                budget=100 if one_score else 20,
                iterations=ITERATIONS,
                until=PUBLISHED[env],
            ),
        )
        for env, one_score in CASES
    ]


def report() -> str:
    lines = ["| Task | Rewards | CleanRL | Reached | Paid | Steps |", "|---" * 6 + "|"]
    for (env, one_score), job in zip(CASES, jobs(), strict=True):
        curve = load(job.path)
        kind, reached = "one score" if one_score else "per step", smoothed(curve["true_return"])[-1]
        spent = f"{curve['paid'][-1]:.0f} | {curve['env_steps'][-1]:,.0f}"
        lines.append(f"| {env} | {kind} | {PUBLISHED[env]:,} | {reached:,.0f} | {spent} |")
    return "\n".join(lines)
