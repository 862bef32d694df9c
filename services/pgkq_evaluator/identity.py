"""What a score depends on, so that scores of different rewards are never mixed unnoticed."""

import hashlib
import inspect
import os
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any
from urllib.parse import urlsplit

from pgkq_evaluator.backends import RewardFunction, kind_of
from pgkq_protos.codec import to_json
from pgkq_protos.environment import env_identity
from pgkq_protos.settings import RATED, RewardSettings
from pgkq_protos.user_code import file_digest, source_digest

Identity = dict[str, Any]


def reward_identity(settings: RewardSettings, function: RewardFunction | None) -> Identity:
    """A service's address is left out, since it may move. It can declare its own `source`."""
    kind = "function" if function else kind_of(settings.reward)
    identity: Identity = {"reward": kind}
    if function:
        name = getattr(function, "__qualname__", type(function).__name__)
        identity["reward"] = f"{name} ({_digest(_essence(function))})"
    elif kind == "function":
        identity["reward"] = source_digest(settings.reward, settings.workdir)
    elif kind == "http":
        identity["reward"] = f"http {urlsplit(settings.reward).path}"
    elif kind == "cmd":
        from pgkq_evaluator.backends.command import words_of

        words = [file_digest(Path(w)) if os.path.isfile(w) else w for w in words_of(settings)]
        identity["reward"] = f"cmd {Path(words[0]).name} ({_digest(words)})"
    if kind in RATED:
        identity["scale"] = settings.scale
    if kind in ("judge", "human") and settings.rubric:
        from pgkq_evaluator.backends.viewing import read_rubric

        identity["rubric"] = _digest(read_rubric(settings))
    extras = {
        "judge": ("judge_model", "frames", "frame_size"),
        "simulated": ("simulated_range", "simulated_noise"),
    }
    identity |= {name: getattr(settings, name) for name in extras.get(kind, ())}
    if settings.reward_version:
        identity["reward_version"] = settings.reward_version
    return identity | (env_identity(settings) if settings.env else {})


def as_source(identity: Identity) -> str:
    return to_json({name: value for name, value in identity.items() if value not in (None, {})})


def _digest(value: Any) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()[:12]


def _essence(value: Any, depth: int = 4) -> Any:
    """Return a callable's code with the plain values that it uses, the same in any process."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _digest(value.tolist())
    if not depth:
        return None
    parts: Any = None
    if isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [_essence(c) for c in value.co_consts]]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        parts = [value.__func__, vars(value.__self__)]
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        parts = [
            value.__code__,
            value.__defaults__,
            *used.nonlocals.values(),
            *used.globals.values(),
        ]
    elif callable(value) and not isinstance(value, type):
        parts = [type(value).__call__, getattr(value, "__dict__", None)]
    return parts and [_essence(part, depth - 1) for part in parts]
