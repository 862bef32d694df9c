"""The run folder: its manifest, and the rules for starting or continuing in one."""

import json
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from pgkq_protos.codec import decode_episode, to_json
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Candidate
from pgkq_protos.settings import Settings
from pgkq_protos.storage import replace_file, sole_use, writing
from pgkq_selector.ledger import LEDGER, Ledger

FORMAT = 2
MANIFEST, LOCK = "run.json", "lock"
SECRET_URL = "<a URL with credentials>"


class Manifest(BaseModel, ser_json_inf_nan="constants"):
    format: int = FORMAT
    run_id: str = Field(default_factory=lambda: secrets.token_hex(6))
    settings: dict[str, Any]
    identity: dict[str, Any]  # of the environment and the reward
    layouts: Layouts

    @classmethod
    def of(cls, settings: Settings, identity: dict[str, Any], layouts: Layouts) -> "Manifest":
        saved = settings.model_dump(mode="json") | {"reward": shown_reward(settings)}
        return cls(settings=saved, identity=json.loads(to_json(identity)), layouts=layouts)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        try:
            saved = json.loads((folder / MANIFEST).read_bytes())
            if saved["format"] > FORMAT:
                raise PgkqError(f"{folder} has format {saved['format']}, which needs a newer pgkq")
            return cls.model_validate(saved)
        except OSError:
            raise PgkqError(f"{folder} is not a run folder: it has no {MANIFEST}") from None
        except (ValueError, KeyError, TypeError, ValidationError):
            raise PgkqError(f"{folder / MANIFEST} is damaged") from None

    def save(self, folder: Path) -> None:
        replace_file(folder / MANIFEST, self.model_dump_json(indent=2).encode())

    def check_comparable(self, earlier: "Manifest", folder: Path, mix: bool) -> None:
        """Refuse to go on from another folder's scores if what they depend on has changed."""
        if self.layouts != earlier.layouts:
            raise PgkqError(f"the environment's spaces are not those of {folder}")
        old, new = earlier.identity, self.identity
        changes = [
            f"{name} was {old.get(name)!r}, and is {new.get(name)!r}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        if changes and not mix:
            with closing(Ledger(folder / LEDGER)) as ledger:
                if any(record.status == "scored" for record in ledger.records()):
                    raise PgkqError(
                        f"{'; '.join(changes)}. Pass --mix to use the earlier scores anyway"
                    )


def shown_reward(settings: Settings) -> str:
    """Return the reward as it may be printed and saved."""
    if settings.reward.startswith(("http://", "https://")):
        url = urlsplit(settings.reward)
        return SECRET_URL if url.query or "@" in url.netloc else settings.reward
    return settings.reward


def new_folder(settings: Settings) -> Path:
    """Return where a new run goes, without creating it."""
    if settings.out is None:
        name = "".join(c if c.isalnum() else "-" for c in settings.env.rpartition(":")[2])
        return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    check_unused(settings.out)
    return settings.out


def check_unused(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        raise PgkqError(
            f"{folder} already holds a run: continue it with pgkq resume, or change --out"
        )
    ours = {LOCK, f"{MANIFEST}.partial"}
    if folder.is_file() or any(path.name not in ours for path in folder.glob("*")):
        raise PgkqError(f"{folder} exists and is not an empty folder: change --out")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with sole_use(folder / LOCK, f"another run is using {folder}"):
        yield


def inherit(
    source: Path, folder: Path, keep_sources: bool, annotate: Callable[[Episode], Candidate]
) -> None:
    """Copy an earlier run's scored episodes. They are free, and outside this run's budget."""
    changes = {"iteration": 0, "purpose": "inherited", "copy_of": ""}
    changes |= {} if keep_sources else {"source": ""}
    with closing(Ledger(source / LEDGER)) as old, closing(Ledger(folder / LEDGER)) as new:
        scored = [
            record for record in old.records() if record.status == "scored" and not record.copy_of
        ]
        entries = ((record.model_copy(update=changes), old.episode(record.id)) for record in scored)
        new.merge(((r.noting(annotate(decode_episode(e))), e) for r, e in entries), trust=False)


def copy_run(source: Path, target: Path) -> None:
    """Copy what resuming needs from a run that may be buying right now."""
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            if path.suffix == ".sqlite":
                with (
                    closing(sqlite3.connect(path)) as old,
                    closing(sqlite3.connect(target / path.name)) as new,
                ):
                    old.backup(new)
            elif path.suffix in (".json", ".jsonl", ".safetensors"):
                shutil.copy(path, target)
