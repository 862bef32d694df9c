"""One contract, which every back end of the reward server must keep."""

import asyncio
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from pgkq_protos.v1 import reward_pb2 as pb
from tests.support.runs import Outside, wait_until
from tests.support.scoring import rolled_out, scorer
from tests.support.web import completion, scripted

# Each back end rates an episode 4, and fails on the one whose id is "bad".
PROGRAM = """
import json, os
episode = json.load(open("episode.json"))
print(episode["id"], file=open(os.environ["CALLS"], "a"))
open("score.json", "w").write("oops" if episode["id"] == "bad" else "4")
"""


def note(episode_id):
    import os

    with open(os.environ["CALLS"], "a") as file:
        print(episode_id, file=file)
    return episode_id != "bad"


def plain(episode):
    return 4 if note(episode.id) else None


async def awaited(episode):
    await asyncio.sleep(0)
    return plain(episode)


def over_grpc(request, context):
    result = {"score": 4} if note(request.episode.id) else {}
    return pb.ScoreResponse(episode_id=request.episode.id, **result)


def over_http(body, headers):
    assert headers["idempotency-key"] == body["id"]
    return (200, {"score": 4}) if note(body["id"]) else (422, "no")


def judging(body, headers):
    is_bad = '"terminated":true' in body["messages"][1]["content"]
    return 200, completion(
        '{"score": 4}' if note("bad" if is_bad else "good") else "Four, I think."
    )


def rate(page, episode_id):
    headers = {"Authorization": f"Bearer {page.link.partition('#')[2]}"}
    with httpx.Client(base_url=page.address, headers=headers, trust_env=False) as client:
        wait_until(lambda: client.get("api/queue").json()["episode"])
        rating = 4 if note(episode_id) else None
        assert client.post(f"api/rating/{episode_id}", json={"rating": rating}).status_code == 204


def reward_options(kind, stack):
    Path("rubric.txt").write_text("Walk right.")
    Path("score.py").write_text(PROGRAM)
    if kind in ("http", "judge"):
        url = stack.enter_context(scripted(over_http if kind == "http" else judging))[0]
        judge = {"judge_url": url, "judge_model": "m", "rubric": "rubric.txt", "judge_rpm": 6000}
        return {"reward": url} if kind == "http" else {"reward": "judge", **judge}
    if kind == "grpc":
        return {"reward": stack.enter_context(Outside(over_grpc).serving())}
    return {
        "plain": {"reward": plain},
        "async": {"reward": awaited},
        "cmd": {"reward": f"cmd:{sys.executable} score.py"},
        "human": {"reward": "human", "rating_port": 0},
        "env": {"reward": "env"},
        "simulated": {
            "reward": "simulated",
            "simulated_range": (0, 9),
            "simulated_noise": 0.1,
            "simulated_skips": 0,
        },
    }[kind]


@pytest.mark.parametrize(
    "kind", ["plain", "async", "cmd", "http", "grpc", "judge", "human", "env", "simulated"]
)
def test_it_scores_once_fails_alone_and_remembers_across_a_restart(kind, tmp_path, calls):
    good = replace(rolled_out()[0], id="good", terminated=False)
    replays = kind in ("env", "simulated")
    bad = replace(good, id="bad", terminated=True, seed=good.seed + replays)
    with ExitStack() as stack:
        options = reward_options(kind, stack)
        with scorer(tmp_path, **options) as score:
            answers = []
            for episode in bad, good:
                if kind == "human":
                    assert score.ask(episode).pending.queued
                    rate(score.backend, episode.id)
                answers.append(score(episode))
            assert [score(bad), score(good)] == answers
        with scorer(tmp_path, **options) as score:
            assert [score.ask(bad), score.ask(good)] == answers

    assert [answer.episode_id for answer in answers] == ["bad", "good"]
    assert answers[0].failure.reason
    true = 2 - abs(good.observations[1:, 0] - 1)
    if kind == "env":
        assert answers[1].rewards.values == pytest.approx(true)
    else:
        assert answers[1].score == (round(1 + 4 * min(true.sum() / 9, 1)) if replays else 4)
    assert calls() == ([] if replays else ["bad", "good"])
