"""`pgkq compare`: pgkq against random choice and plain PPO, on the user's own problem."""

import math
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pgkq.api import resume, train
from pgkq.config import gather
from pgkq.evaluation import evaluate
from pgkq.folder import MANIFEST, new_folder
from pgkq.reporting import report
from pgkq.results import Results, describe_estimate
from pgkq_evaluator.backends import RewardFunction
from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Estimate
from pgkq_protos.settings import NOT_FOR_COMPARING, ComparisonSettings, RewardSettings
from pgkq_selector.purse import evaluation_share

ARMS = ("pgkq", "random-choice", "plain")


def compare(
    env: str | None = None,
    reward: RewardFunction | str | None = None,
    *,
    confirm: Callable[[], object] | None = None,
    **options: Any,
) -> dict[str, list[Estimate]]:
    """Train three ways on equal budgets, and return each way's final estimate for each seed.

    `confirm` is called once the cost has been stated. Repeating a call with the same `out` goes
    on where it stopped.
    """
    values, functions = gather({"env": env, "reward": reward, **options})
    settings = ComparisonSettings.parse(values)
    if fixed := sorted(values.keys() & set(NOT_FOR_COMPARING)):
        raise PgkqError(f"{fixed[0]}: a comparison decides this itself")
    held_back, seeds = evaluation_share(settings.max_paid), settings.seeds
    if held_back < 2:
        raise PgkqError("budget: a comparison needs 20 or more, as a tenth pays for evaluation")
    folder = settings.out or new_folder(settings)
    runs = len(ARMS) * seeds
    print(
        f"This pays for at most {runs * settings.max_paid:,} episodes: {runs} runs of "
        f"{settings.max_paid}, each with {held_back} for its final evaluation. Folder: {folder}",
        flush=True,
    )
    if confirm:
        confirm()

    shared = {name: value for name, value in (values | functions).items() if name != "seeds"}
    found: dict[str, list[Estimate]] = {arm: [] for arm in ARMS}
    folders = []
    for seed in range(settings.seed, settings.seed + seeds):
        for arm in ARMS:
            folders.append(folder / f"{arm}-{seed}")
            own = _arm(arm, settings.max_paid, held_back) | {"seed": seed, "out": folders[-1]}
            found[arm].append(_measured(shared | own, held_back))
    for arm, estimates in found.items():
        print(f"{arm:<14} {_summary(estimates)}")
    print(f"The curves: {os.fspath(report(*folders, out=folder / 'report.html'))}")
    return found


def _arm(arm: str, budget: int, held_back: int) -> dict[str, Any]:
    if arm != "plain":
        return {"select": "quadrature" if arm == "pgkq" else "random"}
    # On so few episodes, plain PPO does best with small batches and so with many updates.
    size = max(2, round(math.sqrt(budget) / 2.5))
    unset = dict.fromkeys(["iterations", "paid_per_batch", "features", "lag"])
    return unset | {"method": "all", "budget": budget - held_back, "episodes": size}


def _measured(options: dict[str, Any], held_back: int) -> Estimate:
    folder: Path = options["out"]
    run = resume(folder, **options) if (folder / MANIFEST).exists() else train(**options)
    if run.evaluation:
        return run.evaluation
    earlier = list(Results.load(folder).evaluations.values())
    if earlier and earlier[-1].iteration == run.iterations:
        return earlier[-1]
    names = [*RewardSettings.model_fields, "known_reward", "key", "quiet"]
    return evaluate(folder, episodes=held_back, **{n: options.get(n) for n in names})


def _summary(estimates: list[Estimate]) -> str:
    means = [estimate.mean for estimate in estimates if estimate.mean is not None]
    if len(estimates) == 1 or not means:
        return describe_estimate(estimates[0])
    each = ", ".join(f"{mean:.4g}" for mean in means)
    return f"{statistics.mean(means):.4g}, the mean of {len(means)} seeds: {each}"
