"""The real cluster file, on three machines that are containers with nothing but sshd running."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import pgkq
from tests.live.engine import inspect, run, write_project
from tests.support.runs import ROOT, outcome, progress, records, train, wait_until

# The nodes start with pgkq's dependencies, which spares each a few minutes of installing.
BOOT = """
ln -s /opt/venv /root/pgkq-venv && /opt/venv/bin/pip uninstall -qy pgkq
mkdir -p /run/sshd /root/.ssh && echo "$KEY" > /root/.ssh/authorized_keys
export -p | grep OPENBLAS_ >> /root/.bashrc
exec /usr/sbin/sshd -D
"""
SCORE = "def reward(episode):\n    return 2 - abs(episode.observations[1:, 0] - 1)\n"
RUN = {"budget": 60, "iterations": 40, "episodes": 16, "paid_per_batch": 1}


@pytest.fixture
def cluster(image, tmp_path, monkeypatch):
    """Yields the cluster file, with the addresses of its head and its workers."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    Path(".ssh").mkdir()
    Path("bucket").mkdir()
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ".ssh/id_ed25519")
    run("ray", "get-auth-token", "--generate")
    start = ["docker", "run", "--detach", "--init", "--user", "root", "--shm-size", "2g"]
    start += ["--env", f"KEY={Path('.ssh/id_ed25519.pub').read_text()}", "--entrypoint", "bash"]
    start += ["--env", "OPENBLAS_CORETYPE"]  # if it is set here, the nodes must round alike
    names = ["head", "worker-1", "worker-2"]
    for name in names:
        mount = ["--volume", f"{tmp_path}/bucket:/bucket"] * (name == "head")
        run(*start, *mount, "--name", name, image, "-c", BOOT)
    addresses = [inspect(name, ".NetworkSettings.IPAddress") for name in names]
    text = (ROOT / "deploy/machines.yaml").read_text().replace("ssh_user: pgkq", "ssh_user: root")
    text = text.replace("~/.ssh", f"{tmp_path}/.ssh")  # ssh takes no notice of $HOME
    for last, address in enumerate(addresses, 10):
        text = text.replace(f"192.0.2.{last}", address)
    Path("cluster.yaml").write_text(text)
    yield tmp_path / "cluster.yaml", *addresses
    print(run("docker", "exec", "head", "sh", "-c", "tail /root/*.log", check=False).stdout)
    run("docker", "rm", "--force", *names)


def raylets(name):
    time.sleep(1)
    return run("docker", "exec", name, "pgrep", "raylet", check=False).stdout.split()


def test_a_cluster_trains_through_lost_connections_and_workers_and_leaves_its_mirror(cluster):
    file, _, *workers = cluster
    project = write_project("project")
    (project / "score.py").write_text(SCORE)
    run("ray", "up", "--yes", "--disable-usage-stats", file, cwd=ROOT)
    wait_until(lambda: raylets("worker-1") and raylets("worker-2"), 200)
    listening = run("docker", "exec", "head", "cat", "/proc/net/tcp", "/proc/net/tcp6").stdout
    assert f":{8265:04X} " not in listening
    stranger = ["docker", "exec", "--env", "RAY_AUTH_TOKEN=wrong", "--env", "RAY_AUTH_TOKEN_PATH="]
    refusal = run(*stranger, "head", "ray", "status", check=False)
    assert refusal.returncode
    assert "token" in refusal.stdout.lower()

    there = [ROOT / "deploy/on-cluster", file]
    words = ["train", "walk.py:Walk", "--reward", "score.py:reward"]
    greedy = run(*there, *words, "--actors", 99, "--patience", 5, cwd=project, check=False)
    assert greedy.returncode
    assert "had no room for 99 actors" in greedy.stdout

    words += [f"--{name.replace('_', '-')}={value}" for name, value in RUN.items()]
    words += ["--out", "my run", "--mirror", "/bucket/run"]
    with subprocess.Popen([*there, *words], cwd=project, start_new_session=True) as session:
        wait_until(lambda: list(Path("bucket/run/ledger").glob("*9.sqlite")), 400)
        os.killpg(session.pid, signal.SIGKILL)
    connections = run("docker", "exec", "head", "pgrep", "--full", "sshd: root", check=False)
    run("docker", "exec", "head", "kill", "-9", *connections.stdout.split(), check=False)

    def hosts():
        return {host for line in progress("bucket/run") for host in line["episodes_by_host"]}

    wait_until(lambda: hosts() == set(workers), 200)
    run("docker", "kill", "worker-2")
    assert not progress("bucket/run")[-1]["finished"]
    wait_until(lambda: progress("bucket/run")[-1]["finished"], 400)
    assert list(progress("bucket/run")[-1]["episodes_by_host"]) == workers[:1]

    run("docker", "start", "worker-2")
    run("ray", "down", "--yes", file, cwd=ROOT)
    wait_until(lambda: not raylets("head") and not raylets("worker-1"))
    pgkq.fetch("bucket/run", "fetched")
    os.chdir(project)
    defaults = {"epochs": 10, "learning_rate": None}
    train("../here", "score.py:reward", "walk.py:Walk", **RUN, **defaults)
    assert len(records("../fetched")) == 46
    assert outcome("../fetched") == outcome("../here")
