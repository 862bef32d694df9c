"""One run's selection: choose, buy, wait for the scores, and weigh."""

from collections.abc import Generator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from pgkq_protos.codec import decode_episode
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Candidate, Credit, Selection
from pgkq_protos.settings import SelectionSettings
from pgkq_protos.snapshot import pack, unpack
from pgkq_selector.bayes.buying import Bayes
from pgkq_selector.estimate import estimate, final_estimate, wildness
from pgkq_selector.hazards import Hazards
from pgkq_selector.ledger import Record
from pgkq_selector.method import Account, Batch, Method, Purchase, Score, Trace
from pgkq_selector.pay_all import PayAll
from pgkq_selector.purse import Purse
from pgkq_selector.tracing import Tracer

Waiting = Generator[int, None, Selection]  # yields the number of scores still awaited


class Session:
    """All that it knows is in the ledger, or in the state that each call takes and returns."""

    def __init__(self, settings: SelectionSettings, layouts: Layouts, purse: Purse) -> None:
        self._settings, self._tracer, self._purse = settings, Tracer(layouts), purse
        self._sign = -1.0 if settings.minimize else 1.0
        self.load = lru_cache(256)(self._load)
        self._scores: dict[str, Score] = {}
        self._state: bytes | None = None  # the one that the method and the hazards are in

    def select(
        self, iteration: int, candidates: list[Candidate], state: bytes, replayed: list[Candidate]
    ) -> Waiting:
        settings, purse = self._settings, self._purse
        if state != self._state:
            self._restore(state)
        self._state = None
        rng = np.random.default_rng([settings.seed, iteration, 5])
        batch = Batch(iteration, candidates, self._traces(candidates), rng)

        purchases = self._method.choose(batch, self._account(batch))
        bought = {record.id for record in purse.buy(iteration, candidates, purchases, self._sign)}
        chosen = self._held[str(iteration)] = [t.id for t in batch.traces if t.id in bought]
        waited = yield from purse.wait_for(purse.usable(iteration))

        usable = purse.usable(iteration)
        scores, outcomes = self._sort_out(usable)
        held = set(self._held.pop(str(iteration - settings.lag), []))
        weighing = self._method.weigh(batch, [s for s in scores if s.id in held], scores)
        self._hazards.learn(outcomes, batch)
        stake = 2 * float(np.ptp([score.total for score in scores] or [0])) or 1.0
        credits = weighing.credits + self._hazards.credits(batch.traces, stake)

        drawn = [
            r.total for r in usable if r.id in held and r.purpose == "random" and not outcomes[r.id]
        ]
        known = [candidate.known_total for candidate in candidates]
        predicted, finished = weighing.predicted_return, purse.is_finished(iteration)
        totals = [self._sign * t + free for t, free in zip(weighing.totals, known, strict=False)]
        report = purse.report(
            chosen=chosen,
            batch_returns=[float(f"{total:.6g}") for total in totals],
            measured_return=estimate(np.array(drawn)).mean,
            predicted_return=None if predicted is None else self._sign * predicted + np.mean(known),
            notice=weighing.notice,
            confidence=weighing.confidence * (1 - self._hazards.unexplained),
            undiscounted=weighing.undiscounted,
            finished=finished,
            evaluation_size=purse.reserve(iteration) if finished else 0,
            waited_seconds=waited,
        )
        models = {"method": self._method.state(), "hazards": self._hazards.state()}
        self._state = pack({**models, "held": self._held})
        return Selection(credits, report, self._state, self._recall(replayed, scores, stake))

    def evaluate(self, iteration: int, candidates: list[Candidate]) -> Waiting:
        purse = self._purse
        purchases = [Purchase(index, is_random=True) for index in range(len(candidates))]
        records = purse.buy(iteration, candidates, purchases, self._sign, evaluation=True)
        yield from purse.wait_for(records)
        result = final_estimate([purse.ledger[r.id] for r in records], purse.usable(iteration))
        return Selection([], purse.report(evaluation=result), b"")

    def _recall(self, replayed: list[Candidate], scores: list[Score], stake: float) -> list[Credit]:
        if not replayed:
            return []
        traces = self._traces(replayed)
        risks = {credit.episode_id: credit.bonus for credit in self._hazards.credits(traces, stake)}
        return [
            replace(credit, bonus=credit.bonus + risks.get(credit.episode_id, 0))
            for credit in self._method.recall(traces, scores)
        ]

    def new_method(self) -> Method:
        if self._settings.method == "bayes":
            return Bayes(self._settings, self.load)
        if self._settings.method == "all":
            return PayAll(self._settings, self.load)
        from pgkq_selector.kq import KernelQuadrature  # GPyTorch takes a second to import

        return KernelQuadrature(self._settings, self._tracer.step_width, self.load)

    def _restore(self, state: bytes) -> None:
        self._method, self._hazards = self.new_method(), Hazards(self.load)
        self._held: dict[str, list[str]] = {}  # by iteration, what the learner still holds
        if state:
            saved = unpack(state)
            records = self._purse.ledger.records()
            scores = [self._score(record) for record in records if record.status == "scored"]
            self._method.restore(saved["method"], scores)
            self._hazards.restore(saved["hazards"])
            self._held = saved["held"]

    def _account(self, batch: Batch) -> Account:
        success = 1 + np.clip(self._hazards.expected(batch.traces), -0.99, 0)
        awaited = [name for names in self._held.values() for name in names]
        spent, budget = (
            self._purse.spent(batch.iteration),
            self._purse.training_budget(batch.iteration),
        )
        is_usable = batch.iteration + self._settings.lag <= self._settings.last_iteration
        return Account(
            max(budget - spent, 0) * is_usable,
            spent,
            budget,
            awaited,
            success,
            self._hazards.is_fresh,
        )

    def _sort_out(self, records: list[Record]) -> tuple[list[Score], dict[str, float]]:
        """Return the scores to learn from, and every episode's outcome for the hazard model."""
        scores = [self._score(record) for record in records if record.status == "scored"]
        wild = wildness(np.array([score.total for score in scores]))
        outcomes = dict.fromkeys((record.id for record in records), -1.0)
        outcomes.update(zip((score.id for score in scores), wild.tolist(), strict=True))
        return [score for score in scores if not outcomes[score.id]], outcomes

    def _score(self, record: Record) -> Score:
        if record.id not in self._scores:
            rewards = None if record.rewards is None else self._sign * np.array(record.rewards)
            self._scores[record.id] = Score(record.id, self._sign * record.scored_total, rewards)
        return self._scores[record.id]

    def _traces(self, candidates: list[Candidate]) -> list[Trace]:
        return [self._tracer(candidate.episode, candidate.features) for candidate in candidates]

    def _load(self, episode_id: str) -> Trace:
        ledger = self._purse.ledger
        return self._tracer(decode_episode(ledger.episode(episode_id)), ledger[episode_id].features)
