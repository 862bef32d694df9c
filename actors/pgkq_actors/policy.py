"""The policy: raw observations in, actions for `env.step` out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_actors.heads import ChoiceHead, GaussianHead
from pgkq_protos.episode import Array
from pgkq_protos.layout import Layouts

Weights = Mapping[str, Array]


class Network(nn.Module):
    """Two tanh layers and a linear one, orthogonally initialised from `rng` alone."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, output_gain: float, rng: np.random.Generator
    ) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))

        def layer(rows: int, columns: int, gain: float) -> nn.Parameter:
            return nn.Parameter(nn.init.orthogonal_(torch.empty(rows, columns), gain, generator))

        self.first, self.second = layer(inputs, hidden, 1.0), layer(hidden, hidden, 1.0)
        self.last = layer(hidden, outputs, output_gain)
        self.first_bias = nn.Parameter(torch.zeros(hidden))
        self.second_bias = nn.Parameter(torch.zeros(hidden))
        self.last_bias = nn.Parameter(torch.zeros(outputs))

    def features(self, inputs: Tensor) -> Tensor:
        hidden = torch.addmm(self.first_bias, inputs, self.first).tanh()
        return torch.addmm(self.second_bias, hidden, self.second).tanh()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self.last_bias, self.features(inputs), self.last)


class Normaliser(nn.Module):
    """Standardises by the mean and variance of every observation seen so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(width, dtype=torch.float64))

    def update(self, rows: Array) -> None:
        variance, mean = torch.var_mean(torch.from_numpy(rows).double(), 0, correction=0)
        self.count += len(rows)
        share, gap = len(rows) / self.count, mean - self.mean
        self.variance += share * (variance - self.variance) + share * (1 - share) * gap.square()
        self.mean += share * gap

    def forward(self, rows: Array) -> Tensor:
        # In NumPy, whose calls cost less than torch's on the few rows of a rollout step.
        scaled = (rows - self.mean.numpy()) / np.sqrt(self.variance.numpy() + 1e-8)
        return torch.from_numpy(np.minimum(np.maximum(scaled, -10), 10).astype(np.float32))


class Policy(nn.Module):
    def __init__(self, layouts: Layouts, hidden: int, seed: int = 0) -> None:
        super().__init__()
        self.layouts = layouts
        inputs, outputs = layouts.observation.width, layouts.action.width
        self.normaliser = Normaliser(inputs)
        self.network = Network(inputs, hidden, outputs, 0.01, np.random.default_rng(seed))
        self.head = ChoiceHead(layouts) if layouts.action.choices else GaussianHead(layouts)

    def log_prob(self, inputs: Tensor, draws: Tensor) -> Tensor:
        """Return log pi [rows] for normalised observations."""
        return self.head.log_prob(self.network(inputs), draws)

    @torch.inference_mode()
    def act(self, observations: dict[str, Array], noise: Array | None) -> tuple[Array, Array]:
        """Return draws and actions for stacked raw observations. No noise gives the mode."""
        inputs = self.normaliser.forward(self.layouts.observation.encode(observations))
        outputs = self.network.forward(inputs).numpy()
        draws = self.head.draw(outputs if noise is None else outputs + noise)
        return draws, self.head.action(draws)

    def score_sketch(self, inputs: Tensor, draws: Tensor, width: int, seed: list[int]) -> Tensor:
        """Return [rows, width] whose inner products estimate those of grad log pi.

        The gradient is that of the last layer, an outer product d x h, and each column is
        (u . d)(v . h) for random u and v, so the product itself is never formed.
        """
        rng = np.random.default_rng(seed)
        with torch.no_grad():
            features = self.network.features(inputs)
            outputs = torch.addmm(self.network.last_bias, features, self.network.last)
        outputs.requires_grad_()
        (slopes,) = torch.autograd.grad(self.head.log_prob(outputs, draws).sum(), outputs)
        left, right, bias = (
            torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), (rows, width)))
            for rows in (slopes.shape[1], features.shape[1], 1)
        )
        return (slopes @ left) * torch.addmm(bias, features, right) * width**-0.5


def weights_of(module: nn.Module) -> dict[str, Array]:
    return {name: value.numpy().copy() for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Weights) -> None:
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
