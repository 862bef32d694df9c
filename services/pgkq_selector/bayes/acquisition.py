"""How wrong the policy gradient may be, and which purchase would mend it most."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pgkq_protos.episode import Array, summed_to_end
from pgkq_selector.bayes.features import summaries
from pgkq_selector.bayes.model import RewardModel
from pgkq_selector.method import Trace

DECAY = 0.95  # gamma * lambda, near enough for ranking episodes


def centred_by_time(scores: list[Array]) -> list[Array]:
    """Subtract from each step the mean, over the episodes that reach it, of that step."""
    sums = np.zeros((max(map(len, scores)), scores[0].shape[1]), np.float32)
    counts = np.zeros((len(sums), 1), np.float32)
    for rows in scores:
        sums[: len(rows)] += rows
        counts[: len(rows)] += 1
    means = sums / counts
    return [rows - means[: len(rows)] for rows in scores]


def gradient_map(
    model: RewardModel, traces: list[Trace], scores: list[Array]
) -> tuple[Tensor, Callable[[], Tensor]]:
    """Return M, for which the batch's gradient is M theta, and what makes the episodes' probes.

    M = sum_t score_t x (discounted features-to-go)_t, summed here the other way round, over
    discounted scores-so-far, since scores are the narrower.
    """
    scores, of_steps, probed = centred_by_time(scores), torch.zeros(()), list[Tensor]()
    for group, steps in model.steps(traces):
        so_far = np.concatenate([summed_to_end(rows[::-1], DECAY)[::-1] for rows in scores[group]])
        of_steps = of_steps + torch.as_tensor(so_far).float().T @ steps
        probed += model.probed_steps(traces[group], steps).unbind()
    totals = torch.as_tensor(np.array([rows.sum(axis=0) for rows in scores], np.float64))
    gradient = torch.cat([of_steps, totals.T @ model.fit.episode_rows(summaries(traces))], 1)
    return gradient, lambda: model.probes(traces, pad_sequence(probed, batch_first=True))


class GradientError:
    """The expected squared error tr(M Sigma M^T), as episodes are taken to be bought.

    Both arguments are whitened, so that Sigma and the noise are identities: `gradient` is
    [width, columns], and `probes` gives [episodes, probes, columns]. Most batches never need those.
    """

    def __init__(self, gradient: Tensor, probes: Callable[[], Tensor]) -> None:
        self._gradient, self._make_probes = gradient, probes

    @cached_property
    def _probes(self) -> Tensor:
        return self._make_probes()

    @property
    def remaining(self) -> float:
        return float(self._gradient.square().sum())

    def doubts(self) -> Array:
        """Return the variance of each episode's first probe, in units of its noise."""
        return self._probes[:, 0].square().sum(1).numpy(force=True)

    def gains(self) -> Array:
        """Return how much buying each episode would take off the error."""
        spread = self._probes @ self._probes.mT + torch.eye(self._probes.shape[1])
        shared = self._probes @ self._gradient.T
        return (shared * torch.linalg.solve(spread, shared)).sum((1, 2)).numpy(force=True)

    def observe(self, probes: Tensor | int) -> None:
        """Shrink Sigma as these whitened probes, or those of this episode, would."""
        rows = self._probes[probes] if isinstance(probes, int) else probes
        _, strengths, directions = torch.linalg.svd(rows, full_matrices=False)
        shrink = 1 - (1 + strengths.square()).rsqrt()
        self._gradient, self._probes = (
            matrix - (matrix @ directions.T * shrink) @ directions
            for matrix in (self._gradient, self._probes)
        )
