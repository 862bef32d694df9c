"""A run's budget: what may still be bought, buying it once, and waiting for the scores."""

import time
from collections.abc import Generator
from typing import Any

from pgkq_protos.codec import encode_episode
from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Candidate, Report
from pgkq_protos.settings import SelectionSettings
from pgkq_selector.buyer import Buyer
from pgkq_selector.ledger import Ledger, Purpose, Record, copy_from
from pgkq_selector.method import Purchase

MAX_EVALUATION = 30


def evaluation_share(budget: int, already: int = 0) -> int:
    """Return the size of a final evaluation. All of a run's take a tenth of its budget at most."""
    return min(budget // 10 - already, MAX_EVALUATION)


class Purse:
    """Answers count earlier iterations only, so that a repeated iteration gets the same ones."""

    def __init__(self, settings: SelectionSettings, ledger: Ledger, buyer: Buyer) -> None:
        self._settings, self.ledger, self._buyer = settings, ledger, buyer

    def spent(self, iteration: int) -> int:
        """Return how many episodes were bought for training before this iteration."""
        return sum(r.purpose != "evaluation" for r in self._bought_before(iteration))

    def reserve(self, iteration: int) -> int:
        """Return what is held back for the final evaluation."""
        if self._settings.method != "bayes":
            return 0
        left = self._settings.max_paid - len(self._bought_before(iteration))
        allowed = evaluation_share(self._settings.max_paid, self._evaluated(iteration))
        return max(0, min(allowed, left))

    def training_budget(self, iteration: int) -> int:
        return self._settings.max_paid - self._evaluated(iteration) - self.reserve(iteration)

    def is_finished(self, iteration: int) -> bool:
        """`bayes` can learn without buying. The others end once their last scores are used."""
        settings = self._settings
        is_spent = self.spent(iteration - settings.lag + 1) >= self.training_budget(iteration)
        can_go_on = settings.method == "bayes" and settings.iterations
        return iteration >= settings.last_iteration or (is_spent and not can_go_on)

    def usable(self, iteration: int) -> list[Record]:
        """Return the records that this iteration learns from."""
        newest = max(iteration - self._settings.lag, 0)
        return [
            r for r in self.ledger.records() if r.iteration <= newest and r.purpose != "evaluation"
        ]

    def buy(
        self,
        iteration: int,
        candidates: list[Candidate],
        purchases: list[Purchase],
        sign: float,
        evaluation: bool = False,
    ) -> list[Record]:
        """Record and send the purchases, unless this iteration has made its own already."""
        ledger = self.ledger
        with ledger.changed:
            records = ledger.records()
            earlier = [
                record
                for record in records
                if record.iteration == iteration and (record.purpose == "evaluation") == evaluation
            ]
            if earlier or not purchases:
                return earlier
            originals = {
                r.key: r for r in records if r.key and not r.copy_of and r.status != "failed"
            }
            entries = []
            for purchase in purchases:
                candidate = candidates[purchase.index]
                purpose: Purpose = "random" if purchase.is_random else "chosen"
                record = Record(
                    id=candidate.episode.id,
                    iteration=iteration,
                    purpose="evaluation" if evaluation else purpose,
                    key=candidate.key,
                    predicted=None if purchase.predicted is None else sign * purchase.predicted,
                ).noting(candidate)
                if record.key and originals.setdefault(record.key, record) is not record:
                    record = copy_from(record, originals[record.key])
                entries.append((record, encode_episode(candidate.episode)))
            ledger.buy(entries, self._settings.max_paid)
            self._buyer.submit([record.id for record, _ in entries if record.is_bought])
        return [record for record, _ in entries]

    def wait_for(self, records: list[Record]) -> Generator[int, None, float]:
        """Yield the number still unsettled at each change, and return the seconds waited."""
        began, open_ids = time.monotonic(), [record.id for record in records]
        while True:
            with self.ledger.changed:
                if self._buyer.fault:
                    raise PgkqError(self._buyer.fault)
                open_ids = [i for i in open_ids if not self.ledger[i].is_settled]
                if not open_ids:
                    self._check_sources()
                    return time.monotonic() - began
                self.ledger.changed.wait(0.25)
            yield len(open_ids)

    def report(self, **fields: Any) -> Report:
        records = self.ledger.records()
        bought = [record for record in records if record.is_bought]
        reasons = [record.reason for record in bought if record.status in ("failed", "overdue")]
        return Report(
            paid=self.ledger.paid,
            failed=len(reasons),
            last_failure=reasons[-1] if reasons else "",
            repeated=sum(max(record.attempts - 1, 0) for record in bought),
            reused=sum(
                bool(record.copy_of) and record.purpose != "inherited" for record in records
            ),
            **fields,
        )

    def _check_sources(self) -> None:
        sources = list(dict.fromkeys(r.source for r in self.ledger.records() if r.source))
        if len(sources) > 1:
            raise PgkqError(
                f"the reward server has changed from {sources[0]!r} to {sources[-1]!r}; "
                "pass --mix to use the scores of both"
            )

    def _bought_before(self, iteration: int) -> list[Record]:
        return [r for r in self.ledger.records() if r.is_bought and r.iteration < iteration]

    def _evaluated(self, iteration: int) -> int:
        return sum(record.purpose == "evaluation" for record in self._bought_before(iteration))
