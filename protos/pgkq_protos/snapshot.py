"""Nested state (dicts, lists, scalars, arrays) as safetensors bytes, so loading runs no code."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from pgkq_protos.episode import Array

State = dict[str, Any]


def pack(state: State) -> bytes:
    """Tensors come back from `unpack` as arrays, tuples as lists, and keys as text."""
    arrays: dict[str, Array] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        name = str(len(arrays))
        arrays[name] = np.asarray(value.cpu() if hasattr(value, "cpu") else value, order="C")
        return {"$array": name}

    outline = json.dumps(state, default=set_aside).encode()
    return safetensors.numpy.save({**arrays, "outline": np.frombuffer(outline, np.uint8)})


def unpack(data: bytes) -> State:
    arrays = safetensors.numpy.load(data)

    def put_back(item: State) -> Any:
        return arrays[item["$array"]].copy() if "$array" in item else item

    state: State = json.loads(arrays["outline"].tobytes(), object_hook=put_back)
    return state
