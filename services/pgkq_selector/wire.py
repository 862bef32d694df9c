"""The selector's records to and from its messages."""

from typing import Any

from pgkq_protos.codec import decode_episode, decode_tensor, encode_episode, encode_tensor
from pgkq_protos.selection import Candidate, Credit
from pgkq_protos.v1 import reward_pb2
from pgkq_protos.v1 import selector_pb2 as pb
from pgkq_selector.ledger import Record

_ARRAYS = ("known", "features", "values", "score_sketch")


def encode_candidate(candidate: Candidate) -> pb.SelectRequest.Candidate:
    arrays = {name: getattr(candidate, name) for name in _ARRAYS}
    return pb.SelectRequest.Candidate(
        episode=encode_episode(candidate.episode),
        key=candidate.key,
        **{name: encode_tensor(array) for name, array in arrays.items() if array is not None},
    )


def decode_candidate(message: pb.SelectRequest.Candidate) -> Candidate:
    given = [field for field in message.ListFields() if field[0].name in _ARRAYS]
    arrays = {field.name: decode_tensor(tensor) for field, tensor in given}
    return Candidate(decode_episode(message.episode), message.key, **arrays)


def encode_credit(credit: Credit, recalled: bool) -> pb.SelectResponse.Credit:
    fields: dict[str, Any] = vars(credit) | {
        "rewards": encode_tensor(credit.rewards),
        "recalled": recalled,
    }
    return pb.SelectResponse.Credit(**fields)


def decode_credit(message: pb.SelectResponse.Credit) -> Credit:
    rewards = decode_tensor(message.rewards)
    return Credit(message.episode_id, message.weight, rewards, message.bonus, message.residual)


def encode_entry(record: Record, episode: reward_pb2.Episode | None) -> pb.LedgerEntry:
    return pb.LedgerEntry(record_json=record.model_dump_json(), episode=episode)


def decode_entry(message: pb.LedgerEntry) -> tuple[Record, reward_pb2.Episode | None]:
    episode = message.episode if message.HasField("episode") else None
    return Record.model_validate_json(message.record_json), episode
