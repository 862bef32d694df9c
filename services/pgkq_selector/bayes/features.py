"""The features of steps, and of whole episodes, in which the reward is taken to be linear."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from pgkq_protos.episode import Array
from pgkq_protos.snapshot import State
from pgkq_selector.bayes.basis import LINEAR, SQUARE, Basis
from pgkq_selector.method import Trace
from pgkq_selector.networks import load_arrays, perceptron

# A column's role. The first six belong to steps, and the others to whole episodes.
STATE, NEXT_STATE, ACTION, EFFORT, DEEP, ALIVE, LAST, AVERAGE, LENGTH, OFFSET = range(10)
DEEP_WIDTH = 48
SAMPLE_STEPS = 4096
GROUP_STEPS = 2048  # features are made for about this many steps at a time, to stay in cache


@dataclass(frozen=True)
class Columns:
    """What each feature is about. The prior shares strength along each of these."""

    role: Array
    shape: Array
    input: Array  # states, then actions, then one number for all else
    inputs: int
    own: int = 0  # the last inputs, and the last of a summary, are the user's features


def summaries(traces: list[Trace]) -> Array:
    return np.array([trace.summary for trace in traces], np.float32)


def summary_parts(states: int, actions: int) -> list[int]:
    """Return where the averages, the ending and the user's features begin in a summary."""
    return [states, 2 * states + actions, 2 * states + actions + 2]


def in_groups(traces: list[Trace]) -> Iterator[slice]:
    start, steps = 0, 0
    for end, trace in enumerate(traces, 1):
        steps += len(trace)
        if steps >= GROUP_STEPS or end == len(traces):
            yield slice(start, end)
            start, steps = end, 0


class Features:
    def __init__(self, state: Basis, action: Basis, *summary: Basis) -> None:
        self._state, self._action, self._summary = state, action, summary
        self._inputs = 2 * len(state.centre) + len(action.centre)
        sizes = [self._inputs, DEEP_WIDTH, DEEP_WIDTH, 1]
        self.network = perceptron(sizes, np.random.default_rng(0)).requires_grad_(False)
        self.step_gain = 1.0

    @classmethod
    def fit(cls, traces: list[Trace], rng: np.random.Generator) -> "Features":
        """Scale the features to the ground that these episodes cover."""

        def sample(parts: list[Array]) -> Array:
            rows = np.concatenate(parts)
            extremes = np.concatenate([rows.argmin(axis=0), rows.argmax(axis=0)])
            return np.asarray(rows[np.append(rng.integers(len(rows), size=SAMPLE_STEPS), extremes)])

        starts = summary_parts(traces[0].states.shape[1], traces[0].actions.shape[1])
        return cls(
            Basis.fit(sample([trace.states for trace in traces])),
            Basis.fit(sample([trace.actions for trace in traces])),
            *(Basis.fit(part) for part in np.split(summaries(traces), starts, 1) if part.size),
        )

    def steps(self, traces: list[Trace]) -> Tensor:
        """Return [steps, columns] for the episodes' steps, one episode after another."""
        states, actions, before = _joined(traces)
        of_states, of_actions = self._state(states), self._action(actions)
        squares = of_actions[:, self._action.columns()[1] == SQUARE]
        effort = squares.sum(1, keepdim=True) * max(squares.shape[1], 1) ** -0.5
        hidden = self.network[:-1](self._deep_inputs(states, actions, before))
        deep = [self.network[-1](hidden), hidden * DEEP_WIDTH**-0.5]
        parts = [of_states[before], of_states[before + 1], of_actions, effort, *deep]
        return torch.cat([*parts, torch.ones(len(actions), 1)], 1).mul_(self.step_gain)

    def deep_inputs(self, traces: list[Trace]) -> Tensor:
        return self._deep_inputs(*_joined(traces))

    def _deep_inputs(self, states: Tensor, actions: Tensor, before: Tensor) -> Tensor:
        scaled = self._state.scaled(states)
        after = scaled[before + 1]
        return 2 * torch.cat([after, after - scaled[before], self._action.scaled(actions)], 1)

    def episodes(self, summary: Array) -> tuple[Tensor, Tensor]:
        """Return the additive features of whole episodes, and their scaled summaries."""
        ends = np.cumsum([len(basis.centre) for basis in self._summary])
        parts = map(torch.as_tensor, np.split(summary, ends[:-1], axis=1))
        pairs = list(zip(self._summary, parts, strict=True))
        additive = torch.cat(
            [*(basis(part) for basis, part in pairs), torch.ones(len(summary), 1)], 1
        )
        return additive, torch.cat([basis.scaled(part) for basis, part in pairs], 1)

    def summary_inputs(self) -> Tensor:
        """Return the input of each additive feature of `episodes`, but for the constant last."""
        starts = np.cumsum([0, *(len(basis.centre) for basis in self._summary)])
        pairs = zip(self._summary, starts, strict=False)
        return torch.as_tensor(np.concatenate([basis.columns()[0] + at for basis, at in pairs]))

    def columns(self) -> Columns:
        """Describe the columns of `steps`, and then those of `episodes`."""
        states = len(self._state.centre)
        other = states + len(self._action.centre)
        last, average, ending, *own = self._summary
        count = sum(len(basis.centre) for basis in own)
        blocks = [
            _block(STATE, *self._state.columns()),
            _block(NEXT_STATE, *self._state.columns()),
            _block(ACTION, self._action.columns()[0] + states, self._action.columns()[1]),
            _block(EFFORT, other, [LINEAR]),
            _block(DEEP, other, [LINEAR] + [SQUARE] * DEEP_WIDTH),
            _block(ALIVE, other, [LINEAR]),
            _block(LAST, *last.columns()),
            _block(AVERAGE, *average.columns()),
            _block(LENGTH, other, ending.columns()[1]),
            *(_block(LAST, basis.columns()[0] + other + 1, basis.columns()[1]) for basis in own),
            _block(OFFSET, other, [LINEAR]),
        ]
        role, shape, inputs = np.concatenate(blocks, axis=1)
        return Columns(role, shape, inputs, other + 1 + count, count)

    def state(self) -> State:
        return {
            "bases": [asdict(basis) for basis in (self._state, self._action, *self._summary)],
            "network": dict(self.network.state_dict()),
            "step_gain": self.step_gain,
        }

    @classmethod
    def restore(cls, state: State) -> "Features":
        features = cls(*(Basis(**basis) for basis in state["bases"]))
        load_arrays(features.network, state["network"])
        features.step_gain = state["step_gain"]
        return features


def _block(role: int, inputs: Array | int, shapes: Array | list[int]) -> Array:
    return np.array(np.broadcast_arrays(role, shapes, inputs), np.int64)


def _joined(traces: list[Trace]) -> tuple[Tensor, Tensor, Tensor]:
    """Return all states, all actions, and for each action the row of the state before it."""
    states = torch.as_tensor(np.concatenate([trace.states for trace in traces]))
    actions = torch.as_tensor(np.concatenate([trace.actions for trace in traces]))
    episode = np.repeat(np.arange(len(traces)), list(map(len, traces)))
    return states, actions, torch.as_tensor(np.arange(len(actions)) + episode)
