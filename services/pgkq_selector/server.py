"""The selector as a gRPC service. It can serve several runs, each with a ledger of its own."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import grpc
from pydantic import ValidationError

from pgkq_protos.codec import SAFE_ID
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.layout import Layouts
from pgkq_protos.settings import MAX_EPISODES, ListenSettings, SelectionSettings
from pgkq_protos.transport import Endpoint, serving
from pgkq_protos.v1 import selector_pb2 as pb
from pgkq_protos.v1 import selector_pb2_grpc
from pgkq_selector import wire
from pgkq_selector.buyer import Buyer
from pgkq_selector.ledger import Ledger
from pgkq_selector.networks import device_context
from pgkq_selector.purse import Purse
from pgkq_selector.session import Session, Waiting


class OpenRun:
    """A run's session, and what its learner has yet to hear of the ledger."""

    def __init__(self, run: pb.OpenRequest.Run, entries: Iterator[pb.LedgerEntry], path: Path):
        settings = SelectionSettings.model_validate_json(run.settings_json)
        layouts = Layouts.model_validate_json(run.layouts_json)
        endpoint = Endpoint.model_validate_json(run.reward_endpoint_json)
        self._mirror, self._mark, self._known = run.mirror, 0, set[str]()
        self._confirmed = 0
        self.on_device = device_context(settings.device)
        self.busy, self.is_closed = threading.Lock(), False
        with ExitStack() as stack:
            self._ledger = stack.enter_context(closing(Ledger(path)))
            self._ledger.merge(map(wire.decode_entry, self._noting(entries)), trust=False)
            if run.mix:
                self._ledger.forget_sources()
            self._buyer = Buyer(self._ledger, endpoint, settings)
            self.session = Session(settings, layouts, Purse(settings, self._ledger, self._buyer))
            stack.pop_all()

    def _noting(self, entries: Iterator[pb.LedgerEntry]) -> Iterator[pb.LedgerEntry]:
        for entry in entries:
            self._known.add(entry.episode.id)
            yield entry

    def confirm(self) -> None:
        """A learner that calls again without opening has had all the news so far."""
        self._confirmed = self._mark

    def news(self, waiting: int) -> Iterator[pb.SelectResponse]:
        records, self._mark = self._ledger.changes(self._mark)
        for record in records if self._mirror else []:
            episode = None if record.id in self._known else self._ledger.episode(record.id)
            self._known.add(record.id)
            entry = wire.encode_entry(record, episode)
            yield pb.SelectResponse(update=pb.SelectResponse.Update(entry=entry))
        yield pb.SelectResponse(update=pb.SelectResponse.Update(waiting=waiting))

    def stop(self) -> list[pb.LedgerEntry]:
        """Stop buying, and return the changes that the learner may not have heard of."""
        self.is_closed = True
        self._buyer.close()
        with self.busy, closing(self._ledger):
            # The last call may have been cut off, so none of its news counts as heard.
            records = self._ledger.changes(self._confirmed)[0] if self._mirror else []
            return [wire.encode_entry(r, self._ledger.episode(r.id)) for r in records]


class SelectorServicer(selector_pb2_grpc.SelectorServiceServicer):
    def __init__(self, ledger_path: Callable[[str], Path]) -> None:
        self._ledger_path = ledger_path
        self._runs: dict[str, OpenRun] = {}
        self._opening = threading.Lock()

    def Open(
        self, requests: Iterator[pb.OpenRequest], context: grpc.ServicerContext
    ) -> pb.OpenResponse:
        run = next(requests, pb.OpenRequest()).run
        with _as_status(context), self._opening:
            if not SAFE_ID.fullmatch(run.run_id):
                raise PgkqError("a run id takes letters, digits, - and _")
            if earlier := self._runs.pop(run.run_id, None):
                earlier.stop()
            entries = (request.entry for request in requests)
            self._runs[run.run_id] = OpenRun(run, entries, self._ledger_path(run.run_id))
        return pb.OpenResponse()

    def Select(
        self, requests: Iterator[pb.SelectRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.SelectResponse]:
        batch = next(requests, pb.SelectRequest()).batch
        run = self._runs.get(batch.run_id)
        if run is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "this run is not open")
        with _as_status(context):
            candidates = []
            for request in requests:
                candidates.append(wire.decode_candidate(request.candidate))
                if len(candidates) > MAX_EPISODES + min(batch.replayed, 2 * MAX_EPISODES):
                    raise PgkqError(f"a batch takes at most {MAX_EPISODES} episodes")
            # A cut-off stream can look like one that ended, and half a batch must buy nothing.
            if len(candidates) != batch.size or batch.size <= batch.replayed:
                raise PgkqError(f"expected {batch.size} episodes, got {len(candidates)}")
            run.confirm()
            if batch.evaluation:
                waiting = run.session.evaluate(batch.iteration, candidates)
            else:
                fresh = batch.size - batch.replayed
                waiting = run.session.select(
                    batch.iteration, candidates[:fresh], batch.state, candidates[fresh:]
                )
            yield from _replies(run, waiting)

    def Close(
        self, request: pb.CloseRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.LedgerEntry]:
        with self._opening:
            run = self._runs.pop(request.run_id, None)
            entries = run.stop() if run else []
        yield from entries

    def close(self) -> None:
        with self._opening:
            while self._runs:
                self._runs.popitem()[1].stop()


def _replies(run: OpenRun, waiting: Waiting) -> Iterator[pb.SelectResponse]:
    """The lock is never held across a reply, which a frozen learner might not take."""
    selection, count = None, 0
    while selection is None:
        with run.busy, run.on_device():
            if run.is_closed:
                raise PgkqError("the run was stopped, or opened by another learner")
            try:
                count = next(waiting)
            except StopIteration as done:
                selection, count = done.value, 0
            news = list(run.news(count))
        yield from news
    for recalled, credits in (False, selection.credits), (True, selection.recalled):
        for credit in credits:
            yield pb.SelectResponse(credit=wire.encode_credit(credit, recalled))
    report = selection.report.model_dump_json()
    yield pb.SelectResponse(
        outcome=pb.SelectResponse.Outcome(report_json=report, state=selection.state)
    )


@contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except (PgkqError, ValidationError) as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, describe(error))
    except grpc.RpcError:
        raise  # the caller has gone
    except Exception as error:
        logging.exception("the selector failed")
        context.abort(grpc.StatusCode.INTERNAL, describe(error))


@contextmanager
def serving_selector(
    ledger_path: Callable[[str], Path], listen: ListenSettings, port: int, token: str
) -> Iterator[str]:
    """Yield the address of a selector that keeps run `id`'s ledger at `ledger_path(id)`."""
    with closing(SelectorServicer(ledger_path)) as servicer:
        add = partial(selector_pb2_grpc.add_SelectorServiceServicer_to_server, servicer)
        with serving("pgkq.v1.SelectorService", add, listen, port, token) as address:
            yield address
