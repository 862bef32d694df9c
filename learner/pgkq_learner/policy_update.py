"""One iteration's VPG or PPO steps, within a trust region."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from pgkq_actors.dual import Values, as_array
from pgkq_actors.heads import ChoiceHead
from pgkq_actors.networks import linearised
from pgkq_actors.policy import Policy
from pgkq_learner.learner import DIVERGED
from pgkq_learner.losses import ppo_bounds, ppo_slopes
from pgkq_learner.minibatches import minibatch_count, minibatches
from pgkq_protos.descent import Optimiser
from pgkq_protos.episode import Array
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import LearnerSettings

CLIP = 0.3
OVERSHOOT_COST = 0.1
MAX_SHORTENINGS = 100
MAX_IMPORTANCE = 3
FADE = 0.5  # over this last share of the run, PPO's steps shrink to a tenth
SPREAD_STEPS = 10  # an epoch moves a Gaussian's spread as far as this many minibatches would
SPREAD_STEPS_FOR_DESIGNS = 25  # with one step an episode, its gradient is far less noisy
ENTROPY_FLOOR = 0.6  # of the most that there can be; it falls to nothing near the end


class Rows(NamedTuple):
    """A batch's weighted steps."""

    observations: Array  # encoded
    draws: Array
    log_probs: Array  # under the policy that acted
    advantages: Array
    weights: Array


class Steps(NamedTuple):
    """The same, as the loss takes them."""

    inputs: Values
    draws: Values
    log_probs: Values
    gains: Values  # weight times advantage
    lowest: Values  # of the log ratio
    highest: Values


class PolicyUpdate:
    def __init__(
        self, policy: Policy, settings: LearnerSettings, network: Optimiser, head: Optimiser
    ) -> None:
        self._policy, self._quick, self._settings = policy, policy.quickest(), settings
        self._network, self._head, self._is_ppo = network, head, settings.algo == "ppo"

    @torch.no_grad()
    @np.errstate(all="ignore")  # `_held_back` reports a divergence
    def __call__(
        self, rows: Rows, iteration: int, left: float, confidence: float, is_design: bool
    ) -> float:
        """Return KL(old policy, new policy). `left` is the share of the run that is to come."""
        settings, is_ppo = self._settings, self._is_ppo
        # Standardised advantages hide how doubtful they are, and following a guess does harm.
        boldness = min(max(confidence / 0.7, 0.2), 1)
        fade = min(max(left / FADE, 0.1), 1) if is_ppo else 1.0
        spread_steps = SPREAD_STEPS_FOR_DESIGNS if is_design else SPREAD_STEPS
        haste = max(spread_steps / minibatch_count(settings, len(rows.draws)), 1) if is_ppo else 1
        self._network.rate = settings.step_size * boldness * fade
        self._head.rate = self._network.rate * boldness * haste

        steps = self.steps(rows, CLIP * boldness * math.sqrt(fade))
        before = self._policy.head.distribution(self._outputs(steps), torch.as_tensor(steps.draws))
        start = [parameter.clone() for parameter in self._policy.parameters()]
        floor = self._entropy_floor(steps.draws, left)
        for part in minibatches(steps, settings, iteration) if is_ppo else [list(steps)]:
            of_network, of_head = self.gradients(Steps(*part), floor)
            self._network.step(of_network)
            self._head.step(of_head)
        return self._held_back(steps, torch.as_tensor(rows.weights), before, start)

    def steps(self, rows: Rows, clip: float) -> Steps:
        policy, native = self._quick, self._quick.xp.asarray
        inputs, draws = policy.inputs(native(rows.observations)), native(rows.draws)
        log_probs, gains = rows.log_probs, rows.weights * rows.advantages
        if self._settings.overlap:
            # The trust region stays around today's policy, and importance weights bridge the gap.
            log_probs = as_array(policy.log_prob(inputs, draws))
            gains *= np.exp(np.minimum(log_probs - rows.log_probs, math.log(MAX_IMPORTANCE)))
        numbers = log_probs, gains, *ppo_bounds(rows.advantages, clip)
        return Steps(inputs, draws, *(native(column.astype(np.float32)) for column in numbers))

    def gradients(self, steps: Steps, floor: float) -> tuple[list[Values], list[Values]]:
        """Return the mean loss's gradients in the network's parameters, and in the head's."""
        head, draws = self._quick.head, steps.draws
        outputs, chain_rule = linearised(self._quick.network, steps.inputs)
        log_probs, scores = head.scored(outputs, draws)
        if self._is_ppo:
            log_ratios = log_probs - steps.log_probs
            pulls = ppo_slopes(log_ratios, steps.gains, steps.lowest, steps.highest)
            slopes, excess = scores * pulls[:, None], head.excess_slopes(outputs, draws)
            slopes[:, : excess.shape[1]] += OVERSHOOT_COST * excess
        else:
            slopes = scores * -steps.gains[:, None]
        if floor and isinstance(head, ChoiceHead):
            entropies, rises = head.entropy(outputs, draws)
            slopes -= rises * (entropies.mean() < floor)
        slopes /= len(draws)
        of_head = [slopes[:, head.outputs :].sum(0) for _ in self._head.parameters]  # one or none
        return list(chain_rule(slopes[:, : head.outputs])), of_head

    def _entropy_floor(self, draws: Values, left: float) -> float:
        """Discrete choices can harden in a few updates, long before the scores justify it."""
        head = self._quick.head
        if not (self._is_ppo and isinstance(head, ChoiceHead)):
            return 0.0
        most = head.entropy(head.xp.zeros((len(draws), head.outputs)), draws)[0].mean()
        return ENTROPY_FLOOR * float(most) * max(left - 0.1, 0) / 0.9

    def _outputs(self, steps: Steps) -> Tensor:
        return torch.as_tensor(self._quick.network(steps.inputs))

    def _held_back(
        self, steps: Steps, weights: Tensor, before: Distribution, start: list[Tensor]
    ) -> float:
        """Shorten PPO's update until its KL divergence is within the limit, and return that."""
        head, draws = self._policy.head, torch.as_tensor(steps.draws)
        limit = self._settings.max_kl if self._is_ppo else math.inf
        for _ in range(MAX_SHORTENINGS if self._is_ppo else 1):
            after = self._outputs(steps)
            gaps = kl_divergence(before, head.distribution(after, draws)).sum(-1)
            kl = float((weights * gaps).mean()) if head.is_sound(after) else math.inf
            if kl <= limit and math.isfinite(kl):
                return kl
            kept = 0.95 * math.sqrt(limit / kl) if math.isfinite(kl) else 0.1
            for parameter, old in zip(self._policy.parameters(), start, strict=True):
                parameter.lerp_(old, 1 - kept)
        raise PgkqError(DIVERGED)
