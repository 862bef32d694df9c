"""The policy, its critic, and the weighted VPG or PPO update of both."""

import math
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgkq_actors.policy import Policy, load_weights, weights_of
from pgkq_actors.rollout import Rollout
from pgkq_learner.critic import Critic
from pgkq_learner.losses import ppo_loss, vpg_loss
from pgkq_learner.terms import Experience, Objective, Table, tabulate, with_time
from pgkq_protos.episode import Array
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Credit
from pgkq_protos.settings import LearnerSettings
from pgkq_protos.snapshot import State

CLIP = 0.3
MAX_KL = 0.1  # an iteration's; it falls to a tenth of this as the run goes on
CRITIC_STEP_SIZE = 4e-3
OVERSHOOT_COST = 0.1
MAX_MINIBATCHES = 32
SKETCH_WIDTH = 64


class Rows(NamedTuple):
    """A table's columns, ready for the optimiser."""

    observations: Tensor
    draws: Tensor
    log_probs: Tensor
    advantages: Tensor
    weights: Tensor
    critic_inputs: Tensor
    critic_targets: Tensor
    critic_weights: Tensor


class Learner:
    def __init__(self, layouts: Layouts, settings: LearnerSettings) -> None:
        self._settings = settings
        self.policy = Policy(layouts, settings.hidden, settings.seed)
        rng = np.random.default_rng([settings.seed, 1])
        self.critic = Critic(layouts.observation.width, settings.hidden, rng)
        groups = [self.policy.network, self.policy.head, self.critic]
        self._optimiser = torch.optim.Adam(
            [{"params": list(part.parameters())} for part in groups], eps=1e-6, fused=True
        )
        self._step_size = settings.step_size
        self._horizon = 0
        self._held: dict[str, Experience] = {}

    def observe(self, rollouts: list[Rollout]) -> None:
        """Hold a batch until its credits come."""
        encoded = [self.policy.layouts.observation.encode(r.episode.observations) for r in rollouts]
        with torch.no_grad():
            inputs = self.policy.normaliser(np.concatenate([rows[:-1] for rows in encoded]))
            draws = torch.from_numpy(np.concatenate([r.draws for r in rollouts]))
            log_probs = self.policy.log_prob(inputs, draws).split([len(r.draws) for r in rollouts])
        for rollout, rows, chances in zip(rollouts, encoded, log_probs, strict=True):
            episode = rollout.episode
            self._held[episode.id] = Experience(
                rows, rollout.draws, chances.numpy(), episode.terminated
            )
        # Where states alone end episodes, a critic that knew the time would blame it for them.
        lengths = {len(rollout.episode) for rollout in rollouts}
        limits = {len(r.episode) for r in rollouts if r.episode.truncated or len(lengths) == 1}
        self._horizon = max([self._horizon, *limits])

    def renormalise(self, ids: list[str]) -> None:
        self.policy.normaliser.update(np.concatenate([self._held[i].observations for i in ids]))

    def keep_only(self, ids: set[str]) -> None:
        self._held = {name: held for name, held in self._held.items() if name in ids}

    def values(self, episode_id: str) -> Array:
        """Return V(s_t), [T + 1], with 0 after a termination."""
        held = self._held[episode_id]
        values = self.critic.values(with_time(self.policy.normaliser(held.observations), 0))[:, 0]
        values[-1] *= not held.terminated
        return values

    def score_sketches(self, ids: list[str], iteration: int) -> list[Array]:
        held = [self._held[name] for name in ids]
        inputs = self.policy.normaliser(np.concatenate([e.observations[:-1] for e in held]))
        draws = torch.from_numpy(np.concatenate([e.draws for e in held]))
        seed = [self._settings.seed, iteration, 2]
        sketch = self.policy.score_sketch(inputs, draws, SKETCH_WIDTH, seed)
        return [part.numpy() for part in sketch.split([len(e.draws) for e in held])]

    def table(self, credits: list[Credit], undiscounted: bool) -> Table:
        settings = self._settings
        gamma = 1.0 if undiscounted else settings.discount
        step_discount = gamma if settings.discounts_steps else 1.0
        objective = Objective(
            gamma, settings.trace_decay, step_discount, self._horizon * (gamma == 1)
        )
        experiences = [self._held[credit.episode_id] for credit in credits]
        inputs = [self.policy.normaliser(e.observations) for e in experiences]
        if not self.critic.scale.any():
            self._level_critic(credits, experiences, inputs, objective)
        return tabulate(credits, experiences, inputs, self.critic, objective)

    def _level_critic(
        self,
        credits: list[Credit],
        experiences: list[Experience],
        inputs: list[Tensor],
        objective: Objective,
    ) -> None:
        """Start the critic at the level of the first returns, whatever the rewards' offset."""
        whole = Objective(objective.gamma, 1.0, 1.0, objective.horizon)
        for _ in range(1 if objective.gamma == 1 else 20):  # each pass bootstraps from the last
            table = tabulate(credits, experiences, inputs, self.critic, whole)
            if table.is_main.any():
                self.critic.refit_trend(table.inputs, table.targets, table.main_weights)

    def update(self, table: Table, iteration: int, confidence: float) -> float:
        """Take one iteration's steps, and return KL(old policy, new policy)."""
        settings = self._settings
        # Standardised advantages hide how doubtful they are, and following a guess does harm.
        boldness = min(max(confidence / 0.7, 0.2), 1)
        network, head, critic = self._optimiser.param_groups
        network["lr"], head["lr"] = self._step_size * boldness, settings.step_size * boldness**2
        critic["lr"] = CRITIC_STEP_SIZE

        rows = self._rows(table)
        before = self._log_probs(rows)
        if settings.algo == "vpg":
            log_probs = self.policy.log_prob(rows.observations, rows.draws)
            self._descend(vpg_loss(log_probs, rows.advantages, rows.weights) / len(before))
        rng = np.random.default_rng([settings.seed, iteration, 3])
        count = min(math.ceil(len(before) / settings.minibatch), MAX_MINIBATCHES)
        for _ in range(settings.epochs):
            order = torch.from_numpy(rng.permutation(len(before)))
            for part in zip(*(column[order].chunk(count) for column in rows), strict=True):
                self._descend(self._minibatch_loss(Rows(*part), CLIP * boldness))

        log_ratios = (self._log_probs(rows) - before).clamp(max=20)
        kl = float((rows.weights * (log_ratios.expm1() - log_ratios)).mean())
        if settings.algo == "ppo" and kl > 0:
            wanted = MAX_KL * boldness * max(1 - (iteration - 1) / settings.last_iteration, 0.1)
            change = min(max(math.sqrt(wanted / kl), 0.5), 1.3)
            self._step_size = min(self._step_size * change, settings.step_size)
        return kl

    def _rows(self, table: Table) -> Rows:
        weights = torch.from_numpy(table.weights / table.weights.mean()).float()
        targets = torch.zeros(len(weights), 2)
        if table.is_main.any():
            targets = self.critic.refit_trend(table.inputs, table.targets, table.main_weights)
        return Rows(
            observations=table.inputs[:, :-1].contiguous(),
            draws=table.draws,
            log_probs=table.log_probs,
            advantages=torch.from_numpy(table.standardised_advantages()).float(),
            weights=weights,
            critic_inputs=table.inputs,
            critic_targets=targets,
            critic_weights=torch.outer(
                weights * torch.from_numpy(table.is_main), self.critic.shares()
            ),
        )

    def _minibatch_loss(self, rows: Rows, clip: float) -> Tensor:
        errors = self.critic.network(rows.critic_inputs) - rows.critic_targets
        loss: Tensor = (rows.critic_weights * errors.square()).sum()
        if self._settings.algo == "ppo":
            outputs = self.policy.network(rows.observations)
            log_ratios = self.policy.head.log_prob(outputs, rows.draws) - rows.log_probs
            loss += ppo_loss(log_ratios, rows.advantages, rows.weights, clip)
            loss += OVERSHOOT_COST * self.policy.head.excess(outputs)
        return loss / len(rows.weights)

    @torch.no_grad()
    def _log_probs(self, rows: Rows) -> Tensor:
        return self.policy.log_prob(rows.observations, rows.draws)

    def _descend(self, loss: Tensor) -> None:
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()

    def state(self) -> State:
        return {
            "policy": weights_of(self.policy),
            "critic": weights_of(self.critic),
            "adam": self._optimiser.state_dict()["state"],
            "step_size": self._step_size,
            "horizon": self._horizon,
            "held": {name: asdict(held) for name, held in self._held.items()},
        }

    def restore(self, state: State) -> None:
        load_weights(self.policy, state["policy"])
        load_weights(self.critic, state["critic"])
        moments = {
            int(index): {name: torch.tensor(value) for name, value in entry.items()}
            for index, entry in state["adam"].items()
        }
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})
        self._step_size, self._horizon = state["step_size"], state["horizon"]
        self._held = {name: Experience(**held) for name, held in state["held"].items()}
