"""Gathers settings from a TOML file and from keywords."""

import sys
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import OWN_FUNCTION

Functions = dict[str, Callable[..., Any]]
TAKE_FUNCTIONS = ("reward", "known_reward", "features", "baseline", "key")


def gather(
    options: dict[str, Any], unread: Collection[str] = ()
) -> tuple[dict[str, Any], Functions]:
    """Return the settings, and apart those that are functions.

    Keywords beat the file, and its `unread` keys are passed over.
    """
    values = {name: value for name, value in options.items() if value is not None}
    if "config" in values:
        saved = _read_toml(Path(values.pop("config")))
        values = {name: value for name, value in saved.items() if name not in unread} | values
    if hasattr(values.get("env"), "unwrapped") and not callable(values["env"]):
        raise PgkqError("env: pgkq makes many copies, so give its id, or its class or factory")
    for name in "env", "policy":
        if callable(values.get(name)):
            values[name] = _import_path(name, values[name])
    functions = {name: values[name] for name in TAKE_FUNCTIONS if callable(values.get(name))}
    return values | dict.fromkeys(functions, OWN_FUNCTION), functions


def _import_path(setting: str, factory: Any) -> str:
    """Actors and resumed runs make these themselves, so they must be able to find them."""
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__name__", "")
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not factory:
        raise PgkqError(f"{setting}: define it in a file of its own, and give it as file.py:name")
    return f"{module}:{name}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PgkqError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise PgkqError(f"{path} is not TOML in UTF-8: {error}") from None
    named = {name.replace("-", "_"): value for name, value in values.items()}
    if len(named) < len(values):
        raise PgkqError(f"{path} gives a setting twice, once with - and once with _")
    return named
