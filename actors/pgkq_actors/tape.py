"""Collects the steps of a shard's episodes as they come, and sorts them out at the end."""

import copy
import difflib
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from pgkq_protos.codec import MAX_EPISODE_BYTES, oversize
from pgkq_protos.episode import Array, Episode
from pgkq_protos.errors import PgkqError

MAX_STEPS = 100_000


@dataclass(frozen=True)
class Rollout:
    episode: Episode
    draws: Array  # [T, ...], before scaling and clipping


class Tape:
    def __init__(self, seeds: list[int], seen: dict[str, Array], info_keys: list[str]) -> None:
        self._seeds, self._seen = seeds, [seen]
        self._slots = [list(range(len(seeds)))]
        self._draws: list[Array] = []
        self._actions: list[Array] = []
        self._info: list[dict[str, list[Any]]] = [{key: [] for key in info_keys} for _ in seeds]
        self._offered: set[str] = set()
        self._terminated = [False] * len(seeds)
        self._step_bytes = sum(part[0].nbytes for part in seen.values())

    def __len__(self) -> int:
        return len(self._actions)

    def record(
        self, live: list[int], seen: dict[str, Array], draws: Array, actions: Array, steps: Any
    ) -> None:
        if len(steps[0]) != 5:
            raise PgkqError(
                "Gymnasium's step returns (observation, reward, terminated, truncated, info), "
                f"got {len(steps[0])} values"
            )
        self._slots.append(live)
        self._seen.append(seen)
        self._draws.append(draws)
        self._actions.append(actions)
        if len(self) * self._step_bytes > MAX_EPISODE_BYTES:
            raise PgkqError(oversize(len(self)))
        if len(self) > MAX_STEPS:
            raise PgkqError(f"an episode ran past {MAX_STEPS:,} steps: set --max-episode-steps")
        for key in self._info[0]:
            for slot, step in zip(live, steps, strict=True):
                self._info[slot][key].append(copy.deepcopy(step[4].get(key)))

    def end(self, live: list[int], steps: Any) -> None:
        """Note how episodes have ended, after a step in which some did."""
        for slot, (_, _, terminated, _, info) in zip(live, steps, strict=True):
            self._terminated[slot] = terminated
            self._offered.update(info if self._info[0] else ())

    def check_info_keys(self) -> None:
        """A key that never comes may only be rare, unless a nearly equal one does."""
        others = sorted(map(str, self._offered - self._info[0].keys()))
        for key in self._info[0]:
            is_absent = all(value is None for info in self._info for value in info[key])
            if is_absent and (near := difflib.get_close_matches(key, others, 1, cutoff=0.8)):
                raise PgkqError(
                    f"its info has no {key!r}; did you mean {near[0]!r}? If it may have either, "
                    "give both as --info-keys"
                )

    def rollouts(self) -> list[Rollout]:
        """Return the episodes, as yet without ids."""
        slots = np.fromiter(chain.from_iterable(self._slots), np.int16)  # sorts in linear time
        draws = _by_slot(self._draws, slots[len(self._seeds) :])
        actions = _by_slot(self._actions, slots[len(self._seeds) :])
        parts = {p: _by_slot([seen[p] for seen in self._seen], slots) for p in self._seen[0]}
        rollouts = []
        for slot, seed in enumerate(self._seeds):
            seen = {path: part[slot] for path, part in parts.items()}
            ended, info = bool(self._terminated[slot]), self._info[slot]
            episode = Episode("", seed, seen.get("", seen), actions[slot], ended, info)
            rollouts.append(Rollout(episode, draws[slot]))
        return rollouts


def _by_slot(blocks: list[Array], slots: Array) -> list[Array]:
    rows = np.concatenate(blocks).take(np.argsort(slots, kind="stable"), axis=0)
    return np.split(rows, np.cumsum(np.bincount(slots))[:-1])
