"""Scores episodes through a real reward server, as the selector would."""

import time
from contextlib import ExitStack, closing, contextmanager

from pgkq.endpoints import local_reward_server
from pgkq_actors.policy import weights_of
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_evaluator.backends import make_backend
from pgkq_protos.codec import encode_episode
from pgkq_protos.settings import RewardSettings, RolloutSettings
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1.reward_pb2_grpc import RewardServiceStub
from tests.support.runs import POINT


def rolled_out(count=1, env=POINT, **settings):
    with closing(LocalSampler(RolloutSettings(env=env, **settings))) as sampler:
        rollouts = sampler.sample(weights_of(sampler.policy), Batch("test", 0, 1, count))
    return [rollout.episode for rollout in rollouts]


class Scorer:
    def __init__(self, stub, metadata, backend):
        self._stub, self._metadata, self.backend = stub, metadata, backend

    def ask(self, episode, timeout=60):
        request = pb.ScoreRequest(
            episode=encode_episode(episode), timeout_seconds=timeout, budget=20, paid=3
        )
        return self._stub.Score(request, 60, self._metadata)

    def __call__(self, episode, timeout=60):
        while (response := self.ask(episode, timeout)).HasField("pending"):
            time.sleep(0.01)
        return response


@contextmanager
def scorer(folder, reward, **options):
    function = reward if callable(reward) else None
    settings = RewardSettings(**{"env": POINT, "reward": "env" if function else reward, **options})
    with ExitStack() as stack:
        backend = stack.enter_context(closing(make_backend(settings, function, folder)))
        endpoint = local_reward_server(stack, backend, "", settings, folder)
        channel = stack.enter_context(endpoint.connect(ping_seconds=10))
        yield Scorer(RewardServiceStub(channel), endpoint.metadata, backend)
