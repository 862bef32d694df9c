import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import pgkq
from pgkq_actors.heads import SquashedHead
from pgkq_actors.tape import Rollout
from pgkq_learner.checkpoint import Checkpoint
from pgkq_learner.sac import SacLearner
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Candidate, Credit
from pgkq_protos.settings import Settings
from tests.support.runs import ENVS, Outside, episode, outcome, train, true_return

SAC = {"algo": "sac", "episodes": 4, "minibatch": 64, "hidden": 16, "iterations": 12}
LINE = Layouts.of(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(0, 4, (1,)))


def test_the_squashed_density_is_that_of_torchs_tanh_transform():
    outputs, normals = torch.tensor([[0.3, -0.5], [-1, 0.2]]), torch.tensor([[[0.7], [-1.1]]])
    actions, log_probs = SquashedHead(LINE).squashed(outputs, normals)
    oracle = TransformedDistribution(Normal(outputs[:, :1], outputs[:, 1:].exp()), TanhTransform())
    torch.testing.assert_close(log_probs, oracle.log_prob(actions).sum(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("undiscounted", [False, True])
def test_centred_rewards_shift_every_episodes_return_alike(undiscounted):
    """Else a constant in the reward would change whether ending early is good."""
    learner = SacLearner(LINE, Settings(env="line", algo="sac", gamma=0.9))
    episodes = [episode(f"e{n}", n, terminated=True) for n in (2, 3, 4)]
    learner.observe([Rollout(e, e.actions) for e in episodes], list(map(Candidate, episodes)))
    learner.replayed(1)
    rewards = [np.array([5.0, 7]), np.array([6.0, 4, 9]), np.array([5.0, 5, 8, 6])]
    steps = learner.steps([Credit(f"e{len(r)}", 1, r) for r in rewards], undiscounted)
    gamma, scale = 1 if undiscounted else 0.9, np.concatenate(rewards).std()
    shifts = [
        (scale * ours.numpy() - given) @ gamma ** np.arange(len(given))
        for ours, given in zip(steps.rewards.split([2, 3, 4]), rewards, strict=True)
    ]
    assert np.ptp(shifts) < 1e-4
    assert steps.discounts.nonzero().ravel().tolist() == [0, 2, 3, 5, 6, 7]
    assert steps.actions[:2].ravel().tolist() == [-0.5, 0]


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 8},
        {"budget": 24, "one_score": True, "iterations": 16},
        {"method": "all", "lag": 1},
        {"method": "kq-reward", "paid_per_batch": 2},
    ],
    ids=str,
)
def test_it_learns_from_paid_rewards_alone(settings):
    with (server := Outside()).serving() as address:
        run = train("run", address, env_kwargs={"poison": True}, **SAC | settings)
    assert true_return("run") > 12
    assert len(server.calls) == run.paid <= settings.get("budget", 48)


def test_a_resumed_run_is_the_same_and_its_buffer_is_bounded_and_holds_no_reward():
    def interrupt(line):
        if line.iteration == 3:
            raise KeyboardInterrupt

    options = SAC | {"budget": 6, "iterations": 5, "replay_steps": 80}
    train("whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train("broken", on_iteration=interrupt, **options)
    run = pgkq.resume("broken")
    assert outcome("broken") == outcome("whole")
    replay = Checkpoint.load(run.dir).learner["replay"]
    assert 72 < sum(len(held["episode"]["actions"]) for held in replay) <= 80
    arrays = {n for held in replay for n, v in (held | held["episode"]).items() if np.ndim(v)}
    assert arrays == {"observations", "actions"}


@pytest.mark.parametrize(("action", "cause"), [("discrete", "use ppo"), ("unbounded", "finite")])
def test_other_actions_are_refused(action, cause):
    with pytest.raises(pgkq.PgkqError, match=cause):
        train("run", env=f"{ENVS}:Spaces", env_kwargs={"action": action}, algo="sac")
