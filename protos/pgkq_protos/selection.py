"""What the learner and the selector tell each other."""

from dataclasses import dataclass
from typing import Protocol

from pydantic import BaseModel

from pgkq_protos.episode import Array, Episode


@dataclass(frozen=True)
class Candidate:
    """An episode, with what the selector needs to know of the policy that made it."""

    episode: Episode
    key: str = ""
    values: Array | None = None  # [T + 1]
    score_sketch: Array | None = None  # [T, width]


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


class Report(BaseModel):
    """Where a run stands. Counts are running totals, and returns are in the user's units."""

    paid: int
    failed: int
    repeated: int  # attempts beyond the first
    reused: int  # stored scores that were taken for free
    last_failure: str = ""
    chosen: list[str] = []  # ids bought from this batch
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


class Selector(Protocol):
    def select(
        self, iteration: int, batch: list[Candidate], state: bytes, evaluation: bool = False
    ) -> Selection: ...
