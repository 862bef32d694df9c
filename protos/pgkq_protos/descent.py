"""Gradient steps through torch's optimiser functions.

Its optimiser classes import a compiler, which takes a second, and their bookkeeping costs more
than the step of a small network does.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from pgkq_protos.episode import Array


class Optimiser(ABC):
    moments: dict[str, list[Tensor]]  # by name, one for each parameter

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.rate, self._values = rate, [parameter.detach() for parameter in self.parameters]

    def step(self, gradients: Iterable[Tensor | Array]) -> None:
        self._step([_laid_out(*pair) for pair in zip(gradients, self._values, strict=True)])

    @abstractmethod
    def _step(self, gradients: list[Tensor]) -> None: ...

    def _zeros(self) -> list[Tensor]:
        return list(map(torch.zeros_like, self._values))


class Sgd(Optimiser):
    """Plain gradient descent, or with `momentum` Nesterov's."""

    def __init__(self, parameters: Iterable[Tensor], rate: float, momentum: float = 0) -> None:
        super().__init__(parameters, rate)
        self._momentum, self.moments = momentum, {"momentum_buffer": self._zeros()}

    def _step(self, gradients: list[Tensor]) -> None:
        sgd(
            self._values,
            gradients,
            list(self.moments["momentum_buffer"]),
            weight_decay=0,
            momentum=self._momentum,
            lr=self.rate,
            dampening=0,
            nesterov=self._momentum > 0,
            maximize=False,
        )


class Adam(Optimiser):
    """With `decay`, AdamW."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        rate: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        decay: float = 0,
    ) -> None:
        super().__init__(parameters, rate)
        self._betas, self._eps, self._decay = betas, eps, decay
        steps = [torch.zeros((), device=parameter.device) for parameter in self.parameters]
        self.moments = {"step": steps, "exp_avg": self._zeros(), "exp_avg_sq": self._zeros()}

    def _step(self, gradients: list[Tensor]) -> None:
        adam(
            self._values,
            gradients,
            self.moments["exp_avg"],
            self.moments["exp_avg_sq"],
            [],
            self.moments["step"],
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=self.rate,
            weight_decay=self._decay,
            eps=self._eps,
            maximize=False,
        )


def _laid_out(gradient: Tensor | Array, like: Tensor) -> Tensor:
    """The fused step walks a gradient's memory in its parameter's order."""
    slope = gradient if isinstance(gradient, Tensor) else torch.from_numpy(gradient)
    return slope if slope.stride() == like.stride() else torch.empty_like(like).copy_(slope)


def descend(loss: Tensor, *optimisers: Optimiser) -> None:
    parameters = [parameter for optimiser in optimisers for parameter in optimiser.parameters]
    gradients = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    for optimiser in optimisers:
        optimiser.step(islice(gradients, len(optimiser.parameters)))
