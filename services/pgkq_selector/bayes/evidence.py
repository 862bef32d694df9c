"""Weighs the kernel's parts by marginal likelihood.

There are hundreds of weights and often only tens of scores, so the best-fitting weights would
explain the noise too. Their logarithms get a normal prior and a mean-field posterior instead.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pgkq_protos.descent import Adam, descend
from pgkq_protos.episode import Array
from pgkq_selector.bayes import features as roles
from pgkq_selector.bayes.basis import LINEAR
from pgkq_selector.bayes.features import Columns
from pgkq_selector.networks import normals

ROLES, SHAPES = roles.OFFSET + 1, 4
NOISE_FLOOR = 1e-4  # of the scores' variance
STEPS = 60
# Draws at the posterior's full width are slow to find a simple reward; at none, they fit noise.
TEMPERING = 0.6


@dataclass(frozen=True)
class Sample:
    """Paid observations, each a single reward or a whole episode's score."""

    rows: Tensor  # [n, columns], of the steps that each covers
    ends: Tensor  # [m]: only the observations with a last step see the whole-episode part
    whole: Tensor  # [m, columns], its additive features
    summaries: Tensor  # [m, width]
    targets: Tensor  # [n], standardised
    episode_steps: float = 1.0  # on average


@dataclass(frozen=True)
class Kernel:
    variances: Array  # [columns], of the features' coefficients
    rbf_variance: float
    rbf_rates: Array  # [width], inverse length scales on the summaries
    noise: float


def rbf(left: Tensor, right: Tensor) -> Tensor:
    squares = left.square().sum(1)[:, None] + right.square().sum(1)
    return (left @ right.T - squares / 2).exp()


class Prior:
    """Maps standard normal numbers to all the kernel's weights, in units of the scores' variance.

    A column's log variance is a sum of effects: of its role, of its shape in that role, of its
    input in any role, and of its own. So evidence about one column informs those like it.
    """

    def __init__(self, columns: Columns, summary_width: int, episode_steps: float = 1.0) -> None:
        # A summary tells nearly all about a short episode, and little about a long one.
        length = float(np.clip(np.log(episode_steps / 10), 0, 3))
        self._rbf_mean = -1 - length
        role, inputs = columns.role, columns.inputs
        kind = role * SHAPES + columns.shape
        effects = [  # how many there are, which one each column has, and their spread
            (1, 0 * role, 1.5),
            (ROLES, role, 1.5),
            (ROLES * SHAPES, kind, 1.0),
            (inputs, columns.input, 2.0),
            (ROLES * SHAPES * inputs, kind * inputs + columns.input, 2.2),
        ]
        starts = np.cumsum([0, *(count for count, _, _ in effects)])
        self._places = torch.as_tensor(np.stack([e[1] for e in effects]) + starts[:-1, None])
        self._rates = slice(starts[-1], starts[-1] + summary_width)
        spreads = [np.full(count, spread) for count, _, spread in effects]
        # Then each of the RBF's rates, and the four effects that `__call__` names.
        spreads += [np.full(summary_width, 1 + length / 3), np.array([3.0, 2.5, 1.0, 2.5])]
        self._spreads = torch.as_tensor(np.concatenate(spreads))
        self.size = len(self._spreads)

        is_whole = (role >= roles.LAST) & (role != roles.OFFSET)
        means = -np.log(4.0 * inputs) - 2.5 + 0.3 * (columns.shape != LINEAR) - 3.5 * is_whole
        means[role == roles.STATE] -= 2  # a sum over steps can hardly tell it from the next state
        means[(role == roles.AVERAGE) & (columns.shape == LINEAR)] -= 4  # the steps have this one
        means[np.isin(role, [roles.EFFORT, roles.ALIVE])] += 2.5  # each stands for many inputs
        means[role == roles.DEEP] += 1.5
        means[role == roles.OFFSET] = 0
        means[columns.input >= inputs - columns.own] += 3.5  # the user chose these for a reason
        self._means, self._is_whole = torch.as_tensor(means), torch.as_tensor(is_whole)
        rate_means = np.full(summary_width, -np.log(summary_width) - 1)
        rate_means[summary_width - columns.own :] = -np.log(columns.own or 1) - 1
        self._rate_mean = torch.as_tensor(rate_means)

    def __call__(self, normal: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the variances, the RBF's variance and rates, and the noise."""
        effects = normal * self._spreads
        of_whole_episodes, of_rbf, of_rates, of_noise = effects[-4:]
        logs = self._means + effects[self._places].sum(0) + self._is_whole * of_whole_episodes
        rates = ((self._rate_mean + of_rates + effects[self._rates]) / 2).exp()
        rbf_variance = (of_whole_episodes + of_rbf + self._rbf_mean).exp()
        return logs.exp(), rbf_variance, rates, NOISE_FLOOR + (of_noise - 3).exp()


def log_evidence(
    sample: Sample, variances: Tensor, scale: Tensor, rates: Tensor, noise: Tensor
) -> Tensor:
    """Return log p(targets), up to a constant."""
    rows, whole, corner = sample.rows, sample.whole, (sample.ends[:, None], sample.ends)
    of_steps, of_whole = variances.split([rows.shape[1], whole.shape[1]])
    scaled = sample.summaries * rates
    near = scale * rbf(scaled, scaled) + (whole * of_whole) @ whole.T
    with torch.no_grad():
        gram = (rows * of_steps) @ rows.T
        gram[corner] += near
        gram.diagonal().add_(noise + 1e-12 * gram.trace())
        factor = torch.linalg.cholesky(gram)
        inverse = torch.cholesky_inverse(factor)
        weights = inverse @ sample.targets
        value = -(weights @ sample.targets) / 2 - factor.diagonal().log().sum()
        slope = inverse.addr_(weights, weights, beta=-0.5, alpha=0.5)
        by_variance = torch.linalg.vecdot(slope @ rows, rows, dim=0)
    # The closed-form derivative costs a fraction of differentiating through the factorisation.
    linear = by_variance @ of_steps + (slope[corner] * near).sum() + slope.trace() * noise
    return value + (linear - linear.detach())


def fit_kernel(
    sample: Sample, columns: Columns, belief: Array | None, rng: np.random.Generator
) -> tuple[Kernel, Array]:
    """Improve a belief, [2, size] means and log spreads, and return its kernel with it."""
    prior = Prior(columns, sample.summaries.shape[1], sample.episode_steps)
    steps = STEPS * (2 if belief is None else 1)
    if belief is None:
        belief = np.stack([np.zeros(prior.size), np.full(prior.size, -0.3)])
    parameters = torch.tensor(belief, requires_grad=True)
    optimiser = Adam([parameters], 0, betas=(0.8, 0.95))
    for step in range(steps):
        optimiser.rate = 0.2 * (1 - step / steps)
        mean, log_spread = parameters
        draw = mean + TEMPERING * log_spread.exp() * normals(rng, prior.size)
        divergence = (mean.square() + (2 * log_spread).exp()).sum() / 2 - log_spread.sum()
        descend(divergence - log_evidence(sample, *prior(draw)), optimiser)
    variances, scale, rates, noise = prior(parameters.detach()[0])
    kernel = Kernel(
        variances.numpy(force=True), float(scale), rates.numpy(force=True), float(noise)
    )
    return kernel, parameters.numpy(force=True)
