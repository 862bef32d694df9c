"""Turns the selector's credits into one table of weighted steps."""

from dataclasses import dataclass

import numpy as np

from pgkq_learner.losses import (
    advantages,
    bonus_advantages,
    explained_share,
    mean_of_others,
    weighted_moments,
)
from pgkq_protos.episode import Array, summed_to_end
from pgkq_protos.selection import Credit

MAX_TRUST = 0.9  # some of a bonus always reaches every step directly


@dataclass(frozen=True)
class Experience:
    """What the learner keeps of an episode until its credit comes."""

    observations: Array  # [T + 1, width], encoded but not normalised
    draws: Array  # [T, ...]
    log_probs: Array  # [T], under the policy that acted
    terminated: bool
    group: int = 0  # shared by episodes that were started alike
    known: Array | None = None  # the free part of the reward
    baseline: Array | None = None  # [T], from the user's function


@dataclass(frozen=True)
class Objective:
    """A discounted return goes on past a truncation. An undiscounted one ends there."""

    gamma: float
    trace_decay: float
    step_discount: float  # step t has the weight step_discount^t
    baseline: str = "gae"
    whole_episode: bool = False

    @property
    def is_by_critic(self) -> bool:
        return self.baseline in ("gae", "td", "value") and not self.whole_episode


@dataclass(frozen=True)
class Table:
    """One row for each step of each credit. An episode in two terms has two sets of rows."""

    weights: Array
    advantages: Array
    targets: Array  # [rows, 2], for the critic
    is_main: Array  # residual rows have no baseline, and don't train the critic

    @property
    def main_weights(self) -> Array:
        return np.asarray(self.weights * self.is_main)

    def standardised_advantages(self, centre: bool) -> Array:
        """Centre the main term, then scale all terms alike, so that they still add up."""
        main = self.is_main & centre
        mean = weighted_moments(self.advantages[main], self.weights[main])[0] if main.any() else 0
        centred = self.advantages - mean * main
        spread = np.sqrt(np.average(centred**2, weights=self.weights))
        return centred / spread if spread > 0 else centred


def tabulate(
    credits: list[Credit], experiences: list[Experience], values: list[Array], objective: Objective
) -> Table:
    """Take each credit with its episode's experience, and the critic's values [T + 1, 2]."""
    pairs = [(c.bonus, v[-2, 1]) for c, v in zip(credits, values, strict=True) if not c.residual]
    critic_trust = min(explained_share(*np.reshape(pairs, (-1, 2)).T), MAX_TRUST)
    weights, advantage, targets = [], [], []
    for credit, experience, given in zip(credits, experiences, values, strict=True):
        value = given * (not credit.residual)
        if experience.terminated or objective.gamma == 1:
            value[-1] = 0
        gains = advantages(credit.rewards, value[:, 0], objective.gamma, objective.trace_decay)
        targets.append(np.stack([gains + value[:-1, 0], np.full(len(gains), credit.bonus)], 1))
        weights.append(credit.weight * objective.step_discount ** np.arange(len(gains)))
        if objective.is_by_critic:
            trust = 0 if credit.residual or objective.baseline == "value" else critic_trust
            advantage.append(gains + bonus_advantages(credit.bonus, value[:-1, 1], trust))
        else:
            advantage.append(_monte_carlo(credit, experience, value, objective))
    if objective.baseline == "mean":
        _subtract_means(advantage, credits, experiences, objective.whole_episode)
    return Table(
        weights=np.concatenate(weights),
        advantages=np.concatenate(advantage),
        targets=np.concatenate(targets),
        is_main=np.repeat([not c.residual for c in credits], list(map(len, weights))),
    )


def _monte_carlo(
    credit: Credit, experience: Experience, values: Array, objective: Objective
) -> Array:
    """Return the rewards-to-go less the baseline. A whole episode has those of its first step."""
    gains = summed_to_end(credit.rewards, objective.gamma) + credit.bonus
    if objective.baseline == "value":
        gains -= values[:-1].sum(axis=1)
    elif experience.baseline is not None and not credit.residual:
        gains -= experience.baseline
    return np.full(len(gains), gains[0]) if objective.whole_episode else gains


def _subtract_means(
    gains: list[Array], credits: list[Credit], experiences: list[Experience], whole_episode: bool
) -> None:
    main = [index for index, credit in enumerate(credits) if not credit.residual]
    if main:
        means = mean_of_others(
            [gains[index][: 1 if whole_episode else None] for index in main],
            np.array([credits[index].weight for index in main]),
            np.array([experiences[index].group for index in main]),
        )
        for index, mean in zip(main, means, strict=True):
            gains[index] -= mean
