"""Failures and wild scores: kept out of the reward model, yet avoided if behaviour causes them."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from pgkq_protos.episode import Array
from pgkq_protos.selection import Credit
from pgkq_protos.snapshot import State
from pgkq_selector.bayes.checks import TrackRecord
from pgkq_selector.bayes.model import RewardModel
from pgkq_selector.method import Batch, Trace

MOST_NOISE = 0.4  # the share of the outcomes' variance that a model which explains them may miss


class Hazards:
    """Models each episode's outcome: -1 if it failed or was wildly bad, 1 if wildly good, else 0.

    It steers the policy only once it explains them, so that failures which strike at random
    add no noise.
    """

    def __init__(self, load: Callable[[str], Trace]) -> None:
        self._load = load
        self._model, self._record = RewardModel(load), TrackRecord()
        self._seen: dict[str, float] = {}

    def learn(self, outcomes: dict[str, float], batch: Batch) -> None:
        if not any(outcomes.values()):
            return
        new = [name for name in outcomes if name not in self._seen]
        if self._model.known and new:
            predictions = self._model.predict(list(map(self._load, new)))
            for name, prediction in zip(new, predictions, strict=True):
                self._record.check(np.array([prediction.total]), np.array([outcomes[name]]), 0)
        if any(outcomes.get(name) != outcome for name, outcome in self._seen.items()):
            self._model = RewardModel(self._load)
        self._seen = outcomes
        self._model.learn(self._observed(), True, batch.traces, batch.rng)

    @property
    def is_fresh(self) -> bool:
        """Whether the latest purchase was lost."""
        return bool(next(reversed(self._seen.values()), 0))

    @property
    def unexplained(self) -> float:
        """The share of the latest purchases that were lost for no reason known so far."""
        latest = list(self._seen.values())[-6:]
        return 0.0 if not latest or self._explains else float(np.mean(np.abs(latest)))

    @property
    def _explains(self) -> bool:
        if sum(map(bool, self._seen.values())) < 3 or len(set(self._seen.values())) < 2:
            return False
        return self._record.has_skill or self._model.fit.kernel.noise < MOST_NOISE

    def expected(self, traces: list[Trace]) -> Array:
        """Return each episode's expected outcome. Past -1, it still points the way back."""
        if not self._explains:
            return np.zeros(len(traces))
        return np.array([prediction.total for prediction in self._model.predict(traces)])

    def credits(self, traces: list[Trace], stake: float) -> list[Credit]:
        """Return the term that makes a sure failure cost `stake`."""
        expected = self.expected(traces)
        if 1 not in self._seen.values():
            expected = np.minimum(expected, 0)  # no episode is safer than safe
        if not np.ptp(expected):
            return []
        return [
            Credit(trace.id, 1 / len(expected), np.zeros(len(trace)), stake * gap, residual=True)
            for trace, gap in zip(traces, expected - expected.mean(), strict=True)
        ]

    def _observed(self) -> dict[str, Array]:
        return {name: np.array([outcome]) for name, outcome in self._seen.items()}

    def state(self) -> State:
        return {"model": self._model.state(), "record": asdict(self._record), "seen": self._seen}

    def restore(self, state: State) -> None:
        self._seen, self._record = state["seen"], TrackRecord(**state["record"])
        self._model.restore(state["model"], self._observed())
