"""The report's charts, as SVG. No text of the user's goes into them."""

import io
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pgkq.results import Results
from pgkq_learner.checkpoint import Progress
from pgkq_protos.episode import place_of
from pgkq_protos.selection import Estimate
from pgkq_selector.estimate import FEWEST_FOR_INTERVAL, estimate
from pgkq_selector.ledger import Record

MOST_VECTOR_DOTS = 1500  # more are drawn as one picture, to keep the page small
MOST_POOLS = 25
PURPOSES = {"chosen": ("o", "chosen"), "random": ("^", "drawn at random")}


def colour(index: int) -> str:
    return matplotlib.colors.to_hex(f"C{index % 10}")


def returns(runs: list[Results]) -> str:
    sheet, axes = _sheet()
    for axis, name, label in zip(
        axes, ("paid", "seconds"), ("paid episodes", "seconds"), strict=True
    ):
        for index, run in enumerate(runs):
            _returns(axis, run, attrgetter(name), colour(index))
        axis.set(xlabel=label, ylabel="return")
        axis.set_xlim(left=0)
    styles: dict[str, dict[str, Any]] = {
        "predicted": {"linestyle": "--"},
        "one paid episode, drawn at random": {"marker": ".", "linestyle": "", "alpha": 0.5},
        "measured on those, 95%": {"marker": "o", "linestyle": ""},
        "frozen policy, 95%": {"marker": "D", "linestyle": ""},
    }
    handles = [Line2D([], [], color="#444", label=name, **style) for name, style in styles.items()]
    sheet.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return _svg(sheet)


def _returns(axis: Axes, run: Results, x_of: Callable[[Progress], float], shade: str) -> None:
    lines, wild = {line.iteration: line for line in run.progress}, run.wild_ids()
    predicted = [line.predicted_return for line in run.progress]
    axis.plot(list(map(x_of, run.progress)), np.array(predicted, float), "--", color=shade)
    drawn = [
        record
        for record in run.records
        if record.purpose == "random" and record.score is not None
        if record.iteration in lines and record.id not in wild
    ]
    places = {record.id: x_of(lines[record.iteration]) for record in drawn}
    _dots(axis, list(places.values()), [r.total for r in drawn], color=shade, s=12, alpha=0.4)
    for pool in _pools(drawn):
        x = float(np.mean([places[record.id] for record in pool]))
        _with_interval(axis, x, estimate(np.array([r.total for r in pool])), "o", shade)
    frozen: list[tuple[int, Estimate]] = [
        *((line.iteration, line.evaluation) for line in run.progress if line.evaluation),
        *((found.iteration, found) for found in run.evaluations.values() if found.is_same_task),
    ]
    for iteration, found in frozen:
        if iteration in lines:
            _with_interval(axis, x_of(lines[iteration]), found, "D", shade)


def _pools(drawn: list[Record]) -> list[list[Record]]:
    """Join the draws of neighbouring iterations, until there are enough for an interval."""
    size, pools = max(FEWEST_FOR_INTERVAL, len(drawn) // MOST_POOLS), [list[Record]()]
    for _, records in groupby(drawn, attrgetter("iteration")):
        pools[-1] += records
        if len(pools[-1]) >= size:
            pools.append([])
    return [pool for pool in pools if len(pool) >= FEWEST_FOR_INTERVAL]


def _with_interval(axis: Axes, x: float, found: Estimate, marker: str, shade: str) -> None:
    if found.interval:
        axis.vlines(x, *found.interval, color=shade, linewidth=1.5)
    if found.mean is not None:
        axis.plot(x, found.mean, marker, color=shade, markeredgecolor="white", markersize=7)


def purchases(run: Results, shade: str) -> str:
    """Show which episodes of each batch were bought, and how well their scores were foreseen."""
    sheet, (batches, checks) = _sheet()
    rated = {line.iteration: line.batch_returns for line in run.progress if line.batch_returns}
    sizes = np.diff([0, *(line.episodes for line in run.progress)])
    heights = rated or {
        line.iteration: list(range(n)) for line, n in zip(run.progress, sizes, strict=True)
    }
    xs = np.repeat(list(heights), list(map(len, heights.values())))
    _dots(
        batches,
        xs,
        [y for ys in heights.values() for y in ys],
        color="#ccc",
        s=5,
        label="not bought",
    )
    wild = run.wild_ids()
    for purpose, (marker, label) in PURPOSES.items():
        bought = [r for r in run.records if r.purpose == purpose and r.iteration in heights]
        style = {"marker": marker, "s": 22, "color": shade if purpose == "chosen" else "#222"}
        ys = [heights[record.iteration][place_of(record.id)[1]] for record in bought]
        _dots(batches, [record.iteration for record in bought], ys, label=label, **style)
        pairs = [
            (record.predicted, record.score)
            for record in bought
            if None not in (record.predicted, record.score) and record.id not in wild
        ]
        _dots(checks, *np.reshape(np.array(pairs, float), (-1, 2)).T, **style)
    batches.set(title="What was bought from each batch", xlabel="iteration")
    batches.set_ylabel("predicted return" if rated else "place in the batch")
    checks.set(title="Predictions against what was then paid")
    if any(record.predicted is not None for record in run.records):
        ends = [*checks.get_xlim(), *checks.get_ylim()]
        checks.plot(*[[min(ends), max(ends)]] * 2, color="#999", linewidth=1, zorder=0)
        checks.set(xlabel="predicted score", ylabel="paid score")
    else:
        checks.text(0.5, 0.5, "This run made none.", ha="center", transform=checks.transAxes)
        checks.set_axis_off()
    sheet.legend(loc="outside lower center", ncols=3, frameon=False)
    return _svg(sheet)


def _dots(axis: Axes, xs: Any, ys: Any, **style: Any) -> None:
    axis.scatter(xs, ys, linewidths=0, rasterized=len(xs) > MOST_VECTOR_DOTS, **style)


def _sheet() -> tuple[Figure, Any]:
    sheet = Figure(figsize=(10.5, 3.9), layout="constrained")
    axes = sheet.subplots(1, 2)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return sheet, axes


def _svg(sheet: Figure) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        sheet.savefig(text := io.StringIO(), format="svg", dpi=150, metadata=blank)
    return text.getvalue()[text.getvalue().index("<svg") :]
