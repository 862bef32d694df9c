"""`human`: a web page that plays each chosen episode and takes a rating."""

import hmac
import io
import secrets
import socket
import sys
import threading
from dataclasses import dataclass, field
from importlib import resources
from typing import Any
from urllib.parse import quote

import flask
from PIL import Image
from werkzeug.serving import WSGIRequestHandler, make_server

from pgkq_evaluator.backends.viewing import Renderer, read_rubric
from pgkq_evaluator.job import Job
from pgkq_protos.codec import to_json
from pgkq_protos.errors import PgkqError, Unscorable
from pgkq_protos.settings import RewardSettings
from pgkq_protos.transport import check_exposure, join_host_port, read_pem, token_of

FRAMES = 120
MAX_LEVELS = 11
POLICY = "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'"
FILES = {"": "text/html", "page.js": "text/javascript", "page.css": "text/css"}


@dataclass
class _Item:
    job: Job
    film: bytes
    rating: int | None = None
    answered: threading.Event = field(default_factory=threading.Event)


class _Silent(WSGIRequestHandler):
    def log(self, *args: Any) -> None:
        """Requests are not news."""


class RatingPage:
    """Episodes wait as "queued", so no timeout runs while a person is away."""

    def __init__(self, settings: RewardSettings) -> None:
        check_exposure(settings, token_of(settings))
        low, high = settings.scale
        if low < 0 or high >= MAX_LEVELS:
            raise PgkqError(
                "a person's ratings come from the digit keys: use a scale within 0 to 10"
            )
        self._settings, self._rubric = settings, read_rubric(settings)
        # Even on loopback, other users and other web pages must not be able to rate.
        self._token = token_of(settings) or secrets.token_urlsafe(16)
        self._items: dict[str, _Item] = {}
        self._counts = {"paid": 0, "budget": 0}
        self._lock = threading.Lock()
        self._renderer = Renderer(settings, FRAMES)
        try:
            self._server = self._listen()
        except BaseException:
            self._renderer.close()
            raise
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        place = join_host_port(settings.host, self._server.port)
        self.address = f"http{'s' if settings.tls_cert else ''}://{place}/"
        self.link = f"{self.address}#{quote(self._token)}"
        shown = f"{self.address} (it asks for the token)" if token_of(settings) else self.link
        print(f"Rate episodes at {shown}", file=sys.stderr, flush=True)

    def _listen(self) -> Any:
        settings, tls = self._settings, None
        if settings.tls_cert and settings.tls_key:
            read_pem(settings.tls_cert), read_pem(settings.tls_key)
            tls = str(settings.tls_cert), str(settings.tls_key)
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            with socket.create_server(
                (settings.host, settings.rating_port), family=family
            ) as bound:
                port = bound.getsockname()[1]
                options: dict[str, Any] = {"request_handler": _Silent, "ssl_context": tls}
                return make_server(
                    settings.host, port, self._app(), True, fd=bound.fileno(), **options
                )
        except OSError as error:
            raise PgkqError(
                f"cannot serve the rating page on port {settings.rating_port}: {error}"
            ) from None

    def score(self, job: Job) -> int:
        item = _Item(job, _animation(*self._renderer.film(job)))
        with self._lock:
            self._items[job.episode.id] = item
        while not item.answered.wait(0.1):
            job.pause(0)
        if item.rating is None:
            raise Unscorable("skipped by the rater")
        return item.rating

    def _app(self) -> flask.Flask:
        app = flask.Flask(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = 4096
        app.before_request(self._admit)
        app.after_request(_harden)
        for name in FILES:
            app.add_url_rule(f"/{name}", f"file-{name}", _file, defaults={"name": name})
        app.add_url_rule("/api/queue", view_func=self._queue)
        app.add_url_rule("/api/film/<episode_id>", view_func=self._film)
        app.add_url_rule("/api/rating/<episode_id>", view_func=self._rate, methods=["POST"])
        return app

    def _admit(self) -> None:
        given = flask.request.headers.get("Authorization", "").encode()
        is_api = flask.request.path.startswith("/api/")
        if is_api and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            flask.abort(401)

    def _queue(self) -> flask.Response:
        with self._lock:
            jobs = [item.job for item in self._items.values()]
        if jobs:
            self._counts = {
                "paid": max(j.paid for j in jobs),
                "budget": max(j.budget for j in jobs),
            }
        first = jobs and {
            "id": jobs[0].episode.id,
            "steps": len(jobs[0].episode),
            "info": jobs[0].episode.last_info,
        }
        view = {"episode": first or None, "waiting": len(jobs), "rubric": self._rubric}
        body = to_json({**view, **self._counts, "scale": self._settings.scale})
        return flask.Response(body, mimetype="application/json")

    def _film(self, episode_id: str) -> flask.Response:
        item = self._items.get(episode_id) or flask.abort(404)
        return flask.Response(item.film, mimetype="image/webp")

    def _rate(self, episode_id: str) -> tuple[str, int]:
        body, (low, high) = flask.request.get_json(), self._settings.scale
        rating = body.get("rating", "") if isinstance(body, dict) else ""
        if rating is not None and not (type(rating) is int and low <= rating <= high):
            flask.abort(400)
        with self._lock:
            item = self._items.pop(episode_id, None) or flask.abort(409)
        item.rating = rating
        item.answered.set()
        with item.job.changed:  # the page moves on only once the rating is on disk
            is_done = item.job.changed.wait_for(lambda: item.job.is_done, 30)
        return "", 204 if is_done and not item.job.fault else 503

    def close(self) -> None:
        self._server.shutdown()
        self._renderer.close()


def _file(name: str) -> flask.Response:
    path = resources.files("pgkq_evaluator") / "page" / (name or "index.html")
    return flask.Response(path.read_bytes(), mimetype=FILES[name])


def _harden(response: flask.Response) -> flask.Response:
    response.headers.update({"Content-Security-Policy": POLICY, "Cache-Control": "no-store"})
    return response


def _animation(frames: list[bytes], seconds: float) -> bytes:
    """Return a looping WebP in real time, which rests on the last frame."""
    first, *rest = (Image.open(io.BytesIO(frame)) for frame in frames)
    durations = [max(20, round(1000 * seconds / len(frames)))] * len(rest) + [1000]
    first.save(film := io.BytesIO(), "WEBP", save_all=True, append_images=rest, duration=durations)
    return film.getvalue()
