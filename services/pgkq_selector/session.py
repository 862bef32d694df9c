"""One run's selection: choose, buy, wait for the scores, and weigh."""

from collections.abc import Generator
from functools import lru_cache

import numpy as np
from scipy import sparse

from pgkq_protos.codec import decode_episode
from pgkq_protos.episode import Episode
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Candidate, Selection
from pgkq_protos.settings import SelectionSettings
from pgkq_protos.snapshot import pack, unpack
from pgkq_selector.bayes.buying import Bayes
from pgkq_selector.estimate import estimate
from pgkq_selector.hazards import Hazards, wildness
from pgkq_selector.ledger import Record
from pgkq_selector.method import Account, Batch, Method, Purchase, Score, Trace
from pgkq_selector.pay_all import PayAll
from pgkq_selector.purse import Purse

MAX_STATE_WIDTH = 384  # the models see wider observations through a random projection
Waiting = Generator[int, None, Selection]  # yields the number of scores still awaited


class Session:
    """All that it knows is in the ledger, or in the state that each call takes and returns."""

    def __init__(self, settings: SelectionSettings, layouts: Layouts, purse: Purse) -> None:
        self._settings, self._layouts, self._purse = settings, layouts, purse
        self._sign = -1.0 if settings.minimize else 1.0
        width = layouts.observation.width
        self._projection = _count_sketch(width) if width > MAX_STATE_WIDTH else None
        self.load = lru_cache(256)(lambda i: self._trace(decode_episode(purse.ledger.episode(i))))
        self._scores: dict[str, Score] = {}
        self._state: bytes | None = None  # the one that the method and the hazards are in

    def select(self, iteration: int, candidates: list[Candidate], state: bytes) -> Waiting:
        settings, purse = self._settings, self._purse
        if state != self._state:
            self._restore(state)
        self._state = None
        rng = np.random.default_rng([settings.seed, iteration, 5])
        batch = Batch(iteration, candidates, [self._trace(c.episode) for c in candidates], rng)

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
        credits = weighing.credits + self._hazards.credits(batch, stake)

        drawn = [
            r.score for r in usable if r.id in held and r.purpose == "random" and not outcomes[r.id]
        ]
        predicted, finished = weighing.predicted_return, purse.is_finished(iteration)
        report = purse.report(
            chosen=chosen,
            measured_return=estimate(np.array(drawn)).mean,
            predicted_return=None if predicted is None else self._sign * predicted,
            notice=weighing.notice,
            confidence=weighing.confidence * (1 - self._hazards.unexplained),
            undiscounted=weighing.undiscounted,
            finished=finished,
            evaluation_size=purse.reserve(iteration) if finished else 0,
            waited_seconds=waited,
        )
        models = {"method": self._method.state(), "hazards": self._hazards.state()}
        self._state = pack({**models, "held": self._held})
        return Selection(credits, report, self._state)

    def evaluate(self, iteration: int, candidates: list[Candidate]) -> Waiting:
        purse = self._purse
        purchases = [Purchase(index, is_random=True) for index in range(len(candidates))]
        records = purse.buy(iteration, candidates, purchases, self._sign, evaluation=True)
        yield from purse.wait_for(records)
        paid = [s for record in records if (s := purse.ledger[record.id].score) is not None]
        earlier = [r.score for r in purse.usable(iteration) if r.score is not None]
        wild = wildness(np.array(paid + earlier))[: len(paid)]
        result = estimate(
            np.array(paid)[wild == 0], failed=len(records) - len(paid), wild=int(abs(wild).sum())
        )
        return Selection([], purse.report(evaluation=result), b"")

    def new_method(self) -> Method:
        if self._settings.method == "bayes":
            return Bayes(self._settings, self.load)
        if self._settings.method == "all":
            return PayAll(self._settings, self.load)
        from pgkq_selector.kq import KernelQuadrature  # GPyTorch takes a second to import

        inputs = min(self._layouts.observation.width, MAX_STATE_WIDTH) + self._layouts.action.width
        return KernelQuadrature(self._settings, inputs, self.load)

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
        success = 1 + np.clip(self._hazards.expected(batch), -0.99, 0)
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

    def _trace(self, episode: Episode) -> Trace:
        states = self._layouts.observation.encode(episode.observations)
        if self._projection is not None:
            states = np.ascontiguousarray(states @ self._projection)
        actions = self._layouts.action.encode(episode.actions)
        return Trace(episode.id, states, actions, episode.terminated)


def _count_sketch(width: int) -> sparse.csr_array:
    """Return a projection that adds each input, with a random sign, to one random column."""
    rng = np.random.default_rng(0)
    signs, columns = (
        rng.choice(np.array([-1, 1], np.float32), width),
        rng.integers(MAX_STATE_WIDTH, size=width),
    )
    return sparse.csr_array((signs, (np.arange(width), columns)), (width, MAX_STATE_WIDTH))
