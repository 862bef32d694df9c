"""What selection and fitting cost, as the batch and the ledger grow."""

import resource
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from benchmarks import ours
from benchmarks.tasks import Task, cheetah
from pgkq_actors.policy import weights_of
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_learner.checkpoint import Progress
from pgkq_protos.settings import RolloutSettings
from pgkq_selector.bayes.acquisition import GradientError, gradient_map
from pgkq_selector.bayes.model import RewardModel
from pgkq_selector.method import Trace


def share_of_iteration(one_score: bool, iterations: int = 16) -> float:
    """Return selection's part of a HalfCheetah run with N = 64 and T = 1,000."""
    log: list[Progress] = []
    settings = {"episodes": 64, "iterations": iterations, "budget": 100 if one_score else 20}
    ours.train(Task(cheetah, one_score=one_score), log=log, **settings)
    stages = [progress.stage_seconds for progress in log]
    return sum(stage["selection"] for stage in stages) / sum(sum(s.values()) for s in stages)


def selector_seconds(
    pool: list[Trace], size: int, ledger: int, one_score: bool
) -> tuple[float, float]:
    """Return the CPU seconds of a refit on the whole ledger, and of choosing and crediting."""
    rng = np.random.default_rng(0)

    def load(name: str) -> Trace:
        return replace(pool[int(name) % len(pool)], id=name)

    rewards = {str(i): load(str(i)).states[1:, 8].astype(float) for i in range(ledger)}
    observed = {name: r.sum(keepdims=True) if one_score else r for name, r in rewards.items()}
    batch = [load(str(i)) for i in range(size)]
    sketches = [rng.standard_normal((len(trace), 64), np.float32) for trace in batch]
    model, began = RewardModel(load), time.process_time()
    model.learn(observed, one_score, batch, rng)
    fitted = time.process_time()
    model.keep(batch)
    gradient, probes = gradient_map(model, batch, sketches)
    GradientError(model.whiten(gradient), probes).gains()
    model.credit(batch)
    return fitted - began, time.process_time() - fitted


def report() -> str:
    torch.set_num_threads(1)
    with closing(LocalSampler(RolloutSettings(env="HalfCheetah-v5"))) as sampler:
        rollouts = sampler.sample(weights_of(sampler.policy), Batch("cost", 0, 1, 16))
    pool = [
        Trace("", r.episode.observations.astype("f4"), r.episode.actions, False) for r in rollouts
    ]
    lines = ["| Rewards | N | Ledger | Refit, s | Choose and credit, s |", "|---" * 5 + "|"]
    for one_score, kind in enumerate(["per step", "one score"]):
        for size, ledger in (64, 500), (640, 5000):
            refit, choose = selector_seconds(pool, size, ledger, bool(one_score))
            lines.append(f"| {kind} | {size} | {ledger:,} | {refit:.1f} | {choose:.2f} |")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    shares = [f"{share_of_iteration(one_score):.0%}" for one_score in (False, True)]
    lines += [
        "",
        f"Peak memory: {peak:.1f} GB.",
        f"Share of a run: {shares[0]} per step, {shares[1]} one score.",
    ]
    return "\n".join(lines)
