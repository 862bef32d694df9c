"""`kq-return` and `kq-reward`, after Hayakawa and Morimura (TMLR 2024)."""

from collections.abc import Callable

import numpy as np

from pgkq_protos.episode import Array, summed_to_end
from pgkq_protos.errors import PgkqError
from pgkq_protos.selection import Credit
from pgkq_protos.settings import SelectionSettings, needs_step_rewards
from pgkq_protos.snapshot import State
from pgkq_selector.deep_kernel import DeepKernelGP, return_coefficients, reward_coefficients
from pgkq_selector.method import Account, Batch, Purchase, Score, Trace, Weighing, draw_uniformly
from pgkq_selector.networks import load_arrays
from pgkq_selector.quadrature import convex_weights, quadrature

RECENT_EPISODES = 32  # that the mean is fitted on, besides those of the batch


def steps_of(trace: Trace) -> Array:
    return np.concatenate([trace.states[:-1], trace.actions], axis=1)


class KernelQuadrature:
    def __init__(
        self, settings: SelectionSettings, inputs: int, load: Callable[[str], Trace]
    ) -> None:
        self._settings, self._load = settings, load
        self._models_rewards = settings.method == "kq-reward"
        self.gp = DeepKernelGP(inputs, np.random.default_rng([settings.seed, 4]))
        # By iteration, what weighing a purchase needs once its scores fall due.
        self._open: dict[str, State] = {}

    def choose(self, batch: Batch, account: Account) -> list[Purchase]:
        count = min(account.limit, self._settings.batch_price or 0)
        if count == 0:
            return []
        gram = None
        if self._settings.select == "random":
            purchases = draw_uniformly(batch, count)
        else:
            weigh = reward_coefficients if self._models_rewards else return_coefficients
            coefficients = [weigh(len(trace), self._settings.discount) for trace in batch.traces]
            gram = self.gp.episodic_gram(list(map(steps_of, batch.traces)), coefficients)
            purchases = [Purchase(int(i), is_random=False) for i in quadrature(gram, count)[0]]
        chosen = [batch.candidates[purchase.index] for purchase in purchases]
        self._open[str(batch.iteration)] = {
            "gram": gram,
            "ids": [trace.id for trace in batch.traces],
            "values": {candidate.episode.id: candidate.values for candidate in chosen},
        }
        return purchases

    def weigh(self, batch: Batch, due: list[Score], scores: list[Score]) -> Weighing:
        rewards = [self._rewards(score) for score in due]
        opened = self._open.pop(str(batch.iteration - self._settings.lag), None)
        if not due or opened is None:
            return Weighing()
        weights = np.full(len(due), 1 / len(due))
        if opened["gram"] is not None:
            weights = convex_weights(
                opened["gram"], np.array([opened["ids"].index(s.id) for s in due])
            )
        paid = [Credit(s.id, w, r) for s, w, r in zip(due, weights, rewards, strict=True)]
        steps = [steps_of(self._load(score.id)) for score in due]
        if self._models_rewards:
            credits, gaps = self._split_off_model(batch, paid, steps)
            recent = scores[-RECENT_EPISODES - len(due) :]
            self.gp.fit_mean(
                np.concatenate([steps_of(self._load(score.id)) for score in recent]),
                np.concatenate([self._rewards(score) for score in recent]),
                batch.rng,
            )
        else:
            credits = paid
            gaps = [self._advantages(c.rewards, opened["values"].get(c.episode_id)) for c in paid]
        if self._settings.select == "quadrature":
            self.gp.fit_kernel(np.concatenate(steps), np.concatenate(gaps), batch.rng)
        estimate = sum(credit.weight * credit.rewards.sum() for credit in credits)
        return Weighing([credit for credit in credits if credit.weight > 0], estimate)

    def recall(self, traces: list[Trace], scores: list[Score]) -> list[Credit]:
        rewards = {score.id: self._rewards(score) for score in scores}
        if self._models_rewards and scores:
            rewards = {trace.id: self.gp.mean(steps_of(trace)) for trace in traces} | rewards
        return [Credit(trace.id, 1, rewards[trace.id]) for trace in traces if trace.id in rewards]

    def _split_off_model(
        self, batch: Batch, paid: list[Credit], steps: list[Array]
    ) -> tuple[list[Credit], list[Array]]:
        """Give the batch the model's rewards, and the paid episodes what the model missed."""
        if not self.gp.target_moments.any():
            return paid, [credit.rewards for credit in paid]
        gaps = [c.rewards - self.gp.mean(rows) for c, rows in zip(paid, steps, strict=True)]
        share = 1 / len(batch.traces)
        model = [Credit(t.id, share, self.gp.mean(steps_of(t))) for t in batch.traces]
        residual = [
            Credit(credit.episode_id, credit.weight, gap, residual=True)
            for credit, gap in zip(paid, gaps, strict=True)
        ]
        return model + residual, gaps

    def _advantages(self, rewards: Array, values: Array | None) -> Array:
        values = np.zeros(len(rewards) + 1) if values is None else values
        returns = summed_to_end(np.append(rewards, values[-1]), self._settings.discount)
        return (returns - values)[:-1]

    def _rewards(self, score: Score) -> Array:
        if score.rewards is not None:
            return score.rewards
        if len(self._load(score.id)) > 1:
            raise PgkqError(needs_step_rewards(self._settings.method))
        return np.array([score.total])

    def state(self) -> State:
        return {"gp": dict(self.gp.state_dict()), "open": self._open}

    def restore(self, state: State, scores: list[Score]) -> None:
        load_arrays(self.gp, state["gp"])
        self._open = state["open"]
