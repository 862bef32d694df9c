"""`pgkq check`: try a reward on a few episodes of an untrained policy."""

import math
import secrets
import statistics
import tempfile
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgkq.config import gather
from pgkq.endpoints import reward_source
from pgkq.paying import pay_for
from pgkq.signals import sigterm_as_interrupt
from pgkq_actors.policy import weights_of
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_evaluator.job import Job
from pgkq_evaluator.store import Store
from pgkq_protos.codec import to_json
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Candidate
from pgkq_protos.settings import CheckSettings, EnvSettings, RolloutSettings, Settings
from pgkq_protos.storage import replace_file
from pgkq_selector.ledger import Record

# A training run's file can be checked as it is. There, `episodes` is the size of an unpaid batch.
FOR_TRAINING = {"episodes", *Settings.model_fields.keys() - CheckSettings.model_fields.keys()}


def check(**options: Any) -> None:
    settings = CheckSettings.parse(gather(options, FOR_TRAINING)[0])
    untrained = RolloutSettings(**vars(EnvSettings.taken_from(settings)))
    with closing(LocalSampler(untrained)) as sampler:
        batch = Batch(secrets.token_hex(6), 0, 1, settings.episodes)
        episodes = [r.episode for r in sampler.sample(weights_of(sampler.policy), batch)]
    with sigterm_as_interrupt(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pgkq-")))
        if settings.dry_run:
            return _dry_run(settings, episodes[0], folder, settings.dry_run)
        reward = reward_source(stack, settings, None, Path("pgkq-state"))
        count = len(episodes) + 1
        print(
            f"This pays for {count} episodes: {count - 1} different ones, and the first again.",
            flush=True,
        )
        episodes.append(replace(episodes[0], id=f"{episodes[0].id}-again"))
        records = pay_for(list(map(Candidate, episodes)), reward, settings, folder)
    print("\n".join(_findings(records, settings)))
    if all(record.score is None for record in records):
        raise PgkqError("no episode got a score")


def _findings(records: list[Record], settings: CheckSettings) -> list[str]:
    scored = [record for record in records if record.score is not None]
    failures = [f"Failed:        {r.id}: {r.reason}" for r in records if r.score is None]
    if not scored:
        return failures
    totals = [record.scored_total for record in scored]
    per_step = all(record.rewards is not None for record in scored)
    latency = statistics.median(record.seconds for record in scored)
    first, again = records[0].score, records[-1].score
    repeats = "unknown, as one of the two calls failed"
    if first is not None and again is not None:
        repeats = "the same score twice" if first == again else f"{first:.6g}, then {again:.6g}"
    rounds = math.ceil(settings.budget / settings.slots)
    slowest = max(record.seconds for record in scored)
    projected = f"{_span(settings.budget * latency)} for {settings.budget} episodes one by one"
    if settings.slots > 1:
        projected += f", {_span(rounds * latency)} with {settings.slots} at once"
    return [
        f"Shape:         {'one reward a step' if per_step else 'one score an episode'}",
        f"Range:         {min(totals):.6g} to {max(totals):.6g} an episode",
        f"Latency:       {_span(latency)} (median), {_span(slowest)} at most",
        f"Repeatability: {repeats}",
        f"Projected:     {projected}",
        *failures,
    ]


def _span(seconds: float) -> str:
    for unit, size in ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


def _dry_run(settings: CheckSettings, episode: Episode, folder: Path, target: Path) -> None:
    from pgkq_evaluator.backends.judge import Judge

    if settings.reward != "judge":
        raise PgkqError("--dry-run saves a judge's request, so the reward must be judge")
    with closing(Judge(settings)) as judge, closing(Store(folder / "unused")) as store:
        request = judge.request(Job(episode, settings.timeout, 0, store, threading.Event()))
    replace_file(target, to_json(request).encode())
    print(f"Nothing was sent or paid. The request for one episode is in {target}")
