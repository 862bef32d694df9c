"""Small networks for the reward models, seeded and saved without touching global state."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from pgkq_protos.episode import Array
from pgkq_protos.errors import PgkqError, describe


def device_context(name: str) -> Callable[[], AbstractContextManager[Any]]:
    """Check that a device works, and return what makes it the one for new tensors."""
    try:
        torch.ones(1, device=name).item()
    except Exception as error:
        raise PgkqError(f"device {name!r} is not usable here: {describe(error)[:200]}") from None
    return nullcontext if name == "cpu" else lambda: torch.device(name)


def perceptron(sizes: list[int], rng: np.random.Generator) -> nn.Sequential:
    layers = list[nn.Module]()
    for inputs, outputs in pairwise(sizes):
        layer = nn.Linear(inputs, outputs, device="meta")
        layer.weight = nn.Parameter(normals(rng, outputs, inputs) * inputs**-0.5)
        layer.bias = nn.Parameter(normals(rng, outputs) * 0.3)
        layers += [layer, nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def normals(rng: np.random.Generator, *shape: int) -> torch.Tensor:
    return torch.as_tensor(rng.standard_normal(shape, np.float32))


def load_arrays(module: nn.Module, arrays: dict[str, Array]) -> None:
    module.load_state_dict({name: torch.tensor(value) for name, value in arrays.items()})
