"""The back ends, chosen by the `reward` setting and never by a request."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pgkq_evaluator.job import Backend
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import RewardSettings

RewardFunction = Callable[[Episode], Any]
NAMED = ("env", "judge", "human", "simulated")
SCHEMES = {
    "cmd:": "cmd",
    "http://": "http",
    "https://": "http",
    "grpc://": "grpc",
    "grpcs://": "grpc",
}


def kind_of(reward: str) -> str:
    if reward in NAMED:
        return reward
    for scheme, kind in SCHEMES.items():
        if reward.startswith(scheme):
            return kind
    source, _, name = reward.rpartition(":")
    if source and name.isidentifier() and "://" not in reward:
        return "function"
    raise PgkqError(
        f"unknown reward {reward.partition('?')[0]!r}: expected {', '.join(NAMED)}, "
        "file.py:function, module:function, cmd:PROGRAM, or an http(s):// or grpc(s):// address"
    )


def make_backend(
    settings: RewardSettings, function: RewardFunction | None, folder: Path
) -> Backend:
    """Build and check a back end, at no cost. Each is imported only if it is used."""
    match "function" if function else kind_of(settings.reward):
        case "function":
            from pgkq_evaluator.backends.function import function_backend

            return function_backend(settings, function)
        case "env":
            from pgkq_evaluator.backends.function import env_backend

            return env_backend(settings)
        case "simulated":
            from pgkq_evaluator.backends.simulated import SimulatedRater

            return SimulatedRater(settings)
        case "cmd":
            from pgkq_evaluator.backends.command import Command

            return Command(settings, folder / "calls")
        case "http":
            from pgkq_evaluator.backends.remote import HttpBackend

            return HttpBackend(settings)
        case "grpc":
            from pgkq_evaluator.backends.remote import GrpcBackend

            return GrpcBackend(settings)
        case "judge":
            from pgkq_evaluator.backends.judge import Judge

            return Judge(settings)
        case _:
            from pgkq_evaluator.backends.human import RatingPage

            return RatingPage(settings)
