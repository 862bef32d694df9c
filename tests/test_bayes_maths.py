import numpy as np
import pytest
import torch

from pgkq_protos.snapshot import pack, unpack
from pgkq_selector.bayes.acquisition import DECAY, GradientError, gradient_map
from pgkq_selector.bayes.evidence import Sample, log_evidence
from pgkq_selector.bayes.features import summaries
from pgkq_selector.bayes.model import RewardModel
from pgkq_selector.estimate import estimate, wildness
from pgkq_selector.method import Trace


def traces(count, seed):
    rng = np.random.default_rng(seed)
    return [
        Trace(
            f"{seed}-{i}",
            rng.normal(size=(n + 1, 2)).astype("f4"),
            rng.normal(size=(n, 1)).astype("f4"),
            False,
        )
        for i, n in enumerate(rng.integers(1, 7, count))
    ]


def rewards(trace):
    return (np.sin(trace.states[1:, 0]) - 0.3 * trace.actions[:, 0] ** 2).astype(float)


def fitted(one_score, count=12, transform=lambda r: r):
    paid = {trace.id: trace for trace in traces(count, 0)}
    observed = {
        i: rewards(t).sum(keepdims=True) if one_score else rewards(t) for i, t in paid.items()
    }
    observed = {name: transform(values) for name, values in observed.items()}
    model, rng = RewardModel(paid.get), np.random.default_rng(0)
    model.learn(dict(list(observed.items())[:-1]), one_score, traces(8, 1), rng)
    model.learn(observed, one_score, traces(8, 1), rng)
    return model, paid, observed


def step_rows(model, trace):
    """Every step's features, with the whole-episode ones on the last."""
    whole = model.fit.episode_rows(summaries([trace])).numpy()
    ends = np.eye(len(trace))[:, -1:] * whole
    return np.hstack([model.fit.features.steps([trace]).numpy(), ends])


@pytest.mark.parametrize("one_score", [False, True])
def test_the_posterior_is_that_of_the_gaussian_process(one_score):
    model, paid, observed = fitted(one_score)
    rows = [step_rows(model, trace) for trace in paid.values()]
    seen = np.vstack([r.sum(0, keepdims=True) if one_score else r for r in rows])
    prior, noise = model.fit.prior_std.numpy() ** 2, model.fit.kernel.noise
    targets = (np.concatenate(list(observed.values())) - model.fit.offset) / model.fit.scale
    new = traces(1, 2)[0]
    total = step_rows(model, new).sum(0)
    gram, cross = (seen * prior) @ seen.T + noise * np.eye(len(seen)), (seen * prior) @ total

    mean = cross @ np.linalg.solve(gram, targets) * model.fit.scale
    mean += model.fit.offset * (1 if one_score else len(new))
    assert model.predict([new])[0].total == pytest.approx(mean, rel=1e-4)
    variance = total**2 @ prior - cross @ np.linalg.solve(gram, cross)
    whitened = model.whiten(torch.from_numpy(total[None]))
    assert noise * whitened.square().sum().item() == pytest.approx(variance, rel=1e-3)


@pytest.mark.parametrize(("one_score", "count"), [(False, 20), (True, 60)])
def test_it_finds_each_steps_reward_at_any_scale_and_offset(one_score, count):
    batch = traces(30, 3)
    plain = fitted(one_score, count)[0].predict(batch)
    steps = np.concatenate([prediction.rewards for prediction in plain])
    assert np.corrcoef(steps, np.concatenate(list(map(rewards, batch))))[0, 1] > 0.98
    scaled = fitted(one_score, count, lambda r: 1e-6 * r + 1e-2)[0].predict(batch)
    offsets = np.array([1 if one_score else len(trace) for trace in batch]) * 1e-2
    totals = (np.array([prediction.total for prediction in scaled]) - offsets) * 1e6
    np.testing.assert_allclose(totals, [prediction.total for prediction in plain], atol=0.02)


def test_moving_credit_to_the_steps_keeps_each_total():
    model, batch = fitted(one_score=True)[0], traces(9, 4)
    for moved, plain in zip(model.credit(batch), model.predict(batch), strict=True):
        assert moved.total == pytest.approx(plain.total)
        assert moved.bonus != plain.bonus


def test_one_pass_gives_what_nudging_each_input_in_turn_does():
    fit, summary = fitted(one_score=True)[0].fit, summaries(traces(9, 4))
    coefficients = torch.tensor(np.random.default_rng(0).normal(size=len(fit.prior_std)))

    def value(summary):
        rows = fit.episode_rows(summary)
        return (rows @ coefficients[-rows.shape[1] :]).mean()

    nudges = summary.std(axis=0)
    slow = [value(summary + nudge) - value(summary) for nudge in np.diag(nudges)]
    np.testing.assert_allclose(fit.nudged_values(summary, nudges, coefficients), slow, atol=1e-4)


def test_kept_features_give_way_to_a_new_fit():
    (model, _, observed), batch = fitted(one_score=False), traces(9, 4)
    model.keep(batch)
    model.learn(dict(list(observed.items())[:5]), False, batch, np.random.default_rng(0))
    kept, fresh = ([p.total for p in model.predict(given)] for given in (batch, list(batch)))
    assert kept == fresh


def test_a_restored_model_is_the_same_to_the_bit():
    model, paid, observed = fitted(one_score=False)
    restored = RewardModel(paid.get)
    restored.restore(unpack(pack(model.state())), observed)
    assert torch.equal(restored.mean, model.mean)


def test_the_gradient_map_equals_its_defining_sum():
    model, batch = fitted(one_score=False)[0], traces(5, 5)
    rng = np.random.default_rng(0)
    scores = [rng.normal(size=(len(trace), 3)).astype("f4") for trace in batch]
    slow, width = 0, model.fit.features.steps(batch).shape[1]
    for trace, own in zip(batch, scores, strict=True):
        rows = step_rows(model, trace)
        for t in range(len(trace)):
            score = own[t] - np.mean([other[t] for other in scores if len(other) > t], axis=0)
            to_go = sum(DECAY ** (u - t) * rows[u, :width] for u in range(t, len(trace)))
            slow += np.outer(score, np.append(to_go, rows[-1, width:]))
    np.testing.assert_allclose(gradient_map(model, batch, scores)[0], slow, atol=1e-3)


def test_gains_are_the_falls_in_the_expected_squared_error():
    rng = np.random.default_rng(0)
    gradient, probes = rng.normal(size=(3, 7)), rng.normal(size=(4, 2, 7))

    def after(*bought):
        rows = probes[list(bought)].reshape(-1, 7)
        return np.trace(gradient @ np.linalg.inv(np.eye(7) + rows.T @ rows) @ gradient.T)

    error = GradientError(torch.from_numpy(gradient), lambda: torch.from_numpy(probes))
    np.testing.assert_allclose(error.gains(), [after() - after(i) for i in range(4)])
    error.observe(2)
    assert error.remaining == pytest.approx(after(2))
    np.testing.assert_allclose(error.gains(), [after(2) - after(2, i) for i in range(4)])


def test_the_evidence_and_its_slope_match_a_multivariate_normal():
    generator = torch.Generator().manual_seed(0)
    rows, ends, targets = (
        torch.randn(s, generator=generator).double() for s in ((5, 3), (5, 2), (5,))
    )
    is_last = torch.tensor([1.0, 0, 1, 1, 0]).double()
    weights = torch.tensor([0.5, 1, 2, 0.7, 0.3, 1.5, 0.1]).double().requires_grad_()
    variances, scale, rates, noise = weights[:3], weights[3], weights[4:6], weights[6]
    near = (
        torch.exp(-(((ends[:, None] - ends) * rates) ** 2).sum(2) / 2) * is_last * is_last[:, None]
    )
    rows[:, 2] *= is_last
    gram = rows @ variances.diag() @ rows.T + scale * near + noise * torch.eye(5)
    exact = torch.distributions.MultivariateNormal(torch.zeros(5).double(), gram).log_prob(targets)
    last = is_last.nonzero()[:, 0]
    sample = Sample(rows[:, :2], last, rows[last, 2:], ends[last], targets)
    ours = log_evidence(sample, variances, scale, rates, noise)
    assert ours.item() - 2.5 * np.log(2 * np.pi) == pytest.approx(exact.item())
    torch.testing.assert_close(
        *(torch.autograd.grad(v, weights, retain_graph=True) for v in (ours, exact))
    )


def test_wild_scores_are_told_from_sparse_ones():
    assert wildness(np.array([1, 2, 3, -1e6, 4, 2.5, 1e6, 0, 5, 3, 1])).tolist() == [
        0,
        0,
        0,
        -1,
        0,
        0,
        1,
        0,
        0,
        0,
        0,
    ]
    assert not wildness(np.array([0.0] * 30 + [1000])).any()


@pytest.mark.parametrize("draw", ["normal", "exponential", "uniform"])
def test_intervals_cover_the_mean_even_of_skewed_returns(draw):
    samples = getattr(np.random.default_rng(0), draw)(size=(1000, 10))
    mean = {"normal": 0, "exponential": 1, "uniform": 0.5}[draw]
    intervals = np.array([estimate(sample).interval for sample in samples])
    assert 0.91 < np.mean((intervals[:, 0] <= mean) & (mean <= intervals[:, 1])) < 0.99


def test_too_few_episodes_give_no_interval():
    assert estimate(np.arange(7.0)).model_dump(include={"mean", "interval"}) == {
        "mean": 3,
        "interval": None,
    }
