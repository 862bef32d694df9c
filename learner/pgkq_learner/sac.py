"""Soft actor-critic on replayed episodes, with the rewards that the selector gives them today."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import kl_divergence

from pgkq_actors.heads import SquashedHead
from pgkq_actors.networks import Encoder, orthogonal
from pgkq_actors.noise import SOBOL_DIMENSIONS, random_keys, sobol
from pgkq_actors.policy import Weights
from pgkq_actors.tape import Rollout
from pgkq_learner.critic import times
from pgkq_learner.learner import DIVERGED, Learner, Pace
from pgkq_learner.replay import Replay
from pgkq_protos.descent import Adam, descend
from pgkq_protos.episode import Array
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layout, Layouts
from pgkq_protos.selection import Candidate, Credit, Selection
from pgkq_protos.settings import LearnerSettings
from pgkq_protos.snapshot import State

CRITIC_STEP_SIZE, TEMPERATURE_STEP_SIZE = 1e-3, 2e-3
TARGET_RATE = 0.01
FIRST_LOG_TEMPERATURE = -1.0  # in standard deviations of the reward


class Steps(NamedTuple):
    rows: Tensor  # encoded observations
    times: Tensor
    actions: Tensor  # in [-1, 1]
    rewards: Tensor
    discounts: Tensor  # 0 at an end
    next_rows: Tensor
    next_times: Tensor


class TwinQ(nn.Module):
    """Two ReLU networks on (observation, time, action), computed as one."""

    def __init__(self, layout: Layout, actions: int, hidden: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.encoder = Encoder(layout, rng)
        shapes = [(self.encoder.width + 1 + actions, hidden), (hidden, hidden), (hidden, 1)]
        self.weights = nn.ParameterList(
            torch.stack([orthogonal(rng, gain, *shape).data for _ in range(2)])
            for shape, gain in zip(shapes, [1.0, 1.4, 0.1], strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(2, 1, columns) for _, columns in shapes)

    def forward(self, normalised: Tensor, times: Tensor, actions: Tensor) -> Tensor:
        """Return [2, ..., rows] for actions [..., rows, entries]."""
        states = torch.cat([self.encoder(normalised), times], 1).expand(*actions.shape[:-1], -1)
        hidden = torch.cat([states, actions], -1).flatten(0, -2).expand(2, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = torch.baddbmm(bias, hidden.relu_() if layer else hidden, weight)
        return hidden.view(2, *actions.shape[:-1])


class SoftCritic(nn.Module):
    def __init__(self, online: TwinQ) -> None:
        super().__init__()
        self.online, self.target = online, copy.deepcopy(online).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(FIRST_LOG_TEMPERATURE))


def action_normals(rng: np.random.Generator, shape: tuple[int, int, int], rqmc: bool) -> Tensor:
    """Return [samples, rows, entries]. With RQMC, each row has a scramble of its own."""
    samples, rows, entries = shape
    if not rqmc or samples == 1:
        return torch.as_tensor(rng.standard_normal(shape, np.float32))
    dimensions = np.arange(entries) % SOBOL_DIMENSIONS
    uniforms = sobol(np.arange(samples), dimensions, random_keys(rng, rows, entries))
    return torch.special.ndtri(torch.as_tensor(uniforms)).float().transpose(0, 1)


class SacLearner(Learner):
    """Makes one update for each new step."""

    pace = Pace(steps=400, first=2, fewest=2, most=256)
    critic: SoftCritic

    def __init__(self, layouts: Layouts, settings: LearnerSettings) -> None:
        super().__init__(layouts, settings)
        assert isinstance(self.policy.head, SquashedHead)
        self._head, self._replay = self.policy.head, Replay(settings.replay_steps)
        rng = np.random.default_rng([settings.seed, 1])
        twins = TwinQ(layouts.observation, self._head.entries, 2 * settings.hidden, rng)
        self.critic = SoftCritic(twins).to(settings.device)
        self._optimisers = [
            *self._policy_optimisers(),
            Adam(twins.parameters(), CRITIC_STEP_SIZE),
            Adam([self.critic.log_temperature], TEMPERATURE_STEP_SIZE),
        ]
        self._sample: dict[str, Candidate] = {}
        self._new_steps = self._horizon = 0

    def observe(
        self, rollouts: list[Rollout], candidates: list[Candidate], acted: Weights | None = None
    ) -> list[Candidate]:
        self._replay.add(candidates)
        lengths = [len(rollout.episode) for rollout in rollouts]
        self._new_steps, self._horizon = sum(lengths), max(self._horizon, *lengths)
        encoded = [self._layout.encode(rollout.episode.observations) for rollout in rollouts]
        self._latest = np.concatenate(encoded)
        return candidates

    def replayed(self, iteration: int) -> list[Candidate]:
        sample = self._replay.sample(np.random.default_rng([self._settings.seed, iteration, 6]))
        self._sample = {candidate.episode.id: candidate for candidate in sample}
        return sample

    def learn(self, selection: Selection, iteration: int, awaited: set[str]) -> float | None:
        self.policy.normaliser.update(self._latest)
        if not selection.recalled:
            return None
        steps = self.steps(selection.recalled, selection.report.undiscounted)
        rng = np.random.default_rng([self._settings.seed, iteration, 3])
        latest = self.policy.inputs(torch.as_tensor(self._latest))
        with torch.no_grad():
            before = self._head.distribution(self.policy.network(latest), latest)
        for _ in range(self._new_steps):
            part = torch.as_tensor(rng.integers(len(steps.rows), size=self._settings.minibatch))
            minibatch = Steps(*(column.index_select(0, part) for column in steps))
            self._update(minibatch, rng)
        with torch.no_grad():
            outputs = self.policy.network(latest)
            if not self._head.is_sound(outputs):
                raise PgkqError(DIVERGED)
            after = self._head.distribution(outputs, latest)
            return float(kl_divergence(before, after).sum(-1).mean())

    def steps(self, recalled: list[Credit], undiscounted: bool) -> Steps:
        gamma = 1.0 if undiscounted else self._settings.discount
        candidates = [self._sample[credit.episode_id] for credit in recalled]
        episodes = [candidate.episode for candidate in candidates]
        credits = [self._with_known(c, k.known) for c, k in zip(recalled, candidates, strict=True)]
        lengths = np.array(list(map(len, episodes)))
        last, is_end = np.cumsum(lengths) - 1, [e.terminated or gamma == 1 for e in episodes]
        rewards = np.concatenate([credit.rewards for credit in credits])
        rewards[last] += [credit.bonus for credit in credits]
        discounts = np.full(len(rewards), gamma)
        discounts[last[is_end]] = 0
        # Centred rewards rank policies alike, once an early end is charged the mean that it skips.
        skipped = self._horizon - lengths if gamma == 1 else gamma / (1 - gamma)
        offset, scale = rewards.mean(), rewards.std() or 1.0
        rewards[last] -= offset * skipped * np.array(is_end)

        encoded = _joined(self._layout.encode(episode.observations) for episode in episodes)
        clock = torch.as_tensor(times(list(lengths + 1), self._horizon * (gamma == 1)))
        before = torch.as_tensor(np.arange(len(rewards)) + np.repeat(range(len(last)), lengths))
        actions = _joined(episode.actions.reshape(len(episode), -1) for episode in episodes)
        return Steps(
            rows=encoded[before],
            times=clock[before],
            actions=((actions - self._head.centre) / self._head.radius.clamp(min=1e-30)).float(),
            rewards=_floats((rewards - offset) / scale),
            discounts=_floats(discounts),
            next_rows=encoded[before + 1],
            next_times=clock[before + 1],
        )

    def _update(self, steps: Steps, rng: np.random.Generator) -> None:
        settings, critic, rows = self._settings, self.critic, len(steps.rows)
        with torch.no_grad():
            normals = action_normals(rng, (1, rows, self._head.entries), rqmc=False)
            onward = self._soft_values(critic.target, steps.next_rows, steps.next_times, normals)[0]
            targets = steps.rewards + steps.discounts * onward

        shape = (settings.action_samples, rows, self._head.entries)
        normals = action_normals(rng, shape, settings.sampling == "rqmc")
        loss, entropy = self.policy_loss(steps, normals)
        descend(loss, self._optimisers[0])

        values = critic.online(self.policy.normaliser(steps.rows), steps.times, steps.actions)
        surplus = entropy + self._head.entries  # over the usual target, of -1 an entry
        descend(
            (values - targets).square().mean() + critic.log_temperature * surplus,
            *self._optimisers[2:],
        )
        with torch.no_grad():
            for old, new in zip(
                critic.target.parameters(), critic.online.parameters(), strict=True
            ):
                old.lerp_(new, TARGET_RATE)

    def policy_loss(self, steps: Steps, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return minus the mean soft value of the policy's own actions, and their entropy."""
        values, log_probs = self._soft_values(self.critic.online, steps.rows, steps.times, normals)
        return -values.mean(), -log_probs.detach().mean()

    def _soft_values(
        self, twins: TwinQ, rows: Tensor, times: Tensor, normals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return E[min Q - temperature * log pi] at each row, and the samples' log pi."""
        outputs = self.policy.network(self.policy.inputs(rows))
        actions, log_probs = self._head.squashed(outputs, normals)
        values = twins(self.policy.normaliser(rows), times, actions).amin(0)
        return (values - self.critic.log_temperature.detach().exp() * log_probs).mean(0), log_probs

    def state(self) -> State:
        return super().state() | {"horizon": self._horizon, "replay": self._replay.state()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._horizon = state["horizon"]
        self._replay.restore(state["replay"])


def _joined(parts: Iterable[Array]) -> Tensor:
    return torch.as_tensor(np.concatenate(list(parts)))


def _floats(values: Array) -> Tensor:
    return torch.as_tensor(values).float()
