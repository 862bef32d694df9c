"""Starts the parts of a run, connects them to the loop, and stops them again."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from pgkq.folder import Manifest, check_unused, claimed, inherit
from pgkq.plans import Plan
from pgkq_actors.rollout import LocalSampler, Sampler
from pgkq_evaluator.backends import RewardFunction, kind_of, make_backend
from pgkq_evaluator.identity import as_source, reward_identity
from pgkq_evaluator.job import Backend
from pgkq_evaluator.server import serving_rewards
from pgkq_learner.checkpoint import CHECKPOINT
from pgkq_learner.learner import Learner
from pgkq_learner.loop import Loop
from pgkq_protos.codec import content_digest, to_json
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.settings import ListenSettings, RewardSettings, SelectionSettings, Settings
from pgkq_protos.transport import Endpoint, headers_of, is_loopback
from pgkq_protos.user_code import load_function
from pgkq_protos.v1 import selector_pb2
from pgkq_selector.client import SelectorClient
from pgkq_selector.ledger import LEDGER, Ledger
from pgkq_selector.server import serving_selector


@contextmanager
def running(
    plan: Plan, sampler: Sampler | None = None, on_waiting: Callable[[int], None] | None = None
) -> Iterator[Loop]:
    """Yield the run's loop. Whatever can be checked is checked before a new folder is made."""
    settings, folder = plan.settings, plan.folder
    with ExitStack() as stack:
        stack.enter_context(_single_threaded())
        if not plan.is_new:
            stack.enter_context(claimed(folder))
        local = stack.enter_context(closing(LocalSampler(settings)))
        manifest = Manifest.of(
            settings, reward_identity(settings, plan.function), local.policy.layouts
        )
        must_inherit = settings.ledger is not None and not (folder / CHECKPOINT).exists()
        changed = _compare(plan, manifest, must_inherit)
        key_of = _key_function(settings)
        selector = settings.selector and Endpoint.parse(settings.selector, settings, {})
        reward = reward_source(stack, settings, plan.function, folder)
        if selector and not isinstance(reward, Endpoint) and not is_loopback(selector.host):
            raise PgkqError("a selector on another host needs a grpc:// reward: see pgkq serve")
        sampler = sampler or (_ray_sampler(stack, settings) if settings.actors else local)

        if plan.is_new:
            stack.enter_context(claimed(folder))
            check_unused(folder)
        manifest.save(folder)
        if must_inherit and settings.ledger:
            inherit(settings.workdir / settings.ledger, folder, keep_sources=not settings.mix)
        if not isinstance(reward, Endpoint):
            reward = local_reward_server(
                stack, reward, as_source(manifest.identity), settings, folder
            )
        run = selector_pb2.OpenRequest.Run(
            run_id=manifest.run_id,
            settings_json=_for_selector(settings),
            layouts_json=manifest.layouts.model_dump_json(),
            reward_endpoint_json=reward.model_dump_json(),
            mirror=bool(selector),
            mix=settings.mix or changed,
        )
        mirror = stack.enter_context(closing(Ledger(folder / LEDGER))) if selector else None
        client = SelectorClient(
            selector or _local_selector(stack, folder), run, mirror, settings.patience
        )
        stack.callback(client.close)
        client.on_waiting = on_waiting or client.on_waiting
        learner = Learner(manifest.layouts, settings)
        yield Loop(manifest.run_id, folder, settings, learner, sampler, client, key_of)


def _compare(plan: Plan, manifest: Manifest, must_inherit: bool) -> bool:
    """Check the run against its own past and any that it inherits. Return whether it changed."""
    settings = plan.settings
    if must_inherit and settings.ledger:
        source = settings.workdir / settings.ledger
        manifest.check_comparable(Manifest.load(source), source, settings.mix)
    if plan.is_new:
        return False
    earlier = Manifest.load(plan.folder)
    manifest.check_comparable(earlier, plan.folder, settings.mix)
    manifest.run_id = earlier.run_id
    return manifest.identity != earlier.identity


def reward_source(
    stack: ExitStack, settings: RewardSettings, function: RewardFunction | None, folder: Path
) -> Endpoint | Backend:
    """Return an outside reward server, or the back end for one of our own."""
    is_server = function is None and kind_of(settings.reward) == "grpc"
    if is_server and not (settings.one_score or settings.reward_delay):
        return Endpoint.parse(settings.reward, settings, headers_of(settings))
    return stack.enter_context(closing(make_backend(settings, function, folder)))


def local_reward_server(
    stack: ExitStack, backend: Backend, source: str, settings: RewardSettings, folder: Path
) -> Endpoint:
    token = secrets.token_hex(16)
    server = serving_rewards(backend, source, settings, folder, ListenSettings(), 0, token)
    return _own(stack.enter_context(server), token)


def _local_selector(stack: ExitStack, folder: Path) -> Endpoint:
    token = secrets.token_hex(16)
    server = serving_selector(lambda run_id: folder / LEDGER, ListenSettings(), 0, token)
    return _own(stack.enter_context(server), token)


def _own(address: str, token: str) -> Endpoint:
    """A throw-away token keeps this machine's other users from spending the budget."""
    metadata = (("authorization", f"Bearer {token}"),)
    return Endpoint(target=address.removeprefix("grpc://"), metadata=metadata)


def _for_selector(settings: Settings) -> str:
    selection = SelectionSettings.taken_from(settings)
    return selection.model_copy(update={"workers": settings.slots}).model_dump_json()


def _ray_sampler(stack: ExitStack, settings: Settings) -> Sampler:
    from pgkq_actors.local_ray import ray_session
    from pgkq_actors.pool import RaySampler

    stack.enter_context(ray_session(settings.ray, settings.actors))
    sampler = RaySampler(settings, settings.actors, settings.patience)
    return stack.enter_context(closing(sampler))


def _key_function(settings: Settings) -> Callable[[Episode], str]:
    """Return what names an episode for the reuse of scores. The empty name never matches."""
    name = settings.key
    if not settings.deterministic:
        return lambda episode: ""
    if not name:
        return content_digest
    own = load_function(name, settings.workdir) if ":" in name else None

    def key_of(episode: Episode) -> str:
        try:
            values = [own(episode)] if own else episode.info[name]
        except Exception as error:
            raise PgkqError(f"key {name}: {describe(error)}") from error
        last = next((value for value in reversed(values) if value is not None), None)
        return (
            content_digest(episode)
            if last is None
            else f"{name.rpartition(':')[2]}={to_json(last)}"
        )

    return key_of


@contextmanager
def _single_threaded() -> Iterator[None]:
    """The networks are small, the cores are the actors', and results then repeat exactly."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)
