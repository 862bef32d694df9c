"""The server's memory of what it has begun and finished, so that nothing is scored twice."""

import threading
from pathlib import Path
from typing import Any

from pgkq_protos.storage import open_database, writing
from pgkq_protos.v1 import reward_pb2 as pb

SCORES = "scores.sqlite"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS scores (
    id TEXT PRIMARY KEY, attempts INTEGER DEFAULT 0, handed_over INTEGER DEFAULT 0, response BLOB
);
"""


class Store:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._database = open_database(path, _SCHEMA)

    def response(self, episode_id: str) -> pb.ScoreResponse | None:
        data = self._read("response", episode_id)
        return pb.ScoreResponse.FromString(data) if data else None

    def attempts(self, episode_id: str) -> int:
        return self._read("attempts", episode_id) or 0

    def was_handed_over(self, episode_id: str) -> bool:
        """Whether another service has taken the episode, so that asking again is only a poll."""
        return bool(self._read("handed_over", episode_id))

    def add_attempts(self, episode_id: str, count: int) -> None:
        self._write("attempts = max(attempts + ?, 0)", count, episode_id)

    def hand_over(self, episode_id: str) -> None:
        self._write("handed_over = ?", 1, episode_id)

    def finish(self, response: pb.ScoreResponse) -> None:
        self._write("response = ?", response.SerializeToString(), response.episode_id)

    def _read(self, column: str, episode_id: str) -> Any:
        with self._lock:
            query = f"SELECT {column} FROM scores WHERE id = ?"
            row = self._database.execute(query, [episode_id]).fetchone()
        return row and row[0]

    def _write(self, assignment: str, value: Any, episode_id: str) -> None:
        with self._lock, writing(self._path), self._database:
            self._database.execute("INSERT OR IGNORE INTO scores (id) VALUES (?)", [episode_id])
            self._database.execute(
                f"UPDATE scores SET {assignment} WHERE id = ?", [value, episode_id]
            )

    def close(self) -> None:
        with self._lock:
            self._database.close()
