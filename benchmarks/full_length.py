"""The stock MuJoCo tasks at full length, against CleanRL's published PPO returns."""

from functools import partial
from itertools import product

import gymnasium as gym

from benchmarks import ours
from benchmarks.curves import RESULTS, Job, final_return, load
from benchmarks.summary import crossing
from benchmarks.tasks import Task

# CleanRL's ppo_continuous_action.py on the v4 tasks, after a million steps.
PUBLISHED = {"Hopper-v5": 2383, "HalfCheetah-v5": 1443, "Walker2d-v5": 2288}
ITERATIONS = {"Hopper-v5": 160, "HalfCheetah-v5": 50, "Walker2d-v5": 200}
CASES = list(product(PUBLISHED, [False, True]))


def jobs() -> list[Job]:
    return [
        Job(
            RESULTS / "full-length" / f"{env}{'-score' * one_score}.csv",
            partial(
                ours.train,
                Task(partial(gym.make, env), one_score=one_score),
                budget=100 if one_score else 20,
                iterations=ITERATIONS[env],
            ),
        )
        for env, one_score in CASES
    ]


def report() -> str:
    lines = ["| Task | Rewards | CleanRL | Paid to reach it | Steps | Final return | Paid in all |"]
    lines.append("|---" * 7 + "|")
    for (env, one_score), job in zip(CASES, jobs(), strict=True):
        curve = load(job.path)
        point = crossing(curve, PUBLISHED[env])
        reached = (
            "missed | missed"
            if point is None
            else f"{point['paid']:.0f} | {point['env_steps']:,.0f}"
        )
        kind, end = (
            "one score" if one_score else "per step",
            f"{final_return(curve):,.0f} | {curve['paid'][-1]:.0f}",
        )
        lines.append(f"| {env} | {kind} | {PUBLISHED[env]:,} | {reached} | {end} |")
    return "\n".join(lines)
