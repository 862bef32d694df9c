"""A mean return with an honest interval."""

import numpy as np
from scipy import special

from pgkq_protos.episode import Array
from pgkq_protos.selection import Estimate

FEWEST_FOR_INTERVAL = 8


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
