"""What scrambled Sobol noise does for the error of a policy's estimated value, and for VPG."""

from contextlib import closing
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np

from benchmarks import ours
from benchmarks.curves import RESULTS, load_or_run
from benchmarks.linear import Brownian, Lqr
from benchmarks.tables import table
from benchmarks.tasks import Task, reacher
from pgkq_actors.policy import weights_of
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_learner.learner import DIVERGED
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import RolloutSettings

SCRAMBLES = 20
POWERS = {"Brownian": range(4, 13), "LQR": range(4, 13), "Reacher": range(4, 9)}
POWERS["HalfCheetah"] = POWERS["Reacher"]
TASKS = {
    "Brownian": Brownian,
    "LQR": Lqr,
    "Reacher": reacher,
    "HalfCheetah": partial(gym.make, "HalfCheetah-v5", max_episode_steps=100),
}


def returns(name: str, size: int, scrambles: int, sampling: str = "rqmc") -> np.ndarray:
    """Return [scrambles, size] true returns of an untrained policy."""
    oracle = ours.Oracle(Task(TASKS[name]))
    with closing(LocalSampler(RolloutSettings(env=ours.ENV, sampling=sampling))) as sampler:
        weights = weights_of(sampler.policy)
        weights["network.last"] *= 0
        for scramble in range(scrambles):
            sampler.sample(weights, Batch("rqmc", size, scramble, size))
    return np.reshape([sum(rewards) for rewards in oracle.unread], (scrambles, size))


def gain(name: str, size: int, scrambles: int = SCRAMBLES) -> float:
    """Return plain Monte Carlo's mean squared error, variance / N, over that of RQMC."""
    found = returns(name, size, scrambles)
    means, exact = found.mean(axis=1), getattr(TASKS[name], "value", None)
    error = np.mean((means - exact()) ** 2) if exact else means.var(ddof=1)
    return float(found.var(ddof=1) / size / error)


def evaluation_report() -> str:
    rows = [
        [name, *(f"{gain(name, 2**p):.3g}" if p in powers else "" for p in POWERS["LQR"])]
        for name, powers in POWERS.items()
    ]
    return table(["N", *(f"{2**p:,}" for p in POWERS["LQR"])], rows)


ITERATIONS, EPISODES, RATES = 60, 16, (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0)


def _curve(sampling: str, baseline: str, optimiser: str, rate: float, seed: int) -> np.ndarray:
    def run() -> list:
        return ours.train(
            Task(Lqr),
            policy="benchmarks.linear:LinearPolicy",
            method="all",
            algo="vpg",
            episodes=EPISODES,
            iterations=ITERATIONS,
            sampling=sampling,
            baseline=baseline,
            optimiser=optimiser,
            learning_rate=rate,
            seed=seed,
        )

    path = RESULTS / "lqr" / f"{sampling}-{baseline}-{optimiser}-{rate}.{seed}.csv"
    try:
        return -load_or_run(path, run)["true_return"]
    except PgkqError as error:
        if not any(words in str(error) for words in ("NaN or infinity", DIVERGED)):
            raise
        return np.full(ITERATIONS, np.inf)  # the step size made it diverge


def _costs(sampling: str, baseline: str, optimiser: str, seeds: range) -> tuple[float, np.ndarray]:
    """Raise the step size for as long as that lowers the first seed's mean cost."""
    curve = partial(_curve, sampling, baseline, optimiser)
    rate, *larger = RATES[0 if optimiser == "nesterov" else 2 :]
    while larger and curve(larger[0], seeds[0]).mean() < curve(rate, seeds[0]).mean():
        rate, *larger = larger
    return rate, np.array([curve(rate, seed) for seed in seeds])


def learning_report(seeds: range) -> str:
    from benchmarks.plots import band, figure, save

    sheet, axes = figure(1, 3)
    rows = []
    for axis, optimiser in zip(axes.flat, ["sgd", "nesterov", "adam"], strict=True):
        cells = []
        for baseline, sampling in product(["none", "value"], ["random", "rqmc"]):
            rate, costs = _costs(sampling, baseline, optimiser, seeds)
            label = f"{sampling}, baseline {baseline}"
            band(axis, np.arange(1, ITERATIONS + 1), costs, label)
            cells.append(f"{costs.mean():.1f}, {costs[:, -10:].mean():.1f} ({rate:g})")
        axis.set(title=optimiser, xlabel="iterations", ylim=(0, 1.1 * -Lqr.value()))
        rows.append([optimiser, *cells])
    save(sheet, axes, "lqr", "cost")
    return table(["Optimiser", "Plain", "RQMC", "Value baseline", "Both"], rows)
