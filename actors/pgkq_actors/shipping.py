"""Takes the user's folder to actors on other machines."""

import io
import os
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import RolloutSettings

MAX_BYTES, MAX_FILES = 512 * 2**20, 50_000
# A folder that has one of these, or is one of those, is no part of an environment.
MARKS = ("run.json", "pyvenv.cfg", "conda-meta", "scores.sqlite")
SKIPPED = ("__pycache__", "node_modules", "pgkq-state")


def needs_files(settings: RolloutSettings) -> bool:
    return ":" in settings.env or bool(settings.env_kwargs or settings.policy)


def pack(folder: Path) -> bytes:
    """Hidden files stay behind, since secrets are kept in them."""
    paths, size = [], 0
    for path in _files(folder):
        paths.append(path)
        size += path.stat().st_size
        if size > MAX_BYTES or len(paths) > MAX_FILES:
            raise PgkqError(
                f"{folder} goes to the cluster's workers, but has over {MAX_BYTES >> 20} MiB or "
                f"{MAX_FILES:,} files: set --workdir to a folder with just what they need"
            )
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", dereference=True) as archive:
        for path in paths:
            try:
                archive.add(path, str(path.relative_to(folder)))
            except OSError as error:
                raise PgkqError(f"cannot send {path} to the workers: {error.strerror}") from None
    return packed.getvalue()


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        if Path(parent) != folder and set(MARKS) & {*folders, *files}:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in SKIPPED]
        yield from (p for name in files if name[0] != "." and (p := Path(parent, name)).is_file())


def unpack(packed: bytes, settings: RolloutSettings, root: str) -> RolloutSettings:
    """Return the settings with their paths in a new copy of the folder, under `root`."""
    folder = Path(tempfile.mkdtemp(prefix="pgkq-", dir=root))
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder)  # `pack` made it, of plain files
    moved = {
        name: spec.removeprefix(f"{settings.workdir}/")
        for name, spec in (("env", settings.env), ("policy", settings.policy))
        if spec
    }
    return settings.model_copy(update={"workdir": folder, **moved})
