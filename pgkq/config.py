"""Gathers settings from a TOML file and from keywords."""

import tomllib
from pathlib import Path
from typing import Any

from pgkq_protos.errors import PgkqError

OWN_FUNCTION = "<a Python function>"


def gather(options: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return the settings, and the reward if that is a function. Keywords beat the file."""
    values = {name: value for name, value in options.items() if value is not None}
    if "config" in values:
        values = _read_toml(Path(values.pop("config"))) | values
    function = values["reward"] if callable(values.get("reward")) else None
    return values | ({"reward": OWN_FUNCTION} if function else {}), function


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
