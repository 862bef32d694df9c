"""What a back end works with: the job for one episode, and the faults that it can raise."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from pgkq_evaluator.store import Store
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError, Unscorable

# Overdue work is left to finish, since a late score is still worth having, but not for ever.
PATIENCE_IN_TIMEOUTS = 5


class Passing(Exception):
    """The attempt failed, perhaps at a price, and another may work."""


class Refused(Exception):
    """The scorer is busy or out of reach, and did no work."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Lasting(PgkqError):
    """No episode can be scored until the user mends something. No work was done."""


class Stopped(Exception):
    """The server is shutting down. The episode is taken up again after a restart."""


@dataclass(eq=False)
class Job:
    episode: Episode
    timeout: float
    max_attempts: int
    store: Store
    stopping: threading.Event
    budget: int = 0
    paid: int = 0
    changed: threading.Condition = field(default_factory=threading.Condition)
    started: float | None = None
    is_done: bool = False
    fault: str = ""
    on_start: Callable[[], None] = lambda: None
    last_trouble: str = "the server stopped"

    def start(self) -> None:
        """Start the timeout. Until then the episode counts as queued."""
        with self.changed:
            if self.started is None:
                self.started = time.monotonic()
                self.on_start()
                self.changed.notify_all()

    def bill(self) -> None:
        """Record, durably, that work which may cost money is about to begin."""
        self.check()
        attempts = self.store.attempts(self.episode.id)
        if attempts >= self.max_attempts:
            raise Unscorable(f"gave up after {attempts} attempts: {self.last_trouble}")
        self.store.add_attempts(self.episode.id, 1)
        self.start()

    def refund(self) -> None:
        self.store.add_attempts(self.episode.id, -1)

    @property
    def seconds_left(self) -> float:
        """Until the work is given up."""
        spent = 0 if self.started is None else time.monotonic() - self.started
        return PATIENCE_IN_TIMEOUTS * self.timeout - spent

    def check(self) -> None:
        """Raise if the work should end now."""
        self.pause(0)
        if self.seconds_left <= 0:
            limit = PATIENCE_IN_TIMEOUTS * self.timeout
            raise Unscorable(
                f"no score within the timeout of {self.timeout:g} s, nor in {limit:g} s"
            )

    def pause(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise Stopped


class Backend(Protocol):
    def score(self, job: Job) -> Any:
        """Return one score or one reward a step. Any other exception fails this episode only."""

    def close(self) -> None: ...
