"""What `--overlap` costs in paid episodes and in steps, on the suite."""

from statistics import geometric_mean

from benchmarks import suite, summary
from benchmarks.tables import table
from benchmarks.tasks import SUITE


def measure(name: str, seeds: range) -> tuple[summary.Result, summary.Result]:
    plain = summary.measure(name, seeds)["bayes"]
    return plain, summary.Result(suite.bayes(name, seeds, "overlap"), plain.target)


def report(seeds: range) -> str:
    pairs = {name: measure(name, seeds) for name in SUITE}
    reached = [pair for pair in pairs.values() if not any(result.missed for result in pair)]
    ratios = [
        f"{geometric_mean(new.median[column] / old.median[column] for old, new in reached):.2f}x"
        for column in ("paid", "env_steps")
    ]
    missed = [
        ", ".join(name for name, pair in pairs.items() if pair[side].missed) for side in (0, 1)
    ]
    header = ["Tasks that both reach", "Paid", "Steps", "Missed without", "Missed with"]
    return table(header, [[len(reached), *ratios, *missed]])
