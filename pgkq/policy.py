"""`pgkq.load_policy`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from pgkq.folder import Manifest
from pgkq_actors.policy import Policy, load_weights
from pgkq_learner.checkpoint import Checkpoint


class Act:
    """Takes one raw observation, and returns an action for `env.step`."""

    def __init__(self, policy: Policy, seed: int | None) -> None:
        self._policy, self._rng = policy, np.random.default_rng(seed)

    def __call__(self, observation: Any, explore: bool = False) -> Any:
        """Return the most likely action, or with `explore` a sampled one."""
        noise = self._policy.head.noise(self._rng, 1) if explore else None
        return self._policy.act(self._policy.layouts.observation.stack([observation]), noise)[1][0]


def load_policy(dir: str | os.PathLike[str], seed: int | None = None) -> Act:
    """Load a run's latest policy. This runs no code from the folder. `seed` is for exploring."""
    manifest = Manifest.load(Path(dir))
    policy = Policy(manifest.layouts, manifest.settings["hidden"])
    load_weights(policy, Checkpoint.load(Path(dir)).learner["policy"])
    return Act(policy, seed)
