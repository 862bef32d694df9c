"""The learner of VPG and PPO: it holds episodes until their credits come, and learns from those."""

import copy
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property, partial

import numpy as np
import torch

from pgkq_actors.dual import Values, as_array, rows_at
from pgkq_actors.policy import Policy, Weights, load_weights
from pgkq_actors.tape import Rollout
from pgkq_learner.critic import Critic, times
from pgkq_learner.learner import Learner, Pace
from pgkq_learner.minibatches import minibatch_count, minibatches
from pgkq_learner.policy_update import FADE, PolicyUpdate, Rows
from pgkq_learner.terms import Experience, Objective, Table, tabulate
from pgkq_protos.aside import Aside
from pgkq_protos.descent import Adam
from pgkq_protos.episode import Array, Episode
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Candidate, Credit, Selection
from pgkq_protos.settings import LearnerSettings
from pgkq_protos.snapshot import State

CRITIC_STEP_SIZE = 4e-3
LARGE_CRITIC = 15_000  # parameters; with fewer, two threads mostly wait for each other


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
        self.update = PolicyUpdate(self.policy, settings, *self._optimisers[:2])
        self._critic = self.critic.quickest()
        self._is_large = sum(map(torch.numel, self.critic.parameters())) > LARGE_CRITIC
        self._own_baseline, self._horizon = own_baseline, 0
        self._held: dict[str, Experience] = {}
        self._latest: list[Array] = []
        self._lesson: Callable[[], None] | None = None  # the critic's, still to be taught

    @cached_property
    def _earlier(self) -> Policy:
        return copy.deepcopy(self.policy)

    @torch.no_grad()
    def observe(
        self, rollouts: list[Rollout], candidates: list[Candidate], acted: Weights | None = None
    ) -> list[Candidate]:
        """Hold a batch until its credits come."""
        settings, episodes = self._settings, [rollout.episode for rollout in rollouts]
        encoded = [self._layout.encode(episode.observations) for episode in episodes]
        policy, native = self._quick, self._quick.xp.asarray
        if acted:
            load_weights(self._earlier, acted)
            policy = self._earlier.quickest()
        inputs = policy.inputs(native(np.concatenate([rows[:-1] for rows in encoded])))
        log_probs = policy.log_prob(inputs, native(np.concatenate([r.draws for r in rollouts])))
        chances = _cut(as_array(log_probs), list(map(len, episodes)))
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
            rows, lessons = self.rows(selection.credits, report.undiscounted)
            teach = partial(self._update_critic, lessons, iteration)
            # Neither update needs the other, and arithmetic runs outside the interpreter's lock.
            beside = Aside(teach) if self._is_large else None
            try:
                kl = self.update(rows, iteration, left, report.confidence, self._horizon == 1)
            finally:
                if beside:
                    beside.result()
            self._lesson = None if beside else teach
        # New moments move the policy, and the small steps near the end could not bring it back.
        if self._latest and left > FADE and not report.finished:
            self.policy.normaliser.update(np.concatenate(self._latest))
        self._held = {name: held for name, held in self._held.items() if name in awaited}
        return kl

    def finish(self) -> None:
        teach, self._lesson = self._lesson, None
        if teach:
            teach()

    def _values(self, experiences: list[Experience], horizon: int) -> tuple[Values, list[Array]]:
        """Return the critic's inputs at every step, and each episode's values [T + 1, 2]."""
        counts = [len(experience.observations) for experience in experiences]
        xp, normaliser = self._critic.xp, self._quick.normaliser
        seen = normaliser.xp.asarray(np.concatenate([e.observations for e in experiences]))
        columns = normaliser(seen), times(counts, horizon)
        inputs = xp.concatenate([xp.asarray(column) for column in columns], 1)
        steps = np.delete(np.arange(len(inputs)), np.cumsum(counts) - 1)
        return rows_at(inputs, steps), _cut(self._critic.values(inputs), counts)

    def table(self, credits: list[Credit], undiscounted: bool) -> tuple[Table, Values]:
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
                    self._critic.refit_trend(inputs, table.targets, table.main_weights)
        inputs, values = self._values(experiences, horizon)
        return tabulate(credits, experiences, values, objective), inputs

    def rows(self, credits: list[Credit], undiscounted: bool) -> tuple[Rows, list[Values]]:
        """Return the policy's columns, and the critic's inputs, targets and weights."""
        table, critic_inputs = self.table(credits, undiscounted)
        experiences = [self._held[credit.episode_id] for credit in credits]
        weights, critic = table.weights / table.weights.mean(), self._critic
        targets = np.zeros((len(weights), 2))
        if table.is_main.any():
            targets = critic.refit_trend(critic_inputs, table.targets, table.main_weights)
        rows = Rows(
            observations=np.concatenate([e.observations[:-1] for e in experiences]),
            draws=np.concatenate([e.draws for e in experiences]),
            log_probs=np.concatenate([e.log_probs for e in experiences]),
            advantages=table.standardised_advantages(centre=self._settings.baseline != "none"),
            weights=weights,
        )
        shares = np.outer(weights * table.is_main, critic.shares())
        shares *= minibatch_count(self._settings, len(shares)) / len(shares)  # a sum is then a mean
        lessons = (critic.xp.asarray(column.astype(np.float32)) for column in (targets, shares))
        return rows, [critic_inputs, *lessons]

    def _update_critic(self, columns: list[Values], iteration: int) -> None:
        with self.on_device():
            for part in minibatches(columns, self._settings, iteration):
                self._optimisers[2].step(self._critic.gradients(*part))

    def state(self) -> State:
        held = {name: asdict(experience) for name, experience in self._held.items()}
        return super().state() | {"horizon": self._horizon, "held": held}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._horizon = state["horizon"]
        self._held = {name: Experience(**held) for name, held in state["held"].items()}


def _cut(rows: Array, counts: list[int]) -> list[Array]:
    return np.split(rows, np.cumsum(counts)[:-1])
