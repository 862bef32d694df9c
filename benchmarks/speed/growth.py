"""What ten times the batch, the ledger or the iterations cost."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed.interfaces import fill_ledger, on_ledger
from benchmarks.speed.timing import ONE_CORE, Timing, probe
from benchmarks.tables import table


def _run(**settings: int) -> Timing:
    return probe("pgkq_train", ONE_CORE, env="Reacher-v5", actors=0, budget=20, **settings)


def _on_ledger(size: int) -> Timing:
    with tempfile.TemporaryDirectory() as parent:
        fill_ledger(Path(parent, "old"), size)
        return on_ledger(Path(parent, "new"), Path(parent, "old"))


def report() -> str:
    pairs = {
        "Batch, 64 to 640": [_run(episodes=size, iterations=10) for size in (64, 640)],
        "Ledger, 500 to 5,000": [_on_ledger(size) for size in (500, 5000)],
        "Iterations, 50 to 500": [_run(episodes=16, iterations=count) for count in (50, 500)],
    }
    rows = []
    for name, pair in pairs.items():
        small, large = (timing.marks[-1]["seconds"] for timing in pair)  # without start-up
        memory = " to ".join(f"{timing.megabytes:,.0f}" for timing in pair)
        rows.append([name, f"{small:.1f} to {large:.1f}", f"{large / small:.1f}x", memory])
    used = np.array([mark["megabytes"] for mark in pair[1].marks]).reshape(5, -1).mean(axis=1)
    lines = table(["Ten times the", "Seconds", "Ratio", "Peak, MB"], rows)
    hundreds = ", ".join(f"{megabytes:.0f}" for megabytes in used)
    return f"{lines}\n\nMemory in each 100 of those iterations: {hundreds} MB."
