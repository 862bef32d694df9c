"""The bias and variance of each form of the policy gradient, on an MDP small enough to list."""

from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks.tables import table
from pgkq.annotator import Annotator
from pgkq_actors.tape import Rollout
from pgkq_learner.on_policy import OnPolicyLearner
from pgkq_protos.episode import Episode
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Credit, Report, Selection
from pgkq_protos.settings import Settings

# A corridor of four cells. Episodes start in cell 1 or 2, and end in cell 0 or after three steps.
STEPS, STARTS = 3, (1, 2)
REWARDS = np.array([[0, 0], [6, 1], [2, 4], [7, 5]], float)  # by cell, for going left and right
FORMS: dict[str, dict[str, Any]] = {
    "whole episode, none": {"returns": "episode", "baseline": "none"},
    "whole episode, batch mean": {"returns": "episode", "baseline": "mean"},
    "whole episode, group mean": {"returns": "episode", "baseline": "mean", "group_size": 2},
    "whole episode, value": {"returns": "episode", "baseline": "value"},
    "to go, none": {"baseline": "none"},
    "to go, batch mean": {"baseline": "mean"},
    "to go, group mean": {"baseline": "mean", "group_size": 2},
    "to go, own function": {"baseline": "benchmarks.baselines:guess"},
    "to go, value": {"baseline": "value"},
    "GAE, λ = 0.9": {"baseline": "gae", "gae_lambda": 0.9},
    "TD error": {"baseline": "td"},
}


def guess(cell: int) -> float:
    return 4.0 + 2 * cell


def all_episodes() -> list[Episode]:
    found = {}
    for start, plan in product(STARTS, product((0, 1), repeat=STEPS)):
        cells, actions = [start], []
        while len(actions) < STEPS and cells[-1]:
            actions.append(plan[len(actions)])
            cells.append(min(cells[-1] + 2 * actions[-1] - 1, 3))
        name = "".join(map(str, [start, *actions]))
        found[name] = Episode(name, start, np.array(cells), np.array(actions), not cells[-1])
    return list(found.values())


class Form:
    """pgkq's learner with a frozen policy, and a critic that has had a few updates."""

    def __init__(self, gamma: float = 1.0, **options: Any) -> None:
        settings = Settings(
            env="corridor", algo="vpg", hidden=8, gamma=gamma, discount_steps=True, **options
        )
        settings.learning_rate, self.group = 1e-30, settings.group_size
        layouts = Layouts.of(gym.spaces.Discrete(4), gym.spaces.Discrete(2))
        self._annotate, self.episodes = Annotator(settings, {}), all_episodes()
        self._learner = OnPolicyLearner(layouts, settings, self._annotate.baseline)
        self._rewards = [REWARDS[e.observations[:-1], e.actions] for e in self.episodes]
        policy = self._learner.policy
        policy.network.last.data *= 80
        for iteration in range(1, 4):
            self._observe()
            credits = self._credits(list(range(len(self.episodes))))
            report = Report(paid=0, failed=0, repeated=0, reused=0, finished=True)
            self._learner.learn(Selection(credits, report, b""), iteration, set())
            self._learner.finish()
        self._observe()

        log_probs = [
            policy.log_prob(
                policy.inputs(torch.eye(4)[e.observations[:-1]]), torch.tensor(e.actions)[:, None]
            ).double()
            for e in self.episodes
        ]
        chances = torch.stack([steps.sum().exp() / len(STARTS) for steps in log_probs])
        returns = [rewards @ gamma ** np.arange(len(rewards)) for rewards in self._rewards]

        def slope(value: torch.Tensor) -> np.ndarray:
            parts = torch.autograd.grad(value, list(policy.parameters()), retain_graph=True)
            return torch.cat([part.flatten() for part in parts]).double().numpy()

        self.exact = slope(chances @ torch.tensor(returns))
        self.chances = chances.detach().numpy() / float(chances.detach().sum())
        self._scores = [np.array(list(map(slope, steps))) for steps in log_probs]

    def _observe(self) -> None:
        rollouts = [Rollout(episode, episode.actions[:, None]) for episode in self.episodes]
        self._learner.observe(rollouts, list(map(self._annotate, self.episodes)))

    def _credits(self, batch: list[int]) -> list[Credit]:
        return [Credit(self.episodes[i].id, 1 / len(batch), self._rewards[i]) for i in batch]

    def gradient(self, batch: list[int]) -> np.ndarray:
        terms = self._learner.table(self._credits(batch), undiscounted=False)[0]
        return (terms.weights * terms.advantages) @ np.concatenate([self._scores[i] for i in batch])

    def _after(self, first: int) -> np.ndarray:
        """Return the chances of the next episode, which in a group has the same start."""
        starts = np.array([episode.seed for episode in self.episodes])
        chances = self.chances * ((starts == starts[first]) | (self.group == 1))
        return chances / chances.sum()

    def bias(self) -> float:
        """Of the mean over every batch of two, relative to the exact gradient."""
        mean = sum(
            self.chances[a] * chance * self.gradient([a, b])
            for a in range(len(self.episodes))
            for b, chance in enumerate(self._after(a))
        )
        return float(np.linalg.norm(mean - self.exact) / np.linalg.norm(self.exact))

    def variance(self, size: int, batches: int) -> float:
        """Relative to the exact gradient's square."""
        rng, count, gradients = np.random.default_rng(0), len(self.episodes), []
        for firsts in rng.choice(count, (batches, size // 2), p=self.chances):
            seconds = [rng.choice(count, p=self._after(first)) for first in firsts]
            gradients.append(self.gradient([*firsts, *seconds]))
        return float(np.var(gradients, axis=0).sum() / (self.exact @ self.exact))


def report() -> str:
    forms = {name: Form(**options) for name, options in FORMS.items()}
    rows = [[name, f"{f.bias():.1e}", f"{f.variance(8, 3000):.2f}"] for name, f in forms.items()]
    return table(["Return, baseline", "Bias", "Variance"], rows)
