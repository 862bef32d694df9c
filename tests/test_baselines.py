"""The exact gradient comes from differentiating the sum over all of a small MDP's episodes."""

import numpy as np
import pytest

import pgkq
from benchmarks.baselines import FORMS, Form
from pgkq_learner.losses import mean_of_others
from tests.support.runs import progress, train, true_return
from tests.support.scoring import rolled_out

BY_CRITIC = ("GAE, λ = 0.9", "TD error")


@pytest.mark.parametrize("name", [name for name in FORMS if name not in BY_CRITIC])
def test_a_monte_carlo_form_has_the_exact_gradient_as_its_mean(name):
    assert Form(**FORMS[name]).bias() < 1e-5


@pytest.mark.parametrize("returns", ["episode", "to-go"])
def test_so_it_does_with_a_discount(returns):
    # The corridor's time limit is a true end, so nothing may be bootstrapped there.
    assert Form(gamma=0.8, returns=returns, baseline="mean").bias() < 1e-5


def test_bootstrapping_trades_bias_for_variance():
    none, value, gae, td = (Form(**FORMS[n]) for n in ("to go, none", "to go, value", *BY_CRITIC))
    assert 1e-3 < gae.bias() < td.bias()
    assert td.variance(8, 200) < value.variance(8, 200) < none.variance(8, 200) / 5


def test_the_mean_of_the_others_by_hand():
    returns = [np.array([1.0, 10]), np.array([3.0]), np.array([8.0, 20, 7])]
    means = mean_of_others(returns, np.array([0.5, 0.25, 0.25]), np.array([0, 0, 1]))
    assert [list(mean) for mean in means] == [[3, 20], [1], [pytest.approx(5 / 3), 10, 0]]


def test_a_group_shares_its_reset_seed_across_shards():
    seeds = np.array([episode.seed for episode in rolled_out(40, group_size=6)])
    np.testing.assert_array_equal(seeds, np.repeat(list(dict.fromkeys(seeds)), 6)[:40])
    assert len(set(seeds)) == 7


@pytest.mark.parametrize(
    "settings",
    [
        {
            "returns": "episode",
            "baseline": "mean",
            "group_size": 4,
            "one_score": True,
            "budget": 30,
        },
        {"baseline": "td", "sampling": "random"},
        {"baseline": lambda seen: 4 * (2 - abs(seen[0] - 1)), "lag": 1},
        {"algo": "vpg", "baseline": "value", "optimiser": "nesterov", "learning_rate": 0.03},
        {"method": "kq-reward", "paid_per_batch": 3, "gamma": 1, "baseline": "mean", "budget": 60},
        {"algo": "vpg", "baseline": "none", "optimiser": "sgd", "learning_rate": 0.2},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_each_form_learns_from_chosen_episodes(settings):
    train("run", **{"budget": 12, "iterations": 20} | settings)
    assert true_return("run") > 12


def test_no_update_of_ppo_passes_the_limit_on_kl():
    train("run", budget=8, iterations=6, learning_rate=0.3, max_kl=0.004)
    assert 0.002 < max(line["kl"] for line in progress("run")) <= 0.004


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"baseline": "meen"}, "expected gae, td, value, mean, none or file.py:function"),
        ({"returns": "episode"}, "needs a baseline of value"),
        ({"baseline": lambda seen: None}, "baseline .*expected a number"),
        ({"algo": "sac", "baseline": "mean"}, "takes no baseline"),
    ],
)
def test_a_wrong_form_is_named(settings, cause):
    with pytest.raises(pgkq.PgkqError, match=cause):
        train("run", **settings)
