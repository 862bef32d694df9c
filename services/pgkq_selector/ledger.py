"""The record of everything bought. An episode is written before it is sent, a score before use."""

import json
import sqlite3
import threading
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Candidate
from pgkq_protos.storage import open_database, writing
from pgkq_protos.v1 import reward_pb2 as pb

LEDGER = "ledger.sqlite"
Purpose = Literal["chosen", "random", "evaluation", "inherited"]
# queued: not sent yet. sent: a call was begun. pending: the server has it. overdue: past the
# timeout, so training goes on without it, though a late score is still taken.
Status = Literal["queued", "sent", "pending", "overdue", "failed", "scored"]
_ORDER: tuple[Status, ...] = ("queued", "sent", "pending", "overdue", "failed", "scored")

_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    id TEXT PRIMARY KEY, iteration INTEGER, purpose TEXT, key TEXT, copy_of TEXT, predicted REAL,
    status TEXT, attempts INTEGER, score REAL, rewards TEXT, reason TEXT, source TEXT, seconds REAL
);
CREATE TABLE IF NOT EXISTS episodes (id TEXT PRIMARY KEY, message BLOB);
"""
_ADDED_IN_FORMAT_2 = {"known": "REAL DEFAULT 0", "features": "TEXT"}
_LISTS = ("rewards", "features")


class Record(BaseModel, frozen=True):
    id: str
    iteration: int
    purpose: Purpose
    key: str = ""
    copy_of: str = ""  # the record whose score this one takes for free
    predicted: float | None = None  # the score that was expected before paying
    status: Status = "queued"
    attempts: int = 0
    score: float | None = None  # as the reward gave it, or the sum of its rewards
    rewards: list[float] | None = None  # one a step, if it gave those
    reason: str = ""
    source: str = ""
    seconds: float = 0.0
    known: float = 0.0  # the free part of the return
    features: list[float] | None = None  # the user's own, for the Gaussian process

    @property
    def is_final(self) -> bool:
        return self.status in ("scored", "failed")

    @property
    def is_settled(self) -> bool:
        return self.is_final or self.status == "overdue"

    @property
    def is_bought(self) -> bool:
        """Whether it takes a place in this run's budget."""
        return not self.copy_of and self.purpose != "inherited"

    @property
    def scored_total(self) -> float:
        if self.score is None:
            raise ValueError(f"episode {self.id} has no score")
        return self.score

    @property
    def total(self) -> float | None:
        """The return: the score, with the free part."""
        return None if self.score is None else self.score + self.known

    def noting(self, candidate: Candidate) -> "Record":
        """Return this record with what the user's own functions say of its episode."""
        features = None if candidate.features is None else candidate.features.tolist()
        return self.model_copy(update={"known": candidate.known_total, "features": features})

    def is_ahead_of(self, other: "Record") -> bool:
        return (_ORDER.index(self.status), self.attempts) > (
            _ORDER.index(other.status),
            other.attempts,
        )


class Ledger:
    """Safe to share between threads. Reads of records come from memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = open_database(path, _SCHEMA)
        self.changed = threading.Condition()
        self._records: dict[str, Record] = {}
        self._copies: dict[str, list[str]] = {}
        self._log: list[str] = []  # ids, in order of change
        self._sorted: list[str] = []
        self.bought = self.paid = 0
        for row in self._database.execute("SELECT * FROM records ORDER BY rowid"):
            self._remember(_record(row))

    def records(self) -> list[Record]:
        """Return all, by iteration and then id."""
        with self.changed:
            self._sorted = self._sorted or sorted(self._records, key=self._place)
            return [self._records[name] for name in self._sorted]

    def _place(self, episode_id: str) -> tuple[int, str]:
        return self._records[episode_id].iteration, episode_id

    def __getitem__(self, episode_id: str) -> Record:
        return self._records[episode_id]

    def episode(self, episode_id: str) -> pb.Episode:
        with self.changed:
            query = "SELECT message FROM episodes WHERE id = ?"
            return pb.Episode.FromString(self._database.execute(query, [episode_id]).fetchone()[0])

    def changes(self, since: int) -> tuple[list[Record], int]:
        """Return the records changed after a mark, and the next mark. Mark 0 gives all."""
        with self.changed:
            return [self._records[i] for i in dict.fromkeys(self._log[since:])], len(self._log)

    def buy(self, entries: list[tuple[Record, pb.Episode]], budget: int) -> None:
        """Record new episodes, all or none, unless that would pass the budget."""
        with self.changed:
            if self.bought + sum(record.is_bought for record, _ in entries) > budget:
                raise PgkqError(f"refusing to buy past the budget of {budget}")
            self._write(entries)

    def update(self, episode_id: str, **changes: Any) -> Record:
        """Change a record, and pass its outcome on to its copies."""
        with self.changed:
            record = self._records[episode_id].model_copy(update=changes)
            copies = [copy_from(self._records[i], record) for i in self._copies.get(episode_id, [])]
            self._write([(changed, None) for changed in [record, *copies]])
            return record

    def merge(self, entries: Iterable[tuple[Record, pb.Episode | None]], trust: bool) -> None:
        """Take another copy's records: all of them if trusted, else those that are further on."""
        with self.changed:
            self._write(
                (record, episode)
                for record, episode in entries
                if trust or record.id not in self._records or record.is_ahead_of(self[record.id])
            )

    def absorb(self, parts: Iterable[bytes]) -> None:
        """Merge what `changes_on_disk` gave, in the order that it gave it."""
        latest: dict[str, Record] = {}
        episodes: dict[str, bytes] = {}
        for part in parts:
            with closing(sqlite3.connect(":memory:")) as database:
                database.deserialize(part)
                database.row_factory = sqlite3.Row
                latest |= {
                    row["id"]: _record(row) for row in database.execute("SELECT * FROM records")
                }
                episodes |= dict(database.execute("SELECT id, message FROM episodes").fetchall())
        self.merge(
            ((r, pb.Episode.FromString(episodes[r.id])) for r in latest.values()), trust=False
        )

    def forget_sources(self) -> None:
        """Accept the scores so far as comparable with whatever comes next."""
        sourced = [record for record in self.records() if record.source]
        self.merge([(r.model_copy(update={"source": ""}), None) for r in sourced], trust=True)

    def _write(self, entries: Iterable[tuple[Record, pb.Episode | None]]) -> None:
        written = []
        columns, blanks = ", ".join(Record.model_fields), ", ".join("?" * len(Record.model_fields))
        with writing(self._path), self._database:
            self._upgrade()
            for record, episode in entries:
                row = vars(record)
                row = row | {name: row[name] and json.dumps(row[name]) for name in _LISTS}
                self._database.execute(
                    f"REPLACE INTO records ({columns}) VALUES ({blanks})", list(row.values())
                )
                if episode is not None:
                    self._database.execute(
                        "INSERT OR IGNORE INTO episodes VALUES (?, ?)",
                        [record.id, episode.SerializeToString()],
                    )
                written.append(record)
        for record in written:
            self._remember(record)
        self.changed.notify_all()

    def _upgrade(self) -> None:
        """Add the newer columns. This waits for a write, so that reading changes no folder."""
        present = {row["name"] for row in self._database.execute("PRAGMA table_info(records)")}
        for name in sorted(_ADDED_IN_FORMAT_2.keys() - present):
            self._database.execute(f"ALTER TABLE records ADD {name} {_ADDED_IN_FORMAT_2[name]}")

    def _remember(self, record: Record) -> None:
        before = self._records.get(record.id)
        if before is None:
            self._sorted = []
        if before is None and record.copy_of:
            self._copies.setdefault(record.copy_of, []).append(record.id)
        if record.is_bought:
            self.bought += before is None
            self.paid += (record.attempts > 0) - (before is not None and before.attempts > 0)
        self._records[record.id] = record
        self._log.append(record.id)

    def close(self) -> None:
        with self.changed:
            self._database.close()


def _record(row: sqlite3.Row) -> Record:
    fields = dict(row)
    return Record(**fields | {name: json.loads(fields.get(name) or "null") for name in _LISTS})


class Marks(NamedTuple):
    """How far each table has been read. A row that changes gets a higher number than any before."""

    records: int = 0
    episodes: int = 0


def changes_on_disk(path: Path, since: Marks) -> tuple[bytes, Marks]:
    """Return a small database with what has changed in a ledger, which may be in use."""
    with writing(path), closing(sqlite3.connect(":memory:", isolation_level=None)) as part:
        part.execute("ATTACH ? AS live", [str(path)])
        part.execute("BEGIN")
        marks = []
        for table, mark in since._asdict().items():
            newer = f"FROM live.{table} WHERE rowid > {mark}"
            part.execute(f"CREATE TABLE {table} AS SELECT * {newer}")
            marks.append(part.execute(f"SELECT max(rowid) {newer}").fetchone()[0] or mark)
        part.execute("COMMIT")
        return part.serialize(), Marks(*marks)


def copy_from(copy: Record, original: Record) -> Record:
    """Return `copy` with the outcome of the record whose score it shares."""
    shared = {name: getattr(original, name) for name in ("status", "score", "rewards", "reason")}
    return copy.model_copy(update={**shared, "copy_of": original.id})
