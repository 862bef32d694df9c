"""`all`: plain policy gradients, with every episode paid for."""

from collections.abc import Callable

import numpy as np

from pgkq_protos.selection import Credit
from pgkq_protos.settings import SelectionSettings
from pgkq_protos.snapshot import State
from pgkq_selector.method import Account, Batch, Purchase, Score, Trace, Weighing, draw_uniformly


class PayAll:
    def __init__(self, settings: SelectionSettings, load: Callable[[str], Trace]) -> None:
        self._settings, self._load = settings, load

    def choose(self, batch: Batch, account: Account) -> list[Purchase]:
        return draw_uniformly(batch, account.limit)

    def weigh(self, batch: Batch, due: list[Score], scores: list[Score]) -> Weighing:
        credits = [self._credit(score, 1 / len(due), len(self._load(score.id))) for score in due]
        is_whole = self._settings.credit == "last" and any(s.rewards is None for s in due or scores)
        return Weighing(credits, undiscounted=is_whole)

    def recall(self, traces: list[Trace], scores: list[Score]) -> list[Credit]:
        steps = {trace.id: len(trace) for trace in traces}
        return [self._credit(score, 1, steps[score.id]) for score in scores if score.id in steps]

    def _credit(self, score: Score, weight: float, steps: int) -> Credit:
        if score.rewards is not None:
            return Credit(score.id, weight, score.rewards)
        if self._settings.credit == "spread":
            return Credit(score.id, weight, np.full(steps, score.total / steps))
        return Credit(score.id, weight, np.zeros(steps), bonus=score.total)

    def state(self) -> State:
        return {}

    def restore(self, state: State, scores: list[Score]) -> None:
        """There is nothing to restore."""
