"""The policy as an RLlib `RLModule`, and the sampler as an RLlib `EnvRunner`."""

from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils.checkpoints import Checkpointable

from pgkq_actors.actor import settle_in
from pgkq_actors.policy import Policy, Weights
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_actors.tape import Rollout
from pgkq_protos.layout import Layouts
from pgkq_protos.masks import KEY, allowed
from pgkq_protos.settings import RolloutSettings


class PolicyModule(TorchRLModule):
    """Takes a batch of raw observations, and gives actions that are ready for `env.step`."""

    def setup(self) -> None:
        layouts = Layouts.of(self.observation_space, self.action_space)
        self.policy = Policy(layouts, RolloutSettings(**self.model_config["pgkq"]))

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        layouts, seen = self.policy.layouts, list(batch[Columns.OBS])
        masks = [each[KEY] for each in seen if isinstance(each, dict) and KEY in each]
        rows = layouts.observation.encode(layouts.observation.stack(seen))
        choices = allowed(layouts, masks) if masks else None
        actions = self.policy.quickest().act(rows, None, choices)[1]
        return {Columns.ACTIONS: torch.from_numpy(actions)}


def model_config(settings: RolloutSettings) -> dict[str, Any]:
    return {"pgkq": RolloutSettings.taken_from(settings).model_dump(mode="json")}


class Runner(EnvRunner, Checkpointable):
    """Keeps nothing between calls, so that any runner can take any shard."""

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        settings = config.runner_settings()
        if self.worker_index:
            settle_in()
        self._sampler = LocalSampler(settings)
        self.env = self._sampler.envs[0]
        self.module = PolicyModule(
            observation_space=self.env.observation_space,
            action_space=self.env.action_space,
            model_config=model_config(settings),
        )
        self.module.policy = self._sampler.policy

    def sample(self, *, weights: Weights, batch: Batch, shard: range) -> list[Rollout]:
        rollouts = self._sampler.sample(weights, batch, [shard])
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
