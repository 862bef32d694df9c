"""Spreads shards over Ray actors, and repeats those whose actor dies or stalls."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import ray

from pgkq_actors.policy import Weights
from pgkq_actors.rollout import Rollout, Shard
from pgkq_actors.runner import Runner, RunnerConfig
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.settings import RolloutSettings

MAX_LOSSES = 20  # of one shard; more suggests that the environment itself crashes
STALL_SECONDS = 10  # beyond three times the slowest shard so far


@dataclass(frozen=True)
class _Call:
    actor: Any
    shard: Shard | None  # None for a ping, which an actor answers once it is ready
    began: float = field(default_factory=time.monotonic)


class RaySampler:
    def __init__(self, settings: RolloutSettings, actors: int, patience: float) -> None:
        config = RunnerConfig(settings)
        remote = ray.remote(num_cpus=1, max_restarts=-1)(Runner)
        self._actors = [remote.remote(config=config, worker_index=i + 1) for i in range(actors)]
        self._patience, self._slowest = patience, 0.0
        self._calls: dict[Any, _Call] = {}  # at most one an actor
        self._idle: deque[Any] = deque()
        for actor in self._actors:
            self._ping(actor)

    def sample(self, weights: Weights, shards: list[Shard]) -> list[Rollout]:
        done: dict[Shard, list[Rollout]] = {}
        losses, last_work = Counter[Shard](), time.monotonic()
        while missing := [shard for shard in shards if shard not in done]:
            self._dispatch(weights, missing)
            if any(call.shard for call in self._calls.values()):
                last_work = time.monotonic()
            elif time.monotonic() - last_work > self._patience:
                raise PgkqError(f"no Ray actor came up in {self._patience:g} s: are CPUs free?")
            for reference in ray.wait(list(self._calls), timeout=1)[0]:
                shard, result = self._calls[reference].shard, self._collect(reference)
                if shard and result:
                    done[shard] = result
                elif shard:
                    losses[shard] += 1
                    if losses[shard] > MAX_LOSSES:
                        raise PgkqError("the environment keeps crashing its Ray actor")
        return [rollout for shard in shards for rollout in done[shard]]

    def _dispatch(self, weights: Weights, missing: list[Shard]) -> None:
        """Give idle actors the shards that nobody is working on, or only too slowly."""
        stalled_before = time.monotonic() - STALL_SECONDS - 3 * self._slowest
        under_way = {call.shard for call in self._calls.values() if call.began > stalled_before}
        for shard in missing:
            if self._idle and shard not in under_way:
                actor = self._idle.popleft()
                reference = actor.sample.remote(weights=weights, shards=[shard])
                self._calls[reference] = _Call(actor, shard)

    def _collect(self, reference: Any) -> list[Rollout] | None:
        call = self._calls.pop(reference)
        try:
            result: list[Rollout] | None = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise PgkqError(describe(error.cause)) from None
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise PgkqError(f"a Ray actor could not start: {cause}") from None
            time.sleep(0.1)  # a restarting actor refuses calls at once
            self._ping(call.actor)
            return None
        self._idle.append(call.actor)
        if call.shard:
            self._slowest = max(0.9 * self._slowest, time.monotonic() - call.began)
        return result

    def _ping(self, actor: Any) -> None:
        self._calls[actor.assert_healthy.remote()] = _Call(actor, None)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
