"""The posterior over rewards, given everything paid for so far."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pgkq_protos.episode import Array
from pgkq_protos.snapshot import State
from pgkq_selector.bayes.features import in_groups, summaries, summary_parts
from pgkq_selector.bayes.fitting import Fit, Observed, fit, pooled
from pgkq_selector.method import Trace

REFIT_GROWTH = 1.2
SLOPE_EPISODES = 8
PROBES = 16  # steps that stand for an episode when its uncertainty is needed
KEPT_NUMBERS = 2**23  # a batch's step features are made once, if they are no more than this


@dataclass(frozen=True)
class Prediction:
    rewards: Array  # [T]
    bonus: float  # the whole-episode part

    @property
    def total(self) -> float:
        return float(self.rewards.sum() + self.bonus)

    def of(self, observed: Array) -> Array:
        """Return what is expected in place of these [T] rewards, or this [1] score."""
        expected = self.rewards.reshape(len(observed), -1).sum(axis=1)
        expected[-1] += self.bonus
        return expected


class RewardModel:
    """Bayesian linear regression on sufficient statistics.

    An observation is the sum of the step features that it covers, plus the whole-episode features
    if it covers the last step. A reward covers one step and a score covers all.
    """

    def __init__(self, load: Callable[[str], Trace]) -> None:
        self._load = load
        self._fit: Fit | None = None
        self._fitted_on = 0
        self.one_score = False
        self.known: list[str] = []
        self._kept: tuple[list[Trace], list[tuple[slice, Tensor]]] = [], []

    @property
    def fit(self) -> Fit:
        if self._fit is None:
            raise RuntimeError("the model has seen no score yet")
        return self._fit

    def learn(
        self,
        observed: Observed,
        one_score: bool,
        batch: list[Trace],
        rng: np.random.Generator,
        surprised: bool = False,
    ) -> None:
        """Condition on exactly `observed`, refitting the prior if that has grown or changed."""
        known = set(self.known)
        new = [name for name in observed if name not in known]
        changed = one_score != self.one_score or not known <= observed.keys()
        if not (new or changed):
            return
        growth = 1.04 if surprised else REFIT_GROWTH
        if changed or len(observed) >= growth * self._fitted_on:
            self.one_score, self._fitted_on = one_score, len(observed)
            self._fit = fit(observed, self._load, batch, self._fit, rng)
            self._forget()
            new = list(observed)
        self._condition(new, observed)

    def _forget(self) -> None:
        size = len(self.fit.prior_std)
        self._gram = torch.zeros(size, size, dtype=torch.float64)
        self._moment = torch.zeros(size, dtype=torch.float64)
        self.known, self._kept = [], ([], [])

    def _condition(self, ids: list[str], observed: Observed) -> None:
        # One episode at a time, so that a resumed run adds the same numbers in the same order.
        for name in ids:
            trace = self._load(name)
            targets = torch.as_tensor((observed[name] - self.fit.offset) / self.fit.scale)
            steps = self.fit.features.steps([trace]).double()
            steps = steps.sum(0, keepdim=True) if self.one_score else steps
            whole = self.fit.episode_rows(summaries([trace]))
            last, weight = torch.cat([steps[-1], whole[0]]), float(self.fit.precisions(whole))
            width = steps.shape[1]
            self._gram[:width, :width].addmm_(steps[:-1].T, steps[:-1])
            self._gram.addr_(last, last, alpha=weight)
            self._moment[:width] += targets[:-1] @ steps[:-1]
            self._moment += weight * targets[-1] * last
        self.known += ids
        self._std = self.fit.prior_std / math.sqrt(self.fit.kernel.noise)
        precision = self._gram * self._std * self._std[:, None]
        precision.diagonal().add_(1 + 1e-13 * precision.trace())
        self._factor = torch.linalg.cholesky(precision)
        solved = torch.cholesky_solve((self._std * self._moment)[:, None], self._factor)
        self.mean = self._std * solved[:, 0]

    def whiten(self, rows: Tensor) -> Tensor:
        """Return Z with Z Z^T = rows Sigma rows^T, in units of the noise variance."""
        scaled = rows.flatten(0, -2) * self._std
        whitened: Tensor = torch.linalg.solve_triangular(self._factor, scaled.T, upper=False)
        return whitened.T.reshape(rows.shape)

    def keep(self, batch: list[Trace]) -> None:
        """Hold on to this list's step features, until the next batch or fit."""
        self._kept = [], []
        if sum(map(len, batch)) * len(self.mean) <= KEPT_NUMBERS:
            self._kept = batch, list(self.steps(batch))

    def steps(self, traces: list[Trace]) -> Iterable[tuple[slice, Tensor]]:
        """Return groups of the episodes, each with its step features."""
        if traces is self._kept[0]:
            return self._kept[1]
        return ((group, self.fit.features.steps(traces[group])) for group in in_groups(traces))

    def predict(self, traces: list[Trace]) -> list[Prediction]:
        coefficients = self.mean.float()
        steps = torch.cat([rows @ coefficients[: rows.shape[1]] for _, rows in self.steps(traces)])
        rewards = steps.double().numpy(force=True) * self.fit.scale
        rewards += self.fit.offset * (not self.one_score)
        parts = np.split(rewards, np.cumsum(list(map(len, traces)))[:-1])
        rows = self.fit.episode_rows(summaries(traces))
        bonuses = (rows @ self.mean[-rows.shape[1] :]).numpy(force=True) * self.fit.scale
        return list(map(Prediction, parts, (bonuses + self.fit.offset * self.one_score).tolist()))

    def credit(self, traces: list[Trace]) -> list[Prediction]:
        """Predict for a batch, with as much as can be moved from the bonuses to the steps.

        Around this batch, the bonus has a slope in an episode's averages and length, and these
        are sums over steps. Each total stays the same, and its gradient has far less variance.
        """
        summary = summaries(traces)
        averages, ending, _ = summary_parts(traces[0].states.shape[1], traces[0].actions.shape[1])
        columns = np.arange(averages, ending + 1)
        spread = summary.std(axis=0)
        up, down = (
            self.fit.nudged_values(summary[:SLOPE_EPISODES], nudges, self.mean).numpy(force=True)
            for nudges in (spread, -spread)
        )
        widths = 2 * np.where(spread > 0, spread, np.inf)
        slopes = (self.fit.scale * (up - down) / widths)[columns]
        *average, length = summary[:, columns].mean(axis=0)
        credited = []
        for trace, prediction in zip(traces, self.predict(traces), strict=True):
            moved = (np.hstack([trace.states[1:], trace.actions]) - average) @ slopes[:-1] / length
            moved += slopes[-1]
            credited.append(Prediction(prediction.rewards + moved, prediction.bonus - moved.sum()))
        return credited

    def probed_steps(self, traces: list[Trace], steps: Tensor) -> Tensor:
        """Return [episodes, probes, columns]: the step features that buying each would observe.

        `steps` holds all of the episodes' step features. Short episodes are padded with zero rows.
        """
        lengths = np.array(list(map(len, traces)))
        if self.one_score:
            return pooled(steps, lengths.tolist())[:, None]
        stride = np.maximum(lengths // PROBES, 1)[:, None]
        back = torch.as_tensor(
            lengths[:, None] - 1 - stride * np.arange(min(PROBES, lengths.max()))
        )
        starts = torch.as_tensor(np.cumsum(lengths) - lengths)[:, None]
        return steps[starts + back.clamp(min=0)] * (back >= 0)[..., None]

    def probes(self, traces: list[Trace], rows: Tensor | None = None) -> Tensor:
        """Return those observations in full, and whitened. `rows` are `probed_steps`, if known."""
        if rows is None:
            rows = self.probed_steps(traces, self.fit.features.steps(traces))
        whole = self.fit.episode_rows(summaries(traces))
        ends = whole.new_zeros(len(traces), rows.shape[1], whole.shape[1])
        ends[:, 0] = whole
        probes = torch.cat([rows, ends], 2)
        probes[:, 0] *= self.fit.precisions(whole).sqrt()[:, None]
        return self.whiten(probes)

    def hopes(self, traces: list[Trace], doubts: Array) -> Array:
        """Return the best that each episode's score may well be, given its probe's variance."""
        precisions = self.fit.precisions(self.fit.episode_rows(summaries(traces))).numpy(force=True)
        spreads = self.fit.scale * np.sqrt(
            self.fit.kernel.noise * ((1 + doubts) / precisions - 1).clip(0)
        )
        return np.array([prediction.total for prediction in self.predict(traces)]) + spreads

    def surprise(self, trace: Trace, observed: Array) -> tuple[Array, float]:
        """Return what was expected, and the squared error over its expected size."""
        expected = self.predict([trace])[0].of(observed)
        probes = self.probes([trace])[0]
        spreads = 1 + probes.square().sum(1)[: len(observed)]
        spreads[0] /= self.fit.precisions(self.fit.episode_rows(summaries([trace])))[0]
        spread = float(spreads.mean())
        variance = spread * self.fit.kernel.noise * self.fit.scale**2
        return expected, float(np.mean((observed - expected) ** 2) / variance)

    def state(self) -> State:
        return {
            "fit": self._fit and self._fit.state(),
            "fitted_on": self._fitted_on,
            "one_score": self.one_score,
            "known": self.known,
        }

    def restore(self, state: State, observed: Observed) -> None:
        self._fitted_on, self.one_score = state["fitted_on"], state["one_score"]
        if state["fit"]:
            self._fit = Fit.restore(state["fit"])
            self._forget()
            self._condition(state["known"], observed)
