"""Loads `path/to/file.py:name` and `module:name`. Only settings name code, never a request."""

import hashlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pgkq_protos.errors import PgkqError, describe


def load_module(name: str, workdir: Path) -> ModuleType:
    """Import a module, or run a file with its siblings importable."""
    path = (workdir / Path(name).expanduser()).resolve()
    is_file = name.endswith(".py")
    if is_file and not path.is_file():
        raise PgkqError(f"no such file: {path}")
    folder = str(path.parent if is_file else workdir)
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _run_file(path) if is_file else importlib.import_module(name)
    except Exception as error:
        raise PgkqError(f"cannot import {name}: {describe(error)}") from error


def _run_file(path: Path) -> ModuleType:
    # Named by content, so that an edited file runs again, and shadows no installed module.
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_function(spec: str, workdir: Path) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    function: Callable[..., Any] | None = getattr(load_module(source, workdir), name, None)
    if not callable(function):
        raise PgkqError(f"{source} has no function named {name!r}")
    return function


def source_digest(spec: str, workdir: Path) -> str:
    """Return the name in a spec with a hash of the file that holds it, wherever that file is."""
    source, _, name = spec.rpartition(":")
    path = workdir / Path(source).expanduser()
    if not source.endswith(".py"):
        path = Path(load_module(source, workdir).__file__ or "")
    return f"{name} in {file_digest(path)}"


def file_digest(path: Path) -> str:
    if not path.is_file():
        raise PgkqError(f"no such file: {path}")
    with path.open("rb") as file:
        return f"{path.name} ({hashlib.file_digest(file, 'sha256').hexdigest()[:12]})"
