"""Each example in a short form. The Node server is in test_remote_rewards.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pgkq
from examples.airfoil import airfoil
from tests.support.runs import ROOT, command, records
from tests.support.web import completion, scripted

SHORT = {"workdir": ROOT, "out": "run", "actors": 0, "iterations": 4}


def test_steady_pace():
    reward = "examples/steady_pace.py:reward"
    pgkq.train("HalfCheetah-v5", reward, max_episode_steps=20, budget=5, episodes=4, **SHORT)
    assert all(-5 < record.score < 0 for record in records("run"))


def test_the_judge_gets_the_rubric():
    with scripted(lambda body, headers: (200, completion('{"score": 9}'))) as (url, received):
        options = {"judge_url": url, "judge_model": "any", "judge_rpm": 6000, "budget": 4}
        pgkq.train(config=ROOT / "examples/judge/run.toml", episodes=8, **options, **SHORT)
    assert [record.score for record in records("run")] == [9] * len(received)
    assert "balances a pole" in json.dumps(received[0])


def test_the_airfoil_exports_a_design_that_xfoil_scores_the_same_again():
    config = ROOT / "examples/airfoil/run.toml"
    flags = [f"--{name}={value}" for name, value in SHORT.items()]
    assert command("train", "--config", config, "--budget", 12, *flags).returncode == 0
    best = json.loads(pgkq.export("run")[2].read_text())
    assert airfoil.lift_over_drag(np.float32(best["actions"][0])) == best["return"] > 60


def test_xfoil_really_fails_on_some_shapes():
    designs = np.random.default_rng(0).uniform(-1, 1, (12, 2 * airfoil.TERMS))
    with pytest.raises(pgkq.Unscorable, match="did not converge"):
        list(map(airfoil.lift_over_drag, designs))


def test_the_tune_sweep():
    lines = subprocess.check_output(
        [sys.executable, ROOT / "examples/sweep.py", "2"],
        env=os.environ | {"HOME": str(Path.cwd())},
        text=True,
    ).splitlines()[-4:]
    assert sorted(line.partition(":")[0] for line in lines[::2]) == ["0.0003", "0.003"]
    for line in lines[1::2]:
        assert {record.status for record in records(line.split(maxsplit=2)[2])} == {"scored"}
