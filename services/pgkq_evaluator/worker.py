"""A process that runs the user's code, so that a hang or a crash costs one episode only."""

import asyncio
import inspect
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from pgkq_protos.episode import Episode
from pgkq_protos.errors import Unscorable, describe


def main(calls: Connection, lifeline: int) -> None:
    """Receive the import path and a pickled factory, and then answer episodes with its product."""
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    sys.path[:], pickled = calls.recv()
    try:
        function: Callable[[Episode], Any] = pickle.loads(pickled)()
    except Exception as error:
        return calls.send((False, describe(error)))
    calls.send((True, None))
    while True:
        episode = calls.recv()
        try:
            calls.send((True, function(episode)))
        except Unscorable as error:
            calls.send((False, str(error) or "unscorable"))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            hint = ". Keys of the info come only if --info-keys names them"
            hint *= isinstance(error, KeyError) and "info" in (frame.line or "")
            calls.send((False, f"{describe(error)} (in {frame.name}, line {frame.lineno}){hint}"))


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def awaiting(function: Callable[[Episode], Any]) -> Callable[[Episode], Any]:
    """Run a plain or async function. One event loop serves all calls, so clients can be kept."""
    loop = asyncio.new_event_loop()

    def call(episode: Episode) -> Any:
        result = function(episode)
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    return call


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])), int(sys.argv[2]))
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)
