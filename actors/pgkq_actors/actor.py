"""What runs in a Ray actor."""

import os

import ray
import torch
from threadpoolctl import threadpool_limits

from pgkq_actors import shipping
from pgkq_actors.local_ray import USER_HOME
from pgkq_actors.policy import Weights
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_actors.tape import Rollout
from pgkq_protos.settings import RolloutSettings


def settle_in() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    # A local Ray runs under a private home, but the environment should see the user's.
    if home := os.environ.pop(USER_HOME, None):
        os.environ["HOME"] = home


class ShardRunner:
    """Keeps nothing between calls, so that any runner can take any shard."""

    def __init__(self) -> None:
        settle_in()
        self._sampler: LocalSampler | None = None

    def prepare(self, settings: RolloutSettings, files: bytes | None) -> str:
        """Make the environment, and return this host's address."""
        if files is not None:
            settings = shipping.unpack(files, settings, ray.get_runtime_context().get_temp_dir())
        if settings.workdir.is_dir():
            os.chdir(settings.workdir)
        self._sampler = self._sampler or LocalSampler(settings)
        return ray.util.get_node_ip_address()

    def sample(self, weights: Weights, batch: Batch, shard: range) -> list[Rollout] | None:
        """Return None if Ray has restarted this actor since it was prepared."""
        return self._sampler.sample(weights, batch, [shard]) if self._sampler else None
