"""Copies a run off its machine as it grows, and fetches it back.

Object stores cannot append, so the ledger goes as numbered files, each with the latest changes.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pyarrow
import tenacity
from pyarrow import fs

from pgkq.folder import MANIFEST, check_unused, claimed
from pgkq_learner.checkpoint import CHECKPOINT, PROGRESS
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.settings import Settings
from pgkq_protos.storage import replace_file
from pgkq_selector.ledger import LEDGER, Ledger, Marks, changes_on_disk

PARTS = "ledger"
LEDGER_SECONDS, CHECKPOINT_EVERY = 0.5, 20  # how often to look, and how many looks a checkpoint


def _full(place: str, workdir: Path) -> str:
    return place if "://" in place else str(workdir / Path(place).expanduser())


class _Store:
    """A folder or a bucket. A file there is whole or absent."""

    def __init__(self, place: str, patience: float = 0) -> None:
        self.place, self._patience = place, patience
        with self._faults():
            self._system, self._root = fs.FileSystem.from_uri(place)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pyarrow.ArrowException) as error:
            raise PgkqError(f"cannot use the mirror {self.place}: {describe(error)}") from error

    def names(self, folder: str = "") -> list[str]:
        with self._faults():
            selector = fs.FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True)
            names = [info.base_name for info in self._system.get_file_info(selector)]
        return sorted(name for name in names if not name.endswith(".partial"))

    def read(self, name: str) -> bytes:
        with self._faults(), self._system.open_input_stream(f"{self._root}/{name}") as file:
            return bytes(file.read())

    def write(self, name: str, data: bytes) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(PgkqError),
            stop=tenacity.stop_after_delay(self._patience),
            wait=tenacity.wait_exponential(0.1, max=5),
            reraise=True,
        )
        retrying(self._write, f"{self._root}/{name}", data)

    def _write(self, path: str, data: bytes) -> None:
        with self._faults():
            if isinstance(self._system, fs.LocalFileSystem):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                return replace_file(Path(path), data)
            with self._system.open_output_stream(path) as file:
                file.write(data)

    def add_to(self, folder: Path) -> None:
        """Give the folder's ledger every paid record that it lacks."""
        with closing(Ledger(folder / LEDGER)) as ledger:
            ledger.absorb(self.read(f"{PARTS}/{name}") for name in self.names(PARTS))


class Mirror:
    def __init__(self, settings: Settings, folder: Path, run_id: str) -> None:
        """Check that the place is this run's or nobody's, and can be written."""
        place = _full(settings.mirror or "", settings.workdir)
        self._store, self._folder = _Store(place, settings.patience), folder
        self._lock, self._marks, self._copied = threading.Lock(), Marks(), dict[str, int]()
        if Path(place).resolve() == folder.resolve():
            raise PgkqError("the mirror must be another place than the run folder")
        names = self._store.names()
        owner = json.loads(self._store.read(MANIFEST))["run_id"] if MANIFEST in names else None
        if names and owner != run_id:
            raise PgkqError(f"the mirror {place} is not empty, and holds no copy of this run")
        _Store(place).write(f"{MANIFEST}.partial", b"")
        self._parts = len(self._store.names(PARTS))

    @contextmanager
    def following(self) -> Iterator[None]:
        self._store.add_to(self._folder)
        self._copy_files()
        self.copy_ledger()
        stop = threading.Event()
        thread = threading.Thread(target=self._follow, args=[stop], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self.copy_ledger()
            self._copy_files()

    def copy_ledger(self) -> None:
        """Called before scores are used, so that a mirror which stays down stops the run."""
        with self._lock:
            part, marks = changes_on_disk(self._folder / LEDGER, self._marks)
            if marks != self._marks:
                self._store.write(f"{PARTS}/{self._parts + 1:08d}.sqlite", part)
                self._marks, self._parts = marks, self._parts + 1

    def _follow(self, stop: threading.Event) -> None:
        looks = 0
        while not stop.wait(LEDGER_SECONDS):
            with suppress(PgkqError):  # the run's own next call reports a lasting fault
                self.copy_ledger()
                if (looks := looks + 1) % CHECKPOINT_EVERY == 0:
                    self._copy_files()

    def _copy_files(self) -> None:
        """The log goes first: a resumed run cuts it back to its checkpoint, but cannot fill it."""
        paths = [
            p for name in (CHECKPOINT, PROGRESS, MANIFEST) if (p := self._folder / name).exists()
        ]
        stamps = {path.name: path.stat().st_mtime_ns for path in paths}
        changed = [
            (p.name, p.read_bytes()) for p in paths if stamps[p.name] != self._copied.get(p.name)
        ]
        self.copy_ledger()
        for name, data in reversed(changed):
            self._store.write(name, data)
            self._copied[name] = stamps[name]


def fetch(mirror: str, dir: str | os.PathLike[str]) -> None:
    """Make a run folder from a mirror."""
    store, folder = _Store(_full(mirror, Path.cwd())), Path(dir)
    names = store.names()
    if MANIFEST not in names:
        raise PgkqError(f"the mirror {mirror} holds no run")
    check_unused(folder)
    with claimed(folder):
        # The manifest comes last, so that an interrupted fetch is not taken for a run.
        files = {
            name: store.read(name) for name in (CHECKPOINT, PROGRESS, MANIFEST) if name in names
        }
        store.add_to(folder)
        for name, data in files.items():
            replace_file(folder / name, data)
