"""Turns the suite's curves into paid episodes to reach a target, and those into ratios."""

import math
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

import numpy as np

from benchmarks import sb3, suite
from benchmarks.curves import final_return, smoothed
from benchmarks.suite import Curves
from benchmarks.tables import table
from benchmarks.tasks import SUITE

RIVALS = ["Stable-Baselines3", "all", "kq-reward", "reward network", "random choice"]
HEADLINE = {"Gait, one reward a step": "gait", "Gait, one score an episode": "gait-score"}


def crossing(curve: np.ndarray, target: float) -> np.void | None:
    reached = np.flatnonzero(smoothed(curve["true_return"]) >= target)
    return curve[reached[0]] if len(reached) else None


@dataclass(frozen=True)
class Result:
    """One method on one task. A run that never reached the target counts with all that it spent."""

    curves: Curves
    target: float

    def __post_init__(self) -> None:
        assert len(self.curves) % 2, "the median run needs an odd number of seeds"

    @property
    def runs(self) -> list[tuple[bool, np.void]]:
        """Return whether each run missed, and where it stood, from the best to the worst."""
        ends = [(crossing(curve, self.target), curve[-1]) for curve in self.curves]
        runs = [(point is None, last if point is None else point) for point, last in ends]
        return sorted(runs, key=lambda run: (run[0], run[1]["paid"]))

    @property
    def missed(self) -> bool:
        return self.runs[len(self.curves) // 2][0]

    @property
    def median(self) -> np.void:
        return self.runs[len(self.curves) // 2][1]

    @property
    def final(self) -> float:
        return float(np.mean(list(map(final_return, self.curves))))

    def __str__(self) -> str:
        counts = [f"{'>' * missed}{point['paid']:,.0f}" for missed, point in self.runs]
        counts[len(counts) // 2] = f"**{counts[len(counts) // 2]}**"
        return " / ".join(counts)


def measure(name: str, seeds: range) -> dict[str, Result]:
    """Run whatever has no curve yet, and return every method's result."""
    curves = {
        "bayes": suite.bayes(name, seeds),
        "Stable-Baselines3": sb3.best_curves(name, seeds)[1],
        "all": suite.pay_all(name, seeds),
        **({} if SUITE[name].one_score else {"kq-reward": suite.kq_reward(name, seeds)}),
        "random choice": suite.bayes(name, seeds, "random"),
    }
    initial = np.mean([curve["true_return"][0] for curve in curves["bayes"]])

    def target() -> float:
        best = max(Result(runs, 0).final for method, runs in curves.items() if method != "bayes")
        return float(initial + 0.9 * (best - initial))

    reaches = partial(lambda goal, curve: crossing(curve, goal) is not None, target())
    curves["reward network"] = suite.network(name, seeds, reaches)
    return {method: Result(runs, target()) for method, runs in curves.items()}


def _ratios(results: dict[str, dict[str, Result]], rival: str, names: list[str]) -> list[object]:
    """A task that `bayes` missed has no ratio, and is named. A rival's miss gives a lower bound."""
    names = [name for name in names if rival in results[name]]
    missed = [name for name in names if results[name]["bayes"].missed]
    ratios = {
        name: results[name][rival].median["paid"] / results[name]["bayes"].median["paid"]
        for name in names
        if name not in missed
    }
    bounds = sum(results[name][rival].missed for name in ratios)
    worst = min(ratios, key=ratios.__getitem__)
    mean = f"{'>' * bool(bounds)}{geometric_mean(ratios.values()):.3g}x"
    return [
        mean,
        f"{ratios[worst]:.3g}x ({worst})",
        f"{bounds} of {len(ratios)}",
        ", ".join(missed) or "none",
    ]


def _break_even(ours: Result, theirs: Result) -> str:
    """The seconds that one score must cost before the saved scores repay the extra computing."""
    extra = ours.median["cpu_seconds"] - theirs.median["cpu_seconds"]
    saved = theirs.median["paid"] - ours.median["paid"]
    return "missed" if ours.missed else f"{max(extra, 0) / saved:.2g}"


def _time_saved(ours: Result, theirs: Result) -> str:
    """How many times less time it takes, if a score takes a second on one worker."""
    mine, other = (r.median["cpu_seconds"] + r.median["paid"] for r in (ours, theirs))
    return "missed" if ours.missed else f"{'>' * theirs.missed}{other / mine:.0f}x"


def report(seeds: range) -> str:
    results = {name: measure(name, seeds) for name in SUITE}
    methods = ["bayes", *RIVALS]
    tuned = [name for name, task in SUITE.items() if not task.held_out]
    groups = [
        (
            "Stable-Baselines3, per-step rewards",
            RIVALS[0],
            [n for n in tuned if not SUITE[n].one_score],
        ),
        ("Stable-Baselines3, one score", RIVALS[0], [n for n in tuned if SUITE[n].one_score]),
        *((rival, rival, tuned) for rival in RIVALS[1:]),
    ]
    ratios = [[label, *_ratios(results, rival, names)] for label, rival, names in groups]
    paid, returns, costs = [], [], []
    for name, found in results.items():
        label, ours, theirs = (
            name + " (held out)" * SUITE[name].held_out,
            found["bayes"],
            found[RIVALS[0]],
        )
        paid.append([label, *(found.get(method, "") for method in methods)])
        finals = [f"{found[method].final:.4g}" if method in found else "" for method in methods]
        returns.append([label, f"{ours.target:.4g}", *finals, sb3.best_curves(name, seeds)[0]])
        spent = [
            f"{'>' * result.missed}{result.median[column] / unit:.0f}"
            for column, unit in (("env_steps", 1000), ("cpu_seconds", 1))
            for result in (ours, theirs)
        ]
        costs.append([label, *spent, _break_even(ours, theirs), _time_saved(ours, theirs)])
    _plot(results, methods, 4, "suite")
    _plot({title: results[name] for title, name in HEADLINE.items()}, methods[:2], 2, "headline")
    spending = ["Steps, thousands", "SB3's", "Seconds", "SB3's"]
    tables = [
        table(["Against", "Fewer paid", "Worst task", "Rival missed", "`bayes` missed"], ratios),
        table(["Paid episodes", *methods], paid),
        table(["Final return", "Target", *methods, "Its settings"], returns),
        table(["To the target", *spending, "Break-even, s", "Quicker at 1 s"], costs),
    ]
    return "\n\n".join(tables)


def _plot(
    results: dict[str, dict[str, Result]], methods: list[str], columns: int, file: str
) -> None:
    from benchmarks.plots import band, figure, save

    sheet, axes = figure(math.ceil(len(results) / columns), columns)
    for axis, (name, found) in zip(axes.flat, results.items(), strict=False):
        for colour, method in enumerate(methods):
            if method in found:
                curves = found[method].curves
                paid = np.geomspace(
                    max(1, *(c["paid"][0] for c in curves)), max(c["paid"][-1] for c in curves), 80
                )
                runs = [
                    smoothed(c["true_return"])[np.searchsorted(c["paid"], paid + 1e-6) - 1]
                    for c in curves
                ]
                band(axis, paid, np.array(runs), method, color=f"C{colour}", zorder=10 - colour)
        axis.axhline(found["bayes"].target, color="grey", linestyle=":", linewidth=1)
        axis.set(title=name, xscale="log", xlabel="paid episodes")
    save(sheet, axes, file)
