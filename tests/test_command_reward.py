import json
from pathlib import Path

import pytest

import pgkq
from pgkq_protos.codec import encode_episode
from pgkq_protos.transport import Endpoint
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1.reward_pb2_grpc import RewardServiceStub
from tests.support.runs import episode, service, wait_until
from tests.support.scoring import scorer


def program(text):
    Path("my score.sh").write_text(f"#!/bin/sh\n{text}\n")
    Path("my score.sh").chmod(0o755)
    return "cmd:'./my score.sh' {score}"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"1.5\n", 1.5), (b"\xef\xbb\xbf -2e-1\r\n", -0.2), (b"  .5", 0.5), (b"+1.0E+01", 10),
        ("3".encode("utf-16"), 3), (b'{"score": 0}', 0), (b"[1, 2, 3]", [1, 2, 3]),
        (b'{"rewards": [1, 2, 3], "id": "one"}', [1, 2, 3]),
        (b"", "no score"), (b"1,5", "neither JSON"), (b"1_5", "neither JSON"), (b"NaN", "nan"),
        (b"score: 3", "neither JSON"), (b"1\n2\n3\n", "neither JSON"), (b"null", "got None"),
        (b'{"error": "diverged"}', "diverged"), (b'{"score": "3"}', "got '3'"),
        (b'{"score": 1, "id": "two"}', "for episode 'two'"),
    ],
)  # fmt: skip
def test_the_score_file_is_read_strictly(content, expected, tmp_path):
    Path("given").write_bytes(content)
    with scorer(tmp_path, program(f'cp "{tmp_path}/given" "$1"')) as score:
        answer = score(episode())
    if isinstance(expected, str):
        assert expected in answer.failure.reason
    else:
        assert not answer.HasField("failure")
        assert (answer.rewards.values or answer.score) == expected


def test_output_is_kept_and_never_taken_for_a_score(tmp_path, monkeypatch):
    monkeypatch.setenv("PGKQ_TOKEN", "not-for-the-program")
    with scorer(tmp_path, program("echo 42$PGKQ_TOKEN"), cmd_root="elsewhere") as score:
        answer = score(episode(info={"name": ["$(touch pwned)"] * 3}))
    assert "left no score" in answer.failure.reason
    assert Path("elsewhere/one/output.log").read_text() == "42\n"
    given = json.loads(Path("elsewhere/one/episode.json").read_text())
    assert (given["actions"], given["info"]["name"][0]) == ([[1], [2], [3]], "$(touch pwned)")


def test_a_program_that_fails_has_no_score_whatever_it_wrote(tmp_path):
    with scorer(
        tmp_path, program('echo 1 > "$PGKQ_SCORE"; echo out of memory >&2; exit 3')
    ) as score:
        assert (
            score(episode()).failure.reason == "the program ended with exit code 3: out of memory"
        )


def test_a_deferred_job_answers_later_and_is_submitted_once(tmp_path):
    submit = program(f"echo submitted >> {tmp_path}/jobs")
    for _ in range(2):
        with scorer(tmp_path, submit, cmd_deferred=True) as score:
            assert score.ask(episode()).HasField("pending")
            wait_until(Path("jobs").exists)
    with scorer(tmp_path, submit, cmd_deferred=True) as score:
        Path("calls/one/score.json").write_text("8")
        assert score(episode()).score == 8
    assert Path("jobs").read_text() == "submitted\n"


@pytest.mark.parametrize(("ending", "expected"), [("", 5), ("exit 1", None)])
def test_a_program_that_outlives_its_server_is_not_run_again(ending, expected, tmp_path):
    slow = program(
        f'echo run >> ../../runs; echo 5 > "$1"; until [ -e ../go ]; do sleep 0.05; done; {ending}'
    )
    with service("serve", slow, "--port", 0, "--state", tmp_path) as (address, _):
        with Endpoint(target=address.removeprefix("grpc://")).connect(10) as channel:
            RewardServiceStub(channel).Score(pb.ScoreRequest(episode=encode_episode(episode())))
        wait_until(Path("calls/one/score.json").exists)
    with scorer(tmp_path, slow) as score:
        assert score.ask(episode()).HasField("pending")
        Path("calls/go").touch()
        answer = score(episode())
    assert (answer.score if answer.HasField("score") else None) == expected
    assert Path("runs").read_text() == "run\n"


def test_a_missing_program_is_named_before_anything_starts(tmp_path):
    with (
        pytest.raises(pgkq.PgkqError, match="no-such-solver is not found"),
        scorer(tmp_path, "cmd:no-such-solver"),
    ):
        pass
