"""Our SAC against Stable-Baselines3's, and what action samples do for its gradient."""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks import ours, sb3, suite
from benchmarks.curves import RESULTS, Job, load
from benchmarks.summary import Result
from benchmarks.tables import table
from benchmarks.tasks import SUITE
from pgkq.folder import Manifest
from pgkq_learner.checkpoint import Checkpoint
from pgkq_learner.sac import SacLearner, Steps, action_normals
from pgkq_protos.selection import Credit
from pgkq_protos.settings import Settings

STEPS, STEPS_A_POINT, BUDGET = 30_000, 400, 20
TASKS = ("pendulum", "reacher")
SAMPLES = (1, 2, 4, 8, 16, 32, 64)


def _train(name: str, seed: int, steps: int = STEPS, **settings: object) -> list:
    options = {"episodes": STEPS_A_POINT // SUITE[name].make().spec.max_episode_steps}
    options |= {"iterations": steps // STEPS_A_POINT, "algo": "sac", "seed": seed}
    return ours.train(SUITE[name], **options, **settings)


def _sb3(name: str, seed: int) -> list:
    return sb3.train_sac(SUITE[name], STEPS, STEPS_A_POINT, seed)


ARMS = {
    "sb3": _sb3,
    "all": partial(_train, method="all"),
    "bayes": partial(_train, steps=STEPS // 2, budget=BUDGET),
}


def _path(name: str, arm: str, seed: int) -> Path:
    return RESULTS / "sac" / name / f"{arm}.{seed}.csv"


def jobs(seeds: range) -> list[Job]:
    return [
        Job(_path(name, arm, seed), partial(ARMS[arm], name, seed))
        for seed, name, arm in product(seeds, TASKS, ARMS)
    ]


def report(seeds: range) -> str:
    labels = {"sb3": "Stable-Baselines3's SAC", "all": "SAC, `all`", "bayes": "SAC, `bayes`"}
    rows = []
    for name in TASKS:
        runs = {labels[arm]: [load(_path(name, arm, seed)) for seed in seeds] for arm in ARMS}
        runs["PPO, `bayes`"] = suite.bayes(name, seeds)
        initial = np.mean([curve["true_return"][0] for curve in runs[labels["sb3"]]])
        target = initial + 0.9 * (np.mean(list(map(_late, runs[labels["sb3"]]))) - initial)
        for label, curves in runs.items():
            result, late = Result(curves, target), list(map(_late, curves))
            steps = f"{'>' * result.missed}{result.median['env_steps']:,.0f}"
            spread = f"{np.mean(late):.4g} ({min(late):.4g} to {max(late):.4g})"
            seconds = np.mean([curve["cpu_seconds"][-1] for curve in curves])
            length = f"{curves[0]['env_steps'][-1]:,.0f}, {seconds:.0f} s"
            rows.append([name, label, spread, result, steps, length])
    header = [
        "Task",
        "Method",
        "Late return",
        "Paid to the target",
        "Steps to it",
        "Whole run",
    ]
    return table(header, rows)


def _late(curve: np.ndarray) -> float:
    """The mean return over the last third of the run's steps."""
    return float(curve["true_return"][curve["env_steps"] > curve["env_steps"][-1] * 2 / 3].mean())


def variance_report(repeats: int = 100) -> str:
    """On Reacher, after 4,000 steps of training, for one minibatch of states."""
    with tempfile.TemporaryDirectory() as folder:
        _train("reacher", 0, 4_000, method="all", out=folder)
        manifest, saved = Manifest.load(Path(folder)), Checkpoint.load(Path(folder))
    learner = SacLearner(manifest.layouts, Settings.parse(manifest.settings))
    learner.restore(saved.learner)
    unpaid = [Credit(c.episode.id, 1, np.zeros(len(c.episode))) for c in learner.replayed(0)]
    steps, rng = learner.steps(unpaid, undiscounted=False), np.random.default_rng(0)

    def gradient(rows: np.ndarray, samples: int, rqmc: bool) -> torch.Tensor:
        normals = action_normals(rng, (samples, len(rows), steps.actions.shape[1]), rqmc)
        loss = learner.policy_loss(Steps(*(column[rows] for column in steps)), normals)[0]
        parts = torch.autograd.grad(loss, list(learner.policy.parameters()))
        return torch.cat([part.flatten() for part in parts])

    def variance(samples: int, rqmc: bool, same_states: bool) -> float:
        picks = rng.integers(len(steps.rows), size=(1 if same_states else repeats, 256))
        gradients = [gradient(picks[i % len(picks)], samples, rqmc) for i in range(repeats)]
        return float(torch.stack(gradients).var(0).sum())

    labels = {
        "Independent": (False, True),
        "RQMC": (True, True),
        "RQMC, and new states each time": (True, False),
    }
    found = {label: [variance(k, *kind) for k in SAMPLES] for label, kind in labels.items()}
    unit = found["Independent"][0]
    rows = [[label, *(f"{v / unit:.2g}" for v in values)] for label, values in found.items()]
    return table(["Actions a state", *map(str, SAMPLES)], rows)
