"""The one rollout function. The environment's rewards are dropped here, unread."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from pgkq_actors.policy import Policy, Weights, load_weights
from pgkq_protos.codec import MAX_EPISODE_BYTES, content_digest, oversize
from pgkq_protos.environment import Env, make_env
from pgkq_protos.episode import Array, Episode
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.layout import Layouts
from pgkq_protos.settings import RolloutSettings

MAX_STEPS = 100_000
SHARD_SIZE = 16


@dataclass(frozen=True)
class Shard:
    """Some episodes to roll out. With the weights, these fields alone decide the result."""

    run_id: str
    seed: int
    iteration: int
    first: int  # the first episode's place in its batch
    size: int
    evaluation: bool = False  # fresh seeds, and the policy's mode


@dataclass(frozen=True)
class Rollout:
    episode: Episode
    draws: Array  # [T, ...], before scaling and clipping


class Sampler(Protocol):
    def sample(self, weights: Weights, shards: list[Shard]) -> list[Rollout]:
        """Return the shards' episodes, in order."""


def split(batch: Shard) -> list[Shard]:
    """Cut a batch into an even number of shards. The number of actors plays no part."""
    count = min(batch.size, 2 * math.ceil(batch.size / (2 * SHARD_SIZE)))
    places = np.array_split(np.arange(batch.size), count)
    return [replace(batch, first=int(part[0]), size=len(part)) for part in places]


class LocalSampler:
    """Rolls out in this process, with one forward pass a step for all of a shard's episodes."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._settings = settings
        self.envs: list[Env] = [make_env(settings)]
        layouts = Layouts.of(self.envs[0].observation_space, self.envs[0].action_space)
        self.policy = Policy(layouts, settings.hidden)

    def sample(self, weights: Weights, shards: list[Shard]) -> list[Rollout]:
        load_weights(self.policy, weights)
        while len(self.envs) < max(shard.size for shard in shards):
            self.envs.append(make_env(self._settings))
        try:
            return [rollout for shard in shards for rollout in self._roll_out(shard)]
        except Exception as error:
            raise PgkqError(f"environment {self._settings.env}: {describe(error)}") from error

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _roll_out(self, shard: Shard) -> list[Rollout]:
        rng = np.random.default_rng([shard.seed, shard.iteration, shard.first, shard.evaluation])
        seeds = rng.integers(2**31, size=shard.size).tolist()
        layout, keys = self.policy.layouts.observation, self._settings.info_keys
        tape = _Tape(shard.size, keys)
        live = list(range(shard.size))
        seen = layout.stack([self.envs[slot].reset(seed=seeds[slot])[0] for slot in live])
        tape.observe(live, seen)
        while live:
            noise = None if shard.evaluation else self.policy.head.noise(rng, len(live))
            draws, actions = self.policy.act(seen, noise)
            # The copy keeps the record true if the environment changes its argument.
            steps = [self.envs[slot].step(a) for slot, a in zip(live, actions.copy(), strict=True)]
            seen = layout.stack([step[0] for step in steps])
            tape.record(live, seen, draws, actions, steps)
            going = [not (step[2] or step[3]) for step in steps]
            if not all(going):
                live = [slot for slot, goes in zip(live, going, strict=True) if goes]
                seen = {path: part[going] for path, part in seen.items()}
        return tape.rollouts(shard, seeds)


class _Tape:
    """Collects the steps of a shard's episodes as they come, and sorts them out at the end."""

    def __init__(self, size: int, info_keys: list[str]) -> None:
        self._size = size
        self._slots: list[list[int]] = []
        self._seen: list[dict[str, Array]] = []
        self._draws: list[Array] = []
        self._actions: list[Array] = []
        self._info: list[dict[str, list[Any]]] = [{k: [] for k in info_keys} for _ in range(size)]
        self._terminated = [False] * size

    def observe(self, live: list[int], seen: dict[str, Array]) -> None:
        if not self._slots:
            self._step_bytes = sum(part[0].nbytes for part in seen.values())
        self._slots.append(live)
        self._seen.append(seen)
        steps = len(self._actions)
        if steps * self._step_bytes > MAX_EPISODE_BYTES:
            raise PgkqError(oversize(steps))
        if steps > MAX_STEPS:
            raise PgkqError(f"an episode ran past {MAX_STEPS:,} steps: set --max-episode-steps")

    def record(
        self, live: list[int], seen: dict[str, Array], draws: Array, actions: Array, steps: Any
    ) -> None:
        self._draws.append(draws)
        self._actions.append(actions)
        self.observe(live, seen)
        for slot, (_, _, terminated, _, info) in zip(live, steps, strict=True):
            self._terminated[slot] = terminated
            for key, values in self._info[slot].items():
                values.append(copy.deepcopy(info.get(key)))

    def rollouts(self, shard: Shard, seeds: list[int]) -> list[Rollout]:
        slots = np.concatenate(self._slots)
        draws = _by_slot(self._draws, slots[self._size :])
        actions = _by_slot(self._actions, slots[self._size :])
        parts = {p: _by_slot([seen[p] for seen in self._seen], slots) for p in self._seen[0]}
        rollouts = []
        for slot, seed in enumerate(seeds):
            seen = {path: part[slot] for path, part in parts.items()}
            if not all(np.isfinite(part).all() for part in seen.values()):
                raise PgkqError(
                    f"it gave an observation with NaN or infinity after reset seed {seed}"
                )
            ended, info = bool(self._terminated[slot]), self._info[slot]
            episode = Episode("", seed, seen.get("", seen), actions[slot], ended, info)
            # With the content in the id, a stored score can never meet a different episode.
            place = f"{shard.iteration:05d}-{'e' * shard.evaluation}{shard.first + slot:04d}"
            name = f"{shard.run_id}-{place}-{content_digest(episode)[:8]}"
            rollouts.append(Rollout(replace(episode, id=name), draws[slot]))
        return rollouts


def _by_slot(blocks: list[Array], slots: Array) -> list[Array]:
    rows = np.concatenate(blocks)[np.argsort(slots, kind="stable")]
    return np.split(rows, np.cumsum(np.bincount(slots))[:-1])
