"""These tests need the engine that tests/live/run.sh starts, and are left out without it."""

import os

import pytest

from tests.live.engine import PACKAGES, compose

collect_ignore_glob = [] if "LIVE" in os.environ else ["test_*.py"]


@pytest.fixture(scope="session")
def image():
    """The real Dockerfile, built as the compose file says, with a pip and an apt package added."""
    compose("build", "setup", PGKQ_BASE="pgkq-base", DOCKER_BUILDKIT="0", **PACKAGES)
    return "pgkq"
