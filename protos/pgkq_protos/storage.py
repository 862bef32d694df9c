"""Writes that survive a crash, and locks that end with their process."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from pgkq_protos.errors import PgkqError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write, as on a full disk, into a message."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise PgkqError(f"cannot write {path}: {cause}") from error


def replace_file(path: Path, data: bytes) -> None:
    """Leave either the old content or the new, whatever happens."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def open_database(path: Path, schema: str) -> sqlite3.Connection:
    """Open SQLite so that a commit is on disk when it returns. Callers serialise their threads."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(path, check_same_thread=False)
        database.executescript(f"PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; {schema}")
    except (OSError, sqlite3.Error) as error:
        raise PgkqError(f"cannot open {path}: {error}") from error
    database.row_factory = sqlite3.Row
    return database


@contextmanager
def sole_use(path: Path, refusal: str) -> Iterator[None]:
    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    with writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise PgkqError(refusal) from None
    try:
        yield
    finally:
        lock.release()
