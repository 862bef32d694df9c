"""Replays an episode in the server's own simulator, for its rewards or its pictures."""

import io
import sys
from collections.abc import Iterator

import numpy as np

from pgkq_protos.environment import Env, make_env
from pgkq_protos.episode import Episode, observation_parts
from pgkq_protos.errors import PgkqError, Unscorable, describe
from pgkq_protos.layout import Layout
from pgkq_protos.settings import EnvSettings


def replay(env: Env, episode: Episode) -> Iterator[float]:
    """Yield 0 after the reset and the reward after each step, then check the observations."""
    layout = Layout.of(env.observation_space)
    seen = [layout.stack([env.reset(seed=episode.seed)[0]])]
    yield 0.0
    for action in episode.actions:
        observation, reward, *_ = env.step(action)
        seen.append(layout.stack([observation]))
        yield float(reward)
    for path, given in observation_parts(episode.observations).items():
        replayed = np.concatenate([step[path] for step in seen]) if path in seen[0] else None
        if replayed is None or replayed.shape != given.shape:
            raise Unscorable("the episode's observations are not those of the server's environment")
        drifted = ~np.isclose(replayed, given, rtol=1e-4, atol=1e-6).reshape(len(given), -1).all(1)
        if drifted.any():
            raise Unscorable(
                f"the replay drifted from the episode at step {drifted.argmax()}: "
                "the environment must be the same, and decided by its reset seed and the actions"
            )


class EnvReward:
    def __init__(self, settings: EnvSettings) -> None:
        self._env = make_env(settings)

    def __call__(self, episode: Episode) -> list[float]:
        return list(replay(self._env, episode))[1:]


class Camera:
    """Gives up to `count` evenly spaced JPEG frames of an episode, always with the last."""

    def __init__(self, settings: EnvSettings, count: int, size: int) -> None:
        self._count, self._size = count, size
        self._env = make_env(settings, render_mode="rgb_array")
        self._env.reset(seed=0)
        if not np.ptp(picture_of(self._env), axis=(0, 1)).any():
            raise PgkqError(f"{settings.env} renders a blank picture")

    def __call__(self, episode: Episode) -> tuple[list[bytes], float]:
        """Return the frames, or none if all are blank, and the seconds that they span."""
        from PIL import Image

        wanted = set(np.linspace(len(episode), 0, self._count).round().astype(int).tolist())
        frames, is_blank = [], True
        for step, _ in enumerate(replay(self._env, episode)):
            if step in wanted:
                picture = picture_of(self._env)
                is_blank &= not np.ptp(picture, axis=(0, 1)).any()
                image = Image.fromarray(picture).convert("RGB")
                image.thumbnail((self._size, self._size))
                image.save(encoded := io.BytesIO(), "JPEG", quality=85)
                frames.append(encoded.getvalue())
        return [] if is_blank else frames, len(episode) / (
            self._env.metadata.get("render_fps") or 30
        )


def picture_of(env: Env) -> np.ndarray:
    try:
        picture: np.ndarray = np.asarray(env.render())
    except Exception as error:
        hint = " (with no screen, MuJoCo needs MUJOCO_GL=egl or osmesa, and that system library)"
        hint *= "mujoco" in sys.modules
        raise PgkqError(f"cannot render{hint}: {describe(error)}") from error
    if picture.ndim != 3:
        raise PgkqError("the environment's render() gives no picture in rgb_array mode")
    return picture
