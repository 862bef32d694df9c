"""A simulated rater: it sees the environment's return, noisily, and rounds it to the scale."""

import numpy as np

from pgkq_evaluator.backends.function import env_backend, env_of
from pgkq_evaluator.job import Job
from pgkq_protos.codec import content_digest
from pgkq_protos.environment import make_env
from pgkq_protos.errors import PgkqError, Unscorable
from pgkq_protos.settings import RewardSettings

THINKING_SECONDS = 0.2


class SimulatedRater:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._range = settings.simulated_range or _range_up_to_solved(settings)
        self._returns = env_backend(settings)

    def score(self, job: Job) -> float:
        settings, total = self._settings, sum(self._returns.score(job))
        job.pause(THINKING_SECONDS)
        # Seeded by the episode, so that a run repeats.
        rng = np.random.default_rng([int(content_digest(job.episode), 16), job.episode.seed])
        if rng.random() < settings.simulated_skips:
            raise Unscorable("skipped by the simulated rater")
        rating = np.interp(total, self._range, settings.scale) + rng.normal(
            0, settings.simulated_noise
        )
        return float(np.clip(round(rating), *settings.scale))

    def close(self) -> None:
        self._returns.close()


def _range_up_to_solved(settings: RewardSettings) -> tuple[float, float]:
    with make_env(env_of(settings)) as env:
        solved = env.spec and env.spec.reward_threshold
    if not solved or solved < 0:
        raise PgkqError("the simulated rater needs --simulated-range LOW HIGH for this environment")
    return 0, solved
