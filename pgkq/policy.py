"""`pgkq.load_policy`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from pgkq.folder import Manifest
from pgkq.plans import saved_settings
from pgkq_actors.policy import Policy, load_weights
from pgkq_learner.checkpoint import Checkpoint
from pgkq_protos.masks import KEY, allowed
from pgkq_protos.settings import Settings


class Act:
    """Takes one raw observation, and returns an action for `env.step`."""

    def __init__(self, policy: Policy, seed: int | None) -> None:
        self.policy, self._quick, self._rng = policy, policy.quickest(), np.random.default_rng(seed)

    def __call__(self, observation: Any, explore: bool = False, mask: Any = None) -> Any:
        """Return the most likely action that `mask` allows, or with `explore` a sampled one."""
        layouts, head = self.policy.layouts, self._quick.head
        rows = layouts.observation.encode(layouts.observation.stack([observation]))
        noise = head.variates(self._rng.uniform(1e-12, 1, (1, head.entries))) if explore else None
        mask = observation[KEY] if mask is None and layouts.mask == "observation" else mask
        masks = None if mask is None else allowed(layouts, [mask])
        return self._quick.act(rows, noise, masks)[1][0]


def load_policy(
    dir: str | os.PathLike[str], seed: int | None = None, policy: str | None = None
) -> Act:
    """Load a run's latest policy. `seed` is for exploring.

    This runs no code, except that a run with an RLModule of the user's own imports it: from where
    the run was started, or from `policy`.
    """
    folder = Path(dir)
    moved = {"policy": policy, "workdir": Path.cwd()} if policy else {}
    loaded = Policy(Manifest.load(folder).layouts, Settings.parse(saved_settings(folder) | moved))
    load_weights(loaded, Checkpoint.load(folder).learner["policy"])
    return Act(loaded, seed)
