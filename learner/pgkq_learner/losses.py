"""Advantages and losses. Arrays in, arrays out."""

import math

import numpy as np

from pgkq_actors.dual import Values
from pgkq_protos.episode import Array, summed_to_end

MAX_LOG_RATIO = 20.0


def advantages(rewards: Array, values: Array, gamma: float, trace_decay: float) -> Array:
    """Return GAE's A_t = sum_k (gamma lambda)^k (r + gamma V' - V)_{t+k}.

    Rewards are [T] and values [T + 1], the last being 0 if nothing follows the episode.
    With lambda = 1 this is the reward-to-go less V(s_t).
    """
    return summed_to_end(rewards + gamma * values[1:] - values[:-1], gamma * trace_decay)


def bonus_advantages(bonus: float, values: Array, trust: float) -> Array:
    """Return each step's advantage from a bonus for the whole episode, given its forecasts [T].

    The bonus less the forecast is exact, and noisy. The forecast's rise over the next fifth or so
    of the episode is less noisy, and only as right as the critic. `trust` is the latter's share.
    """
    rises = np.diff(values, append=bonus)
    decay = 1 - 1 / max(10, len(values) / 5)
    return trust * summed_to_end(rises, decay) + (1 - trust) * (bonus - values)


def mean_of_others(returns: list[Array], weights: Array, groups: Array) -> list[Array]:
    """Return, for each step t, the weighted mean return of the group's other episodes at t.

    An episode has no part in its own baseline, which therefore adds no bias. Where its group has
    no other episode at t, the whole batch stands in, and failing that, zero.
    """
    lengths = np.array(list(map(len, returns)))
    present = np.arange(lengths.max()) < lengths[:, None]
    table = np.zeros((2, *present.shape))  # weighted returns, and their weights
    table[:, present] = np.concatenate(returns), np.ones(lengths.sum())
    table *= weights[:, None]
    means = np.zeros(present.shape)
    for members in [np.ones(len(groups), bool), *(groups == group for group in np.unique(groups))]:
        sums, totals = table[:, members].sum(axis=1, keepdims=True) - table[:, members]
        means[members] = np.divide(sums, totals, out=means[members], where=totals > 1e-12)
    return [row[:length] for row, length in zip(means, lengths, strict=True)]


def explained_share(actual: Array, forecast: Array) -> float:
    if len(actual) < 2 or not actual.var():
        return 0.0
    return max(0.0, float(1 - (actual - forecast).var() / actual.var()))


def ppo_bounds(advantage: Array, clip: float) -> tuple[Array, Array]:
    """Return the lowest and highest log ratio at which each step still has a gradient."""
    lowest = np.where(advantage < 0, math.log1p(-clip), -math.inf)
    return lowest, np.where(advantage > 0, math.log1p(clip), MAX_LOG_RATIO)


def ppo_slopes(log_ratios: Values, gains: Values, lowest: Values, highest: Values) -> Values:
    """Return the slopes in log pi_t of -sum_t w_t min(rho_t A_t, clip(rho_t) A_t).

    `gains` are w_t A_t. At rho = 1, the slopes are VPG's: -w_t A_t.
    """
    held = log_ratios.clip(lowest, highest)
    return -gains * math.e**held * (held == log_ratios)


def weighted_moments(values: Array, weights: Array) -> tuple[float, float]:
    """Return the mean and the standard deviation."""
    mean = np.average(values, weights=weights)
    return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))
