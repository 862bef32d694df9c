"""Starts the parts of a run, connects them to the loop, and stops them again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from threadpoolctl import threadpool_limits

from pgkq.annotator import Annotator
from pgkq.board import Board
from pgkq.endpoints import local_reward_server, local_selector, reward_source
from pgkq.folder import Manifest, check_unused, claimed, inherit
from pgkq.plans import Plan
from pgkq_actors.rollout import LocalSampler, Sampler
from pgkq_evaluator.identity import as_source, reward_identity
from pgkq_evaluator.job import Backend
from pgkq_learner.checkpoint import CHECKPOINT
from pgkq_learner.learner import Learner
from pgkq_learner.loop import Loop
from pgkq_learner.on_policy import OnPolicyLearner
from pgkq_learner.sac import SacLearner
from pgkq_protos.errors import PgkqError
from pgkq_protos.layout import Layouts
from pgkq_protos.settings import SelectionSettings, Settings
from pgkq_protos.transport import Endpoint, is_loopback
from pgkq_protos.v1 import selector_pb2
from pgkq_selector.client import SelectorClient
from pgkq_selector.ledger import LEDGER, Ledger
from pgkq_selector.networks import device_context

LOCAL_ACTORS = 2


@contextmanager
def running(
    plan: Plan, sampler: Sampler | None = None, on_waiting: Callable[[int], None] | None = None
) -> Iterator[Loop]:
    """Yield the run's loop. Whatever can be checked is checked before a new folder is made."""
    settings, folder, function = plan.settings, plan.folder, plan.functions.get("reward")
    with ExitStack() as stack:
        stack.enter_context(single_threaded())
        if not plan.is_new:
            stack.enter_context(claimed(folder))
        local = stack.enter_context(closing(LocalSampler(settings)))
        manifest = Manifest.of(settings, reward_identity(settings, function), local.policy.layouts)
        must_inherit = settings.ledger is not None and not (folder / CHECKPOINT).exists()
        changed = _compare(plan, manifest, must_inherit)
        annotator = Annotator(settings, plan.functions)
        if not plan.is_new:
            annotator.check_unchanged(folder)
        learner = _learner(manifest.layouts, settings, annotator)
        selector = Endpoint.parse(settings.selector, settings, {}) if settings.selector else None
        reward = reward_source(stack, settings, function, folder)
        if selector and not isinstance(reward, Endpoint) and not is_loopback(selector.host):
            raise PgkqError("a selector on another host needs a grpc:// reward: see pgkq serve")
        mirror = None
        if settings.mirror:
            from pgkq.mirror import Mirror

            mirror = Mirror(settings, folder, manifest.run_id)
        sampler = sampler or (local if settings.actors == 0 else _ray_sampler(stack, settings))

        if plan.is_new:
            stack.enter_context(claimed(folder))
            check_unused(folder)
        manifest.save(folder)
        if must_inherit and settings.ledger:
            inherit(settings.workdir / settings.ledger, folder, not settings.mix, annotator)
        if mirror:
            stack.enter_context(mirror.following())
        client = _client(stack, plan, manifest, reward, selector, settings.mix or changed)
        client.listeners += [on_waiting] if on_waiting else []
        client.listeners += [lambda _: mirror.copy_ledger()] if mirror else []
        loop = Loop(manifest.run_id, folder, settings, learner, sampler, client, annotator)
        loop.listeners.append(stack.enter_context(closing(Board(folder))).add)
        yield loop


def _learner(layouts: Layouts, settings: Settings, annotator: Annotator) -> Learner:
    device_context(settings.device)
    if settings.algo == "sac":
        return SacLearner(layouts, settings)
    return OnPolicyLearner(layouts, settings, annotator.baseline)


def _client(
    stack: ExitStack,
    plan: Plan,
    manifest: Manifest,
    reward: Endpoint | Backend,
    selector: Endpoint | None,
    mix: bool,
) -> SelectorClient:
    """Start the services that the user has not, and return the learner's end of them."""
    settings, folder = plan.settings, plan.folder
    if not isinstance(reward, Endpoint):
        reward = local_reward_server(stack, reward, as_source(manifest.identity), settings, folder)
    selection = SelectionSettings.taken_from(settings)
    run = selector_pb2.OpenRequest.Run(
        run_id=manifest.run_id,
        settings_json=selection.model_copy(update={"workers": settings.slots}).model_dump_json(),
        layouts_json=manifest.layouts.model_dump_json(),
        reward_endpoint_json=reward.model_dump_json(),
        mirror=bool(selector),
        mix=mix,
    )
    copy = stack.enter_context(closing(Ledger(folder / LEDGER))) if selector else None
    client = SelectorClient(selector or local_selector(stack, folder), run, copy, settings.patience)
    return stack.enter_context(closing(client))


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


def _ray_sampler(stack: ExitStack, settings: Settings) -> Sampler:
    import ray

    from pgkq_actors.local_ray import ray_session
    from pgkq_actors.pool import RaySampler

    is_own = not (settings.ray or ray.is_initialized())
    stack.enter_context(ray_session(settings.ray, settings.actors or LOCAL_ACTORS))
    actors = settings.actors
    if not (actors or settings.ray):
        actors = int(min(max(ray.cluster_resources().get("CPU", 0), 1), LOCAL_ACTORS))
    sampler = RaySampler(settings, actors, settings.patience, is_remote=bool(settings.ray))
    stack.enter_context(closing(sampler))
    if not is_own:
        sampler.wait_until_ready()
    return sampler


@contextmanager
def single_threaded() -> Iterator[None]:
    """The networks are small, the cores are the actors', and results then repeat exactly."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)
