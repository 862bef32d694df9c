import os
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import pgkq
from tests.support.runs import PGKQ, POINT, free_port, process, records, train
from tests.support.scoring import rolled_out, scorer

MARKUP = "<img src=x onerror=\"document.title='broken'\">"
expect.set_options(timeout=60_000)


def press(page, key, saved):
    expect(page.locator("#film")).to_be_visible()
    page.keyboard.press(key)
    expect(page.locator("#last")).to_have_text(saved)


def test_a_person_rates_a_run_from_the_keyboard_across_a_crash(page):
    Path("rubric.txt").write_text(f"Does the square walk right? {MARKUP}")
    Path("run.toml").write_text(f"env_kwargs.note = '''{MARKUP}'''\ninfo_keys = ['note']")
    port, secret = free_port(), os.environ | {"PGKQ_TOKEN": "let-me-in"}
    flags = [
        "--reward",
        "human",
        "--rubric",
        "rubric.txt",
        "--rating-port",
        port,
        "--config",
        "run.toml",
    ]
    flags += ["--method", "all", "--episodes", 3, "--iterations", 1, "--actors", 0, "--out", "run"]
    with process(*PGKQ, "train", POINT, *flags, env=secret) as first:
        first.stdout.readline()
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_label("Token").fill("let-me-in")
        page.keyboard.press("Enter")
        expect(page.locator("#waiting")).to_have_text("3 waiting")
        expect(page.locator("#budget")).to_have_text("3 of 3 in the budget used")
        expect(page.locator("#details")).to_contain_text(MARKUP)
        expect(page.locator("#rubric")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 1
        assert page.locator("#film").evaluate("film => film.naturalWidth") == 240
        page.keyboard.press("9")
        press(page, "4", "Saved: 4.")
    expect(page.locator("#status")).to_contain_text("not answering")

    with process(*PGKQ, "resume", "run", env=secret) as second:
        expect(page.locator("#waiting")).to_have_text("2 waiting")
        press(page, "s", "Skipped.")
        press(page, "1", "Saved: 1.")
        assert second.wait() == 0
    outcomes = sorted((record.score or 0, record.reason) for record in records("run"))
    assert outcomes == [(0, "skipped by the rater"), (1, ""), (4, "")]


def test_only_the_holder_of_the_token_rates_and_only_on_the_scale(tmp_path):
    (episode,) = rolled_out()
    with scorer(tmp_path, "human", rating_port=0) as score:
        score.ask(episode)
        with httpx.Client(base_url=score.backend.address, trust_env=False) as client:
            where = f"api/rating/{episode.id}"
            assert client.get("api/queue").status_code == 401
            assert client.post(where, json={"rating": 3}).status_code == 401
            client.headers["Authorization"] = f"Bearer {score.backend.link.partition('#')[2]}"
            for body in {"rating": 6}, {"rating": "3"}, {"rating": True}, {}, [3]:
                assert client.post(where, json=body).status_code == 400
        assert score.ask(episode).pending.queued


def test_the_page_needs_a_token_beyond_loopback():
    with pytest.raises(pgkq.PgkqError, match="needs a token"):
        train("run", "human", host="0.0.0.0")


def test_the_simulated_rater_is_labelled_and_can_be_learned_from(capsys):
    options = {"simulated_range": (6, 15), "simulated_skips": 0.15, "workers": 2}
    train("run", "simulated", budget=30, iterations=20, quiet=False, **options)
    assert "reward: a simulated rater" in capsys.readouterr().out
    assert {record.score for record in records("run")} <= {None, 1, 2, 3, 4, 5}
    assert "skipped by the simulated rater" in {record.reason for record in records("run")}
    assert pgkq.load_policy("run")([0.0])[0] > 0.3
