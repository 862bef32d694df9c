from itertools import chain

import numpy as np
import pytest
import torch

from pgkq_actors import rollout
from pgkq_actors.policy import weights_of
from pgkq_learner.on_policy import OnPolicyLearner
from pgkq_protos.selection import Candidate
from pgkq_protos.settings import LearnerSettings
from pgkq_selector.deep_kernel import DeepKernelGP, return_coefficients, reward_coefficients
from pgkq_selector.kq import KernelQuadrature
from pgkq_selector.method import Account, Batch, Score, Trace
from pgkq_selector.pay_all import PayAll
from tests.support.rewards import distance
from tests.support.runs import POINT

GAMMA = 0.9


@pytest.fixture(scope="module")
def gp():
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(200, 3)).astype(np.float32)
    fitted = DeepKernelGP(3, rng)
    fitted.fit_mean(steps, steps[:, 0] * 5.0 + 20, rng)
    fitted.fit_kernel(steps, np.sin(steps[:, 1]), rng)
    return fitted


@pytest.mark.parametrize("kernel", ["return", "reward"])
def test_episodic_kernels_equal_the_double_sum(gp, kernel):
    rng = np.random.default_rng(1)
    episodes = [rng.normal(size=(steps, 3)).astype(np.float32) for steps in (4, 1, 3)]
    slow = np.zeros((3, 3))
    for i, j in np.ndindex(3, 3):
        for t, u in np.ndindex(len(episodes[i]), len(episodes[j])):
            pair = torch.from_numpy(np.stack([episodes[i][t], episodes[j][u]]))
            k = gp.forward(pair).covariance_matrix[0, 1].item()
            k += gp.likelihood.noise.item() * ((i, t) == (j, u))
            slow[i, j] += GAMMA ** (t + u) * k * ((1 + t) * (1 + u) if kernel == "reward" else 1)
    coefficients = reward_coefficients if kernel == "reward" else return_coefficients
    fast = gp.episodic_gram(episodes, [coefficients(len(e), GAMMA) for e in episodes])
    np.testing.assert_allclose(fast, slow, rtol=1e-4, atol=1e-5)


def test_the_step_kernel_is_an_rbf_on_the_embedding(gp):
    embedded = 0.3 * torch.randn(8, 10, generator=torch.Generator().manual_seed(0))
    distances = torch.cdist(embedded, embedded) / gp.kernel.base_kernel.lengthscale
    exact = gp.kernel.outputscale * torch.exp(-distances.square() / 2)
    torch.testing.assert_close(gp.kernel(embedded).to_dense(), exact, atol=0.1, rtol=0)


def test_fitting_learns_the_mean_and_raises_the_evidence(gp):
    rng = np.random.default_rng(2)
    steps = rng.normal(size=(100, 3)).astype(np.float32)
    assert np.abs(gp.mean(steps) - (steps[:, 0] * 5 + 20)).mean() < 0.3
    fresh, targets = DeepKernelGP(3, rng), np.sin(2 * steps[:, 1])
    evidence = []
    for _ in range(2):
        fresh.fit_kernel(steps, targets, rng)
        prior = fresh.likelihood(fresh.forward(torch.from_numpy(steps)))
        evidence.append(prior.log_prob(torch.from_numpy(targets / targets.std())).item())
    assert evidence[1] > evidence[0]


def first_gradient(method, paid):
    """Return VPG's gradient on one batch of 12, with raw advantages and a fixed baseline."""
    settings = LearnerSettings(
        env=POINT, method=method, algo="vpg", episodes=12, paid_per_batch=paid, gamma=GAMMA,
        discount_steps=True,
    )  # fmt: skip
    sampler = rollout.LocalSampler(settings)
    learner = OnPolicyLearner(sampler.policy.layouts, settings)
    learner.critic.scale.fill_(30)
    rollouts = sampler.sample(weights_of(learner.policy), rollout.Batch("test", 0, 1, 12))
    episodes = [each.episode for each in rollouts]
    learner.observe(rollouts, list(map(Candidate, episodes)))
    traces = {e.id: Trace(e.id, e.observations, e.actions, e.terminated) for e in episodes}
    batch = Batch(
        1, list(map(Candidate, episodes)), list(traces.values()), np.random.default_rng(0)
    )
    selector = PayAll(settings, traces.get)
    if method != "all":
        selector = KernelQuadrature(settings, 2, traces.get)
        # A poor model, so that the residual term has work to do.
        selector.gp.target_moments.copy_(torch.tensor([1.0, 2.0]))
    chosen = [
        episodes[p.index] for p in selector.choose(batch, Account(12, 0, 12, [], np.ones(12)))
    ]
    scores = [Score(e.id, distance(e).sum(), distance(e).astype(float)) for e in chosen]
    credits = selector.weigh(batch, scores, scores).credits
    table, rows = learner.table(credits, False)[0], learner.rows(credits, False)[0]
    rows = rows._replace(advantages=table.advantages, weights=table.weights * len(table.weights))
    parts = chain(*learner.update.gradients(learner.update.steps(rows, clip=0.2), floor=0))
    return torch.tensor(np.concatenate([part.ravel() for part in parts])), credits


@pytest.mark.parametrize("method", ["kq-return", "kq-reward"])
def test_paying_for_every_episode_gives_the_gradient_of_all(method):
    gradient, credits = first_gradient(method, 12)
    assert [credit.weight for credit in credits] == [1 / 12] * (24 if method == "kq-reward" else 12)
    torch.testing.assert_close(gradient, first_gradient("all", 12)[0], rtol=1e-4, atol=1e-5)
    assert not torch.allclose(gradient, first_gradient(method, 3)[0], rtol=1e-2)
