import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

from pgkq import PgkqError
from pgkq_actors.policy import Policy, weights_of
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_learner.sketch import score_sketch
from pgkq_protos.layout import Layouts
from pgkq_protos.settings import RolloutSettings
from tests.support.runs import ENVS
from tests.support.scoring import rolled_out


@pytest.mark.parametrize("env", ["Hopper-v5", "CartPole-v1"])
def test_episodes_replay_exactly_with_their_endings(env):
    episodes = rolled_out(12, env, max_episode_steps=20)
    assert {episode.terminated for episode in episodes} == {True, False}
    assert len(set(map(len, episodes))) > 1
    with gym.make(env, max_episode_steps=20) as replay:
        for episode in episodes:
            first = replay.reset(seed=episode.seed)[0]
            seen, _, terminated, truncated, _ = zip(*map(replay.step, episode.actions), strict=True)
            np.testing.assert_array_equal([first, *seen], episode.observations, strict=True)
            assert terminated[-1] == episode.terminated
            assert terminated[-1] or truncated[-1]


def test_a_reused_buffer_is_copied_and_only_named_info_is_kept():
    (episode,) = rolled_out(info_keys=["side"])
    np.testing.assert_allclose(
        np.diff(episode.observations, axis=0), 0.3 * episode.actions, atol=1e-6
    )
    assert episode.info == {
        "side": ["right" if x > 0 else "left" for x in episode.observations[1:, 0]]
    }


@pytest.mark.parametrize("size", [1, 2, 7, 33, 640])
def test_shards_cover_the_batch(size):
    for actors in 1, 3, 100:
        shards = Batch("run", 0, 1, size).shards(actors)
        assert [place for shard in shards for place in shard] == list(range(size))
        assert len(shards) >= min(actors, size)


@pytest.mark.parametrize("sampling", ["rqmc", "random"])
@pytest.mark.parametrize("env", ["Hopper-v5", "CartPole-v1"])
def test_episodes_are_the_same_however_the_batch_is_shared_out(env, sampling):
    sampler, batch = (
        LocalSampler(RolloutSettings(env=env, sampling=sampling)),
        Batch("run", 0, 1, 21),
    )
    weights = weights_of(sampler.policy)
    weights["network.last"] *= 100
    ids = [
        [r.episode.id for r in sampler.sample(weights, batch, batch.shards(n))] for n in (1, 5, 21)
    ]
    assert ids[0] == ids[1] == ids[2]


@pytest.mark.parametrize(
    ("env", "kwargs", "cause"),
    [
        ("Broken", {"how": "raises"}, "RuntimeError: the solver diverged"),
        ("Broken", {"how": "nan"}, "NaN"),
        ("Broken", {"how": "endless"}, "ran past 100,000 steps"),
        ("Spaces", {"action": "text"}, "Text spaces are not supported"),
        ("Huge", {"megabytes": 10_000}, "limit of 256 MiB"),
        ("Missing", {}, "no function named 'Missing'"),
    ],
)
def test_a_faulty_environment_is_named(env, kwargs, cause):
    with pytest.raises(PgkqError, match=cause):
        rolled_out(1, f"{ENVS}:{env}", env_kwargs=kwargs)


def policy_for(action_space):
    policy = Policy(
        Layouts.of(gym.spaces.Box(-1, 1, (2,)), action_space), RolloutSettings(hidden=8)
    )
    with torch.no_grad():
        policy.network.last_bias += torch.linspace(-1, 1, len(policy.network.last_bias))
    given = (
        np.zeros((4000, 2), "f4"),
        policy.head.variates(np.random.default_rng(0).random((4000, 2))),
    )
    draws, actions = policy.quickest().act(*given)
    np.testing.assert_allclose(policy.act(*given)[1], actions, atol=1e-6)  # in torch
    return policy, torch.from_numpy(draws)


def test_gaussian_draws_have_the_stated_density():
    policy, draws = policy_for(gym.spaces.Box(-1, 1, (2,)))
    normal = stats.norm([-1, 1], np.exp(-0.5))
    assert stats.kstest(normal.cdf(draws).ravel(), "uniform").pvalue > 0.01
    log_probs = policy.log_prob(torch.zeros(4000, 2), draws).detach()
    np.testing.assert_allclose(log_probs, normal.logpdf(draws).sum(1), atol=1e-4)


def test_discrete_draws_have_the_stated_chances():
    policy, draws = policy_for(gym.spaces.MultiDiscrete([2, 3]))
    outcomes, counts = draws.unique(dim=0, return_counts=True)
    chances = policy.log_prob(torch.zeros(6, 2), outcomes).exp().detach()
    np.testing.assert_allclose(counts / 4000, chances, atol=0.02)


def test_the_sketch_keeps_the_inner_products_of_the_last_layers_scores():
    policy, draws = policy_for(gym.spaces.Box(-1, 1, (2,)))
    inputs = torch.randn(3, 2, generator=torch.Generator().manual_seed(0))
    layer = [policy.network.last, policy.network.last_bias]
    log_probs = policy.log_prob(inputs, draws[:3])
    scores = [torch.autograd.grad(value, layer, retain_graph=True) for value in log_probs]
    exact = torch.stack([torch.cat([part.flatten() for part in score]) for score in scores])
    quick = policy.quickest()
    _, features, outputs = quick.network.layers(inputs.numpy())
    slopes = quick.head.scored(outputs, draws[:3].numpy())[1][:, :2]
    sketch = torch.tensor(score_sketch(slopes, features, 50_000, np.random.default_rng(0)))
    torch.testing.assert_close(
        sketch @ sketch.T, exact @ exact.T, rtol=0, atol=0.03 * (exact @ exact.T).max().item()
    )
