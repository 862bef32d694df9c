"""`pgkq.train` and `pgkq.resume`."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgkq.display import Display
from pgkq.plans import Plan, plan_new, plan_resumed
from pgkq.signals import sigterm_as_interrupt
from pgkq.wiring import running
from pgkq_evaluator.backends import RewardFunction
from pgkq_learner.checkpoint import Progress
from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Estimate

Callback = Callable[[Progress], None]


@dataclass(frozen=True)
class Run:
    """A finished run."""

    dir: Path
    iterations: int
    paid: int
    env_steps: int
    evaluation: Estimate | None  # of the delivered policy, if the method reserves one


def train(
    env: str | None = None,
    reward: RewardFunction | str | None = None,
    *,
    on_iteration: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train a policy. The keywords are the flags of `pgkq train`, with _ for -."""
    return _run(plan_new({"env": env, "reward": reward, **settings}), on_iteration)


def resume(
    dir: str | os.PathLike[str],
    reward: RewardFunction | str | None = None,
    *,
    on_iteration: Callback | None = None,
    **settings: Any,
) -> Run:
    """Continue a run. The keywords change its settings; a reward function must be given again."""
    return _run(plan_resumed(Path(dir), {"reward": reward, **settings}), on_iteration)


def _run(plan: Plan, on_iteration: Callback | None) -> Run:
    with sigterm_as_interrupt(), closing(Display(plan)) as display:
        has_begun = False
        try:
            with running(plan, on_waiting=display.waiting) as loop:
                has_begun = True
                display.begin(loop.progress)
                while not loop.is_finished:
                    display.advance(progress := loop.step())
                    if on_iteration:
                        on_iteration(progress)
        except (KeyboardInterrupt, PgkqError):
            if has_begun:
                display.stopped()
            raise
        last = loop.progress
        assert last is not None  # a finished run has had an iteration
        if last.failed == last.paid > 0 and last.kl is None:
            raise PgkqError(
                f"every score failed, so nothing was learned: {last.last_failure}. This run is "
                "over: once that is mended, start a new one, or resume it with a larger budget"
            )
        display.finished(last)
    return Run(plan.folder, last.iteration, last.paid, last.env_steps, last.evaluation)
