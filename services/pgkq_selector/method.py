"""What every method of choosing and weighing episodes works with."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from pgkq_protos.episode import Array
from pgkq_protos.selection import Candidate, Credit
from pgkq_protos.snapshot import State


@dataclass(frozen=True)
class Trace:
    """An episode as rows of numbers."""

    id: str
    states: Array  # [T + 1, width]
    actions: Array  # [T, width]
    terminated: bool
    features: Array = field(default_factory=lambda: np.zeros(0, np.float32))  # the user's own

    def __len__(self) -> int:
        return len(self.actions)

    @cached_property
    def summary(self) -> Array:
        """The last state, the average state and action, the ending, and the user's features."""
        averages = self.states[1:].mean(0), self.actions.mean(0)
        ending = [len(self), self.terminated]
        return np.concatenate([self.states[-1], *averages, ending, self.features])


@dataclass(frozen=True)
class Batch:
    iteration: int
    candidates: list[Candidate]
    traces: list[Trace]
    rng: np.random.Generator


@dataclass(frozen=True)
class Purchase:
    index: int  # in the batch
    is_random: bool  # drawn uniformly, so its score measures the policy
    predicted: float | None = None


@dataclass(frozen=True)
class Score:
    """What was paid for, with higher being better."""

    id: str
    total: float
    rewards: Array | None  # [T], if the reward gave them


@dataclass(frozen=True)
class Account:
    """What a method may know of the ledger when it chooses."""

    limit: int  # the most that may be bought now
    spent: int
    training_budget: int
    awaited: list[str]  # bought, but not to be used yet
    success: Array  # [N], each candidate's chance of getting a usable score
    has_just_failed: bool = False


@dataclass(frozen=True)
class Weighing:
    credits: list[Credit] = field(default_factory=list)
    predicted_return: float | None = None
    undiscounted: bool = False
    confidence: float = 1.0
    notice: str = ""
    totals: list[float] = field(default_factory=list)  # the model's, for each episode of the batch


class Method(Protocol):
    def choose(self, batch: Batch, account: Account) -> list[Purchase]: ...

    def weigh(self, batch: Batch, due: list[Score], scores: list[Score]) -> Weighing:
        """Take the scores that fall due in this iteration, and all that may be used so far."""

    def recall(self, traces: list[Trace], scores: list[Score]) -> list[Credit]:
        """Return today's rewards for those of some older episodes that the method can value."""

    def state(self) -> State: ...

    def restore(self, state: State, scores: list[Score]) -> None: ...


def draw_uniformly(batch: Batch, count: int) -> list[Purchase]:
    indices = batch.rng.choice(len(batch.traces), min(count, len(batch.traces)), replace=False)
    return [Purchase(int(index), is_random=True) for index in indices]
