"""The selector's records to and from its messages."""

from pgkq_protos.codec import decode_episode, decode_tensor, encode_episode, encode_tensor
from pgkq_protos.selection import Candidate, Credit
from pgkq_protos.v1 import reward_pb2
from pgkq_protos.v1 import selector_pb2 as pb
from pgkq_selector.ledger import Record


def encode_candidate(candidate: Candidate) -> pb.SelectRequest.Candidate:
    values, sketch = candidate.values, candidate.score_sketch
    return pb.SelectRequest.Candidate(
        episode=encode_episode(candidate.episode),
        key=candidate.key,
        values=None if values is None else encode_tensor(values),
        score_sketch=None if sketch is None else encode_tensor(sketch),
    )


def decode_candidate(message: pb.SelectRequest.Candidate) -> Candidate:
    return Candidate(
        decode_episode(message.episode),
        message.key,
        decode_tensor(message.values) if message.HasField("values") else None,
        decode_tensor(message.score_sketch) if message.HasField("score_sketch") else None,
    )


def encode_credit(credit: Credit) -> pb.SelectResponse.Credit:
    return pb.SelectResponse.Credit(**{**vars(credit), "rewards": encode_tensor(credit.rewards)})


def decode_credit(message: pb.SelectResponse.Credit) -> Credit:
    rewards = decode_tensor(message.rewards)
    return Credit(message.episode_id, message.weight, rewards, message.bonus, message.residual)


def encode_entry(record: Record, episode: reward_pb2.Episode | None) -> pb.LedgerEntry:
    return pb.LedgerEntry(record_json=record.model_dump_json(), episode=episode)


def decode_entry(message: pb.LedgerEntry) -> tuple[Record, reward_pb2.Episode | None]:
    episode = message.episode if message.HasField("episode") else None
    return Record.model_validate_json(message.record_json), episode
