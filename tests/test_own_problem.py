"""Pictures, masks, modules, known rewards and features of the user's own."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import pgkq
from pgkq_actors.policy import Policy
from pgkq_protos.layout import Layout, Layouts
from pgkq_protos.settings import RolloutSettings
from tests.support import modules
from tests.support.envs import Lamp, Shop, Spaces
from tests.support.rewards import distance
from tests.support.runs import ENVS, outcome, progress, records, train, true_return

MODULES = modules.__file__


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((84, 84, 3), (2, 0, 1)), ((4, 16, 20), (0, 1, 2)), ((17, 40), (2, 0, 1)), ((8, 8, 3), None)],
)
def test_a_picture_is_known_by_its_shape(shape, axes):
    space = gym.spaces.Box(0, 1, shape)
    assert Layout.of(space).leaves[0].image_axes == axes
    policy = Policy(Layouts.of(space, gym.spaces.Discrete(2)), RolloutSettings())
    assert policy.act(np.zeros((1, np.prod(shape)), np.float32))[1].shape == (1,)


@pytest.mark.parametrize("kwargs", [{}, {"shape": [2, 32, 24], "nested": True}], ids=str)
def test_a_policy_learns_from_pictures(kwargs):
    options = {"method": "all", "episodes": 48, "iterations": 10, "learning_rate": None}
    train("run", env=f"{ENVS}:Lamp", env_kwargs=kwargs, **options)
    env, act = Lamp(**kwargs), pgkq.load_policy("run")
    assert np.mean([env.step(act(env.reset(seed=seed)[0]))[1] for seed in range(60)]) > 0.85


def test_the_reward_gets_a_picture_raw():
    def reward(episode):
        return (episode.observations.dtype, episode.observations.shape) == ("u1", (2, 24, 32, 3))

    train("run", reward, f"{ENVS}:Lamp", budget=3, iterations=2)
    assert {record.score for record in records("run")} == {1}


@pytest.mark.parametrize("mask", ["info", "method", "observation"])
def test_masked_actions_are_never_taken_and_the_best_others_are_learned(mask):
    """The environment raises on a forbidden action, and those would be worth the most."""
    train("run", env=f"{ENVS}:Shop", env_kwargs={"mask": mask}, budget=20, iterations=25)
    assert true_return("run", Shop(mask)) == 4 + 3 + 2
    act, env = pgkq.load_policy("run", seed=0), Shop(mask)
    seen = env.reset()[0]
    assert {act(seen, explore, [0, 0, 0, 0, 0, 0, 1]) for explore in (False, True)} == {6}


@pytest.mark.parametrize(
    ("stock", "cause"), [([1, 0, 1, 0, 0, 0, 0], "allows no action"), ([1] * 6, "of shape")]
)
def test_a_wrong_mask_is_named(stock, cause):
    with pytest.raises(pgkq.PgkqError, match=cause):
        train("run", env=f"{ENVS}:Shop", env_kwargs={"stock": stock})


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": modules.Small, "policy_kwargs": {"width": 16}},
        {"policy": f"{MODULES}:Small", "algo": "sac", "episodes": 4, "hidden": 16, "minibatch": 64},
        {
            "policy": "ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module"
            ":DefaultPPOTorchRLModule",
            "policy_kwargs": {"fcnet_hiddens": [16]},
        },
    ],
    ids=["class", "sac", "rllib's"],
)
def test_an_rlmodule_can_be_the_policy(settings):
    train("run", budget=12, iterations=20, **settings)
    assert true_return("run") > 12


def test_an_rlmodule_gets_raw_values_in_their_structure():
    env = Spaces()
    layouts = Layouts.of(env.observation_space, env.action_space)
    policy = Policy(layouts, RolloutSettings(policy=f"{MODULES}:Nested"))
    seen = {"grid": np.uint8([[1, 2, 3], [4, 5, 200]]), "pair": (-1, np.int8([0, 1]))}
    rows = torch.from_numpy(layouts.observation.encode(layouts.observation.stack([seen])))
    assert policy.network(policy.inputs(rows)).tolist() == [[200, -1, 1]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy": f"{MODULES}:Small", "policy_kwargs": {"outputs": 3}}, r"shape \[batch, 2\]"),
        ({"policy": "builtins:dict"}, "is not a TorchRLModule"),
        ({"policy": lambda **kwargs: None}, "a file of its own"),
        ({"device": "cuda:99"}, "device 'cuda:99' is not usable"),
        ({"features": lambda e: np.ones(1 + (e.seed % 2))}, "gave . numbers, and then ."),
        ({"features": lambda e: [np.nan]}, "features .*NaN"),
        ({"known_reward": lambda e: 1 / 0}, "known_reward .*ZeroDivisionError"),
        ({"known_reward": "cheap"}, "expected file.py:name"),
    ],
)
def test_a_mistake_is_named_before_anything_is_paid(settings, cause, tmp_path):
    with pytest.raises(pgkq.PgkqError, match=cause):
        train("run", **settings)
    assert not (tmp_path / "run").exists() or not records("run")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("per_step", [True, False])
def test_a_known_reward_is_optimised_and_reported_but_never_paid_for(per_step, sign):
    """The paid part pulls to +1, and the known one pulls three times as hard to -0.3."""

    def known(episode):
        penalties = -3 * sign * abs(episode.observations[1:, 0] + 0.3)
        return penalties if per_step else penalties.sum()

    options = {"known_reward": known, "minimize": sign < 0, "budget": 20, "iterations": 30}
    run = train("run", lambda episode: sign * distance(episode), lag=per_step, **options)
    assert true_return("run") < 7.5
    final = [record for record in records("run") if record.purpose == "evaluation"]
    assert all(0 < sign * r.score < 7.5 and sign * r.known < 0 for r in final)
    assert run.evaluation.mean == pytest.approx(np.mean([r.score + r.known for r in final]))
    last = progress("run")[-1]
    assert last["predicted_return"] == pytest.approx(np.mean(last["batch_returns"]), rel=1e-4)
    assert sign * last["predicted_return"] == pytest.approx(sign * run.evaluation.mean, abs=1)


def test_features_let_the_model_predict_what_the_observations_hide():
    def fingerprint(episode):
        return np.random.default_rng(episode.seed).normal(size=5)

    def errors(folder, **options):
        train(folder, lambda e: fingerprint(e)[2], iterations=12, paid_per_batch=2, **options)
        return np.std([r.score - r.predicted for r in records(folder) if 7 < r.iteration < 12])

    assert errors("with", features=fingerprint) < 0.2 < 0.5 < errors("without")
    assert errors("heir", features=fingerprint, ledger="without", seed=1) < 0.2


def test_functions_are_asked_for_again_and_a_resumed_run_is_the_same():
    def interrupt(line):
        if line.iteration == 3:
            raise KeyboardInterrupt

    own = {"features": lambda e: e.actions[0], "known_reward": lambda e: -(e.actions[:, 0] ** 2)}
    options = own | {"budget": 12, "iterations": 6, "lag": 1, "one_score": True}
    train("whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train("broken", on_iteration=interrupt, **options)
    with pytest.raises(pgkq.PgkqError, match="known_reward is a Python function"):
        pgkq.resume("broken")
    with pytest.raises(pgkq.PgkqError, match="features now gives other values"):
        pgkq.resume("broken", **own | {"features": lambda e: e.actions[1]})
    pgkq.resume("broken", **own)
    assert outcome("broken") == outcome("whole")
