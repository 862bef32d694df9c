"""Learning curves on disk: one CSV a run. A run whose file exists is never repeated."""

import csv
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESULTS = Path(__file__).parent / "results"
WINDOW = 5  # points that a return is averaged over, when it is held against a target


class Point(NamedTuple):
    """Running totals, and the mean true return of the training episodes since the last point."""

    paid: int
    episodes: int
    env_steps: int
    cpu_seconds: float
    true_return: float


def smoothed(returns: ArrayLike) -> np.ndarray:
    """Return the trailing mean."""
    sums = np.convolve(returns, np.ones(WINDOW))[: 1 - WINDOW]
    return sums / np.minimum(np.arange(1, len(sums) + 1), WINDOW)


def has_reached(points: list[Point], target: float) -> bool:
    return bool(smoothed([point.true_return for point in points])[-1] >= target)


def load(path: Path) -> np.ndarray:
    """Return a record array with Point's fields."""
    return np.genfromtxt(path, delimiter=",", names=True, ndmin=1)


def load_or_run(path: Path, run: Callable[[], list[Point]]) -> np.ndarray:
    if not path.exists():
        points = run()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        with partial.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(Point._fields)
            writer.writerows(
                (*p[:3], f"{p.cpu_seconds:.1f}", f"{p.true_return:.5g}") for p in points
            )
        partial.replace(path)
        print(f"{path}: return {final_return(load(path)):.4g}, paid {points[-1].paid}", flush=True)
    return load(path)


class Job(NamedTuple):
    path: Path
    run: Callable[[], list[Point]]


def run_all(jobs: list[Job], processes: int) -> None:
    todo = [job for job in jobs if not job.path.exists()]
    if todo:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(load_or_run, *zip(*todo, strict=True)))


def final_return(curve: np.ndarray) -> float:
    """Mean true return over the last tenth of the run's steps."""
    return float(curve["true_return"][curve["env_steps"] >= 0.9 * curve["env_steps"][-1]].mean())
