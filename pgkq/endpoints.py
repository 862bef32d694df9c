"""Finds the services that a command needs, or starts them on loopback."""

import secrets
from contextlib import ExitStack, closing
from pathlib import Path

from pgkq_evaluator.backends import RewardFunction, kind_of, make_backend
from pgkq_evaluator.job import Backend
from pgkq_evaluator.server import serving_rewards
from pgkq_protos.settings import ListenSettings, RewardSettings
from pgkq_protos.transport import Endpoint, headers_of
from pgkq_selector.ledger import LEDGER
from pgkq_selector.server import serving_selector


def reward_source(
    stack: ExitStack, settings: RewardSettings, function: RewardFunction | None, folder: Path
) -> Endpoint | Backend:
    """Return an outside reward server, or the back end for one of our own."""
    is_server = function is None and kind_of(settings.reward) == "grpc"
    if is_server and not settings.reward_delay:
        return Endpoint.parse(settings.reward, settings, headers_of(settings))
    return stack.enter_context(closing(make_backend(settings, function, folder)))


def local_reward_server(
    stack: ExitStack, backend: Backend, source: str, settings: RewardSettings, folder: Path
) -> Endpoint:
    token = secrets.token_hex(16)
    server = serving_rewards(backend, source, settings, folder, ListenSettings(), 0, token)
    return _own(stack.enter_context(server), token)


def local_selector(stack: ExitStack, folder: Path) -> Endpoint:
    token = secrets.token_hex(16)
    server = serving_selector(lambda run_id: folder / LEDGER, ListenSettings(), 0, token)
    return _own(stack.enter_context(server), token)


def _own(address: str, token: str) -> Endpoint:
    """A throw-away token keeps this machine's other users from spending the budget."""
    metadata = (("authorization", f"Bearer {token}"),)
    return Endpoint(target=address.removeprefix("grpc://"), metadata=metadata)
