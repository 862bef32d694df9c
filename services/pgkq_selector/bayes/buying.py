"""The method itself: buy while the gradient is in doubt, and give every episode its posterior."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from pgkq_protos.selection import Credit
from pgkq_protos.settings import SelectionSettings
from pgkq_protos.snapshot import State
from pgkq_selector.bayes.acquisition import GradientError, gradient_map
from pgkq_selector.bayes.checks import TrackRecord
from pgkq_selector.bayes.fitting import Observed
from pgkq_selector.bayes.model import Prediction, RewardModel
from pgkq_selector.method import Account, Batch, Purchase, Score, Trace, Weighing, draw_uniformly

TOLERANCE = 0.25  # the share of the gradient's expected square that may be error
NEGLIGIBLE = 0.01  # of the largest squared gradient so far
PACE = 0.9  # by a share x of the run, at most x^PACE of the budget is spent
AUDIT_EVERY = 5  # purchases
NO_SIGNAL = (
    "The scores are not yet predicted better than chance, so no progress is claimed. They may be "
    "too few, or the reward constant, pure noise, very sparse, or about something unobserved."
)


def allowance(settings: SelectionSettings, iteration: int, account: Account) -> int:
    """Return the most that this batch may buy, so that the budget lasts the run."""
    if settings.batch_price:
        return min(settings.batch_price, account.limit)
    share = min(iteration / (settings.last_iteration - settings.lag), 1)
    due = math.ceil(account.training_budget * share**PACE) - account.spent
    # Spending at most grows by half, so that each purchase is chosen by a model that has most data.
    return max(0, min(due, max(2, account.spent // 2), account.limit))


class Bayes:
    def __init__(self, settings: SelectionSettings, load: Callable[[str], Trace]) -> None:
        self._settings, self._load = settings, load
        self._model, self._record = RewardModel(load), TrackRecord()
        self._next_audit = 0  # the iteration by which something is bought, however sure the model
        self._since_audit = 0
        self._is_advanced = False
        self._confidence = self._peak = 0.0

    def choose(self, batch: Batch, account: Account) -> list[Purchase]:
        purchases = self._purchases(batch, account)
        after = replace(account, spent=account.spent + len(purchases))
        soon = after.spent + allowance(self._settings, batch.iteration + 1, after)
        self._is_advanced = soon > self._settings.max_paid / 3
        return purchases

    def _purchases(self, batch: Batch, account: Account) -> list[Purchase]:
        most = allowance(self._settings, batch.iteration, account)
        if not self._model.known:
            return draw_uniformly(
                batch, most if self._settings.batch_price or account.spent else min(most, 1)
            )
        picks = self._pick(batch, account, most)
        if not picks:
            return []
        self._next_audit = batch.iteration + 2 + batch.iteration // 2
        expected = self._model.predict([batch.traces[index] for index in picks])
        return [Purchase(i, picks[i], e.total) for i, e in zip(picks, expected, strict=True)]

    def _pick(self, batch: Batch, account: Account, most: int) -> dict[int, bool]:
        """Return the episodes to buy, each with whether it was drawn uniformly."""
        model = self._model
        sketches = [c.score_sketch for c in batch.candidates if c.score_sketch is not None]
        model.keep(batch.traces)
        gradient, probes = gradient_map(model, batch.traces, sketches)
        signal = float((gradient @ model.mean).square().sum()) / model.fit.kernel.noise
        error = GradientError(model.whiten(gradient), probes)
        for trace in map(self._load, account.awaited):
            error.observe(model.probes([trace])[0])
        # Near an optimum the gradient vanishes, and an error that is small beside its past is none.
        unit = model.fit.kernel.noise * model.fit.scale**2
        self._peak = max(self._peak, signal * unit * self._confidence * self._record.has_skill)
        signal = max(signal, NEGLIGIBLE * self._peak / unit)
        enough = TOLERANCE * (signal / self._record.inflation + error.remaining)
        can_be_sure = (
            self._record.has_skill and self._record.drift < 0.5 and not self._settings.batch_price
        )
        can_be_sure &= not account.has_just_failed
        picks: dict[int, bool] = {}
        uniform = batch.rng.permutation(len(batch.traces)).tolist()
        while len(picks) < min(most, len(batch.traces)):
            is_sure = error.remaining < enough and can_be_sure
            if is_sure and (picks or batch.iteration < self._next_audit):
                break
            self._since_audit += 1
            is_audit = is_sure or self._since_audit >= AUDIT_EVERY or self._record.drift > 0.5
            if is_audit or self._settings.select == "random":
                index = next(index for index in uniform if index not in picks)
                # Only a draw from the whole batch is uniform on it.
                picks[index] = index == uniform[sum(picks.values())]
                self._since_audit = 0
            else:
                # An episode of one step is a design, and the best one scored is a result in itself.
                is_hopeful = self._since_audit % 2 == 0 and max(map(len, batch.traces)) == 1
                worth = model.hopes(batch.traces, error.doubts()) if is_hopeful else error.gains()
                gains = (worth - worth.min()) * account.success
                gains[list(picks)] = -np.inf
                picks[index := int(gains.argmax())] = False
            error.observe(index)
        self._confidence = signal / (signal + self._record.inflation * error.remaining or 1)
        return picks

    def weigh(self, batch: Batch, due: list[Score], scores: list[Score]) -> Weighing:
        if not scores:
            return Weighing()
        model, observed = self._model, _observed(scores)
        one_score = any(score.rewards is None for score in scores)
        unseen = due
        if not model.known and len(scores) >= 8:
            # A large first lot, as from an earlier ledger, can earn a track record at once.
            unseen = scores[1::2][-16:]
            held_out = {score.id for score in unseen}
            rest = {name: seen for name, seen in observed.items() if name not in held_out}
            model.learn(rest, one_score, batch.traces, batch.rng)
        passed = True
        for score in unseen if model.known and one_score == model.one_score else []:
            expected, surprise = model.surprise(self._load(score.id), observed[score.id])
            passed &= self._record.check(expected, observed[score.id], surprise)
        if not passed:
            self._next_audit = batch.iteration + 1
        model.learn(observed, one_score, batch.traces, batch.rng, surprised=not passed)

        predictions = model.credit(batch.traces)
        credits = [
            Credit(trace.id, 1 / len(predictions), prediction.rewards, prediction.bonus)
            for trace, prediction in zip(batch.traces, predictions, strict=True)
        ]
        credits += self._residuals(due, observed, len(predictions))
        has_skill = self._record.has_skill
        return Weighing(
            credits if _vary(scores) else [],
            float(np.mean([p.total for p in predictions])) if has_skill else None,
            undiscounted=one_score,
            confidence=max(self._confidence, self._record.drift * bool(due)),
            notice=NO_SIGNAL if self._is_advanced and len(scores) > 1 and not has_skill else "",
            totals=[prediction.total for prediction in predictions],
        )

    def recall(self, traces: list[Trace], scores: list[Score]) -> list[Credit]:
        predictions = self._model.credit(traces) if scores and _vary(scores) else []
        return [
            Credit(t.id, 1, p.rewards, p.bonus) for t, p in zip(traces, predictions, strict=False)
        ]

    def _residuals(self, due: list[Score], observed: Observed, size: int) -> list[Credit]:
        """Add what the model misses of the paid episodes, the more the worse it has predicted."""
        distrust = self._record.unexplained**2
        if not due or distrust < 0.05:
            return []
        weight = max(
            distrust / (distrust * len(due) + (1 - distrust) * size), self._record.drift / len(due)
        )
        predictions = self._model.predict([self._load(score.id) for score in due])
        return [
            _residual(score.id, weight, observed[score.id], prediction)
            for score, prediction in zip(due, predictions, strict=True)
        ]

    def state(self) -> State:
        return {
            "model": self._model.state(),
            "record": asdict(self._record),
            "next_audit": self._next_audit,
            "since_audit": self._since_audit,
            "confidence": self._confidence,
            "peak": self._peak,
        }

    def restore(self, state: State, scores: list[Score]) -> None:
        self._model.restore(state["model"], _observed(scores, state["model"]["one_score"]))
        self._record, self._confidence = TrackRecord(**state["record"]), state["confidence"]
        self._peak = state["peak"]
        self._next_audit, self._since_audit = state["next_audit"], state["since_audit"]


def _observed(scores: list[Score], one_score: bool | None = None) -> Observed:
    """If any episode came with one score, all are taken as one score."""
    if one_score is None:
        one_score = any(score.rewards is None for score in scores)
    return {
        s.id: np.array([s.total]) if one_score or s.rewards is None else s.rewards for s in scores
    }


def _vary(scores: list[Score]) -> bool:
    """Whether anything paid for tells one behaviour from another."""
    return any(
        score.total != scores[0].total or (score.rewards is not None and np.ptp(score.rewards) > 0)
        for score in scores
    )


def _residual(name: str, weight: float, observed: np.ndarray, prediction: Prediction) -> Credit:
    gap = observed - prediction.of(observed)
    if len(gap) == len(prediction.rewards):
        return Credit(name, weight, gap, residual=True)
    return Credit(name, weight, np.zeros_like(prediction.rewards), float(gap[0]), residual=True)
