"""HTTP and gRPC rewards: faults, headers, TLS and tokens."""

import os
import signal
import threading
import time
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import pgkq
from tests.support.runs import (
    REWARDS,
    ROOT,
    Outside,
    command,
    episode,
    free_port,
    honest,
    outcome,
    process,
    progress,
    records,
    service,
    train,
)  # fmt: skip
from tests.support.scoring import scorer
from tests.support.web import scripted

SHORT = {"method": "all", "episodes": 2, "iterations": 1}
SECRET = "s3cret-value-0123"


def in_turn(*answers):
    left = list(answers)
    return lambda body, headers: left.pop(0)


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("answers", "expected", "attempts"),
    [
        ([(500, ""), (502, ""), (200, "2")], 2, 3),
        ([(429, "", {"retry-after": "0.1"}), (429, ""), (200, {"score": 2})], 2, 1),
        ([(202, ""), (202, ""), (500, ""), (200, {"score": 2})], 2, 1),
        ([(500, "down")] * 3, "gave up after 3 attempts: HTTP 500: down", 3),
        ([(200, "<html>3</html>")], "not JSON", 1),
        ([(200, {"value": 3})], "expected either", 1),
        ([(413, "too large")], "HTTP 413", 1),
    ],
)
def test_http_faults_are_retried_or_recorded(answers, expected, attempts, tmp_path):
    with scripted(in_turn(*answers)) as (url, received), scorer(tmp_path, url) as score:
        answer = score(episode())
    assert answer.score == expected if expected == 2 else expected in answer.failure.reason
    assert (answer.attempts, len(received)) == (attempts, len(answers))


def test_a_refused_connection_costs_no_attempt(tmp_path):
    port = free_port()
    with scorer(tmp_path, f"http://127.0.0.1:{port}/score", max_attempts=1) as score:
        score.ask(episode())
        time.sleep(1)
        with scripted(in_turn((200, "2")), port=port):
            assert (score(episode()).score, score(episode()).attempts) == (2, 1)


def test_https_takes_headers_and_a_private_ca_and_keeps_secrets_out(private_ca, capsys):
    def answer(body, headers):
        key = headers["x-api-key"]
        return (200, "2") if key == SECRET else (401, f"the key {key} is wrong")

    with scripted(answer, private_ca) as (url, _):
        url += f"?key={SECRET}"
        with pytest.raises(pgkq.PgkqError, match="certificate is not trusted"):
            train("run", url, **SHORT, quiet=False)
        with pytest.raises(pgkq.PgkqError, match=r"HTTP 401: the key \*\*\* is wrong"):
            pgkq.resume("run", url, ca_file="ca.pem", headers=[f"X-Api-Key: {SECRET}-old"])
        assert sum(record.attempts for record in records("run")) == 0
        with pytest.raises(pgkq.PgkqError, match="pass --reward"):
            pgkq.resume("run")
        assert pgkq.resume("run", url, headers=[f"X-Api-Key: {SECRET}"]).paid == 2
    assert SECRET.encode() not in stored_bytes("run") + str(capsys.readouterr()).encode()


def test_grpcs_takes_headers_and_a_private_ca(private_ca):
    def answer(request, context):
        assert dict(context.invocation_metadata())["x-api-key"] == SECRET
        return honest(request, context)

    pem = Path("server.pem").read_bytes()
    with Outside(answer).serving(credentials=grpc.ssl_server_credentials([(pem, pem)])) as address:
        with pytest.raises(pgkq.PgkqError, match=r"cannot reach.*(CERTIFICATE|handshake)"):
            train("run", address, patience=0.3, **SHORT)
        pgkq.resume("run", ca_file="ca.pem", headers=[f"x-api-key: {SECRET}"], patience=60)
    assert [(record.status, record.attempts) for record in records("run")] == [("scored", 1)] * 2


@pytest.mark.parametrize("words", [["serve", f"{REWARDS}:distance"], ["selector"]])
def test_listening_beyond_loopback_needs_a_token(words):
    refused = command(*words, "--port", 0, "--host", "0.0.0.0")
    assert refused.stderr == "pgkq: listening on 0.0.0.0 needs a token: set PGKQ_TOKEN\n"


def test_a_port_in_use_is_refused():
    with Outside().serving() as address:
        refused = command("serve", f"{REWARDS}:distance", "--port", address.rpartition(":")[2])
    assert "in use" in refused.stderr.splitlines()[-1]


def test_separate_services_with_tls_and_a_token_serve_two_runs_apart(private_ca, calls):
    guarded = [
        "--port",
        0,
        "--token",
        SECRET,
        "--tls-cert",
        "server.pem",
        "--tls-key",
        "server.pem",
    ]
    with (
        service("serve", f"{REWARDS}:counted", *guarded) as (reward, _),
        service("selector", *guarded) as (selector, _),
    ):
        credentials = grpc.ssl_channel_credentials(Path("ca.pem").read_bytes())
        for address, name in (reward, "RewardService"), (selector, "SelectorService"):
            with grpc.secure_channel(address.removeprefix("grpcs://"), credentials) as channel:
                request = health_pb2.HealthCheckRequest(service=f"pgkq.v1.{name}")
                assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1

        for remote in {"selector": selector}, {}:
            with pytest.raises(pgkq.PgkqError, match="wrong or missing token"):
                train(f"refused{len(remote)}", reward, ca_file="ca.pem", token="wrong", **remote)
        assert calls() == []

        options = {"reward": reward, "selector": selector, "ca_file": "ca.pem", "token": SECRET}
        options |= {"budget": 8, "iterations": 4}
        runs = [threading.Thread(target=train, args=[name], kwargs=options) for name in "ab"]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, runs))
    paid = [record.id for name in "ab" for record in records(name)]
    assert sorted(paid) == sorted(calls())
    assert len(set(paid)) == len(paid) == 2 * progress("a")[-1]["paid"]
    assert outcome("a") == outcome("b")
    assert SECRET.encode() not in stored_bytes("a") + stored_bytes("pgkq-state")


def test_a_run_folder_needs_nothing_of_its_remote_selector():
    def interrupt(line):
        if line.iteration == 2:
            raise KeyboardInterrupt

    server, options = Outside(), {"budget": 8, "iterations": 5, "lag": 1}
    with server.serving() as reward:
        with service("selector", "--port", 0) as (selector, _), pytest.raises(KeyboardInterrupt):
            train("moved", reward, selector=selector, on_iteration=interrupt, **options)
        pgkq.resume("moved", selector="")
        train("local", reward, **options)
    assert outcome("moved") == outcome("local")
    assert len(server.calls) == len(set(server.calls))


def test_the_node_example_serves_a_run_from_the_proto_alone():
    with process("node", ROOT / "examples/node/server.js", 0) as node:
        train("node", node.stdout.readline().split()[-1], **SHORT)
    train("python", f"{REWARDS}:distance", **SHORT)
    for theirs, ours in zip(records("node"), records("python"), strict=True):
        assert theirs.rewards == pytest.approx(ours.rewards, abs=1e-6)


def test_scores_that_come_in_as_a_run_is_interrupted_reach_its_folder():
    def interrupt_then_answer(request, context):
        if len(server.calls) == 1:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)
        return honest(request, context)

    server = Outside(interrupt_then_answer)
    with server.serving() as reward:
        with service("selector", "--port", 0) as (selector, _), pytest.raises(KeyboardInterrupt):
            train("run", reward, selector=selector, workers=1, **SHORT)
        assert {record.status for record in records("run")} == {"scored", "queued"}
        assert pgkq.resume("run", selector="").paid == len(server.calls) == 2
