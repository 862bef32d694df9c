"""The weighted VPG or PPO update of the policy and its critic."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence
from torch.nn.functional import mse_loss

from pgkq_actors.heads import ChoiceHead
from pgkq_actors.tape import Rollout
from pgkq_learner.critic import Critic, with_time
from pgkq_learner.learner import Learner, Pace, joined
from pgkq_learner.losses import ppo_bounds, ppo_loss, vpg_loss
from pgkq_learner.terms import Experience, Objective, Table, tabulate
from pgkq_protos.aside import Aside
from pgkq_protos.descent import Adam, descend
from pgkq_protos.episode import Array, Episode
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Candidate, Credit, Selection
from pgkq_protos.settings import LearnerSettings
from pgkq_protos.snapshot import State

CLIP = 0.3
CRITIC_STEP_SIZE = 4e-3
OVERSHOOT_COST = 0.1
MAX_MINIBATCHES, MAX_SHORTENINGS = 32, 100
CACHE_BYTES = 2**22
FADE = 0.5  # over this last share of the run, PPO's steps shrink to a tenth
SPREAD_STEPS = 10  # an epoch moves a Gaussian's spread as far as this many minibatches would
SPREAD_STEPS_FOR_DESIGNS = 25  # with one step an episode, its gradient is far less noisy
ENTROPY_FLOOR = 0.6  # of the most that there can be; it falls to nothing near the end


class Rows(NamedTuple):
    """A table's columns, ready for the policy's update."""

    inputs: Tensor
    draws: Tensor
    log_probs: Tensor
    advantages: Tensor
    weights: Tensor


class OnPolicyLearner(Learner):
    pace = Pace(steps=2_500, first=16, fewest=8, most=256)
    critic: Critic

    def __init__(
        self,
        layouts: Layouts,
        settings: LearnerSettings,
        own_baseline: Callable[[Episode], Array] | None = None,
    ) -> None:
        super().__init__(layouts, settings)
        rng = np.random.default_rng([settings.seed, 1])
        self.critic = Critic(layouts.observation, settings.hidden, rng).to(settings.device)
        self._optimisers = [
            *self._policy_optimisers(),
            Adam(self.critic.parameters(), CRITIC_STEP_SIZE, eps=1e-6),
        ]
        self._own_baseline, self._horizon = own_baseline, 0
        self._held: dict[str, Experience] = {}
        self._latest: list[Array] = []

    @torch.no_grad()
    def observe(self, rollouts: list[Rollout], candidates: list[Candidate]) -> list[Candidate]:
        """Hold a batch until its credits come."""
        settings, episodes = self._settings, [rollout.episode for rollout in rollouts]
        encoded = [self._layout.encode(episode.observations) for episode in episodes]
        inputs = self.policy.inputs(joined(rows[:-1] for rows in encoded))
        log_probs = self.policy.log_prob(inputs, joined(r.draws for r in rollouts))
        chances = _cut(log_probs.numpy(force=True), list(map(len, episodes)))
        for index, episode in enumerate(episodes):
            self._held[episode.id] = Experience(
                observations=encoded[index],
                draws=rollouts[index].draws,
                log_probs=chances[index],
                terminated=episode.terminated,
                group=episode.seed if settings.group_size > 1 else 0,
                known=candidates[index].known,
                baseline=self._own_baseline(episode) if self._own_baseline else None,
            )
        # Where states alone end episodes, a critic that knew the time would blame it for them.
        lengths = set(map(len, episodes))
        limits = {len(episode) for episode in episodes if episode.truncated or len(lengths) == 1}
        self._horizon = max([self._horizon, *limits])
        self._latest = encoded
        if not self.policy.normaliser.count:
            self.policy.normaliser.update(np.concatenate(encoded))
            self._latest = []
        if settings.method != "kq-return":
            return candidates
        values = self._values([self._held[episode.id] for episode in episodes], horizon=0)[1]
        for episode, value in zip(episodes, values, strict=True):
            value[-1] *= not episode.terminated
        return [replace(c, values=v[:, 0]) for c, v in zip(candidates, values, strict=True)]

    def learn(self, selection: Selection, iteration: int, awaited: set[str]) -> float | None:
        kl, report = None, selection.report
        left = 1 - (iteration - 1) / self._settings.last_iteration
        if selection.credits:
            rows, lessons = self._rows(selection.credits, report.undiscounted)
            # Neither update needs the other, and torch computes outside the interpreter's lock.
            taught = Aside(partial(self._update_critic, lessons, iteration))
            try:
                kl = self._update_policy(rows, iteration, left, report.confidence)
            finally:
                taught.result()
        # New moments move the policy, and the small steps near the end could not bring it back.
        if self._latest and left > FADE and not report.finished:
            self.policy.normaliser.update(np.concatenate(self._latest))
        self._held = {name: held for name, held in self._held.items() if name in awaited}
        return kl

    def _values(self, experiences: list[Experience], horizon: int) -> tuple[Tensor, list[Array]]:
        """Return the critic's inputs at every step, and each episode's values [T + 1, 2]."""
        counts = [len(experience.observations) for experience in experiences]
        normalised = self.policy.normaliser(joined(e.observations for e in experiences))
        inputs = with_time(normalised, counts, horizon)
        steps = np.delete(np.arange(len(inputs)), np.cumsum(counts) - 1)
        return inputs[torch.as_tensor(steps)], _cut(self.critic.values(inputs), counts)

    def table(self, credits: list[Credit], undiscounted: bool) -> tuple[Table, Tensor]:
        """Return the weighted steps, and the critic's inputs at them."""
        settings, whole = self._settings, self._settings.returns == "episode"
        gamma = 1.0 if undiscounted else settings.discount
        step_discount = gamma if settings.discounts_steps and not whole else 1.0
        objective = Objective(gamma, settings.trace_decay, step_discount, settings.baseline, whole)
        experiences = [self._held[credit.episode_id] for credit in credits]
        credits = [self._with_known(c, e.known) for c, e in zip(credits, experiences, strict=True)]
        horizon = self._horizon * (gamma == 1)
        if not self.critic.scale.any():
            # Start the critic at the level of the first returns, whatever the rewards' offset.
            for _ in range(1 if gamma == 1 else 20):  # each pass bootstraps from the last
                inputs, values = self._values(experiences, horizon)
                table = tabulate(credits, experiences, values, Objective(gamma, 1.0, 1.0))
                if table.is_main.any():
                    self.critic.refit_trend(inputs, table.targets, table.main_weights)
        inputs, values = self._values(experiences, horizon)
        return tabulate(credits, experiences, values, objective), inputs

    def _rows(self, credits: list[Credit], undiscounted: bool) -> tuple[Rows, list[Tensor]]:
        """Return the policy's columns, and the critic's inputs, targets and weights."""
        table, critic_inputs = self.table(credits, undiscounted)
        experiences = [self._held[credit.episode_id] for credit in credits]
        weights = torch.as_tensor(table.weights / table.weights.mean()).float()
        targets = torch.zeros(len(weights), 2)
        if table.is_main.any():
            targets = self.critic.refit_trend(critic_inputs, table.targets, table.main_weights)
        advantages = table.standardised_advantages(centre=self._settings.baseline != "none")
        rows = Rows(
            inputs=self.policy.inputs(joined(e.observations[:-1] for e in experiences)),
            draws=joined(e.draws for e in experiences),
            log_probs=joined(e.log_probs for e in experiences),
            advantages=torch.as_tensor(advantages).float(),
            weights=weights,
        )
        shares = torch.outer(weights * torch.as_tensor(table.is_main), self.critic.shares())
        shares *= self._minibatch_count(len(shares)) / len(shares)  # so that a sum is a mean
        return rows, [critic_inputs, targets, shares]

    def _minibatches(self, columns: list[Tensor], iteration: int) -> Iterator[tuple[Tensor, ...]]:
        rng, size = np.random.default_rng([self._settings.seed, iteration, 3]), len(columns[0])
        for _ in range(self._settings.epochs):
            order, count = torch.as_tensor(rng.permutation(size)), self._minibatch_count(size)
            # One shuffle an epoch is quicker, unless the copy is too large for the cache.
            is_small = columns[0].nbytes < CACHE_BYTES
            for part in [order] if is_small else order.tensor_split(count):
                shuffled = (column.index_select(0, part) for column in columns)
                pieces = (column.tensor_split(count if is_small else 1) for column in shuffled)
                yield from zip(*pieces, strict=True)

    def _minibatch_count(self, steps: int) -> int:
        return min(math.ceil(steps / self._settings.minibatch), MAX_MINIBATCHES)

    def _update_critic(self, columns: list[Tensor], iteration: int) -> None:
        with self.on_device():
            for inputs, targets, weights in self._minibatches(columns, iteration):
                squares = mse_loss(self.critic.network(inputs), targets, reduction="none")
                descend(squares.flatten() @ weights.flatten(), self._optimisers[2])

    def _update_policy(self, rows: Rows, iteration: int, left: float, confidence: float) -> float:
        """`left` is the share of the run that is still to come."""
        settings, policy, is_ppo = self._settings, self.policy, self._settings.algo == "ppo"
        count = self._minibatch_count(len(rows.draws))
        # Standardised advantages hide how doubtful they are, and following a guess does harm.
        boldness = min(max(confidence / 0.7, 0.2), 1)
        fade = min(max(left / FADE, 0.1), 1) if is_ppo else 1.0
        network, head = self._optimisers[:2]
        network.rate = settings.step_size * boldness * fade
        steps = SPREAD_STEPS_FOR_DESIGNS if self._horizon == 1 else SPREAD_STEPS
        head.rate = network.rate * boldness * (max(steps / count, 1) if is_ppo else 1)

        with torch.no_grad():
            before = policy.head.distribution(policy.network(rows.inputs), rows.draws)
            start = [parameter.clone() for parameter in policy.parameters()]
        if is_ppo:
            bounds = ppo_bounds(rows.advantages, CLIP * boldness * math.sqrt(fade))
            columns = [*rows[:3], rows.weights * rows.advantages, *bounds]
            floor = self._entropy_floor(rows.draws, left)
            for minibatch in self._minibatches(columns, iteration):
                descend(self._ppo_loss(floor, *minibatch), network, head)
        else:
            log_probs = policy.log_prob(rows.inputs, rows.draws)
            loss = vpg_loss(log_probs, rows.advantages, rows.weights) / len(log_probs)
            descend(loss, network, head)
        return self._held_back(rows, before, start, settings.max_kl if is_ppo else math.inf)

    @torch.no_grad()
    def _held_back(
        self, rows: Rows, before: Distribution, start: list[Tensor], limit: float
    ) -> float:
        """Shorten the update until its KL divergence is within the limit, and return that."""
        for _ in range(MAX_SHORTENINGS):
            after = self.policy.head.distribution(self.policy.network(rows.inputs), rows.draws)
            kl = float((rows.weights * kl_divergence(before, after).sum(-1)).mean())
            if kl <= limit:
                return kl
            kept = 0.95 * math.sqrt(limit / kl) if math.isfinite(kl) else 0.1
            for parameter, old in zip(self.policy.parameters(), start, strict=True):
                parameter.lerp_(old, 1 - kept)
        raise PgkqError("the policy's update gave NaN or infinity: lower learning_rate")

    def _entropy_floor(self, draws: Tensor, left: float) -> float:
        """Discrete choices can harden in a few updates, long before the scores justify it."""
        head = self.policy.head
        if not isinstance(head, ChoiceHead):
            return 0.0
        even = head.distribution(torch.zeros(len(draws), head.outputs), draws)
        return ENTROPY_FLOOR * float(_entropy(even)) * max(left - 0.1, 0) / 0.9

    def _ppo_loss(
        self, floor: float, inputs: Tensor, draws: Tensor, log_probs: Tensor, *terms: Tensor
    ) -> Tensor:
        head, outputs = self.policy.head, self.policy.network(inputs)
        loss = ppo_loss(head.log_prob(outputs, draws) - log_probs, *terms)
        loss = loss.add(head.excess(outputs, draws), alpha=OVERSHOOT_COST) / len(outputs)
        if floor:
            loss = loss + (floor - _entropy(head.distribution(outputs, draws))).relu()
        return loss

    def state(self) -> State:
        held = {name: asdict(experience) for name, experience in self._held.items()}
        return super().state() | {"horizon": self._horizon, "held": held}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._horizon = state["horizon"]
        self._held = {name: Experience(**held) for name, held in state["held"].items()}


def _entropy(distribution: Distribution) -> Tensor:
    return distribution.entropy().sum(-1).mean()


def _cut(rows: Array, counts: list[int]) -> list[Array]:
    return np.split(rows, np.cumsum(counts)[:-1])
