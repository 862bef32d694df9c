"""What a judge and a person share: the rubric, and frames of the chosen episodes."""

import threading
from functools import partial

from pgkq_evaluator.backends.function import env_of
from pgkq_evaluator.job import Job, Lasting
from pgkq_evaluator.pool import WorkerPool
from pgkq_evaluator.replay import Camera
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import RewardSettings

MAX_RUBRIC_CHARACTERS = 100_000


def read_rubric(settings: RewardSettings) -> str:
    if settings.rubric is None:
        return ""
    try:
        with (settings.workdir / settings.rubric).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_RUBRIC_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        raise PgkqError(
            f"cannot read the rubric {settings.rubric} as UTF-8 text: {error}"
        ) from None
    if not text.strip() or len(text) > MAX_RUBRIC_CHARACTERS or "\0" in text:
        raise PgkqError(
            f"the rubric must be UTF-8 text of 1 to {MAX_RUBRIC_CHARACTERS:,} characters"
        )
    return text.strip()


class Renderer:
    """Renders one episode at a time, in a process of its own, as OpenGL prefers."""

    def __init__(self, settings: RewardSettings, count: int) -> None:
        self._pool = WorkerPool(partial(Camera, env_of(settings), count, settings.frame_size), 1)
        self._turn = threading.Lock()

    def film(self, job: Job) -> tuple[list[bytes], float]:
        """Return JPEG frames, and the seconds that they span."""
        with self._turn:
            job.check()
            frames, seconds = self._pool.call(job.episode, job.check, lambda: None)
        if not frames:
            raise Lasting(f"episode {job.episode.id} renders blank, so nobody was asked to rate it")
        return frames, seconds

    def close(self) -> None:
        self._pool.close()
