"""The learner's end of the selector service. It rides out restarts, and copies the ledger."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import grpc
import tenacity
from grpc import StatusCode

from pgkq_protos.aside import Aside
from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Candidate, Credit, Report, Selection
from pgkq_protos.transport import Endpoint
from pgkq_protos.v1 import selector_pb2 as pb
from pgkq_protos.v1.selector_pb2_grpc import SelectorServiceStub
from pgkq_selector import wire
from pgkq_selector.ledger import Ledger

PASSING = (StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND, StatusCode.CANCELLED)


class SelectorClient:
    def __init__(
        self, endpoint: Endpoint, run: pb.OpenRequest.Run, mirror: Ledger | None, patience: float
    ) -> None:
        self._endpoint, self._run, self._mirror, self._patience = endpoint, run, mirror, patience
        self._channel = endpoint.connect(ping_seconds=10)
        self._stub = SelectorServiceStub(self._channel)
        self._is_open = self._is_closing = False
        self._under_way: Aside[Selection] | None = None
        self._cancel: Callable[[], object] = lambda: None
        self.listeners: list[Callable[[int], None]] = []  # told how many scores are awaited

    def select(
        self, iteration: int, batch: list[Candidate], state: bytes, replayed: list[Candidate]
    ) -> Selection:
        head = pb.SelectRequest.Batch(iteration=iteration, state=state, replayed=len(replayed))
        return self._call(head, batch + replayed)

    def evaluate(self, iteration: int, batch: list[Candidate]) -> Report:
        return self._call(
            pb.SelectRequest.Batch(iteration=iteration, evaluation=True), batch
        ).report

    def _call(self, head: pb.SelectRequest.Batch, batch: list[Candidate]) -> Selection:
        head.run_id, head.size = self._run.run_id, len(batch)
        requests = [pb.SelectRequest(batch=head)]
        requests += [pb.SelectRequest(candidate=wire.encode_candidate(c)) for c in batch]
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, grpc.RpcError) and error.code() in PASSING
            ),
            # Time spent inside a call may be hours of honest waiting, so only the pauses count.
            stop=lambda attempt: attempt.idle_for >= self._patience or self._is_closing,
            wait=tenacity.wait_exponential(0.05, max=1),
            reraise=True,
        )
        try:
            self._under_way = Aside(lambda: retrying(self._select, requests))
            return self._under_way.result()
        except grpc.RpcError as error:
            if error.code() == StatusCode.FAILED_PRECONDITION:
                raise PgkqError(error.details()) from None
            raise PgkqError(f"the selector at {self._endpoint.target}: {error.details()}") from None

    def _select(self, requests: list[pb.SelectRequest]) -> Selection:
        metadata = self._endpoint.metadata
        if not (self._is_open or self._is_closing):
            self._stub.Open(self._opening(), metadata=metadata)
            self._run.mix = False
        self._is_open = False  # until this call succeeds, since a broken one may have lost news
        credits, recalled, entries = list[Credit](), list[Credit](), []
        replies = self._stub.Select(iter(requests), metadata=metadata)
        self._cancel = replies.cancel
        try:
            for reply in () if self._is_closing else replies:
                match reply.WhichOneof("part"):
                    case "update" if reply.update.HasField("entry"):
                        entries.append(reply.update.entry)
                    case "update":
                        self._copy(entries)
                        entries.clear()
                        for listener in self.listeners:
                            listener(reply.update.waiting)
                    case "credit":
                        kind = recalled if reply.credit.recalled else credits
                        kind.append(wire.decode_credit(reply.credit))
                    case "outcome":
                        self._is_open = True
                        report = Report.model_validate_json(reply.outcome.report_json)
                        return Selection(credits, report, reply.outcome.state, recalled)
        finally:
            replies.cancel()
        raise PgkqError("the selector ended its reply early")

    def _opening(self) -> Iterator[pb.OpenRequest]:
        yield pb.OpenRequest(run=self._run)
        if self._mirror is not None:
            for record in self._mirror.records():
                yield pb.OpenRequest(
                    entry=wire.encode_entry(record, self._mirror.episode(record.id))
                )

    def _copy(self, entries: list[pb.LedgerEntry]) -> None:
        if self._mirror is not None and entries:
            self._mirror.merge(map(wire.decode_entry, entries), trust=True)

    def close(self) -> None:
        """Stop the buying. If the selector is out of reach, a resume fetches what is missing."""
        self._is_closing = True
        self._cancel()
        if self._under_way:
            self._under_way.wait(5)
        with self._channel, suppress(grpc.RpcError):
            request = pb.CloseRequest(run_id=self._run.run_id)
            self._copy(list(self._stub.Close(request, 30, self._endpoint.metadata)))
