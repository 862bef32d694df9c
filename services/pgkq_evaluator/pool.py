"""Worker processes, started as needed and replaced when they fail."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from pgkq_evaluator.job import Lasting
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError, Unscorable, describe

Factory = Callable[[], Callable[[Episode], Any]]
PRESTARTED = 16


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """End a process that leads its own session, with all that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def exit_cause(code: int) -> str:
    return f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"


class Worker:
    def __init__(self, pickled: bytes) -> None:
        self._pickled, self._is_ready = pickled, False
        self._calls, theirs = multiprocessing.Pipe()
        watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        with theirs, watched:
            ends = theirs.fileno(), watched.fileno()
            command = [sys.executable, "-P", "-m", "pgkq_evaluator.worker", *map(str, ends)]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=ends, start_new_session=True
            )

    def prepare(self, check: Callable[[], None]) -> None:
        """Load the user's code, which is free, and so comes before any attempt is counted."""
        if not self._is_ready:
            try:
                self.ask((sys.path, self._pickled), check)
            except Unscorable as error:
                raise Lasting(f"cannot load the reward: {error}") from None
            self._is_ready = True

    def ask(self, message: Any, check: Callable[[], None]) -> Any:
        try:
            self._calls.send(message)
            while not self._calls.poll(0.1):
                check()
                if self.process.poll() is not None:
                    raise EOFError
            worked, result = self._calls.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            self.close()
            raise Unscorable(
                f"its process ended with {exit_cause(self.process.returncode)}"
            ) from None
        except BaseException:
            self.close()
            raise
        if not worked:
            raise Unscorable(result)
        return result

    def close(self) -> None:
        if self.process.returncode is None:
            kill_group(self.process)
        self._lifeline.close()


class WorkerPool:
    def __init__(self, factory: Factory, size: int) -> None:
        try:
            self._pickled = cloudpickle.dumps(factory)
        except Exception as error:
            raise PgkqError(f"cannot send the reward to its process: {describe(error)}") from None
        self._lock = threading.Lock()
        self._idle = [Worker(self._pickled) for _ in range(min(size, PRESTARTED))]
        self._all = list(self._idle)
        try:
            self._idle[-1].prepare(lambda: None)
        except BaseException:
            self.close()
            raise

    def call(self, episode: Episode, check: Callable[[], None], begin: Callable[[], None]) -> Any:
        """Run `begin` once a worker is ready, and `check` now and then while it works."""
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.process.poll() is None]
            if not self._idle:
                self._idle.append(Worker(self._pickled))
                self._all = [w for w in self._all if w.process.returncode is None] + self._idle
            worker = self._idle.pop()
        try:
            worker.prepare(check)
            begin()
            return worker.ask(episode, check)
        finally:
            with self._lock:
                self._idle.append(worker)

    def close(self) -> None:
        with self._lock:
            for worker in self._all:
                worker.close()
