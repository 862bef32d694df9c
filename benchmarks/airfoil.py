"""The XFOIL example against plain PPO, random search and CMA-ES, at equal calls."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import pgkq
from benchmarks.curves import RESULTS
from examples.airfoil import airfoil
from pgkq.results import Results

CALLS = 200
ROOT = Path(__file__).parents[1]
WIDTH = 2 * airfoil.TERMS
Search = Callable[[int], np.ndarray]  # gives a row a call: lift over drag or NaN, then the design


def _call(design: np.ndarray) -> list[float]:
    with suppress(pgkq.Unscorable):
        return [airfoil.lift_over_drag(design), *design]
    return [np.nan, *design]


def random_search(seed: int, spread: float) -> np.ndarray:
    designs = np.random.default_rng(seed).uniform(-spread, spread, (CALLS, WIDTH))
    return np.array(list(map(_call, designs)))


def cma_es(seed: int, sigma: float, popsize: int) -> np.ndarray:
    import cma

    options = {"seed": seed + 1, "bounds": [-1, 1], "popsize": popsize, "verbose": -9}
    search, calls = cma.CMAEvolutionStrategy(np.zeros(WIDTH), sigma, options), []
    while len(calls) < CALLS:
        calls += map(_call, designs := search.ask())
        # Only ranks count, and a failure ranks last.
        search.tell(designs, [-np.nan_to_num(call[0], nan=-1e3) for call in calls[-popsize:]])
    return np.array(calls[:CALLS])


def trained(seed: int, **settings: object) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        config = ROOT / "examples/airfoil/run.toml"
        pgkq.train(config=config, workdir=ROOT, out=folder, seed=seed, quiet=True, **settings)
        results = Results.load(Path(folder))
        bought = [record for record in results.records if record.is_bought]
        calls = Results.with_episodes(results.folder, bought)
        return np.array([[record.score, *episode.actions[0]] for record, episode in calls], float)


# Each rival gets the best of its settings on the first seed.
METHODS: dict[str, dict[str, Search]] = {
    "pgkq": {"pgkq": trained},
    "plain PPO": {
        f"ppo-{size}-{rate}": partial(trained, method="all", episodes=size, learning_rate=rate)
        for size, rate in [(5, 0.003), (10, 0.003), (10, 0.01)]
    },
    "random search": {f"random-{s}": partial(random_search, spread=s) for s in (0.6, 1)},
    "CMA-ES": {
        f"cma-{sigma}-{size}": partial(cma_es, sigma=sigma, popsize=size)
        for sigma, size in [(0.25, 10), (0.5, 10), (0.25, 6), (0.5, 6)]
    },
}


def calls_of(label: str, search: Search, seed: int) -> np.ndarray:
    path = RESULTS / "airfoil" / f"{label}.{seed}.csv"
    if not path.exists():
        calls = search(seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, calls, "%.5g", ",", header="lift over drag, then the design")
    return np.loadtxt(path, delimiter=",")


def best_so_far(calls: np.ndarray) -> np.ndarray:
    best = np.maximum.accumulate(np.nan_to_num(calls[:, 0]))
    return np.pad(best, (0, CALLS - len(best)), "edge")


def runs_of(method: str, seeds: range) -> tuple[str, list[np.ndarray]]:
    searches = METHODS[method]
    label = max(searches, key=lambda s: best_so_far(calls_of(s, searches[s], seeds[0]))[-1])
    return label, [calls_of(label, searches[label], seed) for seed in seeds]


def report(seeds: range) -> str:
    from benchmarks.plots import band, figure, save

    found = {method: runs_of(method, seeds) for method in METHODS}
    curves = {method: np.array(list(map(best_so_far, runs))) for method, (_, runs) in found.items()}
    target = max(curve[:, -1].mean() for method, curve in curves.items() if method != "pgkq")
    sheet, axes = figure(1, 2, width=5)
    lines = [
        f"| Method | Best L/D in {CALLS // 2} calls | In {CALLS} | Calls to a mean of {target:.1f} "
        "| Failed | Settings |",
        "|---" * 6 + "|",
    ]
    for method, (label, runs) in found.items():
        curve = curves[method]
        band(axes[0, 0], np.arange(1, CALLS + 1), curve, method)
        ends = [curve[:, n - 1] for n in (CALLS // 2, CALLS)]
        cells = [f"{end.mean():.1f} ({end.min():.0f} to {end.max():.0f})" for end in ends]
        reached = np.flatnonzero(curve.mean(axis=0) >= target)
        cells += [f"{reached[0] + 1}" if len(reached) else f">{CALLS}"]
        cells += [f"{np.isnan(np.concatenate(runs)[:, 0]).mean():.0%}", label]
        lines.append(f"| {method} | {' | '.join(cells)} |")
    calls = np.concatenate(found["pgkq"][1])
    best = calls[np.nanargmax(calls[:, 0])]
    axes[0, 0].set(xlabel="XFOIL calls")
    axes[0, 1].plot(*airfoil.outline(np.zeros(WIDTH)).T, color="grey", linestyle=":")
    axes[0, 1].fill(*airfoil.outline(best[1:]).T, alpha=0.6)
    axes[0, 1].set(aspect="equal", ylim=(-0.25, 0.3))
    axes[0, 1].set_title(f"pgkq's best, L/D {best[0]:.0f}, and the start (dotted)", fontsize=10)
    save(sheet, axes, "airfoil", "best lift over drag")
    return "\n".join(lines)
