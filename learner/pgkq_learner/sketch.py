"""A narrow stand-in for the policy's score function, which is all that the selector needs of it."""

import numpy as np
import torch
from torch import Tensor

from pgkq_actors.heads import Head


def score_sketch(
    head: Head,
    outputs: Tensor,
    features: Tensor,
    draws: Tensor,
    width: int,
    rng: np.random.Generator,
) -> Tensor:
    """Return [rows, width] whose inner products estimate those of grad log pi.

    The gradient is that of the last layer, an outer product d x h, and each column is
    (u . d)(v . h) for random u and v, so the product itself is never formed.
    """
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(head.log_prob(outputs, draws).sum(), outputs)
    left, right, bias = (
        torch.as_tensor(rng.choice(np.array([-1, 1], np.float32), (rows, width)))
        for rows in (slopes.shape[1], features.shape[1], 1)
    )
    return (slopes @ left) * torch.addmm(bias, features, right) * width**-0.5
