"""The model's track record: each purchase against the prediction made before it."""

from dataclasses import dataclass, field

import numpy as np

from pgkq_protos.episode import Array

FAILED = 6.0  # a squared error this many times the expected one fails its check
KEPT = 256


@dataclass
class TrackRecord:
    inflation: float = 1.0  # how much larger the squared errors have lately been than expected
    totals: list[list[float]] = field(default_factory=list)  # pairs of expected and observed
    rewards: list[list[float]] = field(default_factory=list)  # the same, for a few single steps

    persistence: float = 0.0  # the latest correlation between one step's error and the next's

    def check(self, expected: Array, observed: Array, surprise: float) -> bool:
        """Add a purchase, and say whether it passed."""
        self.inflation = max(1.0, 0.6 * self.inflation + 0.4 * min(surprise, 25))
        self.totals = [*self.totals, [float(expected.sum()), float(observed.sum())]][-KEPT:]
        if len(observed) > 1:
            steps = np.stack([expected, observed], 1)[:: max(1, len(observed) // 16)]
            self.rewards = [*self.rewards, *steps.tolist()][-KEPT:]
            errors = observed - expected
            alike = errors[1:] @ errors[:-1] / (errors @ errors or 1)
            self.persistence += 0.3 * (float(alike) - self.persistence)
        return surprise < FAILED

    @property
    def has_skill(self) -> bool:
        """Whether predictions follow the scores better than chance could explain."""
        return max(_t_statistic(self.totals), _t_statistic(self.rewards)) > 3

    @property
    def drift(self) -> float:
        """Near 1 if errors are large and last from step to step: a hidden state, and not noise."""
        return self.unexplained * min(max(self.persistence, 0) / 0.7, 1) * (len(self.totals) >= 8)

    @property
    def unexplained(self) -> float:
        """The share of the latest scores' variance that the predictions missed."""
        if len(self.totals) < 4:
            return 0.0
        expected, observed = np.transpose(self.totals[-12:])
        return float(min(np.mean((observed - expected) ** 2) / (observed.var() or np.inf), 1))


def _t_statistic(pairs: list[list[float]]) -> float:
    """Of the correlation. Zero if there is too little to tell."""
    if len(pairs) < 4:
        return 0.0
    values = np.array(pairs)
    if (values.std(axis=0) <= 1e-9 * np.abs(values).max(axis=0)).any():
        return 0.0
    correlation = np.corrcoef(values.T)[0, 1]
    return float(correlation * np.sqrt((len(pairs) - 2) / max(1 - correlation**2, 1e-12)))
