"""Sends recorded episodes to the reward server, and writes what comes back to the ledger."""

import math
import threading
import time
from collections import deque
from typing import Any

import grpc
from grpc import StatusCode

from pgkq_protos.codec import read_response
from pgkq_protos.errors import Unscorable, describe
from pgkq_protos.settings import SelectionSettings
from pgkq_protos.transport import Endpoint, connection_trouble, is_busy, is_lasting, without_secrets
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1.reward_pb2_grpc import RewardServiceStub
from pgkq_selector.ledger import Ledger

MAX_PAUSE_SECONDS = 5.0


class _Halt(Exception):
    """The run has stopped, so this episode stays as it is until it resumes."""


class Buyer:
    """Follows each episode in a thread of its own, with at most `workers` inside their timeout."""

    def __init__(self, ledger: Ledger, endpoint: Endpoint, settings: SelectionSettings) -> None:
        self._ledger, self._endpoint, self._settings = ledger, endpoint, settings
        self._channel = endpoint.connect(ping_seconds=330)
        self._stub = RewardServiceStub(self._channel)
        self._lock = ledger.changed
        self._queue: deque[str] = deque()
        self._in_slots: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._halted = threading.Event()
        self._last_answer = time.monotonic()
        self._failures_in_a_row, self._last_failed = 0, ""
        records = ledger.records()
        self._has_scored = any(r.status == "scored" and r.is_bought for r in records)
        self._source = next((r.source for r in records if r.source), "")
        self.fault = ""
        self.submit([r.id for r in records if r.is_bought and not r.is_final])

    def submit(self, ids: list[str]) -> None:
        with self._lock:
            self._queue.extend(ids)
            slots = self._settings.workers or 1
            while self._queue and len(self._in_slots) < slots and not self._halted.is_set():
                episode_id = self._queue.popleft()
                if self._ledger[episode_id].status != "overdue":
                    self._in_slots.add(episode_id)
                thread = threading.Thread(target=self._follow, args=[episode_id], daemon=True)
                self._threads = [t for t in self._threads if t.is_alive()] + [thread]
                thread.start()

    def close(self, grace_seconds: float = 3.0) -> None:
        """Start nothing more, and give the calls under way a moment to bring in their scores."""
        self._halted.set()
        with self._lock:
            self._lock.wait_for(lambda: not self._in_slots, grace_seconds)
        self._channel.close()
        for thread in self._threads:
            thread.join()

    def _follow(self, episode_id: str) -> None:
        try:
            self._buy(episode_id)
        except _Halt:
            pass
        except Exception as error:
            self._halt(describe(error))
        finally:
            self._free_slot(episode_id)

    def _free_slot(self, episode_id: str) -> None:
        with self._lock:
            self._in_slots.discard(episode_id)
            self.submit([])
            self._lock.notify_all()

    def _halt(self, fault: str) -> None:
        with self._lock:
            if not self._halted.is_set():
                self.fault = self._redacted(fault)
            self._halted.set()
            self._lock.notify_all()

    def _buy(self, episode_id: str) -> None:
        request = pb.ScoreRequest(
            episode=self._ledger.episode(episode_id),
            timeout_seconds=self._settings.timeout,
            budget=self._settings.max_paid,
        )
        clock, pause, trouble = _Clock(), 0.05, "the run stopped"
        is_poll, counts_itself = self._ledger[episode_id].status == "pending", False
        answered = time.monotonic()
        while not (record := self._ledger[episode_id]).is_final:
            if not is_poll and record.attempts >= self._settings.max_attempts:
                return self._fail(
                    episode_id, f"gave up after {record.attempts} attempts: {trouble}"
                )
            self._await_connection()
            if not is_poll:
                status = "overdue" if record.status == "overdue" else "sent"
                self._ledger.update(episode_id, status=status, attempts=record.attempts + 1)
                clock.running = True
            began = time.monotonic()
            try:
                response = self._call(request, clock)
                self._take(episode_id, response, request, clock)
                is_poll, counts_itself = True, response.HasField("attempts")
                answered = self._last_answer = time.monotonic()
            except grpc.RpcError as error:
                trouble = error.details() or error.code().name
                clock.running, pause = False, max(pause, 0.5)
                if is_busy(error) or is_lasting(error):
                    self._ledger.update(episode_id, status=record.status, attempts=record.attempts)
                elif not counts_itself:
                    is_poll = False  # the server may have lost its work, and bill it again
                self._judge(
                    episode_id, error, trouble, answered if is_poll or is_busy(error) else None
                )
            if not self._ledger[episode_id].is_final:
                if self._halted.wait(pause - (time.monotonic() - began)):
                    raise _Halt
                pause = min(pause * 1.5, MAX_PAUSE_SECONDS)

    def _await_connection(self) -> None:
        """Wait without calling, so that a refused connection costs no attempt."""
        deadline = time.monotonic() + self._settings.patience
        while not self._halted.is_set():
            if not (trouble := connection_trouble(self._channel, 5)):
                return
            if time.monotonic() > deadline:
                self._halt(f"cannot reach the reward server at {self._endpoint.target}: {trouble}")
            self._halted.wait(0.2)
        raise _Halt

    def _call(self, request: pb.ScoreRequest, clock: "_Clock") -> pb.ScoreResponse:
        """Make one call. It has no deadline, because cutting it off would lose a late score."""
        request.expected_source, request.paid = self._source, self._ledger.paid
        call: Any = self._stub.Score.future(request, metadata=self._endpoint.metadata)
        while True:
            try:
                response: pb.ScoreResponse = call.result(0.1)
                return response
            except grpc.FutureTimeoutError:
                self._check_timeout(request.episode.id, clock)

    def _check_timeout(self, episode_id: str, clock: "_Clock") -> None:
        timeout = self._settings.timeout
        if clock.seconds() > timeout and self._ledger[episode_id].status != "overdue":
            self._fail(episode_id, f"no score within the timeout of {timeout:g} s", "overdue")
            self._free_slot(episode_id)

    def _judge(
        self, episode_id: str, error: grpc.RpcError, details: str, free_since: float | None
    ) -> None:
        """End the episode or the run, if the error calls for it. Free retries end with patience."""
        with self._lock:
            others = self._in_slots - {episode_id}
            is_working = any(self._ledger[other].status == "sent" for other in others)
            waited = time.monotonic() - max(free_since or math.inf, self._last_answer)
            if is_lasting(error):
                self._halt(f"the reward server says: {details}")
            elif error.code() == StatusCode.INVALID_ARGUMENT:
                self._fail(episode_id, details)
            elif waited > self._settings.patience and not is_working:
                self._halt(f"the reward server keeps saying: {details}")

    def _take(
        self, episode_id: str, response: pb.ScoreResponse, request: pb.ScoreRequest, clock: "_Clock"
    ) -> None:
        record = self._ledger[episode_id]
        attempts = max(response.attempts, 1) if response.HasField("attempts") else record.attempts
        if response.WhichOneof("result") == "pending" and response.episode_id == episode_id:
            if response.pending.queued:
                clock.reset()
            clock.running = not response.pending.queued
            status = "overdue" if record.status == "overdue" else "pending"
            if (status, attempts) != (record.status, record.attempts):
                self._ledger.update(episode_id, status=status, attempts=attempts)
            return self._check_timeout(episode_id, clock)
        try:
            score, rewards = read_response(response, episode_id, request.episode.actions.shape[0])
        except Unscorable as error:
            return self._fail(episode_id, str(error), attempts=attempts)
        with self._lock:
            self._source = self._source or response.source
            self._has_scored, self._failures_in_a_row = True, 0
            self._ledger.update(
                episode_id,
                status="scored",
                score=score,
                rewards=None if self._settings.one_score else rewards,
                attempts=attempts,
                source=response.source,
                seconds=clock.seconds(),
                reason="came after the timeout" if record.status == "overdue" else "",
            )

    def _fail(self, episode_id: str, reason: str, status: str = "failed", **changes: Any) -> None:
        with self._lock:
            record = self._ledger[episode_id]
            # A frozen policy may give one unscorable episode again and again. That is no outage.
            content = (
                episode_id.rpartition("-")[2] if record.purpose == "evaluation" else episode_id
            )
            self._failures_in_a_row += record.status != "overdue" and content != self._last_failed
            self._last_failed = content
            limit = self._settings.max_failures
            if self._failures_in_a_row >= (limit if self._has_scored else math.ceil(limit / 2)):
                self._halt(f"{self._failures_in_a_row} scores in a row failed. The last: {reason}")
            self._ledger.update(episode_id, status=status, reason=self._redacted(reason), **changes)

    def _redacted(self, text: str) -> str:
        """Return a server's words as one line that is safe to store and to print."""
        text = without_secrets(text, [value for _, value in self._endpoint.metadata])[:2000]
        return "".join(character if character.isprintable() else " " for character in text)


class _Clock:
    """Counts the seconds for which `running` is true."""

    def __init__(self) -> None:
        self._running = False
        self.reset()

    def reset(self) -> None:
        self._total, self._since = 0.0, time.monotonic()

    def seconds(self) -> float:
        return self._total + (time.monotonic() - self._since) * self._running

    @property
    def running(self) -> bool:
        return self._running

    @running.setter
    def running(self, value: bool) -> None:
        self._total, self._since, self._running = self.seconds(), time.monotonic(), value
