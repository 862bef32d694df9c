"""The paper's Gaussian process on steps z = (s, a), and its two episodic kernels."""

import math

import gpytorch
import numpy as np
import torch
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from pgkq_protos.descent import Adam, descend
from pgkq_protos.episode import Array
from pgkq_selector.networks import normals, perceptron

EMBEDDING = 10
FREQUENCIES = 256  # each gives a sine and a cosine
MEAN_STEPS, KERNEL_STEPS = 150, 6
MEAN_ROWS, KERNEL_ROWS = 256, 128


def return_coefficients(steps: int, gamma: float) -> Array:
    """How much the return R_t counts in sum_t gamma^t A_t."""
    return np.asarray(gamma ** np.arange(steps))


def reward_coefficients(steps: int, gamma: float) -> Array:
    """How much the reward r_t counts in it: r_t is part of R_0 ... R_t."""
    return np.asarray((1 + np.arange(steps)) * gamma ** np.arange(steps))


class DeepKernelGP(gpytorch.models.ExactGP):
    """A learned mean, and an RBF on a learned embedding, plus noise.

    The RBF is GPyTorch's random-feature one, so that a sum of k over two episodes is an inner
    product of sums of features, and costs time linear in the steps.
    """

    input_mean: Tensor
    input_scale: Tensor
    target_moments: Tensor

    def __init__(self, inputs: int, rng: np.random.Generator) -> None:
        super().__init__(None, None, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_network = perceptron([inputs, 64, 64, 1], rng)
        self.embedding = perceptron([inputs, 64, EMBEDDING], rng)
        rbf = gpytorch.kernels.RFFKernel(FREQUENCIES, num_dims=EMBEDDING)
        rbf.randn_weights.copy_(normals(rng, *rbf.randn_weights.shape))
        self.kernel = gpytorch.kernels.ScaleKernel(rbf)
        self.register_buffer("input_mean", torch.zeros(inputs))
        self.register_buffer("input_scale", torch.ones(inputs))
        self.register_buffer("target_moments", torch.zeros(2, dtype=torch.float64))

    def forward(self, steps: Tensor) -> gpytorch.distributions.MultivariateNormal:
        covariance = self.kernel(self.embedding(self._scaled(steps))).to_dense()
        return gpytorch.distributions.MultivariateNormal(
            torch.zeros(len(steps)), DenseLinearOperator(covariance)
        )

    @torch.no_grad()
    def mean(self, steps: Array) -> Array:
        """Return m(z) for steps [rows, inputs], in the targets' units."""
        offset, scale = self.target_moments
        outputs = self.mean_network(self._scaled(torch.as_tensor(steps)))[:, 0].double()
        return (offset + scale * outputs).numpy(force=True)

    @torch.no_grad()
    def episodic_gram(self, episodes: list[Array], coefficients: list[Array]) -> Array:
        """Return K(e, e') = sum_{t,u} c_t c'_u k(z_t, z'_u), with the noise on each step itself."""
        rbf = self.kernel.base_kernel
        frequencies = rbf.randn_weights / rbf.lengthscale.T
        sums = []
        for steps, weights in zip(episodes, coefficients, strict=True):
            angles = self.embedding(self._scaled(torch.as_tensor(steps))) @ frequencies
            row = torch.as_tensor(weights).float()
            sums.append(torch.cat([row @ angles.cos(), row @ angles.sin()]))
        features = torch.stack(sums).double() * math.sqrt(self.kernel.outputscale / FREQUENCIES)
        noise = float(self.likelihood.noise) * np.array([c @ c for c in coefficients])
        return (features @ features.T).numpy(force=True) + np.diag(noise)

    def fit_mean(self, steps: Array, targets: Array, rng: np.random.Generator) -> None:
        """Train m by least squares."""
        inputs = self._rescale(steps)
        self.target_moments.copy_(torch.tensor([targets.mean(), targets.std()]))
        wanted = torch.as_tensor((targets - targets.mean()) / (targets.std() or 1)).float()
        optimiser = Adam(self.mean_network.parameters(), 0)
        for step, rows in enumerate(rng.integers(len(steps), size=(MEAN_STEPS, MEAN_ROWS))):
            optimiser.rate = 5e-3 * min(step + 1, 10) / 10 * (1 - step / MEAN_STEPS)
            errors = self.mean_network(inputs[rows])[:, 0] - wanted[rows]
            descend(errors.square().mean(), optimiser)

    def fit_kernel(self, steps: Array, residuals: Array, rng: np.random.Generator) -> None:
        """Train the embedding, the scale and the noise by marginal likelihood, on minibatches."""
        if not self.target_moments.any():
            self._rescale(steps)
        wanted = torch.as_tensor(residuals / (np.sqrt(np.mean(residuals**2)) or 1)).float()
        parts = (self.embedding, self.kernel, self.likelihood)
        optimiser = Adam([p for part in parts for p in part.parameters()], 5e-3)
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        for _ in range(KERNEL_STEPS):
            rows = rng.choice(len(steps), min(len(steps), KERNEL_ROWS), replace=False)
            descend(-evidence(self.forward(torch.as_tensor(steps[rows])), wanted[rows]), optimiser)

    def _rescale(self, steps: Array) -> Tensor:
        self.input_mean.copy_(torch.as_tensor(steps.mean(axis=0)))
        self.input_scale.copy_(torch.as_tensor(np.where((s := steps.std(axis=0)) > 1e-6, s, 1)))
        return self._scaled(torch.as_tensor(steps))

    def _scaled(self, steps: Tensor) -> Tensor:
        return ((steps - self.input_mean) / self.input_scale).clamp(-10, 10)
