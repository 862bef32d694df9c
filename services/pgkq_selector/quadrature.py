"""Convex kernel quadrature for N equally weighted points."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from pgkq_protos.episode import Array

MAX_SWEEPS = 4


def quadrature(gram: ArrayLike, n: int) -> tuple[Array, Array]:
    """Choose at most n of N points, and weights w >= 0 that sum to one.

    The rule makes the worst-case error (w - 1/N)^T K (w - 1/N) small, for the Gram matrix K
    [N, N]. Points are added greedily and then exchanged while that helps, and the weights are the
    best convex ones for the points. It costs O(N^2 + n^2 N + n^4).

    Returns the sorted indices, and their weights. With n >= N that is every point, at 1/N.
    """
    gram = np.asarray(gram, dtype=np.float64)
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1] or gram.size == 0:
        raise ValueError(f"expected a square Gram matrix, got shape {gram.shape}")
    if not np.isfinite(gram).all():
        raise ValueError("the Gram matrix has NaN or infinite entries")
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"expected a whole n of at least 1, got {n!r}")
    size = len(gram)
    if n >= size:
        return np.arange(size), np.full(size, 1 / size)
    centred = _centred(gram)
    chosen = _search(centred, n)
    weights = _least_norm_mixture(centred[np.ix_(chosen, chosen)])
    order = [place for place in np.argsort(chosen) if weights[place] > 0]
    return np.array(chosen)[order], weights[order]


def convex_weights(gram: Array, indices: Array) -> Array:
    """Return the best convex weights on the given points. All N points get 1/N each."""
    if len(indices) == len(gram):
        return np.full(len(gram), 1 / len(gram))
    return _least_norm_mixture(_centred(gram)[np.ix_(indices, indices)])


def _centred(gram: Array) -> Array:
    """Return C, scaled to a largest diagonal of one, such that the error is w^T C w."""
    means = gram.mean(axis=0)
    centred = gram - means
    centred -= means[:, None] - means.mean()
    centred /= max(centred.diagonal().max(), 1e-14 * np.abs(gram.diagonal()).max(), 1e-300)
    return centred


def _least_norm_mixture(centred: Array) -> Array:
    """Minimise w^T C w over the simplex.

    For u >= 0 that minimises u^T C u + (1 - sum u)^2, u / sum u is the answer.
    """
    values, vectors = np.linalg.eigh(centred)
    root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T
    target = np.append(np.zeros(len(root)), 1)
    amounts: Array = nnls(np.vstack([root, np.ones(len(root))]), target, maxiter=100 * len(root))[0]
    return amounts / amounts.sum()


class _Projection:
    """Least squares of u^T C u + (1 - sum u)^2 on a set of points, kept up to date in O(n N)."""

    def __init__(self, centred: Array) -> None:
        self._kernel = centred + 1
        self._kernel[np.diag_indices_from(centred)] += 1e-10
        self.points: list[int] = []
        self._coefficients = np.zeros((0, len(centred)))  # of every point, on the chosen ones
        self._inverse = np.zeros((0, 0))
        self._unexplained = self._kernel.diagonal().copy()

    def best_addition(self) -> int | None:
        """Return the point that lowers the error most with a positive weight, if any does."""
        slopes = 1 - self._coefficients.sum(axis=0)
        gains = np.maximum(slopes, 0) ** 2 / np.maximum(self._unexplained, 1e-12)
        gains[self.points] = 0
        return int(gains.argmax()) if gains.max() > 1e-13 else None

    def weights(self) -> Array:
        return np.asarray(self._inverse.sum(axis=0))

    def add(self, point: int) -> None:
        column = self._coefficients[:, point]
        residual = self._kernel[point] - self._kernel[self.points, point] @ self._coefficients
        pivot = max(residual[point], 1e-12)
        row = residual / pivot
        self._unexplained -= residual * row
        self._coefficients = np.vstack([self._coefficients - np.outer(column, row), row])
        border = np.append(-column, 1)
        self._inverse = np.pad(self._inverse, (0, 1)) + np.outer(border, border) / pivot
        self.points.append(point)

    def remove(self, place: int) -> None:
        pivot, row = self._inverse[place, place], self._coefficients[place]
        column = self._inverse[:, place] / pivot
        self._unexplained += row**2 / pivot
        self._coefficients = np.delete(self._coefficients - np.outer(column, row), place, 0)
        inverse = self._inverse - np.outer(column, column) * pivot
        self._inverse = np.delete(np.delete(inverse, place, 0), place, 1)
        del self.points[place]


def _search(centred: Array, n: int) -> list[int]:
    """Grow to n points, then replace the oldest by the best, sweep after sweep."""
    projection = _Projection(centred)
    best, best_mass = [int(centred.diagonal().argmin())], 0.0
    for _ in range(n * (1 + MAX_SWEEPS)):
        if len(projection.points) == n:
            projection.remove(0)
        point = projection.best_addition()
        if point is None:
            break
        projection.add(point)
        while (weights := projection.weights()).min() < 0:
            projection.remove(int(weights.argmin()))
        if weights.sum() > best_mass:  # the error is 1 / mass - 1
            best, best_mass = list(projection.points), weights.sum()
    return best
