"""Turns the selector's credits into one table of weighted steps."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pgkq_learner.critic import Critic
from pgkq_learner.losses import advantages, bonus_advantages, explained_share, weighted_moments
from pgkq_protos.episode import Array
from pgkq_protos.selection import Credit

MAX_TRUST = 0.9  # some of a bonus always reaches every step directly


@dataclass(frozen=True)
class Experience:
    """What the learner keeps of an episode until its credit comes."""

    observations: Array  # [T + 1, width], encoded but not normalised
    draws: Array  # [T, ...]
    log_probs: Array  # [T], under the policy that acted
    terminated: bool


@dataclass(frozen=True)
class Objective:
    """A discounted return goes on past a truncation. An undiscounted one ends there."""

    gamma: float
    trace_decay: float
    step_discount: float  # step t has the weight step_discount^t
    horizon: int  # the time limit, if the critic should know the time, and otherwise 0


@dataclass(frozen=True)
class Table:
    """One row for each step of each credit. An episode in two terms has two sets of rows."""

    inputs: Tensor  # [rows, width + 1]: the normalised observation, then the time
    draws: Tensor
    log_probs: Tensor
    weights: Array
    advantages: Array
    targets: Array  # [rows, 2], for the critic
    is_main: Array  # residual rows have no baseline, and don't train the critic

    @property
    def main_weights(self) -> Array:
        return np.asarray(self.weights * self.is_main)

    def standardised_advantages(self) -> Array:
        """Centre the main term, then scale all terms alike, so that they still add up."""
        main = self.is_main
        mean = weighted_moments(self.advantages[main], self.weights[main])[0] if main.any() else 0
        centred = self.advantages - mean * main
        spread = np.sqrt(np.average(centred**2, weights=self.weights))
        return centred / spread if spread > 0 else centred


def with_time(inputs: Tensor, horizon: int) -> Tensor:
    """Append the time to one episode's rows, where the time left matters, and otherwise zero."""
    times = torch.arange(len(inputs)) * (2 / horizon) - 1 if horizon else torch.zeros(len(inputs))
    return torch.cat([inputs, times[:, None]], 1)


def tabulate(
    credits: list[Credit],
    experiences: list[Experience],
    inputs: list[Tensor],
    critic: Critic,
    objective: Objective,
) -> Table:
    """Take each credit with its episode's experience and normalised observations."""
    inputs = [with_time(rows, objective.horizon) for rows in inputs]
    all_values = np.split(critic.values(torch.cat(inputs)), np.cumsum(list(map(len, inputs)))[:-1])
    pairs = [
        (c.bonus, v[-2, 1]) for c, v in zip(credits, all_values, strict=True) if not c.residual
    ]
    critic_trust = min(explained_share(*np.reshape(pairs, (-1, 2)).T), MAX_TRUST)
    weights, advantage, targets = [], [], []
    for credit, experience, values in zip(credits, experiences, all_values, strict=True):
        if credit.residual:
            values[:] = 0
        if experience.terminated or objective.gamma == 1:
            values[-1] = 0
        gains = advantages(credit.rewards, values[:, 0], objective.gamma, objective.trace_decay)
        trust = 0 if credit.residual else critic_trust
        advantage.append(gains + bonus_advantages(credit.bonus, values[:-1, 1], trust))
        targets.append(np.stack([gains + values[:-1, 0], np.full(len(gains), credit.bonus)], 1))
        weights.append(credit.weight * objective.step_discount ** np.arange(len(gains)))
    return Table(
        inputs=torch.cat([rows[:-1] for rows in inputs]),
        draws=torch.from_numpy(np.concatenate([e.draws for e in experiences])),
        log_probs=torch.from_numpy(np.concatenate([e.log_probs for e in experiences])),
        weights=np.concatenate(weights),
        advantages=np.concatenate(advantage),
        targets=np.concatenate(targets),
        is_main=np.repeat([not c.residual for c in credits], list(map(len, weights))),
    )
