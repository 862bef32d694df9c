"""The one training loop: roll out, select, learn, save."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pgkq_actors.policy import weights_of
from pgkq_actors.rollout import Rollout, Sampler, Shard, split
from pgkq_learner.checkpoint import CHECKPOINT, Checkpoint, Progress
from pgkq_learner.learner import Learner
from pgkq_protos.episode import Episode
from pgkq_protos.selection import Candidate, Report, Selector
from pgkq_protos.settings import LearnerSettings

STEPS_PER_BATCH = 2_500
FIRST_BATCH, SMALLEST_BATCH, LARGEST_BATCH = 16, 8, 256


class Loop:
    """Continues from the folder's checkpoint, and replaces it after each iteration."""

    def __init__(
        self,
        run_id: str,
        folder: Path,
        settings: LearnerSettings,
        learner: Learner,
        sampler: Sampler,
        selector: Selector,
        key_of: Callable[[Episode], str],
    ) -> None:
        self._run_id, self._folder, self._settings = run_id, folder, settings
        self.learner, self._sampler, self._selector = learner, sampler, selector
        self._key_of = key_of
        if (folder / CHECKPOINT).exists():
            self._saved = Checkpoint.load(folder)
            self._saved.mend_log(folder)
            learner.restore(self._saved.learner)
        else:
            self._saved = Checkpoint(learner=learner.state(), next_size=FIRST_BATCH)
            self._saved.save(folder)
        self._started = time.monotonic() - (self.progress.seconds if self.progress else 0)

    @property
    def progress(self) -> Progress | None:
        return self._saved.progress

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its end, and that end has not been moved since."""
        last, limits = self.progress, (self._settings.max_paid, self._settings.last_iteration)
        return last is not None and last.finished and (last.budget, last.last_iteration) == limits

    def step(self) -> Progress:
        settings, saved, last = self._settings, self._saved, self.progress
        iteration = last.iteration + 1 if last else 1
        size = settings.batch_size or max(saved.next_size, settings.batch_price or 0)
        batch = Shard(self._run_id, settings.seed, iteration, 0, size)
        began = time.monotonic()

        rollouts = self._roll_out(batch)
        ids = [rollout.episode.id for rollout in rollouts]
        rolled_out = time.monotonic()

        self.learner.observe(rollouts)
        if last is None:
            self.learner.renormalise(ids)
        candidates = self._candidates(rollouts, iteration)
        selection = self._selector.select(iteration, candidates, saved.selector)
        report = selection.report
        selected = time.monotonic()

        kl = None
        if selection.credits:
            table = self.learner.table(selection.credits, report.undiscounted)
            kl = self.learner.update(table, iteration, report.confidence)
        if last is not None and not report.finished:
            self.learner.renormalise(ids)
        awaited = [*saved.awaited, report.chosen][-settings.lag :] if settings.lag else []
        self.learner.keep_only({name for names in awaited for name in names})
        learned = time.monotonic()

        if report.evaluation_size:
            report = self._evaluate(replace(batch, size=report.evaluation_size), report)
        steps = sum(len(rollout.episode) for rollout in rollouts)
        progress = Progress(
            **vars(report),
            iteration=iteration,
            episodes=size + (last.episodes if last else 0),
            env_steps=steps + (last.env_steps if last else 0),
            seconds=time.monotonic() - self._started,
            kl=kl,
            budget=settings.max_paid,
            last_iteration=settings.last_iteration,
            stage_seconds={
                "rollout": rolled_out - began,
                "selection": selected - rolled_out - report.waited_seconds,
                "reward": report.waited_seconds,
                "update": learned - selected,
            },
        )
        checkpoint = Checkpoint(
            learner=self.learner.state(),
            selector=selection.state,
            progress=progress,
            awaited=awaited,
            next_size=min(
                max(round(STEPS_PER_BATCH * size / steps), SMALLEST_BATCH), LARGEST_BATCH
            ),
        )
        checkpoint.save(self._folder)
        self._saved = checkpoint
        return progress

    def _roll_out(self, batch: Shard) -> list[Rollout]:
        return self._sampler.sample(weights_of(self.learner.policy), split(batch))

    def _candidates(self, rollouts: list[Rollout], iteration: int) -> list[Candidate]:
        candidates = [Candidate(r.episode, self._key_of(r.episode)) for r in rollouts]
        if self._settings.method == "kq-return":
            return [replace(c, values=self.learner.values(c.episode.id)) for c in candidates]
        if self._settings.method == "bayes":
            sketches = self.learner.score_sketches([c.episode.id for c in candidates], iteration)
            return [replace(c, score_sketch=s) for c, s in zip(candidates, sketches, strict=True)]
        return candidates

    def _evaluate(self, batch: Shard, report: Report) -> Report:
        """Pay for fresh episodes of the frozen policy, and add the result to the report."""
        rollouts = self._roll_out(replace(batch, evaluation=True))
        fresh = [Candidate(r.episode, self._key_of(r.episode)) for r in rollouts]
        final = self._selector.select(batch.iteration, fresh, b"", evaluation=True).report
        totals = ("paid", "failed", "last_failure", "repeated", "reused", "evaluation")
        return report.model_copy(update={name: getattr(final, name) for name in totals})
