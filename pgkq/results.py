"""Reads what a run has left in its folder, and puts estimates into words."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from pgkq.folder import Manifest
from pgkq_learner.checkpoint import PROGRESS, Progress
from pgkq_protos.codec import decode_episode
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Estimate
from pgkq_selector.estimate import wildness
from pgkq_selector.ledger import LEDGER, Ledger, Record

EVALUATIONS, RESULT = "evaluations", "result.json"
SHORT_DESIGN = 64  # numbers; longer action sequences are no use in a table


class Evaluation(Estimate, frozen=True):
    """What `pgkq evaluate` found."""

    iteration: int  # of the policy
    explore: bool
    scrambles: int
    paid: int
    is_same_task: bool  # as the run trained on


def describe_estimate(result: Estimate, explore: bool = False) -> str:
    total = result.scored + result.failed + result.wild
    basis = f"{total} fresh episode{'s' * (total > 1)}, "
    basis += f"{'sampled' if explore else 'most likely'} actions, {result.failed} failed"
    basis += f" ({result.failure_rate:.0%})" * bool(result.failed)
    basis += f", {result.wild} wild and left out" * bool(result.wild)
    if result.mean is None:
        return f"unknown ({basis})"
    interval = "too few for an interval"
    if result.interval:
        interval = f"95% interval {result.interval[0]:.4g} to {result.interval[1]:.4g}"
    return f"{result.mean:.4g}, {interval} ({basis})"


def records_of(folder: Path) -> list[Record]:
    if not (folder / LEDGER).exists():
        return []
    with closing(Ledger(folder / LEDGER)) as ledger:
        return ledger.records()


@dataclass(frozen=True)
class Results:
    folder: Path
    settings: dict[str, Any]
    progress: list[Progress]
    records: list[Record]  # the run's own
    evaluations: dict[Path, Evaluation]
    ledgers: dict[Path, list[Record]]  # the run's, and those of evaluations on the same task

    @classmethod
    def load(cls, folder: Path) -> "Results":
        settings, log = Manifest.load(folder).settings, folder / PROGRESS
        # A line that is being written has no newline yet.
        lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
        try:
            progress = list(map(Progress.model_validate_json, lines))
            evaluations = {
                path.parent: Evaluation.model_validate_json(path.read_bytes())
                for path in sorted(folder.glob(f"{EVALUATIONS}/*/{RESULT}"))
            }
        except ValidationError as error:
            raise PgkqError(f"{folder} has a damaged {error.title.lower()} record") from None
        places = [folder, *(path for path, found in evaluations.items() if found.is_same_task)]
        ledgers = {place: records_of(place) for place in places}
        return cls(folder, settings, progress, ledgers[folder], evaluations, ledgers)

    def best(self, count: int) -> list[tuple[Record, Episode]]:
        """Return the best episodes that were really scored."""
        sign = -1 if self.settings["minimize"] else 1
        scored = [
            (record, place)
            for place, records in self.ledgers.items()
            for record in records
            if record.score is not None and not record.copy_of
        ]
        scored.sort(key=lambda pair: -sign * (pair[0].total or 0))
        found = {
            record.id: (record, episode)
            for place in self.ledgers
            for record, episode in self.with_episodes(
                place, [record for record, home in scored[:count] if home == place]
            )
        }
        return [found[record.id] for record, _ in scored[:count]]

    def wild_ids(self) -> set[str]:
        scored = [r for records in self.ledgers.values() for r in records if r.score is not None]
        sides = wildness(np.array([record.score for record in scored]))
        return {record.id for record, side in zip(scored, sides, strict=True) if side}

    @staticmethod
    def with_episodes(place: Path, records: list[Record]) -> Iterator[tuple[Record, Episode]]:
        if records:
            with closing(Ledger(place / LEDGER)) as ledger:
                yield from ((r, decode_episode(ledger.episode(r.id))) for r in records)


def design_of(episode: Episode) -> dict[str, Any]:
    """Return what names an episode to its user: the last of each info key, and a few actions."""
    lasts = {f"info.{key}": value for key, value in episode.last_info.items()}
    is_short = episode.actions.size <= SHORT_DESIGN
    return lasts | {"actions": episode.actions.tolist() if is_short else None}
