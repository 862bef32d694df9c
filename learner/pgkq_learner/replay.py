"""SAC's replay buffer. It holds no paid or modelled rewards: those are asked for at each use."""

from collections import deque
from dataclasses import replace

import numpy as np

from pgkq_protos.episode import Episode
from pgkq_protos.selection import Candidate
from pgkq_protos.snapshot import State

SAMPLE_STEPS, SAMPLE_EPISODES = 32_000, 1024  # bound what one iteration sends to the selector


class Replay:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._newest = capacity, 0
        self._episodes: deque[Candidate] = deque()

    def add(self, batch: list[Candidate]) -> None:
        self._episodes += [replace(c, episode=replace(c.episode, info={})) for c in batch]
        self._newest, steps = len(batch), sum(len(c.episode) for c in self._episodes)
        while steps > self._capacity and len(self._episodes) > self._newest:
            steps -= len(self._episodes.popleft().episode)

    def sample(self, rng: np.random.Generator) -> list[Candidate]:
        """Return the latest batch, and older episodes at random."""
        episodes = list(self._episodes)
        sample, steps = episodes[-self._newest :], 0
        for index in rng.permutation(len(episodes) - self._newest)[:SAMPLE_EPISODES]:
            if steps < SAMPLE_STEPS:
                sample.append(episodes[index])
                steps += len(sample[-1].episode)
        return sample

    def state(self) -> list[State]:
        return [vars(c) | {"episode": vars(c.episode)} for c in self._episodes]

    def restore(self, state: list[State]) -> None:
        self._episodes = deque(
            replace(Candidate(**c), episode=Episode(**c["episode"])) for c in state
        )
