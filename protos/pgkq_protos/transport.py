"""gRPC channels and servers with safe defaults, and who may listen where."""

import hmac
import ipaddress
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from pydantic import BaseModel

from pgkq_protos.codec import MAX_EPISODE_BYTES
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import ClientSettings, ListenSettings

_SIZE_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", MAX_EPISODE_BYTES + 64 * 2**20),
]
_CHANNEL_OPTIONS = [
    *_SIZE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # each attempt may be billed, so callers count their own
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_SERVER_OPTIONS = [
    *_SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]
_LASTING = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.FAILED_PRECONDITION,
)


class Endpoint(BaseModel, frozen=True):
    """Where a gRPC service is, and what it takes to call it."""

    target: str
    tls: bool = False
    ca: str | None = None
    metadata: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, address: str, client: ClientSettings, headers: dict[str, str]) -> "Endpoint":
        match = re.fullmatch(r"(?:grpc(s?)://)?([\w.\-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})/?", address)
        if not match or not 0 < int(match[3]) < 2**16:
            raise PgkqError("a gRPC address is host:port, grpc://host:port or grpcs://host:port")
        token = token_of(client)
        metadata = {"authorization": f"Bearer {token}"} if token else {}
        return cls(
            target=f"{match[2]}:{match[3]}",
            tls=bool(match[1]),
            ca=read_pem(client.ca_file).decode() if client.ca_file else None,
            metadata=tuple({**metadata, **headers}.items()),
        )

    @property
    def host(self) -> str:
        return self.target.rpartition(":")[0]

    def connect(self, ping_seconds: int) -> grpc.Channel:
        """Pings notice a frozen or cut-off server. A stock one allows one in five minutes."""
        options = [
            *_CHANNEL_OPTIONS,
            ("grpc.keepalive_time_ms", ping_seconds * 1000),
            ("grpc.http2.ping_timeout_ms", 20_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        if not self.tls:
            return grpc.insecure_channel(self.target, options)
        credentials = grpc.ssl_channel_credentials(self.ca.encode() if self.ca else None)
        return grpc.secure_channel(self.target, credentials, options)


def connection_trouble(channel: grpc.Channel, seconds: float) -> str:
    """Return why a server is out of reach, or "". Any server refuses this call at no cost."""
    try:
        channel.unary_unary("/pgkq.v1.NoSuchService/Probe", bytes, bytes)(b"", timeout=seconds)
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            return (error.details() or "no answer").rpartition("last error: ")[2]
    return ""


def is_lasting(error: grpc.RpcError) -> bool:
    """Whether a reward server has said that no call can work until something is mended."""
    return error.code() in _LASTING or "larger than max" in (error.details() or "")


def is_busy(error: grpc.RpcError) -> bool:
    return error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and not is_lasting(error)


def token_of(settings: ClientSettings) -> str:
    token = settings.token.get_secret_value() if settings.token else os.getenv("PGKQ_TOKEN", "")
    if not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise PgkqError("a token takes printable ASCII, and no spaces")
    return token


def headers_of(settings: ClientSettings) -> dict[str, str]:
    lines = [header.get_secret_value() for header in settings.headers]
    headers = {}
    for line in lines or filter(str.strip, os.getenv("PGKQ_HEADERS", "").splitlines()):
        match = re.fullmatch(r"([A-Za-z0-9_.\-]+): *([ -~]+)", line.strip())
        if not match:
            raise PgkqError("write each header as 'Name: value', in printable ASCII")
        headers[match[1].lower()] = match[2]
    return headers


def without_secrets(text: str, secrets: list[str]) -> str:
    """Blank out secrets that a server has echoed, before its words are stored or shown."""
    for secret in secrets:
        for word in secret.split():
            text = text.replace(word, "***") if len(word) > 6 else text
    return text


def read_pem(path: Path) -> bytes:
    if not path.is_file() or b"-----BEGIN" not in path.read_bytes():
        raise PgkqError(f"{path} is not a PEM file")
    return path.read_bytes()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def check_exposure(listen: ListenSettings, token: str) -> None:
    if not token and not is_loopback(listen.host):
        raise PgkqError(f"listening on {listen.host} needs a token: set PGKQ_TOKEN")
    if bool(listen.tls_cert) != bool(listen.tls_key):
        raise PgkqError("TLS needs both tls_cert and tls_key")


def join_host_port(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


class _TokenCheck(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        is_health = handler_call_details.method.startswith("/grpc.health.v1.Health/")
        if is_health or hmac.compare_digest(given.encode(), self._expected):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    def _refuse(requests: Any, context: grpc.ServicerContext) -> NoReturn:
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "a wrong or missing token: set PGKQ_TOKEN")


@contextmanager
def serving(
    name: str, add: Callable[[grpc.Server], None], listen: ListenSettings, port: int, token: str
) -> Iterator[str]:
    """Run one service with standard health checks, and yield its address."""
    check_exposure(listen, token)
    threads = ThreadPoolExecutor(1100)  # started on demand; a waiting call holds one
    server = grpc.server(
        threads, interceptors=[_TokenCheck(token)] if token else [], options=_SERVER_OPTIONS
    )
    add(server)
    checks = health.HealthServicer()
    checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    address = join_host_port(listen.host, port)
    try:
        if listen.tls_cert and listen.tls_key:
            pair = read_pem(listen.tls_key), read_pem(listen.tls_cert)
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        cause = (
            "in use, or the TLS key is wrong" if listen.tls_cert else "in use, or not this host's"
        )
        raise PgkqError(f"cannot listen on {address}: it is {cause}") from None
    server.start()
    try:
        yield f"grpc{'s' if listen.tls_cert else ''}://{join_host_port(listen.host, port)}"
    finally:
        server.stop(grace=0.2).wait()  # with none, a client that is still closing logs an error
        threads.shutdown(wait=False, cancel_futures=True)
