"""A narrow stand-in for the policy's score function, which is all that the selector needs of it."""

import numpy as np

from pgkq_protos.episode import Array


def score_sketch(slopes: Array, features: Array, width: int, rng: np.random.Generator) -> Array:
    """Return [rows, width] whose inner products estimate those of grad log pi.

    The gradient is that of the last layer, the outer product of its slopes d and its inputs h.
    Each column is (u . d)(v . h) for random u and v, so the product itself is never formed.
    """
    left, right, bias = (
        rng.choice(np.array([-1, 1], np.float32), (rows, width))
        for rows in (slopes.shape[1], features.shape[1], 1)
    )
    return (slopes @ (left * width**-0.5)) * (features @ right + bias)
