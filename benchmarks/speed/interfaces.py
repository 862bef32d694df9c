"""The same work through each way in and each kind of reward, and problems of each size."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import flask
from werkzeug.serving import WSGIRequestHandler, make_server

from benchmarks.ours import served
from benchmarks.speed.timing import (
    CORES,
    ONE_CORE,
    PROBLEMS,
    Timing,
    as_flags,
    command_line,
    probe,
    timed,
)
from benchmarks.tables import table
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1 import reward_pb2_grpc

EFFORT = f"{PROBLEMS}:effort"
CHEETAH = {"env": "HalfCheetah-v5", "max_episode_steps": 200}
SIZES: dict[str, dict[str, Any]] = {
    "One step, N = 8": {"env": f"{PROBLEMS}:Sliders", "episodes": 8, "iterations": 40},
    "One step, N = 640": {"env": f"{PROBLEMS}:Sliders", "episodes": 640, "iterations": 20},
    "Acrobot, N = 8": {"env": "Acrobot-v1", "episodes": 8, "iterations": 20},
    "Pendulum, N = 640": {"env": "Pendulum-v1", "episodes": 640, "iterations": 3},
    "Pendulum, SAC": {"env": "Pendulum-v1", "algo": "sac", "iterations": 6},
    "Pendulum, `kq-reward`": {"env": "Pendulum-v1", "method": "kq-reward", "budget": 64},
    "Ant, 1,000 steps": {"env": "Ant-v5", "iterations": 15},
    "Humanoid": {"env": "Humanoid-v5", "iterations": 15},
    "Pictures": {"env": f"{PROBLEMS}:Dot", "episodes": 16, "iterations": 15},
}


def train(folder: Path, env: str, cores: list[int] = ONE_CORE, **settings: Any) -> Timing:
    return command_line(folder, "train", env, *as_flags({"out": folder, **settings}), cores=cores)


def _figures(timing: Timing) -> list[str]:
    return [f"{timing.launch:.1f}", f"{timing.rate:,.0f}", f"{timing.megabytes:,.0f}"]


def ways_in() -> str:
    run = {**CHEETAH, "budget": 20, "iterations": 40}
    with tempfile.TemporaryDirectory() as folder:
        timings = {
            "Command line": train(Path(folder, "a"), cores=CORES, **run),
            "Command line, `--actors 0`": train(Path(folder, "b"), cores=CORES, **run, actors=0),
            "`pgkq.train`": probe("pgkq_train", **run),
            "`pgkq.train`, `actors=0`": probe("pgkq_train", **run, actors=0),
            "`Algorithm`, 2 runners": probe("pgkq_algorithm", **run, runners=2),
            "`Algorithm`, no runners": probe("pgkq_algorithm", **run, runners=0),
        }
    rows = [[name, *_figures(t), f"{t.seconds:.1f}"] for name, t in timings.items()]
    lines = table(["Through", "Launch, s", "Steps a second", "Peak, MB", "In all, s"], rows)
    return f"{lines}\n\n`pgkq --help`: {timed('pgkq', '--help').seconds:.2f} s."


class _Counter(reward_pb2_grpc.RewardServiceServicer):
    def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        return pb.ScoreResponse(episode_id=request.episode.id, score=request.episode.seed % 7)


class _Silent(WSGIRequestHandler):
    def log(self, *args: Any) -> None:
        pass


@contextmanager
def _outside_servers() -> Iterator[tuple[str, str]]:
    """Yield the addresses of a gRPC and an HTTP reward that answer at once."""
    app = flask.Flask(__name__)
    app.post("/")(lambda: {"score": len(flask.request.data) % 7})
    web = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_Silent)
    threading.Thread(target=web.serve_forever).start()
    try:
        with served(_Counter()) as over_grpc:
            yield over_grpc, f"http://127.0.0.1:{web.port}/"
    finally:
        web.shutdown()


def reward_transports() -> str:
    """With `all` there is no model, so selection and waiting are all transport and ledger."""
    rows = []
    with _outside_servers() as (over_grpc, over_http):
        rewards = {"Function": EFFORT, "gRPC": over_grpc, "HTTP": over_http}
        rewards["`cmd:`"] = """cmd:sh -c 'wc -c < episode.json > score.json'"""
        for name, reward in rewards.items():
            cells, options = [name], {"reward": reward, "actors": 0, "method": "all"}
            for steps, episodes in (1, 64), (200, 16), (1000, 8):
                sizes = {"max_episode_steps": steps, "episodes": episodes, "iterations": 6}
                timing = probe("pgkq_train", **CHEETAH | options | sizes)
                seconds = timing.stage("selection", "reward")
                cells.append(f"{1e3 * seconds / (5 * episodes):.1f}")
            rows.append([*cells, f"{seconds / (timing.marks[-1]['at'] - timing.launch):.1%}"])
    header = ["Milliseconds an episode", "1 step", "200 steps", "1,000 steps", "Its share"]
    return table(header, rows)


def _afterwards(folder: Path, first: Timing) -> list[str]:
    more = f"--iterations={len(first.marks) + 1}"
    commands = [
        ["resume", folder, more],
        ["report", folder],
        ["export", folder],
        ["evaluate", folder, "--episodes=10"],
    ]
    return [f"{timed('pgkq', *command, cores=ONE_CORE).seconds:.1f}" for command in commands]


def fill_ledger(folder: Path, size: int) -> None:
    options = {"method": "all", "epochs": 1, "episodes": min(size, 500), "budget": size}
    train(folder, "Reacher-v5", reward=EFFORT, actors=0, **options)


def on_ledger(folder: Path, ledger: Path) -> Timing:
    options = {"reward": EFFORT, "ledger": ledger, "budget": 20, "iterations": 15}
    return train(folder, "Reacher-v5", actors=0, **options)


def sizes() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as parent:
        for index, (name, settings) in enumerate(SIZES.items()):
            folder = Path(parent, str(index))
            timing = train(folder, **{"budget": 30, "actors": 0, **settings})
            rows.append([name, *_figures(timing), *_afterwards(folder, timing)])
        for size in 10, 5000:
            ledger, folder = Path(parent, f"ledger-{size}"), Path(parent, f"on-{size}")
            fill_ledger(ledger, size)
            timing = on_ledger(folder, ledger)
            name = f"Reacher, ledger of {size:,}"
            rows.append([name, *_figures(timing), *_afterwards(folder, timing)])
    after = ["`resume`, s", "`report`, s", "`export`, s", "`evaluate`, s"]
    return table(["Problem", "Launch, s", "Steps a second", "Peak, MB", *after], rows)
