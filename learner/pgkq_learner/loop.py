"""The one training loop: roll out, select, learn, save."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pgkq_actors.policy import weights_of
from pgkq_actors.rollout import Batch, Sampler
from pgkq_learner.checkpoint import CHECKPOINT, Checkpoint, Progress
from pgkq_learner.learner import Learner
from pgkq_protos.episode import Episode
from pgkq_protos.selection import Candidate, Report, Selector
from pgkq_protos.settings import LearnerSettings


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
        annotate: Callable[[Episode], Candidate],
    ) -> None:
        self._run_id, self._folder, self._settings = run_id, folder, settings
        self.learner, self._sampler, self._selector = learner, sampler, selector
        self._annotate = annotate
        self.listeners: list[Callable[[Progress], None]] = []  # told of each saved iteration
        if (folder / CHECKPOINT).exists():
            self._saved = Checkpoint.load(folder)
            self._saved.mend_log(folder)
            learner.restore(self._saved.learner)
        else:
            self._saved = Checkpoint(learner=learner.state(), next_size=learner.pace.first)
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
        settings, learner, saved, last = self._settings, self.learner, self._saved, self.progress
        iteration = last.iteration + 1 if last else 1
        batch, weights = self._batch(iteration, saved.next_size), weights_of(learner.policy)
        began = time.monotonic()

        self._sampler.episodes_by_host.clear()
        rollouts = self._sampler.sample(saved.acting or weights, batch)
        steps = sum(len(rollout.episode) for rollout in rollouts)
        next_size = learner.pace.episodes(steps / batch.size)
        following = self._batch(iteration + 1, next_size)
        if settings.overlap and iteration < settings.last_iteration:
            self._sampler.begin(weights, following)
        candidates = [self._annotate(rollout.episode) for rollout in rollouts]
        rolled_out = time.monotonic()

        with learner.on_device():
            candidates = learner.observe(rollouts, candidates, saved.acting)
            if settings.method == "bayes":
                candidates = learner.sketched(rollouts, candidates, iteration)
        replayed = learner.replayed(iteration)
        selection = self._selector.select(iteration, candidates, saved.selector, replayed)
        report = selection.report
        selected = time.monotonic()

        awaited = [*saved.awaited, report.chosen][-settings.lag :] if settings.lag else []
        with learner.on_device():
            kl = learner.learn(selection, iteration, {name for ids in awaited for name in ids})
        if not (settings.overlap or report.finished):
            self._sampler.begin(weights_of(learner.policy), following)
        learner.finish()
        learned = time.monotonic()

        if report.evaluation_size:
            report = self._evaluate(replace(batch, size=report.evaluation_size), report)
        progress = Progress(
            **vars(report),
            iteration=iteration,
            episodes=batch.size + (last.episodes if last else 0),
            env_steps=steps + (last.env_steps if last else 0),
            seconds=time.monotonic() - self._started,
            kl=kl,
            episodes_by_host=self._sampler.episodes_by_host,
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
            learner=learner.state(),
            selector=selection.state,
            progress=progress,
            awaited=awaited,
            next_size=next_size,
            acting=weights if settings.overlap and not report.finished else None,
        )
        checkpoint.save(self._folder)
        self._saved = checkpoint
        for listener in self.listeners:
            listener(progress)
        return progress

    def _batch(self, iteration: int, paced_size: int) -> Batch:
        size = self._settings.batch_size or max(paced_size, self._settings.batch_price or 0)
        return Batch(self._run_id, self._settings.seed, iteration, size)

    def _evaluate(self, batch: Batch, report: Report) -> Report:
        """Pay for fresh episodes of the frozen policy, and add the result to the report."""
        frozen = replace(batch, evaluation=True, explore=False)
        rollouts = self._sampler.sample(weights_of(self.learner.policy), frozen)
        fresh = [self._annotate(rollout.episode) for rollout in rollouts]
        final = self._selector.evaluate(batch.iteration, fresh)
        totals = ("paid", "failed", "last_failure", "repeated", "reused", "evaluation")
        return report.model_copy(update={name: getattr(final, name) for name in totals})
