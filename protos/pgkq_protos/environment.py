"""Builds the environment that the settings name."""

import reprlib
import warnings
from typing import Any

import gymnasium as gym

from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.settings import EnvSettings
from pgkq_protos.user_code import load_function, load_module, source_digest

Env = gym.Env[Any, Any]


def make_env(settings: EnvSettings, **extra_kwargs: Any) -> Env:
    """Build a Gymnasium id, `module:Id-v0` or `path/to/file.py:factory`."""
    try:
        env = _build(settings, {**settings.env_kwargs, **extra_kwargs})
    except Exception as error:
        raise PgkqError(f"cannot make environment {settings.env}: {describe(error)}") from error
    _silence_mujoco(type(env.unwrapped).__module__)
    return env


def _silence_mujoco(source: object) -> None:
    """MuJoCo's own handler of warnings writes MUJOCO_LOG.TXT into the user's folder."""
    if str(source).startswith("gymnasium.envs.mujoco"):
        import mujoco

        mujoco.set_mju_user_warning(lambda message: None)


def _build(settings: EnvSettings, kwargs: dict[str, Any]) -> Env:
    source, _, name = settings.env.rpartition(":")
    limit = settings.max_episode_steps
    module = load_module(source, settings.workdir) if source else None
    if module is None or (name in gym.registry and not hasattr(module, name)):
        _silence_mujoco(name in gym.registry and gym.spec(name).entry_point)
        with warnings.catch_warnings(action="ignore"):
            return gym.make(name, max_episode_steps=limit, disable_env_checker=True, **kwargs)
    env = load_function(settings.env, settings.workdir)(**kwargs)
    if not isinstance(env, gym.Env):
        raise PgkqError(f"it returned {type(env).__name__}, not a gymnasium.Env")
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def start(env: Env, seed: int) -> tuple[Any, dict[str, Any]]:
    """Reset, and name the mistakes of an environment that was written for the old Gym."""
    wanted = "Gymnasium's reset(*, seed=None, options=None) returns (observation, info)"
    try:
        result: Any = env.reset(seed=seed)
    except Exception as error:
        hint = f". {wanted}" * (isinstance(error, TypeError) and "keyword" in str(error))
        raise PgkqError(f"cannot reset the environment: {describe(error)}{hint}") from error
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise PgkqError(f"{wanted}, got {reprlib.repr(result)}")
    return result[0], result[1]


def env_identity(settings: EnvSettings) -> dict[str, Any]:
    """Return what must stay the same for episodes to be comparable."""
    is_own = ":" in settings.env
    return {
        "environment": source_digest(settings.env, settings.workdir) if is_own else settings.env,
        "env_kwargs": settings.env_kwargs,
        "max_episode_steps": settings.max_episode_steps,
    }
