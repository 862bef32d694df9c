"""pgkq as an RLlib algorithm: `PGKQConfig().environment(...).pgkq(...).build_algo()`."""

import threading
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from pgkq.config import gather
from pgkq.folder import MANIFEST, Manifest, copy_run
from pgkq.plans import Plan, plan_new, plan_resumed
from pgkq.wiring import running
from pgkq_actors.local_ray import ray_session
from pgkq_actors.runner import PolicyModule, Runner, model_config
from pgkq_learner.algorithm import GroupSampler, LoopAlgorithm, ModuleHolder
from pgkq_learner.loop import Loop
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import Settings

COPY, ORIGIN = "pgkq", "pgkq-origin.txt"  # in an RLlib checkpoint


def local_ray(cpus: int) -> AbstractContextManager[None]:
    """Run a Ray that listens on loopback only and contacts nothing outside, as for a Tune sweep."""
    return ray_session(None, cpus)


class PGKQConfig(AlgorithmConfig):
    """`environment`, `env_runners`, `rl_module` and `debugging(seed=)` work as usual."""

    def __init__(self, algo_class: type | None = None) -> None:
        self.pgkq_settings: dict[str, Any] = {}
        super().__init__(algo_class=algo_class or PGKQ)
        self.env_runner_cls = Runner
        self.delay_between_env_runner_restarts_s = 1.0
        self._dont_auto_sync_env_runner_states = True

    def pgkq(self, **settings: Any) -> Self:
        """Take the keywords of `pgkq.train`."""
        self.pgkq_settings = {"workdir": Path.cwd(), **self.pgkq_settings, **settings}
        return self

    def options(self) -> dict[str, Any]:
        if not isinstance(self.env, str):
            raise PgkqError(
                "name the environment as a Gymnasium id, module:Id-v0 or file.py:factory"
            )
        from_rllib = {
            "env": self.env,
            "env_kwargs": dict(self.env_config) or None,
            "seed": self.seed,
        }
        if spec := self._rl_module_spec:
            from_rllib |= {"policy": spec.module_class, "policy_kwargs": spec.model_config}
        return {**from_rllib, **self.pgkq_settings}

    def runner_settings(self) -> Settings:
        return Settings.parse(gather(self.options())[0])

    @property
    def rl_module_spec(self) -> RLModuleSpec:
        """A module that the user gave to `rl_module` runs inside ours."""
        return self.get_default_rl_module_spec()

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=PolicyModule)

    def get_default_learner_class(self) -> type:
        return ModuleHolder

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return model_config(self.runner_settings())


class PGKQ(LoopAlgorithm):
    """The run starts at the first `train()`, so that a restored algorithm starts no second one."""

    def __init__(self, config: Any = None, **kwargs: Any) -> None:
        self._loop: Loop | None = None
        self._plan: Plan | None = None
        self._run, self._ray = ExitStack(), ExitStack()
        # A script may end without `stop()`. By `atexit`, the services could no longer answer.
        for stack in self._ray, self._run:
            threading._register_atexit(stack.close)  # type: ignore[attr-defined]
        runners = config.get("num_env_runners", 0) if config else 0
        self._ray.enter_context(local_ray(max(runners, 1)))
        try:
            super().__init__(config, **kwargs)
        except BaseException:
            self._ray.close()
            raise

    @classmethod
    def get_default_config(cls) -> PGKQConfig:
        return PGKQConfig()

    @property
    def run_dir(self) -> Path:
        """The run folder, for `pgkq.load_policy` and `pgkq resume`."""
        return self._planned().folder

    def _planned(self) -> Plan:
        if self._plan is None:
            options = self.config.options()
            if self._trial_info:  # a trial's own folder is temporary, and so no place for a ledger
                parent = Path(options.get("workdir", ""), options.get("out") or "runs")
                options["out"] = parent / f"trial-{self.trial_id}"
            self._plan = plan_new(options)
        return self._plan

    def step(self) -> dict[str, Any]:
        return super().step() | {"run_dir": str(self.run_dir)}

    @property
    def loop(self) -> Loop:
        if self._loop is None:
            self._loop = self._run.enter_context(
                running(self._planned(), GroupSampler(self.env_runner_group))
            )
        return self._loop

    def save_to_path(self, path: Any = None, **kwargs: Any) -> str:
        saved: str = super().save_to_path(path, **kwargs)
        if self._loop is not None:
            copy_run(self.run_dir, Path(saved, COPY))
            Path(saved, ORIGIN).write_text(str(self.run_dir))
        return saved

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        """Go on in the original run folder if it is there, since it may have paid for more."""
        super().restore_from_path(path, *args, **kwargs)
        copy = Path(path, COPY)
        if not copy.exists():
            return
        self._run.close()
        folder = Path(Path(path, ORIGIN).read_text())
        if (
            not (folder / MANIFEST).exists()
            or Manifest.load(folder).run_id != Manifest.load(copy).run_id
        ):
            self._plan = None
            copy_run(copy, folder := self.run_dir)
        self._plan, self._loop = plan_resumed(folder, self.config.options()), None
        self.publish_weights()

    def cleanup(self) -> None:
        with self._ray, self._run:
            super().cleanup()
