"""The policy as an RLlib `RLModule`, and the sampler as an RLlib `EnvRunner`."""

import os
from typing import Any

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils.checkpoints import Checkpointable

from pgkq_actors.local_ray import USER_HOME
from pgkq_actors.policy import Policy, Weights
from pgkq_actors.rollout import LocalSampler, Rollout, Shard
from pgkq_protos.layout import Layouts
from pgkq_protos.settings import RolloutSettings


class PolicyModule(TorchRLModule):
    """Takes a batch of raw observations, and gives actions that are ready for `env.step`."""

    def setup(self) -> None:
        layouts = Layouts.of(self.observation_space, self.action_space)
        self.policy = Policy(layouts, self.model_config["hidden"])

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        raw = self.policy.layouts.observation.stack(list(batch[Columns.OBS]))
        return {Columns.ACTIONS: torch.from_numpy(self.policy.act(raw, None)[1])}


class RunnerConfig(AlgorithmConfig):
    """All that a `Runner` needs when no `Algorithm` owns it."""

    def __init__(self, settings: RolloutSettings | None = None) -> None:
        super().__init__()
        self.settings = settings and RolloutSettings.taken_from(settings)

    def runner_settings(self) -> RolloutSettings | None:
        return self.settings


class Runner(EnvRunner, Checkpointable):
    """Keeps nothing between calls, so that any runner can take any shard."""

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        settings = config.runner_settings()
        if self.worker_index:
            torch.set_num_threads(1)
            # A local Ray runs under a private home, but the environment should see the user's.
            if home := os.environ.pop(USER_HOME, None):
                os.environ["HOME"] = home
        self._sampler = LocalSampler(settings)
        self.env = self._sampler.envs[0]
        self.module = PolicyModule(
            observation_space=self.env.observation_space,
            action_space=self.env.action_space,
            model_config={"hidden": settings.hidden},
        )
        self.module.policy = self._sampler.policy

    def sample(self, *, weights: Weights, shards: list[Shard]) -> list[Rollout]:
        rollouts = self._sampler.sample(weights, shards)
        self.num_env_steps_sampled_lifetime += sum(len(r.episode) for r in rollouts)
        return rollouts

    def get_spaces(self) -> dict[str, Any]:
        spaces = (self.env.observation_space, self.env.action_space)
        return dict.fromkeys([INPUT_ENV_SPACES, INPUT_ENV_SINGLE_SPACES, DEFAULT_MODULE_ID], spaces)

    def assert_healthy(self) -> None:
        assert self.env is not None

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Weights come with each call to `sample`."""

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {"config": self.config}

    def stop(self) -> None:
        self._sampler.close()
