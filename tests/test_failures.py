"""Slow, failing and lying reward servers, as a run meets them."""

import threading
import time
from collections import Counter
from itertools import cycle

import grpc
import numpy as np
import pytest

import pgkq
from pgkq_protos.codec import decode_episode
from pgkq_protos.v1 import reward_pb2 as pb
from tests.support.runs import Outside, free_port, honest, progress, records, train, wait_until

ONE_BATCH = {"method": "all", "episodes": 4, "iterations": 1}


def only_first(answer):
    return lambda request, context: (answer if "-0000-" in request.episode.id else honest)(
        request, context
    )


def reply(**fields):
    return lambda request, context: pb.ScoreResponse(**{"episode_id": request.episode.id, **fields})


def abort(code, message="the solver said no"):
    return lambda request, context: context.abort(code, message)


@pytest.mark.parametrize(
    ("answer", "reason", "attempts"),
    [
        (reply(), "no score in it", 1),
        (reply(score=np.nan), "was nan", 1),
        (reply(score=-np.inf), "was -inf", 1),
        (reply(rewards={"values": [1.0] * 99}), "rewards, got 99", 1),
        (reply(score=1, episode_id="another"), "for episode 'another'", 1),
        (reply(failure={"reason": "the mesh diverged"}), "the mesh diverged", 1),
        (abort(grpc.StatusCode.INVALID_ARGUMENT), "the solver said no", 1),
        (abort(grpc.StatusCode.INTERNAL), "gave up after 3 attempts: the solver said no", 3),
    ],
)
def test_a_bad_answer_costs_that_episode_only(answer, reason, attempts):
    server = Outside(only_first(answer))
    with server.serving() as address:
        train("run", address, **ONE_BATCH)
    first, *others = records("run")
    assert (first.status, first.score, first.attempts) == ("failed", None, attempts)
    assert reason in first.reason
    assert server.calls.count(first.id) == attempts
    line = progress("run")[0]
    assert (line["paid"], line["failed"], line["repeated"]) == (4, 1, attempts - 1)
    assert line["measured_return"] == pytest.approx(np.mean([record.score for record in others]))


def test_a_score_of_zero_is_a_score():
    with Outside(reply(score=0)).serving() as address:
        train("run", address, **ONE_BATCH)
    assert [(record.status, record.score) for record in records("run")] == [("scored", 0)] * 4


def test_quadrature_weights_are_recomputed_over_the_scored_episodes():
    failed = set()

    def answer(request, context):
        if len(failed) < 2:
            failed.add(request.episode.id)
            return reply(failure={})(request, context)
        return reply(rewards={"values": [5.0] + [0] * (request.episode.actions.shape[0] - 1)})(
            request, context
        )

    with Outside(answer).serving() as address:
        train("run", address, method="kq-return", iterations=1, workers=1)
    assert progress("run")[0]["failed"] == 2
    assert progress("run")[0]["predicted_return"] == pytest.approx(5)


def test_polls_are_not_attempts_and_queueing_is_not_timed():
    began = time.monotonic()

    def answer(request, context):
        is_queued = time.monotonic() < began + 2
        return (reply(pending={"queued": True}) if is_queued else honest)(request, context)

    server = Outside(answer)
    with server.serving() as address:
        train("run", address, timeout=0.7, **ONE_BATCH)
    assert len(server.calls) > 4
    assert [(record.status, record.attempts) for record in records("run")] == [("scored", 1)] * 4


def test_a_poll_that_breaks_may_be_billed_again_so_it_counts():
    answers = cycle([reply(pending={}), abort(grpc.StatusCode.INTERNAL)])
    server = Outside(lambda *call: next(answers)(*call))
    with server.serving() as address, pytest.raises(pgkq.PgkqError, match="gave up after 3"):
        train("run", address, **ONE_BATCH | {"episodes": 1})
    assert len(server.calls) == 6


def test_a_busy_answer_after_a_quiet_spell_is_waited_out():
    answers = iter([honest, abort(grpc.StatusCode.RESOURCE_EXHAUSTED), honest])
    options = ONE_BATCH | {"episodes": 1, "iterations": 2, "patience": 2}
    with Outside(lambda *call: next(answers)(*call)).serving() as address:
        run = train(
            "run", address, on_iteration=lambda line: time.sleep(2.1 * (line.paid == 1)), **options
        )
    assert run.paid == 2


def test_training_goes_on_past_a_timeout_and_keeps_the_late_score():
    released = threading.Event()

    def late(request, context):
        released.wait("-00001-" in request.episode.id and 60)
        return honest(request, context)

    def after(line):
        if line.iteration == 1:
            assert records("run")[0].status == "overdue"
            released.set()
            wait_until(lambda: records("run")[0].status == "scored")

    with Outside(only_first(late)).serving() as address:
        train("run", address, timeout=1, on_iteration=after, **ONE_BATCH | {"iterations": 2})
    assert [line["failed"] for line in progress("run")] == [1, 0]


def test_with_lag_training_runs_ahead_of_the_scores():
    lines = []

    def answer(request, context):
        wait_until(lambda: len(lines) >= 2)
        return honest(request, context)

    with Outside(answer).serving() as address:
        train("run", address, lag=2, on_iteration=lines.append, **ONE_BATCH | {"iterations": 4})
    assert [line.kl is None for line in lines] == [True, True, False, False]
    assert lines[-1].paid == 8


def test_two_hundred_slots_can_be_filled():
    together = threading.Barrier(200, timeout=60)
    with Outside(lambda *call: (together.wait(), honest(*call))[1]).serving() as address:
        train(
            "run",
            address,
            episodes=256,
            paid_per_batch=200,
            workers=200,
            budget=200,
            method="kq-reward",
            select="random",
            iterations=1,
        )
    assert Counter(record.status for record in records("run") if record.purpose == "random") == {
        "scored": 200
    }


def test_a_server_that_starts_late_and_takes_two_calls_at_once_costs_nothing_extra():
    port, server = free_port(), Outside(lambda *call: (time.sleep(0.1), honest(*call))[1])
    options = {"reward": f"grpc://127.0.0.1:{port}", **ONE_BATCH, "episodes": 8}
    run = threading.Thread(target=train, args=["run"], kwargs=options)
    run.start()
    time.sleep(2)
    with server.serving(port, maximum_concurrent_rpcs=2):
        run.join()
    assert [(record.status, record.attempts) for record in records("run")] == [("scored", 1)] * 8
    assert len(server.calls) == 8


@pytest.mark.parametrize(
    ("answer", "message", "most_paid"),
    [
        (abort(grpc.StatusCode.PERMISSION_DENIED, "the licence expired"), "the licence expired", 0),
        (
            reply(failure={"reason": "no such column"}),
            "8 scores in a row failed.*no such column",
            8,
        ),
    ],
)
def test_a_lasting_fault_stops_the_run_early_and_resumably(answer, message, most_paid):
    server = Outside(answer)
    with server.serving() as address:
        with pytest.raises(pgkq.PgkqError, match=message):
            train("run", address, method="all", iterations=2, workers=1)
        assert sum(record.attempts for record in records("run")) == most_paid
        server.answer = honest
        assert pgkq.resume("run").paid == 32
    assert sum(record.status == "scored" for record in records("run")) == 32 - most_paid


def test_an_unreachable_server_stops_the_run_with_nothing_paid():
    with pytest.raises(pgkq.PgkqError, match="cannot reach the reward server"):
        train("run", f"grpc://127.0.0.1:{free_port()}", patience=0.5, **ONE_BATCH)
    assert {(record.status, record.attempts) for record in records("run")} == {("queued", 0)}


@pytest.mark.parametrize("settings", [{"budget": 120}, {"method": "all"}], ids=str)
def test_failures_that_follow_from_behaviour_do_not_draw_the_policy(settings):
    """Further is better, but an episode that ends past 1.2 gets no score. The end is at 2.4."""

    def answer(request, context):
        end = decode_episode(request.episode).observations[-1, 0]
        return (reply(failure={"reason": "diverged"}) if end > 1.2 else reply(score=end))(
            request, context
        )

    with Outside(answer).serving() as address:
        train(
            "run",
            address,
            iterations=40,
            max_failures=100,
            learning_rate=None,
            epochs=10,
            **settings,
        )
    act, position = pgkq.load_policy("run"), np.zeros(1, np.float32)
    for _ in range(8):
        position = position + 0.3 * act(position)
    assert 0.3 < position[0] < 1.2
