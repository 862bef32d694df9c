"""Starts runs and services, and reads what they leave behind."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np

import pgkq
from pgkq_learner.checkpoint import Checkpoint
from pgkq_protos.codec import decode_episode
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1 import reward_pb2_grpc
from pgkq_selector.ledger import Ledger
from tests.support.envs import Point
from tests.support.rewards import distance

ROOT = Path(__file__).parents[2]
ENVS, REWARDS = ROOT / "tests/support/envs.py", ROOT / "tests/support/rewards.py"
POINT = f"{ENVS}:Point"
PGKQ = [sys.executable, "-m", "pgkq"]
QUICK = {"actors": 0, "quiet": True, "episodes": 16, "epochs": 4, "learning_rate": 0.01}


def train(folder, reward="env", env=POINT, **settings):
    return pgkq.train(env, reward, out=folder, **(QUICK | settings))


def true_return(folder, env=None):
    env, act, total = env or Point(), pgkq.load_policy(folder), 0
    observation, done = env.reset(seed=0)[0], False
    while not done:
        observation, reward, *endings, _ = env.step(act(observation))
        total, done = total + reward, any(endings)
    return total


def records(folder):
    with closing(Ledger(Path(folder) / "ledger.sqlite")) as ledger:
        return ledger.records()


def progress(folder):
    path = Path(folder) / "progress.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def outcome(folder):
    """All that must be equal between two runs that went the same way."""
    weights = Checkpoint.load(Path(folder)).learner["policy"]
    paid = [(r.id.partition("-")[2], r.purpose, r.score) for r in records(folder)]
    return {name: value.tolist() for name, value in weights.items()}, paid


def episode(name="one", steps=3, **fields):
    observations = np.arange(steps + 1, dtype=np.float32)[:, None]
    defaults = {
        "seed": 0,
        "observations": observations,
        "actions": observations[1:],
        "terminated": False,
    }
    return pgkq.Episode(name, **(defaults | fields))


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command(*words, **options):
    return subprocess.run([*PGKQ, *map(str, words)], capture_output=True, text=True, **options)


@contextmanager
def process(*words, **options):
    with subprocess.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, text=True, **options
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def service(*words, **options):
    """Yield the address of a `pgkq serve` or `pgkq selector`, and its process."""
    with process(*PGKQ, *words, **options) as child:
        yield child.stdout.readline().split()[-1], child


def honest(request, context):
    rewards = distance(decode_episode(request.episode))
    return pb.ScoreResponse(episode_id=request.episode.id, rewards={"values": rewards})


class Outside(reward_pb2_grpc.RewardServiceServicer):
    """Someone else's reward server: one method, no health checks, and a list of its calls."""

    def __init__(self, answer=honest):
        self.answer, self.calls = answer, []

    def Score(self, request, context):
        self.calls.append(request.episode.id)
        return self.answer(request, context)

    @contextmanager
    def serving(self, port=0, credentials=None, **options):
        server = grpc.server(ThreadPoolExecutor(256), **options)
        reward_pb2_grpc.add_RewardServiceServicer_to_server(self, server)
        where = f"127.0.0.1:{port}"
        port = (
            server.add_secure_port(where, credentials)
            if credentials
            else server.add_insecure_port(where)
        )
        server.start()
        try:
            yield f"grpc{'s' * bool(credentials)}://127.0.0.1:{port}"
        finally:
            server.stop(None).wait()
