"""The one rollout function. The environment's rewards are dropped here, unread."""

import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Protocol

import numpy as np

from pgkq_actors.noise import Noise
from pgkq_actors.policy import Policy, Weights, load_weights
from pgkq_actors.tape import Rollout, Tape
from pgkq_protos.codec import content_digest
from pgkq_protos.environment import Env, make_env, start
from pgkq_protos.episode import Array, episode_id
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.masks import allowed, layouts_of, mask_of
from pgkq_protos.settings import RolloutSettings

# A batch's forward passes all have the same number of rows, and an episode always the same one.
# Its rounding errors, and so the episode, then don't depend on how the batch was shared out.
LANES = 64
LANE_NUMBERS = 2**16  # wide observations get fewer lanes, since an empty one costs as much
MAKING_SECONDS, FEWEST_ENVS = 1.0, 16  # an environment that is slow to make is likely large


@dataclass(frozen=True)
class Batch:
    """Episodes to roll out. With the weights and the settings, these fields decide the result."""

    run_id: str
    seed: int
    iteration: int
    size: int
    evaluation: bool = False  # fresh reset seeds, none of them shared
    explore: bool = True  # or take the most likely actions

    def shards(self, actors: int = 1) -> list[range]:
        """Return the episodes' places, in even shares that keep this many actors busy."""
        count = min(self.size, actors * math.ceil(self.size / (actors * LANES)))
        return [range(self.size * i // count, self.size * (i + 1) // count) for i in range(count)]


class Sampler(Protocol):
    episodes_by_host: Counter[str]  # since it was last cleared; empty unless Ray spreads the work

    def begin(self, weights: Weights, batch: Batch) -> None:
        """Set any other processes to work on what `sample` will be asked for next."""

    def sample(self, weights: Weights, batch: Batch) -> list[Rollout]:
        """Return the batch's episodes, in order."""


class LocalSampler:
    """Rolls out in this process, with one forward pass a step for all of a shard's episodes."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._settings, self.episodes_by_host = settings, Counter[str]()
        self.envs: list[Env] = [make_env(settings)]
        self.policy = Policy(layouts_of(self.envs[0]), settings)
        self._quick = self.policy.quickest()
        self._lanes = min(max(LANE_NUMBERS // self.policy.layouts.observation.width, 1), LANES)
        self._making_seconds = 0.0

    def begin(self, weights: Weights, batch: Batch) -> None:
        """There is no other process to work ahead."""

    def sample(
        self, weights: Weights, batch: Batch, shards: list[range] | None = None
    ) -> list[Rollout]:
        load_weights(self.policy, weights)
        shards = shards or batch.shards()
        self._make_envs(min(max(map(len, shards)), self._lanes))
        count = len(self.envs)
        shards = [s[first : first + count] for s in shards for first in range(0, len(s), count)]
        try:
            return [rollout for places in shards for rollout in self._roll_out(batch, places)]
        except Exception as error:
            raise PgkqError(f"environment {self._settings.env}: {describe(error)}") from error

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _make_envs(self, count: int) -> None:
        while len(self.envs) < count:
            if len(self.envs) >= FEWEST_ENVS and self._making_seconds > MAKING_SECONDS:
                break
            began = time.monotonic()
            self.envs.append(make_env(self._settings))
            self._making_seconds += time.monotonic() - began

    def _roll_out(self, batch: Batch, places: range) -> list[Rollout]:
        settings, layout = self._settings, self.policy.layouts.observation
        key = [batch.seed, batch.iteration, batch.evaluation]
        groups = np.array(places) // (1 if batch.evaluation else settings.group_size)
        seeds = np.random.default_rng(key).integers(2**31, size=batch.size)[groups].tolist()
        head, is_rqmc = self._quick.head, settings.sampling == "rqmc"
        noise = Noise(key, places, batch.size, head.entries, is_rqmc, head.variates)
        lanes = _Lanes(self._quick, min(self._lanes, batch.size), places, batch.explore)
        live = list(range(len(places)))

        steps: list[Any] = [start(self.envs[slot], seeds[slot]) for slot in live]
        seen = layout.stack([step[0] for step in steps])
        tape = Tape(seeds, seen, settings.info_keys)
        while True:
            rows = layout.encode(seen)
            if not np.isfinite(rows).all():
                seed = seeds[live[int(np.isfinite(rows).all(axis=1).argmin())]]
                raise PgkqError(
                    f"it gave an observation with NaN or infinity after reset seed {seed}"
                )
            going = [not (step[2] or step[3]) for step in steps] if len(tape) else []
            if not all(going):
                tape.end(live, steps)
                live, steps = (list(compress(items, going)) for items in (live, steps))
                if not live:
                    if batch.iteration == 1:
                        tape.check_info_keys()
                    return list(map(partial(_named, batch), places, tape.rollouts()))
                rows = rows[going]
            variates = noise.at(len(tape)) if batch.explore else None
            draws, actions = lanes.act(live, rows, variates, self._allowed(live, steps))
            # The copy keeps the record true if the environment changes its argument.
            steps = [self.envs[slot].step(a) for slot, a in zip(live, actions.copy(), strict=True)]
            seen = layout.stack([step[0] for step in steps])
            tape.record(live, seen, draws, actions, steps)

    def _allowed(self, live: list[int], steps: list[Any]) -> Array | None:
        layouts = self.policy.layouts
        if not layouts.mask:
            return None
        pairs = zip(live, steps, strict=True)
        return allowed(layouts, [mask_of(layouts, self.envs[i], s[0], s[-1]) for i, s in pairs])


class _Lanes:
    """Acts for the live episodes of a shard, each in its own row of a full forward pass."""

    def __init__(self, policy: Policy, count: int, places: range, explore: bool) -> None:
        self._policy, self._lanes = policy, np.array(places) % count
        self._rows = np.zeros((count, policy.layouts.observation.width), np.float32)
        middle = np.full((count, policy.head.entries), 0.5)
        self._variates = policy.head.variates(middle) if explore else None
        self._allowed = np.ones((count, policy.head.outputs), bool) if policy.layouts.mask else None

    def act(
        self, live: list[int], rows: Array, variates: Array | None, allowed: Array | None
    ) -> tuple[Array, Array]:
        lanes = self._lanes if len(live) == len(self._lanes) else self._lanes[live]
        self._rows[lanes] = rows
        if self._variates is not None:
            self._variates[self._lanes] = variates
        if self._allowed is not None:
            self._allowed[lanes] = allowed
        draws, actions = self._policy.act(self._rows, self._variates, self._allowed)
        return draws.take(lanes, 0), actions.take(lanes, 0)


def _named(batch: Batch, place: int, rollout: Rollout) -> Rollout:
    """With the content in the id, a stored score can never meet a different episode."""
    digest = content_digest(rollout.episode)
    name = episode_id(batch.run_id, batch.iteration, batch.evaluation, place, digest)
    return replace(rollout, episode=replace(rollout.episode, id=name))
