"""A mean return with an honest interval, and the wild scores that stay out of it."""

import numpy as np
from scipy import special

from pgkq_protos.episode import Array
from pgkq_protos.selection import Estimate
from pgkq_selector.ledger import Record

FEWEST_FOR_INTERVAL = 8
WILD = 100  # times the usual distance from the median


def wildness(totals: Array) -> Array:
    """Return -1 or 1 for a score far below or above the others, and 0 for the rest.

    Ties with the median set no scale, so the first success of a sparse reward is not wild.
    """
    if len(totals) < 4:
        return np.zeros(len(totals))
    gaps = totals - np.quantile(totals, 0.5, method="lower")
    distances = np.abs(gaps[np.abs(gaps) > 1e-9 * np.abs(totals)])
    usual = np.quantile(distances, 0.8, method="lower") if len(distances) else np.inf
    return np.asarray(np.sign(gaps) * (np.abs(gaps) > WILD * usual))


def estimate(values: Array, failed: int = 0, wild: int = 0) -> Estimate:
    """Student's 95% interval, stretched on the side of the longer tail, where it tends to miss."""
    count = len(values)
    mean, interval = float(values.mean()) if count else None, None
    if mean is not None and count >= FEWEST_FOR_INTERVAL:
        spread, quantile = values.std(ddof=1), special.stdtrit(count - 1, 0.975)
        skew = np.mean((values - mean) ** 3) / spread**3 if spread > 1e-12 * abs(mean) else 0
        # The first term of the Edgeworth expansion of the t statistic.
        shift = skew * (2 * quantile**2 + 1) / (6 * np.sqrt(count))
        error = spread / np.sqrt(count)
        interval = (
            mean - (quantile - min(shift, 0)) * error,
            mean + (quantile + max(shift, 0)) * error,
        )
    return Estimate(mean=mean, interval=interval, scored=count, failed=failed, wild=wild)


def final_estimate(
    records: list[Record], earlier: list[Record], scrambles: dict[str, int] | None = None
) -> Estimate:
    """Estimate from fresh episodes. `earlier` scores help to tell which of them are wild.

    Episodes of one scramble depend on each other, so then the interval rests on scrambles' sums.
    """
    scored = [record for record in records if record.score is not None]
    wild = wildness(np.array([r.score for r in scored + earlier if r.score is not None]))
    kept = [record for record, side in zip(scored, wild, strict=False) if not side]
    totals, failed = np.array([record.total for record in kept]), len(records) - len(scored)
    result = estimate(totals, failed, wild=len(scored) - len(kept))
    if not scrambles or result.mean is None:
        return result
    owners = np.unique([scrambles[record.id] for record in kept], return_inverse=True)[1]
    shares = np.bincount(owners, totals - result.mean) / np.bincount(owners).mean()
    return result.model_copy(update={"interval": estimate(result.mean + shares).interval})
