"""The shuffled passes over a batch that the policy's and the critic's updates make."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pgkq_actors.dual import Values, rows_at
from pgkq_protos.settings import LearnerSettings

MAX_MINIBATCHES = 32


def minibatch_count(settings: LearnerSettings, steps: int) -> int:
    return min(math.ceil(steps / settings.minibatch), MAX_MINIBATCHES)


def minibatches(
    columns: Sequence[Values], settings: LearnerSettings, iteration: int
) -> Iterator[list[Values]]:
    rng, steps = np.random.default_rng([settings.seed, iteration, 3]), len(columns[0])
    for _ in range(settings.epochs):
        for part in np.array_split(rng.permutation(steps), minibatch_count(settings, steps)):
            yield [rows_at(column, part) for column in columns]
