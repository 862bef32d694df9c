"""The usual alternative: an ensemble of reward networks, fitted on episodes drawn at random.

It runs in place of `bayes`, so it has the same learner, batches and pacing of the budget.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from pgkq_protos.selection import Credit
from pgkq_protos.settings import SelectionSettings
from pgkq_selector.bayes.buying import allowance
from pgkq_selector.method import Account, Batch, Purchase, Score, Trace, Weighing, draw_uniformly
from pgkq_selector.session import Session

MEMBERS, WIDTH, STEPS, ROWS = 3, 64, 100, 512


def inputs_of(trace: Trace) -> torch.Tensor:
    return torch.from_numpy(np.hstack([trace.states[:-1], trace.actions, trace.states[1:]]))


class RewardNetwork:
    def __init__(
        self, settings: SelectionSettings, load: Callable[[str], Trace], decay: float
    ) -> None:
        self._settings, self._load, self._decay = settings, load, decay
        self._layers: list[torch.Tensor] = []

    def choose(self, batch: Batch, account: Account) -> list[Purchase]:
        return draw_uniformly(batch, allowance(self._settings, batch.iteration, account))

    def weigh(self, batch: Batch, due: list[Score], scores: list[Score]) -> Weighing:
        if len(scores) < (2 if scores[0].rewards is None else 1):
            return Weighing()
        if due:
            self._fit(scores, batch)
        with torch.no_grad():
            rewards = [
                self._forward(inputs_of(trace)).mean(0).double().numpy() for trace in batch.traces
            ]
        share = 1 / len(rewards)
        credits = [
            Credit(trace.id, share, self._offset + self._scale * reward)
            for trace, reward in zip(batch.traces, rewards, strict=True)
        ]
        return Weighing(credits)

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = ((inputs - self._mean) / self._std).expand(MEMBERS, -1, -1)
        for weight, bias in zip(self._layers[:-2:2], self._layers[1:-2:2], strict=True):
            hidden = torch.baddbmm(bias, hidden, weight).relu()
        return torch.baddbmm(self._layers[-1], hidden, self._layers[-2])[..., 0]

    def _fit(self, scores: list[Score], batch: Batch) -> None:
        episodes = [inputs_of(self._load(score.id)) for score in scores]
        steps = torch.cat(episodes)
        seen = torch.cat([steps, *map(inputs_of, batch.traces)])
        self._mean, self._std = seen.mean(0), seen.std(0).clamp(min=1e-3)
        self._layers = self._layers or self._new_layers(steps.shape[1], batch.rng)
        optimiser = torch.optim.AdamW(self._layers, 3e-3, weight_decay=self._decay, fused=True)
        lengths, totals = np.array(list(map(len, episodes))), np.array([s.total for s in scores])
        self._offset = totals.sum() / lengths.sum()
        if scores[0].rewards is None:
            gaps, rows = totals - self._offset * lengths, episodes
            self._scale = gaps.std() / lengths.mean() or 1
            size = max(4, round(2 * ROWS / lengths.mean()))
        else:
            gaps = np.concatenate([score.rewards for score in scores]) - self._offset
            self._scale, size = gaps.std() or 1, ROWS // 2
        targets = torch.from_numpy(gaps / self._scale).float()
        for step, chosen in enumerate(batch.rng.integers(len(gaps), size=(STEPS, size))):
            optimiser.param_groups[0]["lr"] = 3e-3 * (1 - step / STEPS)
            if scores[0].rewards is None:
                outputs = self._forward(torch.cat([rows[index] for index in chosen]))
                owners = torch.from_numpy(np.repeat(np.arange(size), lengths[chosen]))
                sums = torch.zeros(MEMBERS, size).index_add(1, owners, outputs)
                errors = (sums - targets[chosen]) / lengths.mean()
            else:
                errors = self._forward(steps[chosen]) - targets[chosen]
            optimiser.zero_grad()
            errors.square().mean().backward()
            optimiser.step()

    def _new_layers(self, inputs: int, rng: np.random.Generator) -> list[torch.Tensor]:
        layers = []
        for rows, columns, gain in (inputs, WIDTH, 1), (WIDTH, WIDTH, 1), (WIDTH, 1, 0.1):
            weight = rng.normal(0, gain * rows**-0.5, (MEMBERS, rows, columns))
            layers += [torch.tensor(weight).float(), torch.zeros(MEMBERS, 1, columns)]
        return [layer.requires_grad_() for layer in layers]

    def state(self) -> dict:
        return {}


@contextmanager
def in_place_of_bayes(decay: float = 1.0) -> Iterator[None]:
    with patch.object(Session, "new_method", lambda s: RewardNetwork(s._settings, s.load, decay)):
        yield
