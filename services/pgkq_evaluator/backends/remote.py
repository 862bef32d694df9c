"""Another service as the back end, over HTTP or gRPC."""

import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc
import httpx

from pgkq_evaluator.job import Job, Lasting, Passing, Refused
from pgkq_evaluator.values import read_answer
from pgkq_protos.codec import encode_episode, episode_json, read_response
from pgkq_protos.errors import PgkqError, Unscorable, describe
from pgkq_protos.settings import RewardSettings
from pgkq_protos.transport import (
    Endpoint,
    connection_trouble,
    headers_of,
    is_busy,
    is_lasting,
    is_loopback,
    read_pem,
)
from pgkq_protos.v1 import reward_pb2 as pb
from pgkq_protos.v1.reward_pb2_grpc import RewardServiceStub

PENDING = object()


@contextmanager
def billed(job: Job) -> Iterator[None]:
    """Count an attempt, and take it back if the other side did no work."""
    job.bill()
    try:
        yield
    except (Refused, Lasting):
        job.refund()
        raise


def poll(job: Job, ask: Callable[[Job], Any]) -> Any:
    """Ask until the answer is not "pending". Only handing the episode over is an attempt."""
    if not job.store.was_handed_over(job.episode.id):
        with billed(job):
            if (answer := ask(job)) is not PENDING:
                return answer
        job.store.hand_over(job.episode.id)
    job.start()
    pause = 0.1
    while True:
        job.pause(pause := min(1.5 * pause, 10))
        try:
            if (answer := ask(job)) is not PENDING:
                return answer
        except Passing as error:
            raise Refused(str(error)) from None


def raise_for_status(status: int, headers: Mapping[str, str], body: str) -> None:
    """Sort an HTTP status into the kinds of fault."""
    if status < 300:
        return
    message = f"HTTP {status}: {' '.join(body.split())[:300]}"
    if status == 429 or (status == 503 and "retry-after" in headers):
        wait = headers.get("retry-after", "")
        raise Refused(message, float(wait) if wait.replace(".", "", 1).isdecimal() else 0)
    if status in (400, 413, 422):
        raise Unscorable(message)
    if status in (408, 409) or (status >= 500 and status != 501):
        raise Passing(message)
    raise Lasting(message)


def transport_fault(error: BaseException) -> Exception:
    """Sort a broken connection into the kinds of fault."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Lasting(f"the server's certificate is not trusted; see --ca-file ({error})")
    if type(error).__name__ in ("ConnectError", "ConnectTimeout"):
        return Refused(f"cannot connect to the scorer: {describe(error)}")
    return Passing(describe(error))


def client_options(settings: RewardSettings, url: str) -> dict[str, Any]:
    try:
        host = httpx.URL(url).host
    except httpx.InvalidURL:
        host = ""
    if not host:
        raise PgkqError("the scorer's URL has no valid host and port")
    ca = read_pem(settings.ca_file).decode() if settings.ca_file else None
    return {
        "verify": ssl.create_default_context(cadata=ca),
        "trust_env": not is_loopback(host),  # proxies are not for this machine's own services
        "follow_redirects": False,
    }


class HttpBackend:
    def __init__(self, settings: RewardSettings) -> None:
        self._url = settings.reward
        self._client = httpx.Client(
            headers={"content-type": "application/json", **headers_of(settings)},
            # A kept connection that the server has since closed would look like a cut-off attempt.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            **client_options(settings, self._url),
        )

    def score(self, job: Job) -> Any:
        return poll(job, self._ask)

    def _ask(self, job: Job) -> Any:
        try:
            response = self._client.post(
                self._url,
                content=episode_json(job.episode),
                headers={"idempotency-key": job.episode.id},
                timeout=httpx.Timeout(max(job.seconds_left, job.timeout), connect=10),
            )
        except httpx.TransportError as error:
            raise transport_fault(error) from None
        raise_for_status(response.status_code, response.headers, response.text)
        if response.status_code == 202:
            return PENDING
        try:
            return read_answer(response.json(), job.episode.id)
        except ValueError:
            raise Unscorable(f"the answer is not JSON: {response.text[:80]!r}") from None

    def close(self) -> None:
        self._client.close()


class GrpcBackend:
    def __init__(self, settings: RewardSettings) -> None:
        self._endpoint = Endpoint.parse(settings.reward, settings, headers_of(settings))
        self._channel = self._endpoint.connect(ping_seconds=330)

    def score(self, job: Job) -> Any:
        if trouble := connection_trouble(self._channel, 5):
            raise Refused(f"cannot reach the reward server at {self._endpoint.target}: {trouble}")
        return poll(job, self._ask)

    def _ask(self, job: Job) -> Any:
        request = pb.ScoreRequest(episode=encode_episode(job.episode), timeout_seconds=job.timeout)
        deadline = max(job.seconds_left, job.timeout)
        try:
            response = RewardServiceStub(self._channel).Score(
                request, deadline, self._endpoint.metadata
            )
        except grpc.RpcError as error:
            job.pause(0)
            is_invalid = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            kind = Lasting if is_lasting(error) else Refused if is_busy(error) else Passing
            raise (Unscorable if is_invalid else kind)(
                error.details() or error.code().name
            ) from None
        if response.HasField("pending") and response.episode_id == job.episode.id:
            return PENDING
        score, rewards = read_response(response, job.episode.id, len(job.episode))
        return score if rewards is None else rewards

    def close(self) -> None:
        self._channel.close()
