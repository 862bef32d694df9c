"""`pgkq.quadrature` on the periodic Sobolev spaces of Hayakawa, Oberhauser and Lyons."""

import numpy as np

import pgkq

# Their "N. + emp" rows for s = 1, in results/ of satoshi-hayakawa/kernel-quadrature.
PUBLISHED = {8: 1.27e-1, 16: 3.13e-2, 32: 7.55e-3, 64: 2.22e-3}


def kernel(gaps: np.ndarray, smoothness: int) -> np.ndarray:
    """Return 1 + 2 sum_m cos(2 pi m gap) / m^(2s), by its closed form in Bernoulli polynomials."""
    product = np.abs(gaps) * (np.abs(gaps) - 1)
    if smoothness == 1:
        return 1 + 2 * np.pi**2 * (product + 1 / 6)
    return 1 + (2 * np.pi) ** 6 / 720 * (product * product * (product - 0.5) + 1 / 42)


def errors(n: int, smoothness: int, trials: int) -> tuple[float, float]:
    """Return the mean squared worst-case error of the rule, and of all n^2 candidates."""
    found = []
    for points in np.random.default_rng(n).random((trials, n * n)):
        gram = kernel(points[:, None] - points, smoothness)
        indices, weights = pgkq.quadrature(gram, n)
        # The kernel integrates to one against the uniform measure.
        found.append([weights @ gram[np.ix_(indices, indices)] @ weights - 1, gram.mean() - 1])
    return tuple(np.mean(found, axis=0))


def report(trials: int = 20) -> str:
    lines = ["| n | s = 1 | Published | s = 3, over all N candidates' |", "|---" * 4 + "|"]
    for n, published in PUBLISHED.items():
        rough, (smooth, floor) = errors(n, 1, trials)[0], errors(n, 3, trials)
        lines.append(f"| {n} | {rough:.2e} | {published:.2e} | {smooth / floor:.3f} |")
    return "\n".join(lines)
