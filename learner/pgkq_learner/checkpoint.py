"""A run's checkpoint and its progress log, kept in step through any crash."""

import json
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field
from safetensors import SafetensorError

from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Report
from pgkq_protos.snapshot import State, pack, unpack
from pgkq_protos.storage import replace_file, writing

CHECKPOINT = "checkpoint.safetensors"
PROGRESS = "progress.jsonl"


class Progress(Report):
    """One line of progress.jsonl."""

    iteration: int
    episodes: int
    env_steps: int
    seconds: float
    kl: float | None
    stage_seconds: dict[str, float]
    episodes_by_host: dict[str, int] = Field(default_factory=dict)  # in this iteration
    budget: int
    last_iteration: int


class Checkpoint(BaseModel):
    learner: State
    selector: bytes = b""
    progress: Progress | None = None
    awaited: list[list[str]] = []  # ids bought in the last `lag` iterations
    next_size: int = 0
    acting: State | None = None  # the next batch's weights, if they are not the policy's

    def save(self, folder: Path) -> None:
        """Save, and then log: a line in the log always has its checkpoint."""
        progress = self.progress and self.progress.model_dump()
        state = {**vars(self), "selector": np.frombuffer(self.selector, np.uint8)}
        replace_file(folder / CHECKPOINT, pack({**state, "progress": progress}))
        if self.progress:
            with writing(folder / PROGRESS), (folder / PROGRESS).open("a") as log:
                log.write(_line(self.progress))

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        try:
            state = unpack((folder / CHECKPOINT).read_bytes())
        except (OSError, SafetensorError) as error:
            raise PgkqError(f"cannot read {folder / CHECKPOINT}: {error}") from None
        return cls(**{**state, "selector": state["selector"].tobytes()})

    def mend_log(self, folder: Path) -> None:
        """Make the log end with this checkpoint's line, in case a crash came between the two."""
        if self.progress:
            log = folder / PROGRESS
            lines = log.read_text().splitlines(keepends=True) if log.exists() else []
            kept = lines[: self.progress.iteration - 1]
            replace_file(log, "".join([*kept, _line(self.progress)]).encode())


def _line(progress: Progress) -> str:
    first = {"iteration": progress.iteration}
    return json.dumps(first | progress.model_dump(exclude={"evaluation_size"})) + "\n"
