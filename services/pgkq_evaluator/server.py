"""The reward service: runs each episode's job once, and stores its outcome before replying."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from pgkq_evaluator.job import Backend, Job, Lasting, Passing, Refused, Stopped
from pgkq_evaluator.store import SCORES, Store
from pgkq_evaluator.values import as_reward
from pgkq_protos.codec import decode_episode
from pgkq_protos.errors import PgkqError, Unscorable, describe
from pgkq_protos.settings import ListenSettings, RewardSettings
from pgkq_protos.transport import headers_of, serving, token_of, without_secrets
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1 import reward_pb2_grpc

FIRST_HOLD_SECONDS, HOLD_SECONDS = 0.25, 10.0  # how long a call waits before it says "pending"
MAX_QUEUE = 4096


class RewardServicer(reward_pb2_grpc.RewardServiceServicer):
    def __init__(
        self, backend: Backend, source: str, settings: RewardSettings, store: Store
    ) -> None:
        self._backend, self._source, self._settings, self._store = backend, source, settings, store
        self._secrets = [token_of(settings), *headers_of(settings).values()]
        self._lock = threading.RLock()
        self._jobs: dict[str, Job] = {}
        self._queue: list[Job] = []
        self._in_slots: set[Job] = set()
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()

    def Score(self, request: pb.ScoreRequest, context: grpc.ServicerContext) -> pb.ScoreResponse:
        episode_id = request.episode.id
        with self._lock:
            if stored := self._store.response(episode_id):
                return stored
            is_new = episode_id not in self._jobs
            job = self._admit(request, context) if is_new else self._jobs[episode_id]
        job.budget, job.paid = request.budget, request.paid
        with job.changed:
            # The caller's timeout starts when it hears that the job has.
            was_queued = job.started is None and not is_new
            job.changed.wait_for(
                lambda: job.is_done or (was_queued and job.started is not None),
                min(FIRST_HOLD_SECONDS if is_new else HOLD_SECONDS, job.timeout / 4),
            )
        if job.fault:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, job.fault)
        return self._store.response(episode_id) or pb.ScoreResponse(
            episode_id=episode_id,
            pending=pb.ScoreResponse.Pending(queued=job.started is None),
            attempts=self._store.attempts(episode_id),
        )

    def _admit(self, request: pb.ScoreRequest, context: grpc.ServicerContext) -> Job:
        if request.expected_source not in ("", self._source):
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the reward has changed from {request.expected_source} to {self._source}; "
                "pass --mix to use the scores of both",
            )
        if len(self._queue) >= MAX_QUEUE:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        try:
            episode = decode_episode(request.episode)
        except PgkqError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        timeout = request.timeout_seconds if request.timeout_seconds > 0 else self._settings.timeout
        timeout = min(timeout, threading.TIMEOUT_MAX / 10)
        job = Job(episode, timeout, self._settings.max_attempts, self._store, self._stopping)
        self._jobs[episode.id] = job
        self._queue.append(job)
        self._fill_slots()
        return job

    def _fill_slots(self, freed: Job | None = None) -> None:
        with self._lock:
            self._in_slots -= {freed}
            while self._queue and len(self._in_slots) < self._settings.slots:
                self._in_slots.add(job := self._queue.pop(0))
                thread = threading.Thread(target=self._run, args=[job], daemon=True)
                self._threads = [t for t in self._threads if t.is_alive()] + [thread]
                thread.start()

    def _run(self, job: Job) -> None:
        overdue = threading.Timer(job.timeout, self._fill_slots, [job])
        overdue.daemon, job.on_start = True, overdue.start
        try:
            response = pb.ScoreResponse(episode_id=job.episode.id, **self._outcome(job))
            response.source, response.attempts = self._source, self._store.attempts(job.episode.id)
            self._store.finish(response)
        except Stopped:
            return
        except PgkqError as error:
            job.fault = without_secrets(str(error), self._secrets)
        finally:
            overdue.cancel()
        with self._lock:
            del self._jobs[job.episode.id]  # after a fault, the next call starts afresh
            self._fill_slots(job)
        with job.changed:
            job.is_done = True
            job.changed.notify_all()

    def _outcome(self, job: Job) -> dict[str, Any]:
        try:
            reward = as_reward(self._score_patiently(job), len(job.episode))
        except (Stopped, PgkqError):
            raise
        except Exception as error:
            reason = (
                str(error) or "unscorable" if isinstance(error, Unscorable) else describe(error)
            )
            return {"failure": {"reason": without_secrets(reason, self._secrets)[:2000]}}
        if isinstance(reward, list) and not self._settings.one_score:
            return {"rewards": {"values": reward}}
        return {"score": math.fsum(reward) if isinstance(reward, list) else reward}

    def _score_patiently(self, job: Job) -> Any:
        """Retry with back-off. `Job.bill` ends the paid attempts, and patience the free ones."""
        if self._settings.reward_delay:
            job.start()
            job.pause(self._settings.reward_delay)
        pause, refused_since = 0.25, math.inf
        while True:
            try:
                job.pause(0)
                return self._backend.score(job)
            except Passing as error:
                job.last_trouble, refused_since = str(error), math.inf
                job.pause(pause)
            except Refused as error:
                refused_since = min(refused_since, time.monotonic())
                if time.monotonic() - refused_since > self._settings.patience:
                    raise Lasting(str(error)) from None
                job.pause(max(pause, min(error.retry_after, 3600)))
            pause = min(2 * pause, 10)

    def close(self) -> None:
        with self._lock:
            self._stopping.set()
            self._queue.clear()
        deadline = time.monotonic() + 2
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))


@contextmanager
def serving_rewards(
    backend: Backend,
    source: str,
    settings: RewardSettings,
    folder: Path,
    listen: ListenSettings,
    port: int,
    token: str,
) -> Iterator[str]:
    """Yield the address of a server that keeps its scores in `folder`."""
    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(folder / SCORES)))
        servicer = stack.enter_context(closing(RewardServicer(backend, source, settings, store)))
        add = partial(reward_pb2_grpc.add_RewardServiceServicer_to_server, servicer)
        yield stack.enter_context(serving("pgkq.v1.RewardService", add, listen, port, token))
