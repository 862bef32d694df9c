"""What a run tells the user: its terms, a progress bar, and a summary."""

import os
import shlex
import sys
from typing import Any

from tqdm import tqdm

from pgkq.folder import shown_reward
from pgkq.plans import Plan
from pgkq.results import describe_estimate
from pgkq_learner.checkpoint import Progress

BAR = "{percentage:3.0f}%|{bar:12}| {n}/{total}, {remaining} left{postfix}"


class Display:
    def __init__(self, plan: Plan) -> None:
        self._settings = plan.settings
        inside = plan.folder.is_relative_to(os.getcwd())
        self._folder = os.path.relpath(plan.folder) if inside else str(plan.folder)
        self._bar: tqdm[Any] | None = None
        self._figure = self._status = self._notice = self._failure = ""
        self._first_figures: dict[str, str] = {}  # by kind

    def begin(self, last: Progress | None) -> None:
        settings = self._settings
        reward = "a simulated rater" if settings.reward == "simulated" else shown_reward(settings)
        direction = "lower" if settings.minimize else "higher"
        self._say(
            f"{settings.env} with {settings.method}; reward: {reward} ({direction} is better)"
        )
        self._say(
            f"Budget: at most {settings.max_paid} paid episodes, "
            f"in at most {settings.last_iteration} iterations. Run folder: {self._folder}"
        )
        self._status = f"paid {last.paid if last else 0}/{settings.max_paid}"
        self._bar = tqdm(
            total=settings.last_iteration,
            initial=last.iteration if last else 0,
            bar_format=BAR,
            postfix=self._status,
            disable=settings.quiet,
            mininterval=0.2 if sys.stderr.isatty() else 5,
            miniters=0,
            smoothing=0,
        )

    def waiting(self, count: int) -> None:
        if self._bar is not None and count:
            self._bar.set_postfix_str(f"{self._status}, waiting for {count}", refresh=False)
            self._bar.update(0)

    def advance(self, progress: Progress) -> None:
        kind, value = "predicted", progress.predicted_return
        if value is None:
            kind, value = "measured", progress.measured_return
        if value is not None:
            self._figure = f"{value:.4g} ({kind})"
            self._first_figures.setdefault(kind, self._figure)
        parts = [f"return {self._figure}"] * bool(self._figure) + [self._spending(progress)]
        self._status = ", ".join(parts)
        if progress.last_failure and not self._failure:
            self._failure = progress.last_failure
            tqdm.write(f"An episode got no score: {self._failure}", sys.stderr)
        if progress.notice != self._notice:
            tqdm.write(
                progress.notice or "The scores are now predicted better than chance.", sys.stderr
            )
            self._notice = progress.notice
        if self._bar is not None:
            self._bar.set_postfix_str(self._status, refresh=False)
            self._bar.update()

    def stopped(self) -> None:
        self.close()
        self._say(
            f"Stopped, with all that was paid for saved: pgkq resume {shlex.quote(self._folder)}"
        )

    def finished(self, last: Progress) -> None:
        self.close()
        self._say(
            f"Finished {last.iteration} iterations in {last.seconds:.0f} s: "
            f"{last.episodes:,} episodes rolled out, {self._spending(last)}."
        )
        if last.last_failure:
            self._say(f"The last failure: {last.last_failure}")
        # The first measured return is often one episode's, so it gives way to a predicted one.
        first = self._first_figures.get("predicted") or self._first_figures.get("measured", "")
        if last.notice:
            self._say(last.notice)
        elif self._figure != first:
            self._say(f"Return while exploring: from {first} to {self._figure}.")
        if last.evaluation:
            self._say(f"Final return: {describe_estimate(last.evaluation)}.")
        self._say(f"The policy: pgkq.load_policy({self._folder!r})")
        self._say(f"What the money bought: pgkq report {shlex.quote(self._folder)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _spending(self, progress: Progress) -> str:
        counts = {
            "failed": progress.failed,
            "repeated": progress.repeated,
            "reused": progress.reused,
        }
        extras = [f"{count} {name}" for name, count in counts.items() if count]
        return ", ".join([f"paid {progress.paid}/{self._settings.max_paid}", *extras])

    def _say(self, text: str) -> None:
        if not self._settings.quiet:
            print(text, flush=True)
