"""Small networks for the reward models, seeded and saved without touching global state."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

from pgkq_protos.episode import Array


def generator_from(rng: np.random.Generator) -> torch.Generator:
    return torch.Generator().manual_seed(int(rng.integers(2**63)))


def perceptron(sizes: list[int], rng: np.random.Generator) -> nn.Sequential:
    generator, layers = generator_from(rng), list[nn.Module]()
    for inputs, outputs in pairwise(sizes):
        layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
        nn.init.normal_(layer.weight, std=inputs**-0.5, generator=generator)
        nn.init.normal_(layer.bias, std=0.3, generator=generator)
        layers += [layer, nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def load_arrays(module: nn.Module, arrays: dict[str, Array]) -> None:
    module.load_state_dict({name: torch.tensor(value) for name, value in arrays.items()})
