import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from pgkq import PgkqError
from pgkq_protos.codec import decode_episode, decode_tensor, encode_episode, encode_tensor
from pgkq_protos.v1 import reward_pb2 as pb
from tests.support.runs import episode

KINDS = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes()


@given(arrays.arrays(KINDS | arrays.boolean_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_tensors_come_back_whatever_their_byte_order_or_strides(array):
    decoded = decode_tensor(encode_tensor(array.T))
    assert decoded.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(decoded, array.T)


def test_bytes_are_little_endian_and_row_major():
    tensor = encode_tensor(np.array([[1, 2], [3, 256]], ">i2"))
    assert (tensor.dtype, tensor.shape, tensor.data) == (
        pb.DTYPE_INT16,
        [2, 2],
        b"\1\0\2\0\3\0\0\1",
    )


def test_an_episode_keeps_its_parts_ending_and_info():
    parts = {"a": np.zeros((3, 2)), "b/0": np.arange(3)}
    sent = episode(
        steps=2,
        observations=parts,
        terminated=True,
        info={"name": [None, "é"], "x": [np.ones(1), np.nan]},
    )
    got = decode_episode(encode_episode(sent))
    np.testing.assert_equal(got.observations, parts)
    assert (got.terminated, got.truncated) == (True, False)
    assert got.info == {"name": [None, "é"], "x": [[1], None]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m, "id", "../up"), "id takes letters"),
        (lambda m: m.ClearField("ending"), "no ending"),
        (lambda m: m.ClearField("actions"), "no known dtype"),
        (lambda m: setattr(m.actions, "data", b"1234"), "has 4 bytes, not 12"),
        (lambda m: m.observations.CopyFrom(m.actions), "3 actions, but observations"),
        (lambda m: setattr(m, "info_json", "{"), "not JSON"),
    ],
)
def test_a_malformed_episode_is_refused(change, cause):
    change(message := encode_episode(episode()))
    with pytest.raises(PgkqError, match=cause):
        decode_episode(message)
