"""The look that the benchmarks' figures share."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

FIGURES = Path(__file__).parents[1] / "docs" / "figures"


def figure(rows: int, columns: int, width: float = 3.6) -> tuple[Figure, Any]:
    sheet = Figure(figsize=(width * columns, 2.7 * rows + 0.4), layout="constrained")
    return sheet, sheet.subplots(rows, columns, squeeze=False)


def band(axis: Any, x: np.ndarray, runs: np.ndarray, label: str, **style: Any) -> None:
    """Draw the mean of runs [seeds, points], and their range."""
    (line,) = axis.plot(x, runs.mean(axis=0), label=label, linewidth=1.5, **style)
    axis.fill_between(
        x, runs.min(axis=0), runs.max(axis=0), color=line.get_color(), alpha=0.15, linewidth=0
    )


def save(sheet: Figure, axes: Any, name: str, measure: str = "true return") -> None:
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_visible(axis.has_data())
    for axis in axes[:, 0]:
        axis.set_ylabel(measure)
    handles, labels = axes[0, 0].get_legend_handles_labels()
    sheet.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    FIGURES.mkdir(exist_ok=True)
    sheet.savefig(FIGURES / f"{name}.png", dpi=90)
