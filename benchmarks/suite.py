"""pgkq and its rivals on each task of the suite."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import ours, reward_network
from benchmarks.curves import RESULTS, Point, final_return, load_or_run
from benchmarks.tasks import SUITE, Task

Curves = list[np.ndarray]
MAX_STEPS = 400_000
VARIANTS = {"": {}, "random": {"select": "random"}, "overlap": {"overlap": True}}
NETWORK_DECAY = 0.1  # the best of 0.1, 3 and 15 on gait-score


def budget_of(task: Task) -> int:
    return 100 if task.one_score else 20


def _train(task: Task, seed: int, **settings: Any) -> list[Point]:
    # A run stops after the iteration that passes the limit, and that may have 8,000 steps.
    most = min(4 * task.sb3_steps - 8_000, MAX_STEPS)
    return ours.train(task, most, seed=seed, iterations=task.iterations, **settings)


def _network(task: Task, seed: int, budget: int) -> list[Point]:
    with reward_network.in_place_of_bayes(NETWORK_DECAY):
        return _train(task, seed, budget=budget)


def _curves(name: str, label: str, run: Callable[..., list[Point]], seeds: range) -> Curves:
    paths = {seed: RESULTS / "suite" / name / f"{label}.{seed}.csv" for seed in seeds}
    return [load_or_run(path, partial(run, SUITE[name], seed)) for seed, path in paths.items()]


def bayes(name: str, seeds: range, variant: str = "") -> Curves:
    run = partial(_train, budget=budget_of(SUITE[name]), **VARIANTS[variant])
    return _curves(name, f"bayes-{variant}".rstrip("-"), run, seeds)


def pay_all(name: str, seeds: range) -> Curves:
    """Given one score, it gets the better credit on the first seed."""
    task = SUITE[name]
    run = partial(_train, method="all", episodes=task.batch)
    runs = {"all": run}
    if task.one_score:
        runs = {"all-last": run, "all-spread": partial(run, credit="spread", gamma=0.99)}
    best = max(
        runs, key=lambda label: final_return(_curves(name, label, runs[label], seeds[:1])[0])
    )
    return _curves(name, best, runs[best], seeds)


def kq_reward(name: str, seeds: range) -> Curves:
    """It pays for an eighth of each batch, as in the paper, with the learner that `bayes` has."""
    size = SUITE[name].batch
    learner = {"gamma": 1, "gae_lambda": 0.9, "discount_steps": False}
    run = partial(
        _train, method="kq-reward", episodes=size, paid_per_batch=round(size / 8), **learner
    )
    return _curves(name, "kq-reward", run, seeds)


def network(name: str, seeds: range, reaches: Callable[[np.ndarray], bool]) -> Curves:
    """It spends at a fixed pace, so it gets the budget that does best on the first seed."""

    def curves(budget: int, seeds: range) -> Curves:
        return _curves(name, f"network-{budget}", partial(_network, budget=budget), seeds)

    budget = budget_of(SUITE[name])
    if not reaches(curves(budget, seeds[:1])[0]):
        return curves(4 * budget, seeds)
    return curves(budget // 2 if reaches(curves(budget // 2, seeds[:1])[0]) else budget, seeds)
