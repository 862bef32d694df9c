"""The real compose file, on a real engine."""

import json
import os
import shutil
import signal
import sqlite3
import time
from functools import partial
from pathlib import Path

import httpx
import pytest

from tests.live.engine import PACKAGES, compose, inspect, run, write_project
from tests.support.runs import ROOT, outcome, progress, records, wait_until
from tests.support.web import scripted

UID = 4321
REWARD = """
import os, subprocess, time
import humanize

def reward(episode):
    assert os.environ["MY_SECRET"] == "s3cret" and b"Hello" in subprocess.check_output("hello")
    time.sleep(0.3)
    return 2 - abs(episode.observations[1:, 0] - 1)
"""
RUN = 'env = "walk.py:Walk"\nepisodes = 12\npaid_per_batch = 1\niterations = 24\n'


@pytest.fixture
def project(image, tmp_path):
    """Returns a compose command, with the user's folder current and `.env` in it."""
    write_project(tmp_path / "mine")
    Path("mine/score.py").write_text(REWARD)
    Path("mine/run.toml").write_text(RUN)
    run("chown", "-R", f"{UID}:{UID}", "mine")
    shutil.copy(ROOT / "docker-compose.yml", ".")
    lines = f"PGKQ_UID={UID} PGKQ_GID={UID} PGKQ_PROJECT=./mine PGKQ_CONFIG=run.toml PGKQ_BUDGET=40"
    Path(".env").write_text("\n".join([*lines.split(), "MY_SECRET=s3cret", ""]))
    command = partial(compose, folder=tmp_path)
    yield command
    print(command("--profile", "human", "logs").stdout)
    command("--profile", "human", "down", "--volumes", "--timeout", 1)


def reach(folder, iteration):
    while len(progress(folder)) < iteration:
        assert inspect("pgkq-learner-1", ".State.Running") == "true"
        time.sleep(0.2)


def learner_exit():
    return int(run("docker", "wait", "pgkq-learner-1").stdout)


def test_kills_a_partition_and_a_restart_change_neither_the_policy_nor_the_bill(project):
    up = partial(project, "up", "--no-build", PGKQ_REWARD="score.py:reward")
    up("--detach", "--scale", "worker=3", PGKQ_RUN="calm")
    calm, rough = Path("mine/runs/calm"), Path("mine/runs/rough")
    reach(calm, 1)
    for container in project("ps", "--quiet").stdout.split():
        users = run("docker", "top", container, "-o", "uid,pid").stdout.splitlines()[1:]
        assert {line.split()[0] for line in users} == {str(UID)}
        assert not run("docker", "port", container).stdout
    assert learner_exit() == 0
    wait_until(lambda: not project("ps", "--quiet").stdout.strip())
    assert len({host for line in progress(calm) for host in line["episodes_by_host"]}) == 3
    assert {path.stat().st_uid for path in calm.rglob("*")} == {UID}
    assert "What the money bought" in (calm / "report.html").read_text()
    assert {record.status for record in records(calm)} == {"scored"}

    up("--detach", PGKQ_RUN="rough")
    for iteration, name in (2, "worker"), (6, "selector"), (10, "reward"):
        reach(rough, iteration)
        os.kill(int(inspect(f"pgkq-{name}-1", ".State.Pid")), signal.SIGKILL)
    reach(rough, 14)
    selector = inspect("pgkq-selector-1", ".NetworkSettings.Networks.pgkq_default.IPAddress")
    route = ["nsenter", "--net", "--target", inspect("pgkq-reward-1", ".State.Pid"), "ip", "route"]
    run(*route, "add", "blackhole", selector)
    before = len(progress(rough))
    time.sleep(30)
    assert len(progress(rough)) <= before + 1
    run(*route, "del", "blackhole", selector)
    reach(rough, 18)
    project("down")
    assert len(progress(rough)) < 24
    up(PGKQ_RUN="rough")
    assert learner_exit() == 0
    assert outcome(rough) == outcome(calm)

    paid = records(rough)
    up(PGKQ_RUN="rough")
    assert (learner_exit(), len(progress(rough)), records(rough)) == (0, 24, paid)
    volume = run("docker", "volume", "inspect", "pgkq_scores").stdout
    with sqlite3.connect(f"{json.loads(volume)[0]['Mountpoint']}/scores.sqlite") as scores:
        assert scores.execute("SELECT count(*) FROM scores").fetchone() == (2 * len(paid),)


def test_a_scorer_on_the_host_is_reached_and_its_lasting_fault_ends_the_run(project):
    def answer(episode, headers):
        assert "authorization" not in headers
        return (200, episode["observations"][-1][0]) if len(received) < 4 else (402, "no credit")

    with scripted(answer, host="0.0.0.0") as (url, received):
        url = url.replace("0.0.0.0", "host.docker.internal")
        done = project("up", "--no-build", "--scale", "worker=1", PGKQ_REWARD=url)
    assert "no credit" in done.stdout
    assert (learner_exit(), inspect("pgkq-learner-1", ".RestartCount")) == (1, "0")
    assert [record.status for record in records("mine/runs/compose")].count("scored") == 3


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"PGKQ_REWARD": "typo.py:reward"}, "no such file"), ({"PGKQ_UID": "77"}, f"PGKQ_UID={UID}")],
)
def test_a_mistake_ends_it_before_anything_starts(project, variables, cause):
    done = project("up", "--no-build", check=False, **variables)
    assert done.returncode
    assert cause in done.stdout
    assert not project("ps", "--quiet").stdout.strip()


def test_a_plain_up_in_a_fresh_clone_builds_the_image_and_trains_the_demo(image):
    files = run("git", "ls-files", cwd=ROOT).stdout.splitlines()
    for name in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, name)
    run("chown", "-R", "1000:1000", ".")
    run("docker", "rmi", "--no-prune", image)
    variables = {"PGKQ_BASE": "pgkq-base", "DOCKER_BUILDKIT": "0", "PGKQ_ITERATIONS": "3"}
    done = compose("up", folder=Path.cwd(), **variables, **PACKAGES)
    assert learner_exit() == 0, done.stdout
    compose("down", "--volumes", folder=Path.cwd())
    assert len(progress("runs/compose")) == 3
    assert Path("runs/compose/report.html").stat().st_uid == 1000


def test_the_profile_serves_the_rating_page_on_loopback(project):
    project("--profile", "human", "up", "--no-build", "--detach", "--scale", "worker=1")
    assert run("docker", "port", "pgkq-rater-1").stdout.split()[-1] == "127.0.0.1:8765"
    token = project("logs", "rater").stdout.partition("/#")[2].split()[0]
    with httpx.Client(base_url="http://127.0.0.1:8765", trust_env=False) as page:
        assert page.get("/api/queue").status_code == 401
        page.headers["authorization"] = f"Bearer {token}"
        waiting = wait_until(lambda: page.get("/api/queue").json()["episode"], 400)
        page.post(f"/api/rating/{waiting['id']}", json={"rating": 4}).raise_for_status()
    reach("mine/runs/compose", 1)
    assert records("mine/runs/compose")[0].score == 4
