"""The small networks that policies and critics are made of."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_actors.dual import Dual, Values
from pgkq_protos.episode import Array
from pgkq_protos.layout import Layout, Leaf

IMAGE_FEATURES = 64


def orthogonal(rng: np.random.Generator, gain: float, *shape: int) -> nn.Parameter:
    """Return weights that depend on `rng` alone."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    return nn.Parameter(nn.init.orthogonal_(torch.empty(shape), gain, generator))


class ImageEncoder(nn.Module):
    """Two convolutions and a linear layer. Their strides bring any picture to about 4 x 4 cells."""

    def __init__(self, leaf: Leaf, rng: np.random.Generator) -> None:
        super().__init__()
        self._shape, self._axes = leaf.image_shape, [1 + axis for axis in leaf.image_axes or ()]
        channels, *sides = (self._shape[axis - 1] for axis in self._axes)
        self._stride = [max(side // 12, 2) for side in sides]
        cells = [(side // step - 2) // 2 for side, step in zip(sides, self._stride, strict=True)]
        self.first = orthogonal(rng, 1.4, 16, channels, *(2 * step for step in self._stride))
        self.second = orthogonal(rng, 1.4, 32, 16, 3, 3)
        self.last = orthogonal(rng, 1.0, 32 * math.prod(cells), IMAGE_FEATURES)
        self.first_bias = nn.Parameter(torch.zeros(16))
        self.second_bias = nn.Parameter(torch.zeros(32))

    def forward(self, rows: Tensor) -> Tensor:
        images = rows.reshape(-1, *self._shape).permute(0, *self._axes)
        images = torch.conv2d(images, self.first, self.first_bias, self._stride).relu()
        images = torch.conv2d(images, self.second, self.second_bias, 2).relu()
        return images.flatten(1) @ self.last


class Encoder(nn.Module):
    """Swaps a row's pictures for their features. Columns past the layout's stay at the end."""

    def __init__(self, layout: Layout, rng: np.random.Generator) -> None:
        super().__init__()
        pictures = [(leaf, span) for leaf, span in layout.spans if leaf.image_axes]
        self._spans = [span for _, span in pictures]
        self.images = nn.ModuleList(ImageEncoder(leaf, rng) for leaf, _ in pictures)
        self.width = layout.width + sum(IMAGE_FEATURES - leaf.width for leaf, _ in pictures)

    def forward(self, rows: Tensor) -> Tensor:
        if not self._spans:
            return rows
        parts, done = [], 0
        for span, encoder in zip(self._spans, self.images, strict=True):
            parts += [rows[:, done : span.start], encoder(rows[:, span])]
            done = span.stop
        return torch.cat([*parts, rows[:, done:]], 1)


class Network(Dual):
    """Two tanh layers and a linear one, on an observation followed by `extra` other inputs."""

    def __init__(
        self, layout: Layout, extra: int, hidden: int, outputs: int, rng: np.random.Generator
    ) -> None:
        super().__init__()
        encoder = Encoder(layout, rng)
        self.first = orthogonal(rng, 1.0, encoder.width + extra, hidden)
        self.second = orthogonal(rng, 1.0, hidden, hidden)
        self.last = orthogonal(rng, 0.01, hidden, outputs)
        self.first_bias = nn.Parameter(torch.zeros(hidden))
        self.second_bias = nn.Parameter(torch.zeros(hidden))
        self.last_bias = nn.Parameter(torch.zeros(outputs))
        self.encoder = encoder

    def layers(self, inputs: Values) -> tuple[Values, Values, Values]:
        """Return both hidden layers, and the outputs."""
        lower = self.xp.tanh(self.encoder.forward(inputs) @ self.first + self.first_bias)
        upper = self.xp.tanh(lower @ self.second + self.second_bias)
        return lower, upper, upper @ self.last + self.last_bias

    def forward(self, inputs: Values) -> Values:
        return self.layers(inputs)[2]


def linearised(
    network: nn.Module, inputs: Values
) -> tuple[Values, Callable[[Values], Sequence[Values]]]:
    """Return the outputs, and what turns a loss's slopes in them into the parameters' gradients."""
    if isinstance(inputs, Tensor):
        with torch.enable_grad():
            tracked = network(inputs)
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        gradients = partial(torch.autograd.grad, tracked, parameters, materialize_grads=True)
        return tracked.detach(), gradients

    assert isinstance(network, Network)  # no other has a NumPy twin
    lower, upper, outputs = network.layers(inputs)

    def chain_rule(at_outputs: Values) -> list[Values]:
        at_upper = at_outputs.dot(network.last.T) * (1 - upper * upper)
        at_lower = (at_upper @ network.second.T) * (1 - lower * lower)
        ones, slopes = np.ones(len(inputs), np.float32), (at_lower, at_upper, at_outputs)
        weights = [inputs.T @ at_lower, lower.T @ at_upper, upper.T @ at_outputs]
        return [*weights, *(ones @ rows for rows in slopes)]

    return outputs, chain_rule


class Normaliser(Dual):
    """Standardises by the moments of every observation so far. A picture's pixels share theirs."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    gain: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._pictures = [span for leaf, span in layout.spans if leaf.image_axes]
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(layout.width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(layout.width, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(layout.width), persistent=False)
        self.register_buffer("gain", torch.ones(layout.width), persistent=False)
        self.register_load_state_dict_post_hook(Normaliser._derive)  # type: ignore[no-untyped-call]

    def update(self, rows: Array) -> None:
        means = rows.mean(axis=0, dtype=np.float64)
        variances = np.square(rows - means.astype(np.float32)).mean(axis=0, dtype=np.float64)
        for span in self._pictures:
            variances[span] = variances[span].mean() + means[span].var()
            means[span] = means[span].mean()
        self.count += len(rows)
        share, gap = len(rows) / self.count, torch.as_tensor(means) - self.mean
        self.variance += share * (torch.as_tensor(variances) - self.variance)
        self.variance += share * (1 - share) * gap.square()
        self.mean += share * gap
        self._derive()

    def _derive(self, *_: object) -> None:
        self.shift.copy_(self.mean)
        self.gain.copy_((self.variance + 1e-8).rsqrt())

    def forward(self, rows: Values) -> Values:
        scaled = rows - self.shift
        scaled *= self.gain
        return scaled.clip(-10, 10)
