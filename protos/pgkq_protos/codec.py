"""Arrays and episodes to and from messages. Nothing here pickles."""

import hashlib
import json
import math
import re
from typing import Any

import numpy as np
import pydantic_core

from pgkq_protos.episode import Array, Episode
from pgkq_protos.errors import PgkqError, Unscorable
from pgkq_protos.v1 import reward_pb2 as pb

MAX_EPISODE_BYTES = 256 * 2**20
SAFE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")

_DTYPES = {
    code: np.dtype(name.removeprefix("DTYPE_").lower()).newbyteorder("<")
    for name, code in pb.DType.items()
    if code != pb.DTYPE_UNSPECIFIED
}
_CODES = {dtype: pb.DType.ValueType(code) for code, dtype in _DTYPES.items()}


def encode_tensor(array: Array) -> pb.Tensor:
    dtype = array.dtype.newbyteorder("<")
    if dtype not in _CODES:
        raise PgkqError(f"cannot send an array of type {array.dtype}")
    data = array.astype(dtype, copy=False).tobytes()
    return pb.Tensor(dtype=_CODES[dtype], shape=array.shape, data=data)


def decode_tensor(tensor: pb.Tensor) -> Array:
    if tensor.dtype not in _DTYPES:
        raise PgkqError("a tensor has no known dtype")
    dtype, shape, data = _DTYPES[tensor.dtype], tuple(tensor.shape), tensor.data
    expected = math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise PgkqError(f"a {dtype} tensor of shape {shape} has {len(data)} bytes, not {expected}")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def to_json(value: Any) -> str:
    """Return strict JSON, with arrays as lists and null for NaN."""
    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=_as_list).decode()


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def encode_episode(episode: Episode) -> pb.Episode:
    message = pb.Episode(
        id=episode.id,
        seed=episode.seed,
        ending=pb.ENDING_TERMINATED if episode.terminated else pb.ENDING_TRUNCATED,
        actions=encode_tensor(episode.actions),
        info_json=to_json(episode.info) if episode.info else "",
    )
    if isinstance(episode.observations, dict):
        for path, part in episode.observations.items():
            message.observation_parts[path].CopyFrom(encode_tensor(part))
    else:
        message.observations.CopyFrom(encode_tensor(episode.observations))
    if message.ByteSize() > MAX_EPISODE_BYTES:
        raise PgkqError(oversize(len(episode)))
    return message


def oversize(steps: int) -> str:
    return (
        f"an episode passed the limit of {MAX_EPISODE_BYTES >> 20} MiB within {steps} steps: "
        "shrink its observations, or set --max-episode-steps"
    )


def decode_episode(message: pb.Episode) -> Episode:
    if not SAFE_ID.fullmatch(message.id):
        raise PgkqError(f"an episode id takes letters, digits, - and _, got {message.id[:40]!r}")
    if message.ending == pb.ENDING_UNSPECIFIED:
        raise PgkqError(f"episode {message.id} has no ending")
    parts = {path: decode_tensor(part) for path, part in sorted(message.observation_parts.items())}
    observations = parts or decode_tensor(message.observations)
    actions = decode_tensor(message.actions)
    steps = actions.shape[0] if actions.ndim else 0
    for part in observations.values() if isinstance(observations, dict) else [observations]:
        if steps == 0 or part.shape[:1] != (steps + 1,):
            raise PgkqError(
                f"episode {message.id} has {steps} actions, but observations of shape {part.shape}"
            )
    try:
        info = json.loads(message.info_json or "{}")
    except ValueError as error:
        raise PgkqError(f"episode {message.id} has info that is not JSON: {error}") from None
    terminated = message.ending == pb.ENDING_TERMINATED
    return Episode(message.id, message.seed, observations, actions, terminated, info)


def content_digest(episode: Episode) -> str:
    """Return a hash of everything but the id and the seed."""
    message = encode_episode(episode)
    message.ClearField("id")
    message.ClearField("seed")
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()


def episode_json(episode: Episode) -> str:
    """Return the form that `cmd:` programs and HTTP servers get."""
    return to_json({**vars(episode), "truncated": episode.truncated})


def read_response(
    response: pb.ScoreResponse, episode_id: str, steps: int
) -> tuple[float, list[float] | None]:
    """Return the total and any per-step rewards, or raise Unscorable with the reason."""
    if response.episode_id != episode_id:
        raise Unscorable(f"the answer was for episode {response.episode_id[:80]!r}")
    match response.WhichOneof("result"):
        case "score":
            values, rewards = [response.score], None
        case "rewards":
            values = rewards = list(response.rewards.values)
            if len(values) != steps:
                raise Unscorable(f"expected {steps} rewards, got {len(values)}")
        case "failure":
            raise Unscorable(response.failure.reason or "the server gave no reason")
        case _:
            raise Unscorable("the answer had no score in it")
    for value in values:
        if not abs(value) < 1e100:
            raise Unscorable(f"the reward was {value}")
    return math.fsum(values), rewards
