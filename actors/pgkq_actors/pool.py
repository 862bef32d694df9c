"""Spreads shards over Ray actors, and repeats those whose actor dies or stalls."""

import time
from collections import deque
from typing import Any

import ray

from pgkq_actors.policy import Weights
from pgkq_actors.rollout import Rollout, Shard
from pgkq_actors.runner import Runner, RunnerConfig
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.settings import RolloutSettings

MAX_LOSSES = 20  # of one shard; more suggests that the environment itself crashes
STALL_SECONDS = 10


class RaySampler:
    def __init__(self, settings: RolloutSettings, actors: int, patience: float) -> None:
        config = RunnerConfig(settings)
        remote = ray.remote(num_cpus=1, max_restarts=-1)(Runner)
        self._actors = [remote.remote(config=config, worker_index=i + 1) for i in range(actors)]
        self._patience = patience
        # Each actor has at most one call under way: a shard, or a ping until it is ready.
        self._calls: dict[Any, tuple[Any, Shard | None]] = {}
        self._idle: deque[Any] = deque()
        for actor in self._actors:
            self._ping(actor)

    def sample(self, weights: Weights, shards: list[Shard]) -> list[Rollout]:
        done: dict[Shard, list[Rollout]] = {}
        losses = dict.fromkeys(shards, 0)
        todo, began = deque(shards), time.monotonic()
        last_news = began
        while len(done) < len(shards):
            while todo and self._idle:
                actor, shard = self._idle.popleft(), todo.popleft()
                self._calls[actor.sample.remote(weights=weights, shards=[shard])] = actor, shard
            ready, _ = ray.wait(list(self._calls), timeout=1)
            if not ready:
                silence = time.monotonic() - last_news
                if self._idle and silence > STALL_SECONDS + 3 * (last_news - began):
                    todo.extend(shard for shard in shards if shard not in done)
                    last_news = time.monotonic()
                if silence > self._patience and not any(s for _, s in self._calls.values()):
                    raise PgkqError(f"no Ray actor came up in {self._patience:g} s: are CPUs free?")
                continue
            last_news = time.monotonic()
            self._collect(ready[0], done, losses, todo)
        return [rollout for shard in shards for rollout in done[shard]]

    def _collect(
        self, call: Any, done: dict[Shard, list[Rollout]], losses: dict[Shard, int], todo: Any
    ) -> None:
        actor, shard = self._calls.pop(call)
        try:
            result = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise PgkqError(describe(error.cause)) from None
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise PgkqError(f"a Ray actor could not start: {cause}") from None
            if shard is not None and shard in losses:
                losses[shard] += 1
                if losses[shard] > MAX_LOSSES:
                    raise PgkqError("the environment keeps crashing its Ray actor") from None
                todo.append(shard)
            time.sleep(0.1)
            self._ping(actor)
            return
        self._idle.append(actor)
        if shard is not None and shard in losses:
            done[shard] = result

    def _ping(self, actor: Any) -> None:
        self._calls[actor.assert_healthy.remote()] = actor, None

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
