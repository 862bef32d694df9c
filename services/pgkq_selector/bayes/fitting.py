"""Fits the features and the kernel to a bounded sample of what was paid for."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pgkq_protos.descent import Adam, descend
from pgkq_protos.episode import Array
from pgkq_protos.snapshot import State
from pgkq_selector.bayes.evidence import Kernel, Sample, fit_kernel, rbf
from pgkq_selector.bayes.features import Features, in_groups, summaries
from pgkq_selector.method import Trace

KERNEL_ROWS = 192  # observations that weigh the kernel's parts
NETWORK_ROWS = 64  # the fewest others that are worth training the deep part on
NETWORK_STEPS, NETWORK_BATCH = 300, 256
PAID_CENTRES, UNPAID_CENTRES = 256, 64
SAMPLE_EPISODES, SAMPLE_STEPS = 1024, 200_000

# What was paid for an episode: [T] rewards, or [1] score.
Observed = dict[str, Array]


@dataclass(frozen=True)
class Fit:
    """A prior under which the standardised observations are linear in the features."""

    features: Features
    kernel: Kernel
    belief: Array
    centres: Array  # scaled summaries, on which the RBF part is made of features
    offset: float
    scale: float

    @cached_property
    def _nystrom(self) -> tuple[Tensor, Tensor]:
        centres = torch.as_tensor(self.centres * self.kernel.rbf_rates)
        factor = torch.linalg.cholesky(rbf(centres, centres) + 1e-6 * torch.eye(len(centres)))
        return centres, factor

    def episode_rows(self, summary: Array) -> Tensor:
        """Return the whole-episode features, with Nystrom's for the RBF last."""
        (additive, scaled), (centres, factor) = self.features.episodes(summary), self._nystrom
        near = rbf(centres, scaled * torch.as_tensor(self.kernel.rbf_rates))
        return torch.cat([additive, torch.linalg.solve_triangular(factor, near, upper=False).T], 1)

    def nudged_values(self, summary: Array, nudges: Array, coefficients: Tensor) -> Tensor:
        """Return how the mean of `episode_rows @ coefficients` changes as each input is nudged.

        Each input has its own additive features and its own factor of the RBF, so one pass does.
        """
        (centres, factor), rates = self._nystrom, torch.as_tensor(self.kernel.rbf_rates)
        before, after = self.features.episodes(summary), self.features.episodes(summary + nudges)
        of_additive, of_rbf = coefficients[: -len(centres)], coefficients[-len(centres) :, None]
        weights = torch.linalg.solve_triangular(factor.T, of_rbf, upper=True)[:, 0]
        old, new = ((part[1][:, None] * rates - centres).square() / 2 for part in (before, after))
        logs = -old.sum(2, keepdim=True)
        changes = weights @ ((logs + old - new).exp() - logs.exp()).mean(0)
        shifts = (after[0] - before[0]).mean(0) * of_additive[-after[0].shape[1] :]
        return changes.index_add(0, self.features.summary_inputs(), shifts[:-1])

    def precisions(self, episode_rows: Tensor) -> Tensor:
        """Return the noise's share of what the features miss of each episode's last observation.

        Away from its centres, Nystrom's features leave out some of the RBF. That acts as noise.
        """
        missed = 1 - episode_rows[:, -len(self.centres) :].square().sum(1)
        return 1 / (1 + missed.clamp(min=0) * self.kernel.rbf_variance / self.kernel.noise)

    @property
    def prior_std(self) -> Tensor:
        of_rbf = np.full(len(self.centres), self.kernel.rbf_variance)
        return torch.as_tensor(np.append(self.kernel.variances, of_rbf)).sqrt()

    def state(self) -> State:
        plain = {name: getattr(self, name) for name in ("belief", "centres", "offset", "scale")}
        return {**plain, "features": self.features.state(), "kernel": asdict(self.kernel)}

    @classmethod
    def restore(cls, state: State) -> "Fit":
        features, kernel = Features.restore(state["features"]), Kernel(**state["kernel"])
        return cls(**{**state, "features": features, "kernel": kernel})


def pooled(rows: Tensor, counts: list[int]) -> Tensor:
    """Sum consecutive rows, `counts` at a time."""
    owners = torch.as_tensor(np.repeat(np.arange(len(counts)), counts))
    return rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, owners, rows)


def spans(trace: Trace, observed: Array) -> list[int]:
    """Return how many steps each observation covers: one, or all."""
    return [len(trace) // len(observed)] * len(observed)


def fit(
    observed: Observed,
    load: Callable[[str], Trace],
    batch: list[Trace],
    previous: Fit | None,
    rng: np.random.Generator,
) -> Fit:
    """The unpaid `batch` only sets the features' ranges, so that they reach where the policy is."""
    traces = _sample_episodes(list(observed), load, rng)
    values = np.concatenate([observed[trace.id] for trace in traces])
    offset, scale = float(values.mean()), float(values.std())
    scale = scale if scale > 1e-9 * abs(offset) else abs(offset) or 1.0
    targets = torch.as_tensor((values - offset) / scale)
    counts = [count for trace in traces for count in spans(trace, observed[trace.id])]
    owners = np.repeat(np.arange(len(traces)), [len(observed[trace.id]) for trace in traces])
    is_last = np.append(np.diff(owners) > 0, True)

    nearby = batch[:: max(1, sum(map(len, batch)) // 8192)]
    features = Features.fit(traces + nearby, rng)
    if previous is not None:
        features.network.load_state_dict(previous.features.network.state_dict())
    if len(counts) < sum(counts):
        features.step_gain = _gain_for_sums(features, traces[:32] + nearby[:32])

    # The deep part trains on other observations than those that decide how far to trust it.
    judging, training = _split(values, is_last, rng)
    if len(training) >= NETWORK_ROWS:
        _train_network(features, traces, np.array(counts), targets, training, rng)
    additive, scaled = features.episodes(summaries(traces))
    ends = np.flatnonzero(is_last[judging])
    sample = Sample(
        rows=_pooled_steps(features, traces, observed, owners, judging),
        ends=torch.as_tensor(ends),
        whole=additive[owners[judging][ends]].double(),
        summaries=scaled[owners[judging][ends]].double(),
        targets=targets[judging],
        episode_steps=sum(counts) / len(traces),
    )
    kernel, belief = fit_kernel(
        sample, features.columns(), previous.belief if previous else None, rng
    )
    # With centres at paid episodes alone, the posterior would be sure of all other episodes too.
    centres = torch.cat(
        [scaled[:PAID_CENTRES], features.episodes(summaries(batch[:UNPAID_CENTRES]))[1]]
    )
    return Fit(features, kernel, belief, centres.double().numpy(force=True), offset, scale)


def _sample_episodes(
    ids: list[str], load: Callable[[str], Trace], rng: np.random.Generator
) -> list[Trace]:
    """Take the newest few, and others at random, up to a bound."""
    traces, steps = [], 0
    for name in [*ids[-16:], *rng.permutation(ids[:-16])][:SAMPLE_EPISODES]:
        traces.append(load(str(name)))
        steps += len(traces[-1])
        if steps > SAMPLE_STEPS:
            break
    return traces


def _gain_for_sums(features: Features, traces: list[Trace]) -> float:
    """Scale step features so that their sums vary between episodes about as a score does."""
    sums = pooled(features.steps(traces), list(map(len, traces)))
    spread = float(sums.var(0, correction=0).mean().sqrt())
    return 1 / max(spread, 1.0)


def _split(values: Array, is_last: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample observations, with room kept for episodes' ends and for the rare large rewards."""
    order = rng.permutation(len(values))
    extremes = np.argsort(-np.abs(values - np.median(values)))[:4]
    first = np.concatenate([extremes, order[is_last[order]][: KERNEL_ROWS // 8], order])
    order = first[np.sort(np.unique(first, return_index=True)[1])]
    return np.sort(order[:KERNEL_ROWS]), order[KERNEL_ROWS:]


def _pooled_steps(
    features: Features, traces: list[Trace], observed: Observed, owners: Array, wanted: Array
) -> Tensor:
    """Return the step features of the wanted observations, making no others."""
    places = wanted - np.searchsorted(owners, owners[wanted])
    pieces = []
    for owner, place in zip(owners[wanted], places, strict=True):
        trace = traces[owner]
        span = len(trace) // len(observed[trace.id])
        start, end = place * span, (place + 1) * span
        pieces.append(Trace("", trace.states[start : end + 1], trace.actions[start:end], False))
    groups = [pieces[group] for group in in_groups(pieces)]
    return torch.cat([pooled(features.steps(g), list(map(len, g))) for g in groups]).double()


def _train_network(
    features: Features,
    traces: list[Trace],
    counts: Array,
    targets: Tensor,
    training: Array,
    rng: np.random.Generator,
) -> None:
    inputs, starts = features.deep_inputs(traces), np.cumsum(counts) - counts
    network = features.network.requires_grad_(True)
    size = max(4, round(NETWORK_BATCH / counts.mean()))
    optimiser = Adam(network.parameters(), 0, decay=0.1)
    for step, chosen in enumerate(rng.choice(training, (NETWORK_STEPS, size))):
        optimiser.rate = 1e-2 * (1 - step / NETWORK_STEPS)
        lengths = counts[chosen]
        within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        outputs = network(inputs[np.repeat(starts[chosen], lengths) + within])
        predicted = pooled(outputs, lengths.tolist())[:, 0] * features.step_gain
        descend((predicted - targets[chosen]).square().mean(), optimiser)
    network.requires_grad_(False)
