"""`pgkq serve` and `pgkq selector`: each service on its own."""

import threading
from contextlib import AbstractContextManager, closing, suppress
from typing import Any

from pgkq.config import gather
from pgkq.signals import sigterm_as_interrupt
from pgkq_evaluator.backends import RewardFunction, make_backend
from pgkq_evaluator.identity import as_source, reward_identity
from pgkq_evaluator.server import serving_rewards
from pgkq_protos.settings import RewardServerSettings, ServiceSettings
from pgkq_protos.transport import check_exposure, token_of


def serve(reward: RewardFunction | str | None = None, **options: Any) -> None:
    """Serve a reward until Ctrl-C or SIGTERM. The keywords are the flags of `pgkq serve`."""
    values, functions = gather({"reward": reward, **options})
    settings = RewardServerSettings.parse(values)
    serve_reward(settings, functions.get("reward"), token_of(settings))


def serve_reward(
    settings: RewardServerSettings, function: RewardFunction | None, token: str
) -> None:
    check_exposure(settings, token)
    source = as_source(reward_identity(settings, function))
    folder = settings.state
    with sigterm_as_interrupt(), closing(make_backend(settings, function, folder)) as backend:
        server = serving_rewards(backend, source, settings, folder, settings, settings.port, token)
        _run("Simulated rater" if settings.reward == "simulated" else "Reward server", server)


def serve_selector(**options: Any) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    from pgkq_selector.server import serving_selector

    settings = ServiceSettings.parse(gather(options)[0])
    torch.set_num_threads(1)
    with sigterm_as_interrupt(), threadpool_limits(1):
        ledgers = settings.state / "ledgers"
        server = serving_selector(
            lambda run_id: ledgers / f"{run_id}.sqlite", settings, settings.port, token_of(settings)
        )
        _run("Selector", server)


def _run(name: str, server: AbstractContextManager[str]) -> None:
    with server as address, suppress(KeyboardInterrupt):
        print(f"{name} listening at {address}", flush=True)
        while True:
            threading.Event().wait(0.5)
