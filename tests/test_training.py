import pickle
import sqlite3
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import pgkq
from pgkq.folder import Manifest
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_learner.checkpoint import Checkpoint
from pgkq_protos.settings import RolloutSettings
from tests.support.envs import Spaces
from tests.support.rewards import distance
from tests.support.runs import (
    ENVS,
    POINT,
    REWARDS,
    Outside,
    outcome,
    progress,
    records,
    train,
    true_return,
)

# The paper's discount looks 200 steps past these episodes of 8, which the test doesn't count.
KQ_REWARD = {"method": "kq-reward", "paid_per_batch": 3, "gamma": 1}


@pytest.fixture
def outside():
    server = Outside()
    with server.serving() as server.address:
        yield server


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "bayes", "budget": 12},
        {"method": "bayes", "budget": 30, "one_score": True},
        {"method": "bayes", "budget": 12, "lag": 2, "select": "random"},
        {"method": "bayes", "budget": 12, "overlap": True},
        KQ_REWARD,
        {**KQ_REWARD, "algo": "vpg", "lag": 1, "iterations": 40, "learning_rate": 0.003},
        {**KQ_REWARD, "select": "random"},
        {"method": "kq-return", "lag": 1, "gamma": 1},
        {"method": "all", "algo": "vpg"},
        {"method": "all", "one_score": True},
        {"method": "all", "one_score": True, "credit": "spread"},
    ],
    ids=str,
)
def test_each_method_learns_from_paid_rewards_alone(settings, outside):
    """Standing still earns 8, and the best walk 14.8. The environment's own rewards are NaN."""
    settings = {"iterations": 20, **settings}
    run = train("run", outside.address, env_kwargs={"poison": True}, **settings)
    assert true_return(run.dir) > 12
    assert len(outside.calls) == len(set(outside.calls)) == run.paid == progress("run")[-1]["paid"]
    assert run.paid <= settings.get("budget", 16 * 20)
    assert [line["iteration"] for line in progress("run")] == list(
        range(1, settings["iterations"] + 1)
    )


def test_a_mujoco_task_improves_through_the_env_reward():
    run = pgkq.train(
        "InvertedPendulum-v5", budget=10, iterations=8, actors=0, max_episode_steps=200
    )
    assert true_return(run.dir, gym.make("InvertedPendulum-v5", max_episode_steps=200)) > 60
    with sqlite3.connect(run.dir / "scores.sqlite") as scores:
        assert scores.execute("SELECT count(*) FROM scores").fetchone() == (run.paid,)


def test_minimize_turns_the_direction_and_says_so(capsys):
    run = train(
        "run", lambda e: -distance(e).sum(), minimize=True, budget=30, iterations=20, quiet=False
    )
    assert true_return("run") > 12
    assert run.evaluation.mean < -12
    assert progress("run")[-1]["predicted_return"] < -10
    assert "lower is better" in capsys.readouterr().out


def test_the_final_figure_is_from_fresh_paid_episodes_of_the_mode(outside):
    run = train("run", outside.address, budget=80, iterations=6)
    final = [record for record in records("run") if record.purpose == "evaluation"]
    assert len(final) == run.evaluation.scored == 8
    assert run.evaluation.mean == pytest.approx(np.mean([record.score for record in final]))
    assert run.evaluation.interval[0] < run.evaluation.mean < run.evaluation.interval[1]
    assert run.evaluation.mean == pytest.approx(true_return("run"), abs=0.7)


def test_a_fixed_price_stops_at_the_budget(outside):
    train("run", outside.address, method="all", episodes=8, budget=20)
    assert [line["paid"] for line in progress("run")] == [8, 16, 20]


def test_with_overlap_a_batch_comes_from_the_policy_of_one_update_earlier(outside):
    options = {"method": "all", "episodes": 4, "iterations": 4}
    kept = {}

    def keep(line):
        kept[line.iteration] = Checkpoint.load(Path("run")).learner["policy"]

    train("run", outside.address, overlap=True, on_iteration=keep, **options)
    sampler = LocalSampler(RolloutSettings(env=POINT))
    for iteration in 3, 4:
        batch = Batch(Manifest.load(Path("run")).run_id, 0, iteration, 4)
        names = [r.episode.id for r in sampler.sample(kept[iteration - 2], batch)]
        assert names == progress("run")[iteration - 1]["chosen"]


def test_a_seed_repeats_a_run_and_another_does_not(outside):
    for folder, seed in ("a", 1), ("b", 1), ("c", 2):
        train(folder, outside.address, seed=seed, budget=8, iterations=4)
    assert outcome("a") == outcome("b") != outcome("c")


@pytest.mark.parametrize("action", ["discrete", "multi", "binary", "unbounded", "narrow"])
def test_other_spaces_train_and_give_valid_actions(action):
    train("run", env=f"{ENVS}:Spaces", env_kwargs={"action": action}, budget=6, iterations=3)
    assert {record.status for record in records("run")} == {"scored"}
    env, act = Spaces(action), pgkq.load_policy("run", seed=0)
    observation = env.reset(seed=0)[0]
    sampled = [act(observation, explore=True) for _ in range(20)]
    assert all(map(env.action_space.contains, [act(observation), *sampled]))
    assert len({str(value) for value in sampled}) > 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(act))(observation), act(observation))


def test_the_papers_methods_refuse_one_score():
    with pytest.raises(pgkq.PgkqError, match="needs one reward a step"):
        train("run", lambda episode: 1.0, method="kq-reward", paid_per_batch=2)
    assert len(records("run")) == 2


def test_equal_episodes_share_one_paid_score(calls):
    options = {"method": "all", "iterations": 2, "one_score": True, "deterministic": True}
    run = train("run", f"{REWARDS}:counted", key="side", **options)
    assert run.paid == len(calls()) == 2
    assert progress("run")[-1]["reused"] == 30
    by_side = {record.key: record.score for record in records("run") if not record.copy_of}
    assert all(record.score == by_side[record.key] for record in records("run"))


def test_a_shared_key_never_gives_an_episode_the_step_rewards_of_another(calls):
    train("run", f"{REWARDS}:counted", key="side", method="all", iterations=2, deterministic=True)
    assert len(calls()) == 2
    assert all(record.rewards is None for record in records("run"))


def test_an_episode_of_50_megabytes_is_scored():
    options = {"env_kwargs": {"megabytes": 50}, "episodes": 1, "iterations": 1, "hidden": 1}
    train("run", lambda e: int(e.observations.sum()), f"{ENVS}:Huge", method="all", **options)
    assert records("run")[0].score == 50 * 2**20
