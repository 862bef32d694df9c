import json
import sys
from pathlib import Path

import pytest

from pgkq import cli
from tests.support.runs import POINT, REWARDS, ROOT, command, progress

SHORT = ["--actors", "0", "--episodes", "4", "--iterations", "2"]


@pytest.fixture
def pgkq_says(monkeypatch, capfd):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["pgkq", *map(str, words)])
        try:
            cli.main()
        except SystemExit as error:
            return error.code, *capfd.readouterr()
        return 0, *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name an environment"),
        (["Hoper-v5"], "Did you mean: `Hopper`"),
        (["missing.py:make"], "no such file"),
        (["no_such_module:Env-v0"], "cannot import no_such_module"),
        ([POINT, "--budget", "0"], "budget: input should be greater than or equal to 1"),
        ([POINT, "--budget", "many"], "budget: input should be a valid integer"),
        ([POINT, "--budgte", "3"], "Did you mean"),
        ([POINT, "--method", "kq"], "'bayes', 'kq-reward'"),
        ([POINT, "--timeout", "nan"], "timeout: input should be a finite number"),
        ([POINT, "--paid-per-batch", "9"], "more than episodes (4)"),
        ([POINT, "--lag", "2"], "must be less than iterations"),
        ([POINT, "--method", "kq-return", "--reward", "human"], "needs one reward a step"),
        ([POINT, "--env-kwargs", "{'a': 1}"], "--env-kwargs"),
        ([POINT, "--env-kwargs", '{"colour": 1}'], "unexpected keyword argument 'colour'"),
        ([POINT, "--reward", "score.py"], "unknown reward 'score.py'"),
        ([POINT, "--reward", f"{REWARDS}:absent"], "no function named 'absent'"),
        ([POINT, "--reward", "os:getcwd"], "must take one argument"),
        ([POINT, "--reward", "grpc://localhost"], "host:port"),
        ([POINT, "--reward", "http://"], "no valid host"),
        ([POINT, "--reward", "http://127.0.0.1:1", "--headers", "secret"], "'Name: value'"),
        ([POINT, "--reward", "judge"], "needs --rubric"),
        ([POINT, "--selector", "nowhere"], "host:port"),
        ([POINT, "--judge-url", "http://me:key@127.0.0.1"], "give credentials in"),
        ([POINT, "--config", "absent.toml"], "cannot read absent.toml"),
        ([POINT, "--ledger", "absent"], "not a run folder"),
        ([POINT, "--key", "smiles"], "key needs deterministic"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(words, cause, pgkq_says):
    code, out, err = pgkq_says("train", *SHORT, *words)
    assert code
    assert (out, len(err.splitlines())) == ("", 1)
    assert cause in err
    assert not list(Path().iterdir())


def test_a_run_states_its_terms_first_and_ends_with_a_summary(pgkq_says):
    example = f"{ROOT}/examples/steady_pace.py:reward"
    words = ["HalfCheetah-v5", "--max-episode-steps", 20, "--reward", example, "--budget", 10]
    code, out, err = pgkq_says("train", *words, *SHORT, "--out", "run")
    assert code == 0
    assert "Budget: at most 10 paid episodes, in at most 2 iterations" in out.splitlines()[1]
    assert f"paid {progress('run')[-1]['paid']}/10" in out
    assert "too few for an interval" in out
    assert "left, return" in err
    assert {"iteration", "paid", "env_steps", "seconds"} <= progress("run")[0].keys()
    assert [line["env_steps"] for line in progress("run")] == [80, 160]


@pytest.mark.parametrize("present", ["notes.txt", "run.json"])
def test_an_existing_folder_is_never_overwritten(present, pgkq_says):
    Path("run").mkdir()
    Path("run", present).write_text("mine")
    assert "--out" in pgkq_says("train", POINT, *SHORT, "--out", "run")[2]
    assert [path.read_text() for path in Path("run").iterdir()] == ["mine"]


def test_flags_beat_a_config_file_as_windows_saves_it(pgkq_says):
    text = f"\ufeffenv = '{POINT}'\r\nbudget = 5\r\nminimize = true\r\nmax-episode-steps = 3\r\n"
    Path("run.toml").write_bytes(text.encode())
    assert pgkq_says("train", "--config", "run.toml", *SHORT, "--budget", 4, "--out", "run")[0] == 0
    saved = json.loads(Path("run/run.json").read_text())["settings"]
    assert (saved["budget"], saved["minimize"], saved["max_episode_steps"]) == (4, True, 3)


def test_a_misspelt_key_names_the_nearest(pgkq_says):
    Path("run.toml").write_text("itterations = 3")
    assert "did you mean 'iterations'" in pgkq_says("train", POINT, "--config", "run.toml")[2]


def test_check_says_its_price_first_and_then_what_it_found(pgkq_says, calls):
    code, out, _ = pgkq_says("check", f"{REWARDS}:counted", "--env", POINT, "--reward-delay", 0.1)
    assert code == 0
    assert out.startswith("This pays for 4 episodes")
    assert len(calls()) == 4
    found = dict(line.split(":", 1) for line in out.splitlines()[1:])
    assert found["Shape"].strip() == "one reward a step"
    assert found["Repeatability"].strip() == "the same score twice"
    assert float(found["Latency"].split()[0]) >= 0.1
    assert "for 100 episodes" in found["Projected"]


def test_check_shows_noise_and_failures(pgkq_says):
    Path("mine.py").write_text(
        "import random\nnoisy = lambda e: random.random()\nbad = lambda e: 1 / 0"
    )
    assert ", then " in pgkq_says("check", "mine.py:noisy", "--env", POINT)[1]
    code, out, _ = pgkq_says("check", "mine.py:bad", "--env", POINT)
    assert code == 1
    assert "ZeroDivisionError" in out


def test_mujoco_leaves_no_log_and_no_warning():
    result = command("check", "env", "--env", "HalfCheetah-v5", "--max-episode-steps", 2)
    assert result.returncode == 0
    assert "WARNING" not in result.stdout + result.stderr
    assert not Path("MUJOCO_LOG.TXT").exists()


def test_check_reads_a_training_file_and_never_pays_for_its_batch(pgkq_says, calls):
    lines = [f"env = '{POINT}'", f"reward = '{REWARDS}:counted'", "episodes = 256", "lag = 1"]
    Path("run.toml").write_text("\n".join(lines))
    assert pgkq_says("check", "--config", "run.toml")[0] == 0
    assert len(calls()) == 4


OLD_GYM = """
import gymnasium as gym, numpy as np

class Bare(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)
    def reset(self, **options): return np.zeros(2)
    def step(self, action): return np.zeros(2), 0, True, {}

class Seedless(Bare):
    def reset(self): return np.zeros(2), {}

class Four(Bare):
    def reset(self, **options): return np.zeros(2), {}
"""


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["old.py:Bare"], "returns (observation, info), got array"),
        (["old.py:Seedless"], "reset(*, seed=None"),
        (["old.py:Four"], "truncated, info), got 4 values"),
        ([POINT, "--info-keys", "sid"], "no 'sid'; did you mean 'side'?"),
    ],
)
def test_a_newcomers_mistake_is_named_before_anything_is_paid(words, cause, pgkq_says, calls):
    Path("old.py").write_text(OLD_GYM)
    code, _, error = pgkq_says("train", *words, "--reward", f"{REWARDS}:counted", *SHORT)
    assert (code, calls()) == (1, [])
    assert cause in error
