"""Pays for a list of episodes outside any training run, as `check` and `evaluate` do."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from pgkq.endpoints import local_reward_server
from pgkq_evaluator.job import Backend
from pgkq_protos.aside import Aside
from pgkq_protos.selection import Candidate
from pgkq_protos.settings import CallSettings, RewardSettings, SelectionSettings
from pgkq_protos.transport import Endpoint
from pgkq_selector.buyer import Buyer
from pgkq_selector.ledger import LEDGER, Ledger, Record
from pgkq_selector.method import Purchase
from pgkq_selector.purse import Purse


def pay_for(
    candidates: list[Candidate], reward: Endpoint | Backend, settings: RewardSettings, folder: Path
) -> list[Record]:
    """Keep the ledger in `folder`. If that has one already, finish its purchases instead."""
    calls = vars(CallSettings.taken_from(settings)) | {"workers": settings.slots}
    limits = SelectionSettings.parse(calls | {"budget": len(candidates)})
    with ExitStack() as stack:
        if not isinstance(reward, Endpoint):
            reward = local_reward_server(stack, reward, "", settings, folder)
        ledger = stack.enter_context(closing(Ledger(folder / LEDGER)))
        purse = Purse(limits, ledger, stack.enter_context(closing(Buyer(ledger, reward, limits))))
        purchases = [Purchase(index, is_random=True) for index in range(len(candidates))]
        # The ledger's lock is kept out of this thread, where Ctrl-C lands.
        records = Aside(partial(purse.buy, 1, candidates, purchases, 1, evaluation=True)).result()
        waiting = purse.wait_for(records)
        while Aside(partial(next, waiting, 0)).result():
            pass
        return [ledger[record.id] for record in records]
