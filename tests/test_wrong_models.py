"""Toy-size forms of `python -m benchmarks traps`, under default settings."""

import numpy as np
import pytest

from benchmarks import ours
from benchmarks.traps import traps
from tests.support.runs import ROOT

TRAPS = traps(door_steps=300)
BOTH = pytest.mark.parametrize("form", ["", "-score"])


def run(name, **settings):
    log = []
    options = {"budget": 60, "iterations": 40, "episodes": 32, "workdir": ROOT} | settings
    points = ours.train(TRAPS[name], log=log, **options)
    return np.mean([point.true_return for point in points[-3:]]), log


@BOTH
def test_a_hidden_cause_leaves_it_no_worse_than_plain_ppo(form):
    found = np.mean([run(f"hidden{form}", seed=seed)[0] for seed in range(2)])
    plain = np.mean([run(f"hidden{form}", seed=s, method="all", episodes=3)[0] for s in range(2)])
    assert found > plain - 2  # of the 40 that both gain, and about the spread between seeds


@BOTH
def test_a_penalty_in_new_ground_is_found_and_avoided(form):
    """Running on, as the early scores suggest, returns -150."""
    found, log = run(f"cliff{form}")
    assert found > 60
    assert log[-1].evaluation.mean > 60


@BOTH
@pytest.mark.parametrize("name", ["noise", "constant"])
def test_no_progress_is_claimed_without_a_signal(name, form):
    found, log = run(name + form, budget=30, iterations=20)
    assert next(line.paid for line in log if line.notice) <= 10
    assert log[-1].notice
    assert log[-1].predicted_return is None
    assert np.isfinite([found, *(line.kl or 0 for line in log)]).all()


@BOTH
def test_a_sparse_reward_still_trains(form):
    assert run(f"sparse{form}", iterations=25)[0] > 0.9


@BOTH
def test_learning_goes_on_through_wild_scores(form, monkeypatch):
    task = TRAPS[f"wild{form}"]
    monkeypatch.setitem(TRAPS, "often", type(task)(**vars(task) | {"wild": 0.1}))
    assert run("often", iterations=30)[0] > -16  # from -60; no policy gets above -7


@BOTH
def test_a_long_task_decided_at_its_end_is_learned(form):
    assert run(f"door{form}", episodes=8, iterations=15, budget=30)[0] > 0.85
