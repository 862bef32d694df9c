import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import tensor

from pgkq_actors.heads import GaussianHead
from pgkq_actors.networks import Normaliser
from pgkq_learner.losses import advantages, bonus_advantages, ppo_bounds, ppo_slopes
from pgkq_learner.terms import Experience, Objective, tabulate
from pgkq_protos.layout import Layout, Layouts
from pgkq_protos.selection import Credit


def test_ppo_gradient_stops_only_where_the_ratio_has_gone_far_enough():
    gains = np.array([0.1, 0.2, 0.3, 0.15, 0.25]) * [2.0, 2, -2, 2, -2]
    slopes = ppo_slopes(np.log([1.1, 1.5, 1.5, 0.5, 0.5]), gains, *ppo_bounds(gains, clip=0.2))
    # -weight * ratio * advantage, or 0 where the clip holds.
    np.testing.assert_allclose(slopes, [-0.22, 0, 0.9, -0.15, 0])


@pytest.mark.parametrize("network_spreads", [False, True])
def test_a_gaussians_log_density_is_that_of_torchs_normal(network_spreads):
    head = GaussianHead(Layouts.of(Box(-1, 1, (1,)), Box(-1, 1, (3,))), network_spreads)
    values = torch.randn(5, head.outputs + 3, generator=torch.Generator().manual_seed(0))
    outputs, draws = values[:, 3:], values[:, :3]
    exact = head.distribution(outputs, draws).log_prob(draws).sum(-1)
    torch.testing.assert_close(head.scored(outputs, draws)[0], exact)


def test_gae_equals_its_defining_sum():
    rng = np.random.default_rng(0)
    rewards, values = rng.normal(size=6), rng.normal(size=7)
    errors = [rewards[t] + 0.9 * values[t + 1] - values[t] for t in range(6)]
    slow = [sum((0.9 * 0.7) ** (u - t) * errors[u] for u in range(t, 6)) for t in range(6)]
    np.testing.assert_allclose(advantages(rewards, values, 0.9, 0.7), slow)


def test_a_bonus_counts_in_full_a_thousand_steps_earlier():
    np.testing.assert_allclose(bonus_advantages(5, np.ones(1000), trust=0), 4)
    foreseen = np.append(1, np.full(999, 5))
    assert bonus_advantages(5, foreseen, trust=0.9)[0] == pytest.approx(4)


@pytest.mark.parametrize(
    ("terminated", "gamma", "residual", "expected"),
    [
        (True, 0.5, False, [1 + 0.5 * 2 - 10, 2 - 10]),
        (False, 0.5, False, [1 + 0.5 * 2 + 0.25 * 10 - 10, 2 + 0.5 * 10 - 10]),
        (False, 1.0, False, [1 + 2 - 10, 2 - 10]),
        (False, 0.5, True, [1 + 0.5 * 2, 2]),
    ],
)
def test_only_a_discounted_truncation_is_bootstrapped(terminated, gamma, residual, expected):
    experience = Experience(np.zeros((3, 1)), np.zeros((2, 1)), np.zeros(2), terminated)
    credit = Credit("one", 0.4, np.array([1.0, 2]), residual=residual)
    objective = Objective(gamma, trace_decay=1, step_discount=gamma)
    table = tabulate([credit], [experience], [np.tile([10.0, 0], (3, 1))], objective)
    np.testing.assert_allclose(table.advantages, expected)
    np.testing.assert_allclose(table.weights, [0.4, 0.4 * gamma])


def test_the_normaliser_has_the_moments_of_all_its_batches():
    rows = np.random.default_rng(0).normal(5, 3, (50, 2))
    normaliser = Normaliser(Layout.of(Box(-1, 1, (2,))))
    for part in np.split(rows, [1, 20]):
        normaliser.update(part)
    np.testing.assert_allclose(
        normaliser(tensor(rows)), (rows - rows.mean(0)) / rows.std(0), atol=1e-5
    )
