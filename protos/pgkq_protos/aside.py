"""Work in another thread, which Ctrl-C can't reach.

An interrupt that lands inside a `threading.Condition`, as in gRPC or a `Future`, can leave it
locked for good. So this uses only primitives that are written in C.
"""

import _thread
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Aside(Generic[Result]):
    def __init__(self, work: Callable[[], Result]) -> None:
        self._error: BaseException | None = None
        self._is_done, self._running = False, _thread.allocate_lock()
        self._running.acquire()
        _thread.start_new_thread(self._run, (work,))

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._result = work()
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._running.release()

    def wait(self, seconds: float) -> bool:
        """Return whether the work has ended."""
        return self._is_done or self._running.acquire(timeout=seconds)

    def result(self) -> Result:
        while not self.wait(0.2):  # a signal that another thread got is noticed between waits
            pass
        if self._error:
            raise self._error
        return self._result
