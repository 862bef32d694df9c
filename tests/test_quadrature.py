from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import pgkq
from benchmarks import sobolev
from pgkq_selector.quadrature import convex_weights


def error(gram, indices, weights):
    gap = np.full(len(gram), -1 / len(gram))
    gap[indices] += weights
    return gap @ gram @ gap


@st.composite
def grams(draw):
    """Of any rank and scale, with duplicates and with a large common part."""
    size, rank = draw(st.integers(1, 24)), draw(st.integers(1, 24))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    points = rng.normal(size=(size, rank))[rng.integers(draw(st.integers(1, size)), size=size)]
    points += draw(st.sampled_from([0, 100]))
    return points @ points.T * draw(st.sampled_from([1e-12, 1, 1e12]))


@given(grams(), st.integers(1, 26))
def test_the_rule_is_convex_small_and_no_worse_than_the_best_point(gram, n):
    indices, weights = pgkq.quadrature(gram, n)
    assert 1 <= len(set(indices)) == len(indices) <= n
    assert weights.min() > 0
    assert weights.sum() == pytest.approx(1)
    best_single = min(error(gram, [i], [1]) for i in range(len(gram)))
    assert error(gram, indices, weights) <= best_single + 1e-9 * gram.max()


@given(st.integers(1, 5), st.integers(0, 100))
def test_rank_plus_one_points_integrate_exactly(rank, seed):
    features = np.random.default_rng(seed).normal(size=(40, rank))
    indices, weights = pgkq.quadrature(features @ features.T, rank + 1)
    np.testing.assert_allclose(weights @ features[indices], features.mean(axis=0), atol=1e-4)


def test_all_points_get_equal_weights():
    indices, weights = pgkq.quadrature(np.ones((5, 5)), 5)
    assert indices.tolist() == [0, 1, 2, 3, 4]
    assert weights.tolist() == [0.2] * 5


def test_one_point_is_the_nearest_to_the_mean():
    points = np.array([0.0, 1, 3.2, 4, 9])
    assert [part.tolist() for part in pgkq.quadrature(np.outer(points, points), 1)] == [[2], [1]]


def test_duplicates_are_weighed_by_their_count():
    groups = np.eye(2)[[0, 0, 0, 1]]
    indices, weights = pgkq.quadrature(groups @ groups.T, 3)
    np.testing.assert_allclose(weights @ groups[indices], [0.75, 0.25])


def test_weights_match_a_general_solver_and_the_choice_is_near_the_best():
    points = np.random.default_rng(0).normal(size=(9, 6))
    gram = points @ points.T
    best = np.inf
    for subset in map(np.array, combinations(range(9), 3)):
        solved = minimize(
            lambda w, subset=subset: error(gram, subset, w),
            np.full(3, 1 / 3),
            bounds=[(0, 1)] * 3,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-12,
        )
        assert error(gram, subset, convex_weights(gram, subset)) == pytest.approx(solved.fun)
        best = min(best, solved.fun)
    assert error(gram, *pgkq.quadrature(gram, 3)) <= 2 * best


@pytest.mark.parametrize(
    ("gram", "n", "cause"),
    [(np.ones((2, 3)), 1, "square"), ([[np.nan]], 1, "NaN"), ([[1]], 0, "at least 1")],
)
def test_bad_input_is_named(gram, n, cause):
    with pytest.raises(ValueError, match=cause):
        pgkq.quadrature(gram, n)


@pytest.mark.parametrize("smoothness", [1, 3])
def test_the_sobolev_kernel_is_its_series(smoothness):
    gaps, m = np.array([-0.7, 0.05, 0.4]), np.arange(1.0, 100_000)[:, None]
    series = 1 + 2 * (np.cos(2 * np.pi * m * gaps) / m ** (2 * smoothness)).sum(axis=0)
    np.testing.assert_allclose(sobolev.kernel(gaps, smoothness), series, atol=1e-7)


@pytest.mark.parametrize("n", [8, 16, 32])
def test_published_sobolev_errors_are_met(n):
    assert sobolev.errors(n, 1, 20)[0] <= sobolev.PUBLISHED[n]
    rule, all_candidates = sobolev.errors(n, 3, 20)
    assert rule <= 1.1 * all_candidates
