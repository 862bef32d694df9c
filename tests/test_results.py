"""evaluate, report, export and compare."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import grpc
import numpy as np
import onnxruntime
import pytest
from playwright.sync_api import expect
from tensorboardX.proto.event_pb2 import Event

import pgkq
from pgkq_protos.layout import Layout
from pgkq_selector.estimate import final_estimate
from pgkq_selector.ledger import Record
from tests.support import envs, modules
from tests.support.rewards import distance
from tests.support.runs import (
    ENVS,
    POINT,
    QUICK,
    REWARDS,
    ROOT,
    Outside,
    command,
    honest,
    outcome,
    progress,
    records,
    train,
    true_return,
)

MARKUP = "<img src=x onerror=\"document.title='broken'\"> $\\frac$"


def picky(episode):
    if episode.seed % 5 == 0:
        raise pgkq.Unscorable(MARKUP)
    return distance(episode)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    options = {"env_kwargs": {"note": MARKUP}, "info_keys": ["note"], "paid_per_batch": 3}
    folder = tmp_path_factory.mktemp("trained") / "run"
    return train(folder, picky, budget=100, iterations=20, select="random", **options).dir


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def test_an_evaluation_pays_for_fresh_episodes_and_leaves_the_run_alone(run, calls):
    before = outcome(run)
    done = command("evaluate", run, "--episodes", 12, "--reward", f"{REWARDS}:counted")
    assert "This pays for 12 episodes" in done.stdout
    assert "12 fresh episodes, most likely actions, 0 failed" in done.stdout
    assert "not the one that this run trained on" in done.stdout
    assert (len(calls()), outcome(run)) == (12, before)

    found = pgkq.evaluate(run, picky, episodes=40, video="walk.mp4")
    paid = records(run / "evaluations/002")
    assert found.failure_rate == np.mean([record.score is None for record in paid]) > 0
    assert found.interval[0] < found.mean < found.interval[1]
    assert found.mean == pytest.approx(true_return(run), abs=0.5)
    digests = [r.id[-8:] for part in ("", "evaluations/001") for r in records(run / part)]
    assert not {record.id[-8:] for record in paid} & set(digests)
    with av.open("walk.mp4") as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]
    assert len(frames) == 9
    assert frames[-1][60].argmin() > frames[0][60].argmin() + 30


def test_a_stopped_evaluation_goes_on_without_paying_again(run):
    def broke(request, context):
        if len(server.calls) == 4:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no credit")
        return honest(request, context)

    with (server := Outside(broke)).serving() as address:
        with pytest.raises(pgkq.PgkqError, match="no credit"):
            pgkq.evaluate(run, address, episodes=6, workers=1)
        assert pgkq.evaluate(run, address, episodes=6, workers=1).scored == 6
    assert (len(server.calls), len(set(server.calls))) == (7, 6)


def test_one_unscorable_episode_that_keeps_recurring_is_no_outage():
    def refuse(episode):
        raise pgkq.Unscorable("not this basket")

    train("shop", env=f"{ENVS}:Shop", budget=4, iterations=1)
    with pytest.raises(pgkq.PgkqError, match="no episode got a score: not this basket"):
        pgkq.evaluate("shop", refuse, episodes=20)
    assert [record.status for record in records("shop/evaluations/001")] == ["failed"] * 20


def test_a_video_that_cannot_be_made_costs_nothing(run, calls):
    with pytest.raises(pgkq.PgkqError, match="cannot write the video"):
        pgkq.evaluate(run, f"{REWARDS}:counted", episodes=3, video="nowhere/walk.gif")
    assert not calls()


def test_rqmc_narrows_the_interval_of_an_exploring_policy(run):
    def last_action(episode):
        return episode.actions[-1, 0]

    rqmc, plain = (
        pgkq.evaluate(run, last_action, episodes=128, explore=True, sampling=sampling)
        for sampling in ("rqmc", "random")
    )
    assert (rqmc.scrambles, plain.scrambles) == (8, 0)
    assert np.ptp(rqmc.interval) < 0.6 * np.ptp(plain.interval)
    assert plain.interval[0] - 0.02 < rqmc.mean < plain.interval[1] + 0.02


def test_the_interval_from_scrambles_holds_when_their_episodes_move_together():
    rng, held = np.random.default_rng(0), []
    owners = {str(i): i % 8 for i in range(40)}
    for _ in range(300):
        scores = rng.normal(size=8)[list(owners.values())] + 0.1 * rng.normal(size=40)
        paid = [Record(id=i, iteration=1, purpose="random", score=scores[int(i)]) for i in owners]
        low, high = final_estimate(paid, [], owners).interval
        held.append(low < 0 < high)
    assert 0.92 < np.mean(held) < 0.99


def test_the_report_shows_runs_in_a_browser_and_keeps_text_as_text(run, page):
    other = train("<b>other", method="kq-reward", paid_per_batch=2, iterations=2).dir
    Path("empty").mkdir()
    shutil.copy(other / "run.json", "empty")
    assert command("report", run, other, "empty").stdout == "report.html\n"
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("report.html").absolute().as_uri())
    assert (len(requests), page.title()) == (1, "pgkq: run, <b>other, empty")
    assert page.locator("img, script, b").count() == 0
    last, first = progress(run)[-1], page.locator("section").first
    expect(page.locator("#summary tr").nth(1)).to_contain_text(
        f"{last['evaluation']['mean']:.4g}, "
    )
    expect(first.locator(".failures")).to_contain_text(f"{last['failed']}{MARKUP}")
    best = max(record.score or 0 for record in records(run))
    expect(first.locator(".best tr").nth(1)).to_contain_text(f"{best:.4g}")
    expect(first.locator(".best tr").nth(1)).to_contain_text(MARKUP)
    expect(first.locator(".time")).to_contain_text("rollout")
    for label in "paid episodes", "seconds", "paid score", "predicted return":
        expect(page.locator("svg text", has_text=label).first).to_be_visible()


def test_a_folder_of_runs_stands_for_those_runs(run):
    for name in "left", "right":
        shutil.copytree(run, Path("pair", name))
    text = pgkq.report("pair", run).read_text()
    assert all(f"{name}<" in text for name in ("left", "right"))


def test_tensorboard_gets_each_iteration(run):
    (path,) = (run / "tensorboard").iterdir()
    data, paid = path.read_bytes(), {}
    while data:  # each record is a length, its checksum, an event, and that one's checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        paid.update(
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "spent/paid"
        )
    assert paid == {line["iteration"]: line["paid"] for line in progress(run)}


@pytest.mark.parametrize(
    ("env", "kwargs", "settings"),
    [
        ("Spaces", {"action": "multi"}, {}),
        ("Spaces", {"action": "unbounded"}, {}),
        ("Lamp", {"nested": True}, {}),
        ("Shop", {"mask": "info"}, {}),
        ("Point", {}, {"algo": "sac", "episodes": 2, "policy": modules.Small}),
    ],
    ids=str,
)
def test_the_exported_policy_gives_the_same_actions(env, kwargs, settings):
    train("run", env=f"{ENVS}:{env}", env_kwargs=kwargs, budget=8, iterations=3, **settings)
    session = onnxruntime.InferenceSession(pgkq.export("run")[0])
    assert str(ROOT).encode() not in Path("run/export/policy.onnx").read_bytes()
    env, act = getattr(envs, env)(**kwargs), pgkq.load_policy("run")
    env.observation_space.seed(0)
    for size in 1, 50:
        seen = [env.observation_space.sample() for _ in range(size)]
        parts = Layout.of(env.observation_space).stack(seen)
        inputs, masks = {path or "observation": part for path, part in parts.items()}, [None] * size
        if isinstance(env, envs.Shop):
            masks = inputs["action_mask"] = np.random.default_rng(0).random((size, 7)).argsort() < 3
        expected = np.array([act(one, mask=mask) for one, mask in zip(seen, masks, strict=True)])
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5, strict=True)


def test_an_export_needs_no_pgkq_and_has_the_best_design_and_a_safe_table():
    options = {"info_keys": ["name"], "minimize": True, "budget": 20, "iterations": 5}
    train("run", env=f"{ENVS}:Shop", env_kwargs={"mask": "observation"}, **options)
    assert len(command("export", "run", "--out", "out").stdout.split()) == 3
    with open("out/ledger.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["id"], float(row["return"])) for row in rows] == [
        (r.id, r.score) for r in records("run")
    ]
    assert all(row["info.name"] == "'=" + "+".join(row["actions"][1::2]) for row in rows)
    best = json.loads(Path("out/best.json").read_text())
    assert best["return"] == sum(best["actions"]) == min(r.score for r in records("run"))
    assert best["info"]["name"][-1].startswith("=")
    assert str(ROOT).encode() not in Path("out/policy.onnx").read_bytes()
    script = (
        "import sys, onnxruntime, numpy\n"
        "run = onnxruntime.InferenceSession('out/policy.onnx').run\n"
        "print(*run(None, {'action_mask': numpy.int8([[0, 0, 0, 0, 1, 0, 0]])})[0])\n"
        "assert not {'torch', 'ray', 'pgkq'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "4\n"


def test_a_comparison_states_its_cost_keeps_to_it_and_is_not_paid_for_twice(calls, capsys):
    def decline():
        assert "at most 90 episodes" in capsys.readouterr().out
        raise KeyboardInterrupt

    options = QUICK | {"budget": 30, "iterations": 10, "out": "three"}
    with pytest.raises(KeyboardInterrupt):
        pgkq.compare(POINT, f"{REWARDS}:counted", confirm=decline, **options)
    assert not calls()
    found = pgkq.compare(POINT, f"{REWARDS}:counted", **options)
    paid = calls()
    assert 30 < len(set(paid)) == len(paid) <= 90
    assert {arm: [e.scored for e in found[arm]] for arm in found} == {arm: [3] for arm in found}
    assert len(records("three/plain-0")) == 27
    assert "chosen" in {r.purpose for r in records("three/pgkq-0")}
    assert "chosen" not in {r.purpose for r in records("three/random-choice-0")}
    assert "plain-0" in Path("three/report.html").read_text()
    assert (pgkq.compare(POINT, f"{REWARDS}:counted", **options), calls()) == (found, paid)
