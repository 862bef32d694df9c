"""Random kills, freezes and restarts of every part. FAULTS=200 is the long form."""

import os
import random
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import cycle
from pathlib import Path

import psutil
import pytest

import pgkq
from pgkq_protos.v1 import reward_pb2 as pb
from tests.support.runs import PGKQ, POINT, REWARDS, free_port, outcome, progress, records, train
from tests.test_ray import runners

FAULTS = int(os.environ.get("FAULTS", 14))
SETTINGS = {"budget": 10 * FAULTS, "iterations": 3 * FAULTS, "paid_per_batch": 3, "lag": 1}
SETTINGS |= {"learning_rate": 0.01}


class Part:
    """A process that is started again whenever it is found dead."""

    def __init__(self, name, words):
        self.name, self.words, self.child = name, words, None

    def keep_up(self):
        if (
            self.child is None
            or self.child.poll() == -signal.SIGKILL
            or self.child.poll() in self.stops
        ):
            with open(f"{self.name}.log", "a") as log:
                self.child = subprocess.Popen(
                    [*PGKQ, *map(str, self.words())], stdout=log, stderr=log
                )

    @property
    def stops(self):
        return (130, -signal.SIGTERM) if self.name == "learner" else (0, -signal.SIGTERM)


def stored_scores():
    with closing(sqlite3.connect("pgkq-state/scores.sqlite")) as database:
        rows = database.execute(
            "SELECT id, response FROM scores WHERE response NOT NULL"
        ).fetchall()
    return {name: pb.ScoreResponse.FromString(data) for name, data in rows}


def strike(victim, how):
    with suppress(psutil.NoSuchProcess):
        victim.send_signal(
            {"kill": signal.SIGKILL, "restart": signal.SIGTERM, "freeze": signal.SIGSTOP}[how]
        )
        if how == "freeze":
            time.sleep(1)
            victim.resume()


@pytest.mark.timeout(30 * FAULTS)
def test_no_fault_loses_a_score_buys_one_twice_or_changes_the_run(calls, monkeypatch):
    monkeypatch.setenv("DELAY", "0.15")
    rng, reward, selector = random.Random(0), free_port(), free_port()
    settings = SETTINGS | {
        "episodes": 8,
        "epochs": 4,
        "actors": 1,
        "max_attempts": 20,
        "out": "run",
    }
    settings |= {"reward": f"grpc://127.0.0.1:{reward}", "selector": f"127.0.0.1:{selector}"}
    flags = [
        word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)
    ]
    actors = cycle([0, 0, 1])  # Ray is slow to start, and the run is the same without
    parts = [
        Part(
            "server",
            lambda: ["serve", f"{REWARDS}:counted", "--port", reward, "--max-attempts", 20],
        ),
        Part("selector", lambda: ["selector", "--port", selector]),
        Part(
            "learner",
            lambda: (
                ["resume", "run", "--actors", next(actors)]
                if Path("run/run.json").exists()
                else ["train", POINT, *flags]
            ),
        ),
    ]
    learner, struck, calls_when_stored = parts[-1], Counter(), {}

    def run_until(condition):
        while True:
            for part in parts:
                part.keep_up()
                assert part.child.poll() in (None, 0, 130, -9, -15), Path(
                    f"{part.name}.log"
                ).read_text()
            if calls():
                stored = stored_scores()
                counts = Counter(calls())
                calls_when_stored.update(
                    {i: counts[i] for i in stored if i not in calls_when_stored}
                )
            if condition() or learner.child.poll() == 0:
                return
            time.sleep(0.05)

    try:
        for number in range(FAULTS):
            # Most faults strike a run that is at work, and the rest a part that is still starting.
            wanted = len(progress("run")) + (rng.random() < 0.8 or number == 0)
            run_until(lambda wanted=wanted: len(progress("run")) >= wanted)
            time.sleep(rng.uniform(0, 0.6))
            victims = {part.name: [psutil.Process(part.child.pid)] for part in parts}
            victims["actor"] = runners(learner.child.pid)
            name = rng.choice([name for name, found in victims.items() if found])
            name = name if number else "actor"
            how = rng.choice(["kill", "freeze", "freeze", "kill", "restart"])
            strike(victims[name][0], how)
            struck[name, how] += 1
        assert learner.child.poll() != 0, "the run ended before the faults did"
        run_until(lambda: False)
    finally:
        for part in parts:
            part.child.kill()
            part.child.wait()

    bought, counts, stored = records("run"), Counter(calls()), stored_scores()
    print(f"faults: {dict(struck)}; paid {len(bought)}; calls {counts.total()}")
    assert {name for name, _ in struck} == {"server", "selector", "learner", "actor"}
    assert len(counts) == len(bought) == progress("run")[-1]["paid"] <= SETTINGS["budget"]
    assert {r.id: r.rewards for r in bought} == {
        i: list(a.rewards.values) for i, a in stored.items()
    }
    assert counts == calls_when_stored
    assert all(counts[record.id] <= record.attempts for record in bought)
    train("unbroken", f"{REWARDS}:distance", episodes=8, **SETTINGS)
    assert outcome("run") == outcome("unbroken")
    assert pgkq.resume("run").paid == len(bought)
