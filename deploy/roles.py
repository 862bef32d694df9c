"""What each container of docker-compose.yml runs: `python roles.py ROLE`.

They share a folder, for the secrets and for word that the learner has ended.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

SHARED, STATE, PROJECT = Path("/shared"), Path("/state"), Path("/project")
ENDED, HAS_RATER = SHARED / "ended", SHARED / "has-rater"
PORT = 50051
DEMO = {"env": "HalfCheetah-v5", "max_episode_steps": 200, "budget": 20, "iterations": 150}
RAY_NODE = ["--node-manager-port=6380", f"--object-store-memory={2**29}", "--disable-usage-stats"]


def options() -> dict[str, Any]:
    """Return the user's settings: PGKQ_NAME variables, over the file that PGKQ_CONFIG names."""
    from pgkq.config import gather
    from pgkq_protos.settings import Settings

    names = Settings.model_fields.keys() - {"token", "headers"} | {"config"}
    given = gather({name: os.getenv(f"PGKQ_{name.upper()}") or None for name in names})[0]
    out = PROJECT / "runs" / (os.getenv("PGKQ_RUN") or "compose")
    return ({} if "env" in given else DEMO) | {"out": out} | given | {"workdir": PROJECT}


def reward_settings(**changes: Any) -> Any:
    from pgkq_protos.settings import RewardServerSettings, RewardSettings, Settings

    shared = vars(RewardSettings.taken_from(Settings.parse(options() | changes)))
    return RewardServerSettings.parse(shared | {"host": "0.0.0.0", "port": PORT, "state": STATE})


def token(name: str = "token") -> str:
    return (SHARED / name).read_text()


def setup() -> None:
    from pgkq_evaluator.backends import make_backend
    from pgkq_protos.environment import make_env
    from pgkq_protos.errors import PgkqError

    settings, out = reward_settings(), Path(options()["out"]).absolute()
    if not os.access(existing := next(p for p in (out, *out.parents) if p.exists()), os.W_OK):
        owner = existing.stat()
        raise PgkqError(
            f"user {os.getuid()} cannot write the run folder: "
            f"put PGKQ_UID={owner.st_uid} and PGKQ_GID={owner.st_gid} in .env"
        )
    if settings.reward == "human":
        raise PgkqError("to rate by hand, leave the reward unset and add --profile human")
    make_env(settings).close()
    with tempfile.TemporaryDirectory() as folder:
        make_backend(settings, None, Path(folder)).close()
    for path in (SHARED / name for name in ("token", "ray-token", "page-token")):
        if not (path.exists() and path.stat().st_size):
            path.touch(0o600)
            path.write_text(secrets.token_hex(32))
    for marker in ENDED, HAS_RATER:
        marker.unlink(missing_ok=True)


def reward() -> None:
    from pgkq.services import serve_reward

    # The containers' own token is kept from any outside scorer, which gets $PGKQ_TOKEN.
    serve_reward(reward_settings(), None, token())


def rater() -> None:
    from pgkq.services import serve_reward

    settings = reward_settings(reward="human", token=token("page-token"))
    print(f"Open http://127.0.0.1:{settings.rating_port}/#{token('page-token')}")
    HAS_RATER.touch()
    serve_reward(settings, None, token())


def selector() -> None:
    from pgkq.services import serve_selector

    serve_selector(host="0.0.0.0", port=PORT, state=STATE, token=token())


def head() -> None:
    _ray_node("--head", "--num-cpus=0", "--include-dashboard=false")


def worker() -> None:
    _ray_node("--address=head:6379", f"--num-cpus={os.getenv('PGKQ_WORKER_CPUS') or 1}")


def _ray_node(*flags: str) -> None:
    try:
        code = subprocess.call(
            ["ray", "start", "--block", *RAY_NODE, *flags], stdout=subprocess.DEVNULL
        )
    except KeyboardInterrupt:
        return
    sys.exit(0 if ENDED.exists() else code or 1)


def learner() -> None:
    import pgkq

    given = options()
    folder, host = Path(given["out"]), "rater" if HAS_RATER.exists() else "reward"
    # The reward's container has the settings that reach an outside scorer.
    given |= dict.fromkeys(["reward_delay", "headers", "ca_file"])
    given |= {"reward": f"grpc://{host}:{PORT}", "selector": f"selector:{PORT}", "ray": "auto"}
    os.environ |= {"PGKQ_TOKEN": token(), "PGKQ_HEADERS": ""}
    given.pop("token", None)
    join = ["ray", "start", "--address=head:6379", "--num-cpus=0", *RAY_NODE]
    try:
        subprocess.run(join, stdout=subprocess.DEVNULL, check=True)
        if (folder / "run.json").exists():
            pgkq.resume(folder, **given)
        else:
            pgkq.train(**given)
    finally:
        ENDED.touch()
        if (folder / "run.json").exists():
            print(f"The report: {pgkq.report(folder).absolute().relative_to(PROJECT)}")


def health() -> None:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with closing(grpc.insecure_channel(f"127.0.0.1:{PORT}", [("grpc.enable_http_proxy", 0)])) as to:
        health_pb2_grpc.HealthStub(to).Check(health_pb2.HealthCheckRequest(), timeout=15)


def _end_with_learner() -> None:
    while not ENDED.exists():
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(role: str) -> NoReturn:
    from pgkq_protos.errors import PgkqError

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if PROJECT.exists():
        os.chdir(PROJECT)
    if role not in ("setup", "learner", "health"):
        threading.Thread(target=_end_with_learner, daemon=True).start()
    try:
        {f.__name__: f for f in (setup, reward, rater, selector, head, worker, learner, health)}[
            role
        ]()
    except PgkqError as error:
        sys.exit(f"pgkq: {error}")
    except KeyboardInterrupt:
        sys.exit(130 if role == "learner" else 0)
    sys.exit()


if __name__ == "__main__":
    main(sys.argv[1])
