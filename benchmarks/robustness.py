"""The traps under default settings, and how often the final interval holds the true return."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import pgkq
from benchmarks import ours
from benchmarks.curves import RESULTS, Job, final_return, load
from benchmarks.tasks import SUITE
from benchmarks.traps import traps
from pgkq_selector.estimate import estimate

TRAPS = traps(door_steps=1000)
EVALUATIONS, EPISODES = 200, 10  # the default budget reserves ten episodes


def _trap(name: str, plain: bool) -> list:
    if plain:
        return ours.train(TRAPS[name], method="all", episodes=3, budget=100)
    log: list = []
    points = ours.train(TRAPS[name], log=log, iterations=40)
    told = next((line.paid for line in log if line.notice), None)
    (RESULTS / "traps").mkdir(exist_ok=True)
    _notice_file(name).write_text(f"after {told} paid\n" if log[-1].notice else "no\n")
    return points


def _notice_file(name: str) -> Path:
    return RESULTS / "traps" / f"{name}.notice.txt"


def jobs() -> list[Job]:
    return [
        Job(RESULTS / "traps" / f"{name}{'.all' * plain}.csv", partial(_trap, name, plain))
        for name in TRAPS
        for plain in (False, True)
    ]


def report() -> str:
    lines = [
        "| Trap | At first | `bayes` | Paid | Told of no signal | Plain PPO, 100 paid |",
        "|---" * 6 + "|",
    ]
    paths = [job.path for job in jobs()]
    for name, own, plain in zip(TRAPS, map(load, paths[::2]), map(load, paths[1::2]), strict=True):
        cells = [
            f"{own['true_return'][0]:.3g}",
            f"{final_return(own):.3g}",
            f"{own['paid'][-1]:.0f}",
        ]
        cells += [_notice_file(name).read_text().strip(), f"{final_return(plain):.3g}"]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def coverage(name: str, iterations: int, pool: int = 400) -> float:
    """Freeze a policy, take its episodes as the population, and draw evaluations from that."""
    task = SUITE[name]
    with tempfile.TemporaryDirectory() as folder:
        ours.train(task, out=folder, iterations=iterations)
        act = pgkq.load_policy(folder)
    env, returns = task.make(), np.zeros(pool)
    for seed in range(pool):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            observation, reward, *endings, _ = env.step(act(observation))
            returns[seed], done = returns[seed] + reward, any(endings)
    rng = np.random.default_rng(0)
    scores = rng.choice(returns, (EVALUATIONS, EPISODES)) + task.noise * rng.normal(
        size=(EVALUATIONS, EPISODES)
    )
    intervals = np.array([estimate(sample).interval for sample in scores])
    return float(np.mean((intervals[:, 0] <= returns.mean()) & (returns.mean() <= intervals[:, 1])))


def coverage_report() -> str:
    names = ["park", "gait-noisy", "reacher-score", "hopper-score"]
    rows = [f"| {name} | {coverage(name, iterations=20):.1%} |" for name in names]
    return "\n".join(
        ["| Frozen policy | Intervals that hold the true return |", "|---|---|", *rows]
    )
