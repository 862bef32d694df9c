"""What the loop asks of a learner, and what all learners share."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pgkq_actors.dual import Values, as_array
from pgkq_actors.networks import Network
from pgkq_actors.policy import Policy, Weights, load_weights, weights_of
from pgkq_actors.tape import Rollout
from pgkq_learner.sketch import score_sketch
from pgkq_protos.descent import Adam, Optimiser, Sgd
from pgkq_protos.episode import Array
from pgkq_protos.layout import Layouts
from pgkq_protos.selection import Candidate, Credit, Selection
from pgkq_protos.settings import LearnerSettings
from pgkq_protos.snapshot import State

SKETCH_WIDTH = 64
DIVERGED = "the policy's update diverged, and was not saved: lower learning_rate"


class Pace(NamedTuple):
    """How large batches are, if the user doesn't say."""

    steps: int
    first: int  # episodes, before their length is known
    fewest: int
    most: int

    def episodes(self, mean_length: float) -> int:
        return min(max(round(self.steps / mean_length), self.fewest), self.most)


class Learner(ABC):
    """Its methods are called inside `on_device`."""

    pace: Pace
    critic: nn.Module

    def __init__(self, layouts: Layouts, settings: LearnerSettings) -> None:
        self._settings, self._layout = settings, layouts.observation
        self.policy = Policy(layouts, settings, settings.seed).to(settings.device)
        self._optimisers: list[Optimiser] = []
        self._quick = self.policy.quickest()
        if settings.policy:
            stand_in = Network(self._layout, 0, SKETCH_WIDTH, 1, np.random.default_rng(0))
            self._stand_in = stand_in.to(settings.device)

    def on_device(self) -> AbstractContextManager[Any]:
        device = self._settings.device
        return nullcontext() if device == "cpu" else torch.device(device)

    @abstractmethod
    def observe(
        self, rollouts: list[Rollout], candidates: list[Candidate], acted: Weights | None = None
    ) -> list[Candidate]:
        """Take in a batch, and add to its candidates what the critic has to say.

        `acted` has the weights that made the batch, if they are not the policy's.
        """

    def replayed(self, iteration: int) -> list[Candidate]:
        """Return the episodes whose rewards `learn` needs, besides those of its credits."""
        return []

    @abstractmethod
    def learn(self, selection: Selection, iteration: int, awaited: set[str]) -> float | None:
        """Take one iteration's steps, and return KL(old policy, new policy) if there were any."""

    def finish(self) -> None:  # noqa: B027
        """Take the steps that `learn` left, since the next batch's policy does not wait on them."""

    @torch.no_grad()
    def sketched(
        self, rollouts: list[Rollout], candidates: list[Candidate], iteration: int
    ) -> list[Candidate]:
        encoded = [self._layout.encode(r.episode.observations)[:-1] for r in rollouts]
        policy, native = self._quick, self._quick.xp.asarray
        features, outputs = self._last_layer(native(np.concatenate(encoded)))
        draws = native(np.concatenate([rollout.draws for rollout in rollouts]))
        slopes = policy.head.scored(outputs, draws)[1][:, : policy.head.outputs]
        rng = np.random.default_rng([self._settings.seed, iteration, 2])
        sketch = score_sketch(as_array(slopes), as_array(features), SKETCH_WIDTH, rng)
        parts = np.split(sketch, np.cumsum(list(map(len, encoded)))[:-1])
        return [replace(c, score_sketch=part) for c, part in zip(candidates, parts, strict=True)]

    def _last_layer(self, rows: Values) -> tuple[Values, Values]:
        """Return its inputs and outputs. In a user's module, random features stand in for those."""
        network, normalised = self._quick.network, self._quick.normaliser(rows)
        if isinstance(network, Network):
            return network.layers(normalised)[1:]
        return self._stand_in.layers(normalised)[1], network(rows)

    def _with_known(self, credit: Credit, known: Array | None) -> Credit:
        """Add the free part of the reward to a main term's credit."""
        if known is None or credit.residual:
            return credit
        known = -known if self._settings.minimize else known
        if len(known) == len(credit.rewards):
            return replace(credit, rewards=credit.rewards + known)
        return replace(credit, bonus=credit.bonus + float(known[0]))

    def _policy_optimisers(self) -> list[Optimiser]:
        """Return one for the network, and one for the head."""
        kind, rate = self._settings.optimiser, self._settings.step_size
        parts = self.policy.network.parameters(), self.policy.head.parameters()
        if kind == "adam":
            return [Adam(part, rate, eps=1e-6) for part in parts]
        return [Sgd(part, rate, momentum=0.9 * (kind == "nesterov")) for part in parts]

    def _moments(self) -> list[dict[str, Tensor]]:
        return [
            {name: values[index] for name, values in optimiser.moments.items()}
            for optimiser in self._optimisers
            for index in range(len(optimiser.parameters))
        ]

    def state(self) -> State:
        return {
            "policy": weights_of(self.policy),
            "critic": weights_of(self.critic),
            "adam": dict(enumerate(self._moments())),
        }

    def restore(self, state: State) -> None:
        load_weights(self.policy, state["policy"])
        load_weights(self.critic, state["critic"])
        moments = self._moments()
        for index, entry in state["adam"].items():
            for name, value in entry.items():
                moments[int(index)][name].copy_(torch.as_tensor(value))
