"""A Python function, or the environment's own reward, in worker processes."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pgkq_evaluator.backends import RewardFunction
from pgkq_evaluator.job import Job
from pgkq_evaluator.pool import Factory, WorkerPool
from pgkq_evaluator.values import as_reward
from pgkq_evaluator.worker import awaiting
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import EnvSettings, RewardSettings


class InWorkers:
    def __init__(self, factory: Factory, slots: int) -> None:
        self._pool = WorkerPool(factory, slots)

    def score(self, job: Job) -> Any:
        return self._pool.call(job.episode, job.check, job.bill)

    def close(self) -> None:
        self._pool.close()


def function_backend(settings: RewardSettings, function: RewardFunction | None) -> InWorkers:
    return InWorkers(
        partial(_prepare, function or settings.reward, settings.workdir), settings.slots
    )


def env_backend(settings: RewardSettings) -> InWorkers:
    from pgkq_evaluator.replay import EnvReward

    return InWorkers(partial(EnvReward, env_of(settings)), settings.slots)


def env_of(settings: RewardSettings) -> EnvSettings:
    if not settings.env:
        raise PgkqError(f"the {settings.reward} reward replays episodes, so it needs --env")
    return EnvSettings.taken_from(settings)


def _prepare(reward: RewardFunction | str, workdir: Path) -> Callable[..., Any]:
    from pgkq_protos.user_code import load_function

    function = load_function(reward, workdir) if isinstance(reward, str) else reward
    try:
        inspect.signature(function).bind("episode")
    except TypeError as error:
        raise PgkqError(f"it must take one argument, the episode ({error})") from None
    except ValueError:
        pass  # built-in functions have no signature to check
    call = awaiting(function)
    return lambda episode: as_reward(call(episode), len(episode))
