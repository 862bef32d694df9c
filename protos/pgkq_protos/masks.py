"""Which discrete actions an environment allows, by any of the three usual conventions."""

from typing import Any

import numpy as np

from pgkq_protos.environment import Env, start
from pgkq_protos.episode import Array
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts

KEY, METHOD = "action_mask", "action_masks"


def layouts_of(env: Env) -> Layouts:
    """Return the environment's spaces, with the place where it keeps its mask."""
    layouts = Layouts.of(env.observation_space, env.action_space)
    if not layouts.action.choices:
        return layouts
    observation, info = start(env, 0)
    places = {
        "observation": isinstance(observation, dict) and KEY in observation,
        "method": env.has_wrapper_attr(METHOD),
        "info": KEY in info,
    }
    return layouts.model_copy(update={"mask": next((p for p in places if places[p]), "")})


def mask_of(layouts: Layouts, env: Env, observation: Any, info: dict[str, Any]) -> Any:
    if layouts.mask == "method":
        return env.get_wrapper_attr(METHOD)()
    return (observation if layouts.mask == "observation" else info).get(KEY)


def allowed(layouts: Layouts, masks: list[Any]) -> Array:
    """Return [rows, width] truth values: one for each choice of each entry of the action."""
    choices = layouts.action.choices
    rows = [np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask) for mask in masks]
    for mask, row in zip(masks, rows, strict=True):
        if mask is None or len(row) != sum(choices):
            got = "none" if mask is None else len(row)
            raise PgkqError(f"expected an action mask of {sum(choices)} values, got {got}")
    result = np.array(rows) != 0
    if not np.logical_or.reduceat(result, np.cumsum(choices) - choices, axis=1).all():
        raise PgkqError("the action mask allows no action, yet the episode goes on")
    return result
