"""Reads what a reward returned. Anything doubtful is a failure, never a number."""

import reprlib
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from pgkq_protos.errors import Unscorable

Reward = float | list[float]


def as_reward(value: Any, steps: int) -> Reward:
    """Return one score, or exactly `steps` rewards."""
    plain = _plain(value)
    try:
        array = np.asarray(plain)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise Unscorable(f"expected a number or {steps} of them, got {reprlib.repr(value)}")
    array = array.astype(np.float64)
    if not np.isfinite(array).all():
        raise Unscorable(f"the reward was {array[~np.isfinite(array)][0]}")
    if array.ndim and array.size == steps and steps in array.shape:
        return [float(reward) for reward in array.ravel()]
    # In an episode of two steps, a single value may be a list that lacks one.
    if array.size == 1 and (array.ndim == 0 or steps != 2):
        return float(array.item())
    got = array.size if array.ndim == 1 else f"shape {array.shape}"
    raise Unscorable(f"expected one score or {steps} rewards, got {got}")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal | Fraction):
        return float(value)
    return value.tolist() if hasattr(value, "tolist") else value


def read_answer(answer: Any, episode_id: str) -> Any:
    """Take the reward out of parsed JSON: a bare value, or an object with one of three keys."""
    if not isinstance(answer, dict):
        return answer
    if answer.get("id", episode_id) != episode_id:
        raise Unscorable(f"the answer was for episode {reprlib.repr(answer['id'])}")
    if answer.get("error"):
        raise Unscorable(str(answer["error"]))
    given = [answer[key] for key in ("score", "rewards") if answer.get(key) is not None]
    if len(given) != 1:
        raise Unscorable(f"expected either 'score' or 'rewards', got {reprlib.repr(answer)}")
    return given[0]
