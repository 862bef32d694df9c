"""`pgkq report`: one HTML page for one run or several. It has no scripts and loads nothing."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from pgkq.folder import MANIFEST
from pgkq.reporting import charts
from pgkq.results import Results, describe_estimate, design_of
from pgkq_protos.errors import PgkqError
from pgkq_protos.storage import replace_file

BEST, REASONS, LONGEST_TEXT = 10, 10, 300


def report(*dirs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write the page to `out`: by default report.html, in the run's folder if there is one run."""
    if not dirs:
        raise PgkqError("name at least one run folder")
    runs = [Results.load(run) for folder in dirs for run in _runs_in(Path(folder))]
    names = [run.folder.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run.folder) for run in runs]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["figure"] = _figure
    page = templates.get_template("page.html").render(
        runs=[_section(run, names[i], charts.colour(i)) for i, run in enumerate(runs)],
        returns=charts.returns(runs),
    )
    path = Path(out or (runs[0].folder if len(runs) == 1 else Path()) / "report.html")
    replace_file(path, page.encode(errors="replace"))
    return path


def _runs_in(folder: Path) -> list[Path]:
    """A comparison's or a sweep's folder stands for the runs in it."""
    inner = [] if (folder / MANIFEST).exists() else sorted(folder.glob(f"*/{MANIFEST}"))
    return [manifest.parent for manifest in inner] or [folder]


def _section(run: Results, name: str, colour: str) -> dict[str, Any]:
    last = run.progress[-1] if run.progress else None
    finals = [describe_estimate(last.evaluation)] if last and last.evaluation else []
    finals += [
        f"{describe_estimate(found, found.explore)}, after iteration {found.iteration}"
        + ", on another task" * (not found.is_same_task)
        for found in run.evaluations.values()
    ]
    bought = [record for record in run.records if record.is_bought and record.attempts]
    failures = Counter(r.reason[:LONGEST_TEXT] for r in bought if r.is_settled and r.score is None)
    best, wild = [(record, e, design_of(e)) for record, e in run.best(BEST)], run.wild_ids()
    stages = Counter[str]()
    for line in run.progress:
        stages.update(line.stage_seconds)
    other = max((last.seconds if last else 0) - sum(stages.values()), 0)
    return {
        "name": name,
        "colour": colour,
        "settings": run.settings,
        "last": last,
        "paid": len(bought),
        "finals": finals,
        "chart": charts.purchases(run, colour),
        "stages": {**stages, "saving and evaluation": other},
        "failed": failures.total(),
        "failures": failures.most_common(REASONS),
        "best": best,
        "wild": wild,
        "columns": list(dict.fromkeys(k for *_, d in best for k, v in d.items() if v is not None)),
    }


def _figure(value: Any) -> str:
    if isinstance(value, list):
        value = f"[{', '.join(map(_figure, value[:LONGEST_TEXT]))}]"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    text = "" if value is None else f"{value:,}" if type(value) is int else str(value)
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"
