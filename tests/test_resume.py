import json
import math
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import pgkq
from pgkq.folder import Manifest
from pgkq_learner.checkpoint import Checkpoint
from pgkq_protos.v1 import reward_pb2 as pb
from tests.support.rewards import distance
from tests.support.runs import (
    ENVS,
    REWARDS,
    ROOT,
    Outside,
    command,
    honest,
    outcome,
    progress,
    records,
    train,
)  # fmt: skip

SHORT = {"method": "all", "episodes": 2, "iterations": 1}


def sometimes_failing(request, context):
    if request.episode.seed % 5 == 0:
        return pb.ScoreResponse(episode_id=request.episode.id, failure={"reason": "no"})
    return honest(request, context)


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 20, "episodes": None},
        {"budget": 20, "lag": 2, "one_score": True},
        {"budget": 20, "overlap": True, "policy": "tests.support.modules:Small"},
        {"method": "kq-reward", "paid_per_batch": 3, "lag": 1},
        {"method": "kq-return", "paid_per_batch": 3, "algo": "vpg"},
    ],
    ids=str,
)
def test_a_run_cut_off_before_every_save_ends_as_the_unbroken_one(settings, monkeypatch):
    server, save, seen = Outside(sometimes_failing), Checkpoint.save, {0}

    def crash_once(checkpoint, folder):
        iteration = checkpoint.progress.iteration if checkpoint.progress else 0
        if iteration not in seen:
            seen.add(iteration)
            raise KeyboardInterrupt
        save(checkpoint, folder)

    with server.serving() as address:
        train("whole", address, iterations=6, **settings)
        monkeypatch.setattr(Checkpoint, "save", crash_once)
        with pytest.raises(KeyboardInterrupt):
            train("broken", address, iterations=6, **settings)
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                pgkq.resume("broken")
        pgkq.resume("broken")
    assert outcome("broken") == outcome("whole")
    assert len(server.calls) == len(set(server.calls))
    assert [line["iteration"] for line in progress("broken")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("algo", "action", "rate"),
    [
        ("vpg", "narrow", 1e3),
        ("vpg", "unbounded", 1e3),
        ("vpg", "discrete", 1e12),
        ("ppo", "unbounded", 1e30),
        ("sac", "narrow", 1e30),
    ],
)
def test_a_diverged_update_is_named_and_not_saved(algo, action, rate):
    options = {"env_kwargs": {"action": action}, "algo": algo, "episodes": 4, "iterations": 4}
    with pytest.raises(pgkq.PgkqError, match=r"diverged.*lower learning_rate"):
        train("run", lambda e: e.seed % 5, f"{ENVS}:Spaces", learning_rate=rate, **options)
    assert pgkq.resume("run", lambda e: e.seed % 5, learning_rate=0.01, mix=True).iterations == 4


@pytest.mark.parametrize(("method", "paid"), [("all", [20]), ("bayes", range(1, 21))])
def test_a_finished_run_is_left_alone_until_its_budget_is_raised(method, paid):
    server = Outside()
    with server.serving() as address:
        first = train("run", address, method=method, episodes=5, budget=10, iterations=2)
        shutil.move("run", "moved")
        assert pgkq.resume("moved").iterations == 2
        assert len(server.calls) == first.paid
    with server.serving() as elsewhere:
        more = pgkq.resume("moved", elsewhere, budget=20)
    assert more.iterations == 4
    assert more.paid == len(server.calls) in paid
    assert more.paid > first.paid


def test_a_closure_is_passed_again_and_a_changed_one_is_noticed():
    def scaled(factor):
        return lambda episode: factor * distance(episode)

    train("run", scaled(2), **SHORT)
    with pytest.raises(pgkq.PgkqError, match="pass it again"):
        pgkq.resume("run", iterations=2)
    with pytest.raises(pgkq.PgkqError, match="reward was"):
        pgkq.resume("run", scaled(3), iterations=2)
    assert pgkq.resume("run", scaled(2), iterations=2).paid == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"reward_version": "2"}, "reward_version was None, and is '2'"),
        ({"env_kwargs": {"steps": 5}}, "env_kwargs was {}, and is {'steps': 5}"),
        ({}, r"reward was 'distance in mine.py \(\w+\)', and is 'distance in mine.py"),
    ],
)
def test_a_change_is_named_and_mixed_only_on_request(change, named):
    shutil.copy(REWARDS, "mine.py")
    train("old", "mine.py:distance", **SHORT)
    if not change:
        Path("mine.py").write_text(REWARDS.read_text().replace("2 - abs", "3 - abs"))
    with pytest.raises(pgkq.PgkqError, match=named):
        train("new", "mine.py:distance", ledger="old", **SHORT, **change)
    assert not Path("new").exists()
    with pytest.raises(pgkq.PgkqError, match=named):
        pgkq.resume("old", iterations=2, **change)
    assert pgkq.resume("old", iterations=2, mix=True, **change).paid == 4


def test_a_server_that_declares_a_new_version_stops_the_run():
    def versioned(version):
        return lambda request, context: pb.ScoreResponse(
            episode_id=request.episode.id, score=1, source=version
        )

    server = Outside(versioned("v1"))
    with server.serving() as address:
        train("run", address, **SHORT)
        server.answer = versioned("v2")
        with pytest.raises(pgkq.PgkqError, match="from 'v1' to 'v2'"):
            pgkq.resume("run", iterations=2)
        assert pgkq.resume("run", mix=True).paid == len(server.calls) == 4


def test_a_new_run_learns_from_an_earlier_ledger_for_free():
    server = Outside()
    with server.serving() as address:
        train("old", address, method="all", iterations=2)
        new = train("new", address, ledger="old", budget=1, iterations=15, seed=1)
    assert len(server.calls) == 32 + new.paid <= 33
    assert progress("new")[-1]["kl"] > 0
    assert pgkq.load_policy("new")([0.0])[0] > 0.5


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"seed": 1}, "seed cannot change"), ({"budget": 1}, "2 episodes are already paid"),
     ({"env": f"{ENVS}:Spaces", "mix": True}, "spaces are not those")],
)  # fmt: skip
def test_what_cannot_change_is_refused(change, cause):
    train("run", **SHORT)
    with pytest.raises(pgkq.PgkqError, match=cause):
        pgkq.resume("run", **change)


def test_two_runs_cannot_write_one_folder():
    errors = []

    def intrude():
        with pytest.raises(pgkq.PgkqError) as error:
            pgkq.resume("run")
        errors.append(str(error.value))

    def meanwhile(line):
        (thread := threading.Thread(target=intrude)).start()
        thread.join()

    train("run", on_iteration=meanwhile, **SHORT)
    assert errors[0].startswith("another run is using")


def test_a_line_lost_from_the_log_is_put_back():
    train("run", **SHORT | {"iterations": 2})
    whole = Path("run/progress.jsonl").read_text()
    Path("run/progress.jsonl").write_text(whole[:-40])
    pgkq.resume("run")
    assert Path("run/progress.jsonl").read_text() == whole


def test_a_full_disk_is_named_and_the_last_checkpoint_stays():
    def full():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    train("run", hidden=512, **SHORT)
    before = Path("run/checkpoint.safetensors").read_bytes()
    failed = command("resume", "run", "--iterations", 2, "--quiet", preexec_fn=full)
    assert failed.returncode == 1
    assert failed.stderr.startswith("pgkq: cannot write")
    assert Path("run/checkpoint.safetensors").read_bytes() == before
    assert pgkq.resume("run").paid == 4


def test_a_newer_format_is_refused():
    train("run", **SHORT)
    manifest = Path("run/run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(pgkq.PgkqError, match="needs a newer pgkq"):
        pgkq.load_policy("run")


def test_environment_arguments_come_back_as_they_were_given():
    train("run", env_kwargs={"note": (0.5, math.inf)}, **SHORT)
    assert Manifest.load(Path("run")).settings["env_kwargs"] == {"note": [0.5, math.inf]}
    assert pgkq.resume("run", iterations=2).paid == 4
    with pytest.raises(pgkq.PgkqError, match="env_kwargs: they are saved as JSON"):
        train("other", env_kwargs={"note": print})


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name
)
def test_a_run_folder_of_each_released_format_opens_and_goes_on(stored):
    shutil.copytree(stored, "run")
    before = records("run")
    assert [record.status for record in before] == ["scored"] * progress("run")[-1]["paid"]
    assert pgkq.load_policy("run")([0, 0, 0.1, 1]) in (0, 1)
    assert pgkq.resume("run", budget=12).paid > len(before)
    assert records("run")[: len(before)] == before


@pytest.mark.timeout(120)
def test_an_interrupt_at_any_moment_ends_the_run():
    def soon(progress):
        if progress.iteration == 1:
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGTERM]).start()

    options = {"method": "all", "episodes": 4, "iterations": 10_000, "on_iteration": soon}
    with Outside().serving() as reward:
        for delay in np.linspace(0, 0.05, 40):
            with pytest.raises(KeyboardInterrupt):
                train(f"run-{delay}", reward, **options)
