"""An RLlib `Algorithm` around the one loop. RLlib owns the runners, the loop all the rest."""

import math
from abc import abstractmethod
from collections import Counter
from functools import partial
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    EPISODE_RETURN_MEAN,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from pgkq_actors.policy import Weights, load_weights, weights_of
from pgkq_actors.rollout import Batch
from pgkq_actors.tape import Rollout
from pgkq_learner.loop import Loop
from pgkq_protos.errors import PgkqError

TAG = "pgkq-sample"


class ModuleHolder(TorchLearner):
    """Holds the module for RLlib's `get_weights`. The loop makes the updates."""

    def configure_optimizers(self) -> None:
        """The loop has its own optimiser."""

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise PgkqError("pgkq learns from paid scores only, through Algorithm.train()")


class GroupSampler:
    """Spreads shards over an `EnvRunnerGroup`."""

    def __init__(self, group: Any) -> None:
        self._group, self.episodes_by_host = group, Counter[str]()
        self._begun: Batch | None = None
        self._shards: list[range] = []

    def begin(self, weights: Weights, batch: Batch) -> None:
        self._collect()  # what an earlier run on these runners left
        workers = self._group.healthy_worker_ids()[: batch.size]
        self._begun, self._shards = batch, batch.shards(len(workers) or 1)
        if count := len(workers):
            calls = [partial(_sample, weights, batch, self._shards[i::count]) for i in range(count)]
            self._group.foreach_env_runner_async(calls, TAG, remote_worker_ids=workers)

    def sample(self, weights: Weights, batch: Batch) -> list[Rollout]:
        if self._begun != batch:
            self.begin(weights, batch)
        done, shards, self._begun = self._collect(), self._shards, None
        # RLlib only logs a runner's failure. Any runner gives the same episodes, or the same error.
        missing = [shard for shard in shards if shard not in done]
        done |= _sample(weights, batch, missing, self._group.local_env_runner)
        return [rollout for shard in shards for rollout in done[shard]]

    def _collect(self) -> dict[range, list[Rollout]]:
        results = self._group.fetch_ready_async_reqs(tags=TAG, timeout_seconds=None)
        return {shard: rollouts for _, done in results for shard, rollouts in done.items()}


def _sample(
    weights: Weights, batch: Batch, shards: list[range], runner: Any
) -> dict[range, list[Rollout]]:
    return {shard: runner.sample(weights=weights, batch=batch, shard=shard) for shard in shards}


class LoopAlgorithm(Algorithm):
    """One `train()` is one iteration. The result has the progress line under "pgkq"."""

    @property
    @abstractmethod
    def loop(self) -> Loop: ...

    def training_step(self) -> None:
        if self.loop.is_finished:
            raise PgkqError("the run has finished: raise its budget or iterations to go on")
        before = self.loop.progress.env_steps if self.loop.progress else 0
        steps = self.loop.step().env_steps - before
        key = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
        self.metrics.log_value(key, steps, reduce="lifetime_sum")
        self.publish_weights()

    def step(self) -> dict[str, Any]:
        result: dict[str, Any] = super().step()
        if progress := self.loop.progress:
            returns = progress.predicted_return, progress.measured_return, math.nan
            mean = next(value for value in returns if value is not None)
            result[ENV_RUNNER_RESULTS][EPISODE_RETURN_MEAN] = mean
            result |= {"pgkq": progress.model_dump(), "done": self.loop.is_finished}
        return result

    def publish_weights(self) -> None:
        """Bring `get_module` and `get_weights` up to date."""
        load_weights(self.get_module().policy, weights_of(self.loop.learner.policy))
        self.learner_group.set_weights({"default_policy": self.get_module().get_state()})
