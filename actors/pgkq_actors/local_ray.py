"""Starts a Ray that listens on loopback only, and contacts nothing outside the machine."""

import logging
import os
import secrets
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants

from pgkq_protos.errors import PgkqError, describe

USER_HOME = "PGKQ_USER_HOME"
# Ray reads its token once a process, so every local cluster of this process shares one.
_TOKEN = secrets.token_hex(32)


@contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[None]:
    """Use the current Ray, or the one at `address`, or start one."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        if address:
            stack.callback(ray.shutdown)
            _init(address=address)
        else:
            _start(stack, cpus)
        yield


def _start(stack: ExitStack, cpus: int) -> None:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pgkq-")))
    # Even with usage statistics off, Ray probes cloud metadata addresses unless this file exists.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name: loopback only
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # at Ray's 15, any other work on the machine starves the actors
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
    }
    stack.enter_context(patch.dict(os.environ, variables))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    stack.callback(ray.shutdown, wait_for_processes=True)
    private_home = {
        "HOME": str(folder),
        USER_HOME: str(Path.home()),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
    }
    with patch.dict(os.environ, private_home):
        _init(address="local", num_cpus=cpus, include_dashboard=False, object_store_memory=2**30)


def _init(**options: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        raise PgkqError(f"cannot use Ray at {options['address']}: {describe(error)}") from error
    finally:
        # Ray's own handler would end the process before the run is saved.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
