"""Runs pgkq on a task, and records the true returns that it never gets to see."""

import tempfile
import time
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import pgkq
from benchmarks.curves import Point, has_reached
from benchmarks.tasks import Step, Task
from pgkq_learner.checkpoint import Progress
from pgkq_protos.settings import ListenSettings
from pgkq_protos.transport import serving
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1 import reward_pb2_grpc

ENV = "benchmarks.ours:Watched"


class Oracle(reward_pb2_grpc.RewardServiceServicer):
    """Notes the true rewards as episodes are rolled out, and sells them over gRPC.

    That spares the benchmark a replay of each episode. Episodes are told apart by reset seed.
    """

    current: "Oracle"

    def __init__(self, task: Task) -> None:
        self.task = task
        self.rewards: dict[int, list[float]] = {}
        self.unread: list[list[float]] = []
        Oracle.current = self

    def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        episode, rewards = request.episode, self.rewards[request.episode.seed]
        rng = np.random.default_rng(episode.seed)
        noise = self.task.noise * rng.normal()
        if rng.random() < self.task.wild:
            rewards = [*rewards[:-1], -1e6]
        if not self.task.one_score:
            return pb.ScoreResponse(episode_id=episode.id, rewards={"values": rewards})
        return pb.ScoreResponse(episode_id=episode.id, score=sum(rewards) + noise)


def served(servicer: reward_pb2_grpc.RewardServiceServicer) -> AbstractContextManager[str]:
    add = partial(reward_pb2_grpc.add_RewardServiceServicer_to_server, servicer)
    return serving("pgkq.v1.RewardService", add, ListenSettings(), 0, "")


class Watched(gym.Wrapper):
    """Tells the oracle each reward, and shows pgkq NaN in its place."""

    def __init__(self) -> None:
        super().__init__(Oracle.current.task.make())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._rewards = Oracle.current.rewards[seed] = []
        Oracle.current.unread.append(self._rewards)
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._rewards.append(float(reward))
        return observation, np.nan, terminated, truncated, {}


class _Enough(Exception):
    pass


def train(
    task: Task,
    max_steps: float = np.inf,
    log: list[Progress] | None = None,
    until: float = np.inf,
    **settings: Any,
) -> list[Point]:
    """A point's return is that of a batch, and its `paid` what the policy behind it had cost."""
    oracle, points, began = Oracle(task), [], time.process_time()
    log = [] if log is None else log

    def note(progress: Progress) -> None:
        behind = log[:-1] if settings.get("overlap") else log
        paid, episodes = behind[-1].paid if behind else 0, log[-1].episodes if log else 0
        played = [rewards for rewards in oracle.unread if rewards]  # pgkq also resets to look
        batch, oracle.unread = played[: progress.episodes - episodes], []
        mean = float(np.mean([sum(rewards) for rewards in batch]))
        seconds = time.process_time() - began
        points.append(Point(paid, progress.episodes, progress.env_steps, seconds, mean))
        log.append(progress)
        if progress.env_steps >= max_steps or has_reached(points, until):
            raise _Enough

    with served(oracle) as address, tempfile.TemporaryDirectory() as folder, suppress(_Enough):
        options = {"actors": 0, "quiet": True, "out": Path(folder), "workers": 4, **settings}
        pgkq.train(ENV, address, on_iteration=note, **options)
    return points
