import os
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import pgkq
from pgkq_evaluator.values import as_reward
from tests.support.runs import ENVS, episode, records, train, wait_until
from tests.support.scoring import scorer


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, 2), (True, 1), (np.float16(2), 2), (np.array(2), 2), (Decimal("2.5"), 2.5),
        (torch.tensor(2.0, requires_grad=True), 2), (torch.ones(1, 1, dtype=torch.bfloat16), 1),
        ([1, 2, 3], [1, 2, 3]), (np.arange(3)[:, None], [0, 1, 2]), (torch.ones(3), [1, 1, 1]),
        ((torch.tensor(1), np.int8(2), 3.0), [1, 2, 3]),
    ],
)  # fmt: skip
def test_ordinary_return_types_work(value, expected):
    assert as_reward(value, 3) == expected


@pytest.mark.parametrize(
    ("value", "steps"),
    [
        (None, 3), (np.nan, 3), (np.inf, 3), ([1, None, 3], 3), ([1, np.nan, 3], 3), ([1, 2], 3),
        ([1], 2), ([1, 2, 3, 4], 3), ([], 3), ("3", 3), ({"score": 1}, 3), (1j, 3),
        (np.ones((2, 2)), 4), ([[1], [2, 3]], 3), (np.ma.masked, 3),
    ],
)  # fmt: skip
def test_anything_doubtful_is_a_failure(value, steps):
    with pytest.raises(pgkq.Unscorable):
        as_reward(value, steps)


def test_raising_crashing_and_hanging_each_cost_one_episode():
    def reward(episode):
        match int(episode.id.split("-")[2]):
            case 0:
                raise pgkq.Unscorable("not a molecule")
            case 1:
                return {}["mass"]
            case 2:
                os.abort()
            case 3:
                Path("hung").write_text(str(os.getpid()))
                time.sleep(600)
        return 1

    line = reward.__code__.co_firstlineno + 5
    train("run", reward, method="all", episodes=6, iterations=1, timeout=3)
    assert [(record.score, record.reason) for record in records("run")] == [
        (None, "not a molecule"),
        (None, f"KeyError: 'mass' (in reward, line {line})"),
        (None, "its process ended with signal SIGABRT"),
        (None, "no score within the timeout of 3 s"),
        (1, ""),
        (1, ""),
    ]
    assert not psutil.pid_exists(int(Path("hung").read_text()))


def test_workers_score_at_the_same_time(tmp_path):
    def meet(episode):
        Path(f"{episode.id}.here").touch()
        while len(list(Path().glob("*.here"))) < 4:
            time.sleep(0.01)
        return os.getpid()

    with scorer(tmp_path, meet, workers=4) as score, ThreadPoolExecutor(4) as threads:
        answers = threads.map(score, [episode(name) for name in "abcd"])
        assert len({answer.score for answer in answers} - {0}) == 4


def test_a_late_score_is_kept_and_a_hung_call_is_ended(tmp_path):
    with scorer(tmp_path, lambda episode: time.sleep(episode.seed) or 7) as score:
        assert score(episode("late", seed=1), timeout=0.6).score == 7
        assert "timeout" in score(episode("hung", seed=600), timeout=0.2).failure.reason
        assert score(episode("next")).score == 7


def test_a_call_cut_off_by_a_restart_is_repeated_counted_and_capped(tmp_path):
    def endless(episode):
        with open("calls", "a") as calls:
            calls.write("x")
        time.sleep(600)

    Path("calls").touch()
    for attempt in 1, 2:
        with scorer(tmp_path, endless, max_attempts=2) as score:
            score.ask(episode(), timeout=4)
            wait_until(lambda attempt=attempt: len(Path("calls").read_text()) == attempt)
            assert score.ask(episode(), timeout=0.1).attempts == attempt
    with scorer(tmp_path, endless, max_attempts=2) as score:
        assert score(episode()).failure.reason.startswith("gave up after 2 attempts")
    assert Path("calls").read_text() == "xx"


def test_a_reward_file_finds_its_siblings(tmp_path):
    Path("mine").mkdir()
    Path("mine/helper.py").write_text("VALUE = 6")
    Path("mine/reward.py").write_text("from helper import VALUE\nscore = lambda episode: VALUE")
    with scorer(tmp_path, "mine/reward.py:score") as score:
        assert score(episode()).score == 6


def test_a_replay_that_drifts_is_no_score():
    with pytest.raises(pgkq.PgkqError, match="replay drifted from the episode at step 1"):
        train("run", env=f"{ENVS}:Broken", env_kwargs={"how": "unseeded"}, method="all")
    assert not any(record.score is not None for record in records("run"))


def test_a_run_in_which_every_score_failed_is_an_error(capsys):
    with pytest.raises(pgkq.PgkqError, match=r"every score failed.*got None"):
        train("run", lambda episode: None, budget=3, iterations=3)
    assert "An episode got no score: expected a number" in capsys.readouterr().err
