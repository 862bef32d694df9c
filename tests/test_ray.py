"""Runs on a real local Ray."""

import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import pgkq
from tests.support.runs import (
    PGKQ,
    POINT,
    REWARDS,
    ROOT,
    outcome,
    process,
    progress,
    records,
    train,
    wait_until,
)

RUN = {"budget": 10, "iterations": 4}


def runners(root):
    return [p for p in psutil.Process(root).children(True) if "ShardRunner" in "".join(_command(p))]


def _command(member):
    with suppress(psutil.Error):
        return member.cmdline()
    return []


def is_running(member):
    with suppress(psutil.NoSuchProcess):
        return member.is_running() and member.status() != psutil.STATUS_ZOMBIE
    return False


def test_actors_give_the_run_that_none_do_even_if_one_dies_and_one_freezes():
    def at_home(episode):
        return episode.observations[-1, 0] if episode.info["home"][0] == str(Path.home()) else None

    def harm(line):
        if line.iteration == 1:
            wait_until(lambda: len(runners(os.getpid())) == 2)
        if line.iteration in (1, 3):
            runners(os.getpid())[0].send_signal(
                signal.SIGKILL if line.iteration == 1 else signal.SIGSTOP
            )

    before = dict(os.environ)
    train("ray", at_home, actors=2, info_keys=["home"], on_iteration=harm, **RUN)
    train("local", at_home, info_keys=["home"], **RUN)
    assert outcome("ray") == outcome("local")
    assert {record.status for record in records("ray")} == {"scored"}
    assert {name: os.environ.get(name) for name in before} == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_local_run_stays_on_loopback_and_a_signal_saves_it_and_ends_everything(stop, tmp_path):
    # Every Python process of the run logs the hosts that it looks up or connects to.
    Path("sitecustomize.py").write_text(
        "import sys\n"
        "def log(event, args):\n"
        "    where = {'socket.connect': args[1:2], 'socket.getaddrinfo': [args]}.get(event)\n"
        "    if where and isinstance(where[0], tuple):\n"
        f"        print(where[0][0], file=open({str(tmp_path / 'hosts')!r}, 'a'))\n"
        "sys.addaudithook(log)\n"
    )
    Path("hosts").touch()
    words = [
        "train",
        POINT,
        "--reward",
        f"{REWARDS}:distance",
        "--out",
        "run",
        "--actors",
        1,
        "--episodes",
        8,
    ]
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "start_new_session": True}
    with process(*PGKQ, *words, "--iterations", 10_000, stderr=subprocess.PIPE, **options) as child:
        wait_until(lambda: len(progress("run")) >= 3, 200)
        family = [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]
        sockets = [c for p in family if is_running(p) for c in p.net_connections("inet")]
        (os.killpg if stop == signal.SIGINT else os.kill)(child.pid, stop)
        out, err = child.communicate(timeout=60)

    assert sum(c.status == "LISTEN" for c in sockets) >= 4
    hosts = {end.ip for c in sockets for end in (c.laddr, c.raddr) if end}
    for host in hosts | set(Path("hosts").read_text().split()) - {"localhost"}:
        assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    assert (child.returncode, "Traceback" in err) == (130, False)
    assert out.splitlines()[-1].endswith("pgkq resume run")
    wait_until(lambda: not any(map(is_running, family)), 10)
    done = len(progress("run"))
    assert pgkq.resume("run", actors=0, iterations=done + 2).iterations == done + 2


SCRIPT = f"""
import shutil
import numpy as np, pgkq
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from pgkq.rllib import PGKQ, PGKQConfig
from tests.support.modules import Small

config = PGKQConfig().environment({POINT!r}, env_config={{"steps": 6}}).debugging(seed=3)
config.env_runners(num_env_runners=1)
config.pgkq(out="rllib", episodes=16, epochs=4, learning_rate=0.01, **{RUN})
algo = config.build_algo()
assert isinstance(algo, Algorithm)
results = [algo.train(), algo.train()]
sampled = algo.env_runner_group.foreach_env_runner(lambda r: r.num_env_steps_sampled_lifetime)
assert results[-1]["num_env_steps_sampled_lifetime"] == results[-1]["pgkq"]["env_steps"]
saved = algo.save_to_path("{{folder}}/saved")
algo.stop()
shutil.rmtree("rllib")

algo = PGKQ.from_checkpoint(saved)
results += [algo.train(), algo.train()]
assert sampled == [0, results[2]["pgkq"]["env_steps"]]  # the runner was one batch ahead
assert [result["done"] for result in results] == [False, False, False, True]
assert np.isfinite(results[-1]["env_runners"]["episode_return_mean"])
actions = algo.get_module().forward_inference({{"obs": np.float32([[0.5]])}})["actions"]
assert actions[0].numpy() == pgkq.load_policy(algo.run_dir)([0.5])
algo.stop()

config = PGKQConfig().environment({POINT!r}).env_runners(num_env_runners=0)
config.rl_module(rl_module_spec=RLModuleSpec(Small, model_config={{"width": 5}}))
algo = config.pgkq(out="own", **{RUN}).build_algo()
algo.train()  # and the script must end without a stop()
assert pgkq.load_policy("own").policy.network.module.layers[0].out_features == 5
"""


def test_the_rllib_algorithm_is_the_same_loop_through_a_checkpoint(tmp_path):
    Path("script.py").write_text(SCRIPT.replace("{folder}", str(tmp_path)))
    variables = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "script.py"], check=True, env=variables, timeout=150)
    train("plain", env_kwargs={"steps": 6}, seed=3, **RUN)
    assert outcome("rllib") == outcome("plain")


SESSION = f"""
import pgkq, pytest, ray
from pgkq.rllib import local_ray

options = dict(episodes=16, epochs=4, learning_rate=0.01, quiet=True, **{RUN})
with local_ray(cpus=1):
    for folder, target in ("first", 1), ("second", -1):
        pgkq.train({POINT!r}, lambda e: -abs(e.observations[-1, 0] - target), out=folder, **options)
    pgkq.train({POINT!r}, overlap=True, out="ahead", **options)
    with pytest.raises(pgkq.PgkqError, match="no room for 3 actors within 2 s.*it has 1"):
        pgkq.train({POINT!r}, actors=3, patience=2, **options)
    assert ray.get(ray.put("still up")) == "still up"
"""


def test_it_trains_twice_inside_the_users_own_ray_session():
    subprocess.run([sys.executable, "-c", SESSION], check=True)
    assert [sum(line["episodes_by_host"].values()) for line in progress("first")[:3]] == [16] * 3
    train("local", lambda e: -abs(e.observations[-1, 0] + 1), **RUN)
    assert outcome("second") == outcome("local") != outcome("first")
    train("behind", overlap=True, **RUN)
    assert outcome("ahead") == outcome("behind")
    assert not Path("runs").exists()
