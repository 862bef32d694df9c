"""Turns what the user asked for into the plan of a new run, or of a resumed one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgkq.config import TAKE_FUNCTIONS, Functions, gather
from pgkq.folder import SECRET_URL, Manifest, new_folder
from pgkq_learner.checkpoint import CHECKPOINT, Checkpoint, Progress
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import FIXED_FOR_A_RUN, OWN_FUNCTION, Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings
    functions: Functions
    folder: Path
    is_new: bool


def plan_new(options: dict[str, Any]) -> Plan:
    values, functions = gather(options)
    settings = Settings.parse(values)
    return Plan(settings, functions, new_folder(settings).absolute(), is_new=True)


def saved_settings(folder: Path) -> dict[str, Any]:
    saved = Manifest.load(folder).settings
    if not Path(saved["workdir"]).is_dir():
        del saved["workdir"]
    return saved


def check_given_again(settings: Settings, functions: Functions, names: Iterable[str]) -> None:
    """Refuse to go on without the things that a run folder cannot hold."""
    for name in names:
        if getattr(settings, name) == OWN_FUNCTION and name not in functions:
            raise PgkqError(f"this run's {name} is a Python function: pass it again, as {name}=...")
    if settings.reward == SECRET_URL:
        raise PgkqError("this run's reward URL has credentials, so it was not saved: pass --reward")


def plan_resumed(folder: Path, options: dict[str, Any]) -> Plan:
    saved = saved_settings(folder)
    changes, functions = gather(options)
    changes.pop("out", None)  # as in the config file that started the run
    settings, before = Settings.parse(saved | changes), Settings.parse(saved)
    for name in FIXED_FOR_A_RUN:
        if getattr(settings, name) != getattr(before, name):
            raise PgkqError(
                f"{name} cannot change within a run: start a new one with --ledger {folder}"
            )
    check_given_again(settings, functions, TAKE_FUNCTIONS)
    if (folder / CHECKPOINT).exists() and (last := Checkpoint.load(folder).progress):
        settings = _extended(settings, last, has_length="iterations" in changes)
    return Plan(settings, functions, folder.absolute(), is_new=False)


def _extended(settings: Settings, last: Progress, has_length: bool) -> Settings:
    """Give a larger budget the iterations that it needs."""
    if settings.max_paid < last.paid:
        raise PgkqError(f"budget: {last.paid} episodes are already paid for")
    if settings.last_iteration < last.iteration:
        raise PgkqError(f"iterations: {last.iteration} are already done")
    if (
        has_length
        or settings.max_paid <= last.budget
        or settings.last_iteration > last.last_iteration
    ):
        return settings
    if settings.batch_price:
        more = math.ceil((settings.max_paid - last.paid) / settings.batch_price) + settings.lag
        iterations = last.iteration + more
    else:
        iterations = math.ceil(last.last_iteration * settings.max_paid / last.budget)
    return settings.model_copy(update={"iterations": iterations})
