"""The closed-form gradients, against autograd on losses written with torch's distributions."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

from pgkq_learner.critic import Critic
from pgkq_learner.on_policy import OnPolicyLearner
from pgkq_learner.policy_update import MAX_IMPORTANCE, OVERSHOOT_COST, Rows
from pgkq_protos.layout import Layout, Layouts
from pgkq_protos.settings import LearnerSettings

STEPS, CLIP, CHOICES = 40, 0.2, [2, 3]
VECTOR, PICTURE = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(0, 1, (16, 16))
BOX = gym.spaces.Box(np.float32([-1, -np.inf]), np.float32([1, np.inf]))
DISCRETE = gym.spaces.MultiDiscrete(CHOICES)
OWN = {"policy": "tests.support.modules:Small", "policy_kwargs": {"outputs": 4}}


def gaussian(head, outputs, draws):
    """Return log pi, the entropy and the penalty, each for every row."""
    mean, log_std = outputs[:, :2], head.log_std
    normal = Normal(mean, (outputs[:, 2:].clamp(-10, 2) if log_std is None else log_std).exp())
    return normal.log_prob(draws).sum(1), None, (mean[:, 0].abs() - 1.2).relu().square()


def categorical(head, outputs, draws):
    allowed = draws[:, 2:] == 1 if draws.shape[1] > 2 else outputs == outputs
    log_probs, entropies, penalty = 0, 0, (outputs.abs() - 4).relu().square().sum(1)
    parts = zip(outputs.split(CHOICES, 1), allowed.split(CHOICES, 1), draws.T, strict=False)
    for logits, mask, chosen in parts:
        choice = Categorical(logits=logits.masked_fill(~mask, -1e9))
        log_probs, entropies = log_probs + choice.log_prob(chosen), entropies + choice.entropy()
        penalty = penalty - (logits.softmax(1) * mask).sum(1).log()
    return log_probs, entropies, penalty


def batch(policy, is_masked, rng):
    """Spread the outputs, so that every clip and penalty holds on some rows and not on others."""
    seen = rng.normal(size=(STEPS, policy.layouts.observation.width)).astype("f4")
    last = [
        p for p in policy.network.parameters() if p.dim() == 2 and policy.head.outputs in p.shape
    ]
    with torch.no_grad():
        last[-1] *= (2 if policy.head.outputs < 5 else 4) / policy.network(torch.tensor(seen)).std()
    allowed = (rng.random((STEPS, 5)) < 0.6) | [True, False, False, True, False]
    variates = policy.head.variates(rng.random((STEPS, 2)))
    draws = policy.act(seen, variates, allowed if is_masked else None)[0].copy()
    now = policy.log_prob(torch.tensor(seen), torch.tensor(draws)).detach().numpy()
    return Rows(
        seen, draws, now + rng.normal(0, 0.8, STEPS), *rng.uniform([[-1], [0]], 1, (2, STEPS))
    )


@pytest.mark.parametrize("settings", [{}, {"algo": "vpg"}, {"overlap": True}], ids=str)
@pytest.mark.parametrize(
    ("observation", "action", "is_masked", "options", "library"),
    [
        (VECTOR, BOX, False, {}, np),
        (VECTOR, DISCRETE, False, {}, np),
        (VECTOR, DISCRETE, True, {}, np),
        (PICTURE, BOX, False, {}, torch),
        (PICTURE, DISCRETE, True, {}, torch),
        (VECTOR, BOX, False, OWN, torch),
    ],
)
def test_the_policys_gradient(observation, action, is_masked, options, library, settings):
    settings = LearnerSettings(hidden=8, **options, **settings)
    learner = OnPolicyLearner(Layouts.of(observation, action), settings)
    policy, is_ppo = learner.policy, settings.algo == "ppo"
    assert policy.quickest().xp is library
    rows = batch(policy, is_masked, np.random.default_rng(0))
    seen, draws, acted, advantages, weights = map(torch.tensor, rows)
    oracle = gaussian if action is BOX else categorical
    log_probs, entropies, penalty = oracle(policy.head, policy.network(seen), draws)

    ratios = (log_probs - acted).exp()
    if settings.overlap:
        weights = weights * ratios.detach().clamp(max=MAX_IMPORTANCE)
        ratios = (log_probs - log_probs.detach()).exp()
    clipped = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = OVERSHOOT_COST * penalty - weights * clipped
    loss = (loss if is_ppo else -weights * advantages * log_probs).mean()
    assert penalty.any()

    steps = learner.update.steps(rows, CLIP)
    parameters = [*policy.network.parameters(), *policy.head.parameters()]
    for floor in [0] if entropies is None else [0.01, 5]:
        whole = loss + (floor - entropies.mean()).relu() if floor else loss
        exact = torch.autograd.grad(whole, parameters, retain_graph=True)
        with torch.no_grad():
            of_network, of_head = learner.update.gradients(steps, floor)
        for ours, theirs in zip([*of_network, *of_head], exact, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-4 * float(theirs.abs().max()))


@pytest.mark.parametrize("observation", [VECTOR, PICTURE])
def test_the_critics_gradient(observation):
    layout, rng = Layout.of(observation), np.random.default_rng(0)
    critic = Critic(layout, 8, rng)
    columns = [rng.random((STEPS, width), np.float32) for width in (layout.width + 1, 2, 2)]
    inputs, targets, weights = map(torch.tensor, columns)
    loss = (weights * (critic.network(inputs) - targets).square()).sum()
    quick = critic.quickest()
    found = quick.gradients(*map(quick.xp.asarray, columns))
    for ours, theirs in zip(found, torch.autograd.grad(loss, critic.parameters()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
