"""Spreads shards over Ray actors, and repeats those whose actor dies or stalls."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from pgkq_actors import shipping
from pgkq_actors.actor import ShardRunner
from pgkq_actors.policy import Weights
from pgkq_actors.rollout import Batch
from pgkq_actors.tape import Rollout
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.settings import RolloutSettings

MAX_LOSSES = 20  # of one shard; more suggests that the environment itself crashes
STALL_SECONDS = 10  # beyond three times the slowest shard so far


@dataclass(frozen=True)
class _Call:
    actor: Any
    work: tuple[Batch, range] | None  # None while the actor gets ready
    began: float = field(default_factory=time.monotonic)


class RaySampler:
    """With no number of actors, it keeps one on each CPU that a batch has an episode for."""

    def __init__(
        self, settings: RolloutSettings, actors: int | None, patience: float, is_remote: bool
    ) -> None:
        self._settings = RolloutSettings.taken_from(settings)
        self._is_elastic, self._patience, self._slowest = actors is None, patience, 0.0
        must_ship = shipping.needs_files(settings) and (is_remote or len(ray.nodes()) > 1)
        self._files = ray.put(shipping.pack(settings.workdir)) if must_ship else None
        self._actors: list[Any] = []
        self._calls: dict[Any, _Call] = {}  # at most one an actor
        self._idle: deque[Any] = deque()
        self._hosts: dict[Any, str] = {}
        self._begun: tuple[Batch, list[range], Any] | None = None  # with the stored weights
        self.episodes_by_host = Counter[str]()
        self._grow(actors or 1)

    def wait_until_ready(self) -> None:
        """Return once the cluster can hold the actors, and one of them has made the environment."""
        deadline = time.monotonic() + self._patience
        while (cpus := _cpus()) < len(self._actors) or not self._idle:
            if time.monotonic() > deadline:
                free = int(ray.available_resources().get("CPU", 0))
                raise PgkqError(
                    f"the Ray cluster had no room for {len(self._actors)} actors within "
                    f"{self._patience:g} s: each needs a CPU, and it has {cpus}, with {free} free. "
                    "Lower --actors, or raise --patience if nodes are still starting"
                )
            if self._calls:
                self._collect_finished()
            else:
                time.sleep(1)

    def begin(self, weights: Weights, batch: Batch) -> None:
        """Give each idle actor one shard."""
        if self._is_elastic:
            self._grow(min(_cpus(), batch.size))
        self._collect_finished(timeout=0)
        shards, stored = batch.shards(len(self._idle) or len(self._actors)), ray.put(weights)
        self._begun = batch, shards, stored
        self._dispatch(stored, batch, shards)

    def sample(self, weights: Weights, batch: Batch) -> list[Rollout]:
        if not self._begun or self._begun[0] != batch:
            self.begin(weights, batch)
        assert self._begun
        (_, shards, stored), self._begun = self._begun, None
        # The learner may have waited hours for a score since, which says nothing of the actors.
        self._calls = {r: replace(call, began=time.monotonic()) for r, call in self._calls.items()}
        done: dict[range, list[Rollout]] = {}
        losses, last_work = Counter[range](), time.monotonic()
        while missing := [shard for shard in shards if shard not in done]:
            self._dispatch(stored, batch, missing)
            if any(call.work for call in self._calls.values()):
                last_work = time.monotonic()
            elif time.monotonic() - last_work > self._patience:
                raise PgkqError(f"no Ray actor came up in {self._patience:g} s: are CPUs free?")
            for (its_batch, shard), result in self._collect_finished():
                if result and its_batch == batch:
                    done[shard] = result
                losses[shard] += not result
                if losses[shard] > MAX_LOSSES:
                    raise PgkqError("the environment keeps crashing its Ray actor")
        return [rollout for shard in shards for rollout in done[shard]]

    def _grow(self, count: int) -> None:
        while len(self._actors) < count:
            self._actors.append(_RemoteRunner.remote())
            self._prepare(self._actors[-1])

    def _dispatch(self, weights: Any, batch: Batch, missing: list[range]) -> None:
        """Give idle actors the shards that nobody is working on, or only too slowly."""
        if not self._idle:
            return
        stalled_before = time.monotonic() - STALL_SECONDS - 3 * self._slowest
        under_way = {call.work for call in self._calls.values() if call.began > stalled_before}
        for shard in missing:
            if self._idle and (batch, shard) not in under_way:
                actor = self._idle.popleft()
                reference = actor.sample.remote(weights, batch, shard)
                self._calls[reference] = _Call(actor, (batch, shard))

    def _collect_finished(
        self, timeout: float = 1
    ) -> list[tuple[tuple[Batch, range], list[Rollout] | None]]:
        """Wait for any call to end, and return the work of all that have, with None if lost."""
        references = list(self._calls)
        if not references or not ray.wait(references, timeout=timeout)[0]:
            return []
        ready = ray.wait(references, num_returns=len(references), timeout=0)[0]
        calls = [(self._calls[reference].work, self._collect(reference)) for reference in ready]
        return [(work, result) for work, result in calls if work]

    def _collect(self, reference: Any) -> Any:
        call, result = self._calls.pop(reference), None
        try:
            result = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            where = "" if call.work else "on a Ray worker: "
            raise PgkqError(where + describe(error.cause)) from None
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise PgkqError(f"a Ray actor could not start: {cause}") from None
            time.sleep(0.1 * (not call.work))  # a restarting actor refuses calls at once
        if result is None:
            return self._prepare(call.actor)
        self._idle.append(call.actor)
        if call.work:
            self._slowest = max(0.9 * self._slowest, time.monotonic() - call.began)
            self.episodes_by_host[self._hosts[call.actor]] += len(result)
        else:
            self._hosts[call.actor] = result
        return result

    def _prepare(self, actor: Any) -> None:
        self._calls[actor.prepare.remote(self._settings, self._files)] = _Call(actor, None)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


_RemoteRunner = ray.remote(num_cpus=1, max_restarts=-1, scheduling_strategy="SPREAD")(ShardRunner)


def _cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))
