"""What the learner and the selector tell each other."""

from dataclasses import dataclass, field
from typing import Protocol

from pydantic import BaseModel

from pgkq_protos.episode import Array, Episode


@dataclass(frozen=True)
class Candidate:
    """An episode, with what the selector needs to know of the policy that made it."""

    episode: Episode
    key: str = ""
    known: Array | None = None  # the free part of the reward: [T] rewards, or [1] score
    features: Array | None = None  # [width], the user's own
    values: Array | None = None  # [T + 1]
    score_sketch: Array | None = None  # [T, width]

    @property
    def known_total(self) -> float:
        return 0.0 if self.known is None else float(self.known.sum())


@dataclass(frozen=True)
class Credit:
    """One episode's part in the loss.

    The main term's weights sum to one, and it trains the critic and has it as baseline.
    A residual is a correction to that term, and has no baseline.
    """

    episode_id: str
    weight: float
    rewards: Array  # [T]
    bonus: float = 0.0  # for the episode as a whole: it counts in full at every step
    residual: bool = False


class Estimate(BaseModel, frozen=True):
    """A mean return, measured on episodes that were drawn uniformly and paid for."""

    mean: float | None
    interval: tuple[float, float] | None  # 95%; None with too few episodes
    scored: int
    failed: int
    wild: int = 0  # scored, and left out as absurdly far from all the others

    @property
    def failure_rate(self) -> float:
        return self.failed / (self.scored + self.failed + self.wild or 1)


class Report(BaseModel):
    """Where a run stands. Counts are running totals, and returns are in the user's units."""

    paid: int
    failed: int
    repeated: int  # attempts beyond the first
    reused: int  # stored scores that were taken for free
    last_failure: str = ""
    chosen: list[str] = []  # ids bought from this batch
    batch_returns: list[float] = []  # the model's for each episode of this batch
    measured_return: float | None = None  # of this iteration's uniformly drawn, paid episodes
    predicted_return: float | None = None  # of the batch, by the model or the quadrature
    evaluation: Estimate | None = None
    confidence: float = 1.0  # the share of the gradient that is signal, and not doubt
    notice: str = ""
    undiscounted: bool = False  # the objective is one score an episode
    finished: bool = False
    evaluation_size: int = 0  # episodes reserved for the final evaluation
    waited_seconds: float = 0.0


@dataclass(frozen=True)
class Selection:
    credits: list[Credit]
    report: Report
    state: bytes  # the selector's, to be saved with the learner's and sent with the next batch
    recalled: list[Credit] = field(default_factory=list)  # for those replayed that it can value


class Selector(Protocol):
    def select(
        self, iteration: int, batch: list[Candidate], state: bytes, replayed: list[Candidate]
    ) -> Selection:
        """Buy from the batch. `replayed` episodes are not for sale, and get today's rewards."""

    def evaluate(self, iteration: int, batch: list[Candidate]) -> Report:
        """Pay for every episode, and learn from none."""
