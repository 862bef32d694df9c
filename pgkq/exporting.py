"""`pgkq export`: the policy as ONNX, the ledger as a table, and the best episode."""

import csv
import io
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pgkq.policy import load_policy
from pgkq.results import Results, design_of
from pgkq_actors.policy import Policy
from pgkq_protos.codec import to_json
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.layout import Leaf
from pgkq_protos.masks import KEY
from pgkq_protos.storage import replace_file, writing

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def export(
    dir: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    policy: str | None = None,
) -> list[Path]:
    """Write a run's results to `out`, by default export/ in its folder, and return the files."""
    results, target = Results.load(Path(dir)), Path(out or Path(dir, "export"))
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
    files = {"ledger.csv": _table(results)}
    for record, episode in results.best(1):
        fields = {"return": record.total, "score": record.score, "rewards": record.rewards}
        files["best.json"] = to_json(fields | vars(episode)).encode()
    for name, data in files.items():
        replace_file(target / name, data)
    # Last, so that a module which cannot be exported still leaves the rest.
    replace_file(target / "policy.onnx", _onnx(load_policy(dir, policy=policy).policy))
    return [target / name for name in ["policy.onnx", *files]]


def _table(results: Results) -> bytes:
    rows = []
    for place, records in results.ledgers.items():
        for record, episode in results.with_episodes(place, records):
            row = record.model_dump(exclude={"rewards", "features", "key", "source"})
            row |= {"return": record.total, "steps": len(episode), "seed": episode.seed}
            if place != results.folder:
                row["iteration"] = results.evaluations[place].iteration
            rows.append(row | {"terminated": episode.terminated} | design_of(episode))
    first = ["id", "iteration", "purpose", "status", "return"]
    columns = dict.fromkeys([*first, *(name for row in rows for name in row)])
    writer = csv.DictWriter(text := io.StringIO(), list(columns))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _cell(value: Any) -> Any:
    """Keep text from being read as a formula by a spreadsheet."""
    if isinstance(value, list | dict):
        return to_json(value)
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula else value


class _FromRaw(nn.Module):
    """The policy's mode, from a batch of raw observations: one tensor for each part."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self._layouts = policy, policy.layouts

    def examples(self) -> dict[str, Tensor]:
        inputs = {
            leaf.path or "observation": torch.ones(3, *leaf.shape, dtype=_dtype(leaf))
            for leaf in self._layouts.observation.leaves
        }
        if self._layouts.mask:
            inputs.setdefault(KEY, torch.ones(3, self._layouts.action.width, dtype=torch.bool))
        return inputs

    def forward(self, *parts: Tensor) -> Tensor:
        leaves, action = self._layouts.observation.leaves, self._layouts.action
        rows = torch.cat(list(map(_encoded, leaves, parts)), 1)
        allowed = None
        if self._layouts.mask:
            paths = [leaf.path for leaf in leaves]
            mask = parts[paths.index(KEY) if self._layouts.mask == "observation" else -1]
            allowed = mask.flatten(1).float() != 0
        actions: Tensor = self.policy(rows, None, allowed)[1]
        return actions.to(_dtype(action)).reshape(-1, *action.shape)


def _dtype(leaf: Leaf) -> torch.dtype:
    return getattr(torch, leaf.dtype)


def _encoded(leaf: Leaf, values: Tensor) -> Tensor:
    """`Leaf.encode`, in operations that ONNX has."""
    flat = values.reshape(values.shape[0], -1)
    if not leaf.choices:
        return flat.float()
    pairs = enumerate(zip(leaf.starts, leaf.choices, strict=True))
    entries, choices = torch.tensor([(i, s + k) for i, (s, n) in pairs for k in range(n)]).T
    return (flat.long()[:, entries] == choices).float()


def _onnx(policy: Policy) -> bytes:
    model = _FromRaw(policy).eval()
    inputs, batch = model.examples(), {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=["action" if "action" not in inputs else "next_action"],
                dynamic_shapes=(tuple(batch for _ in inputs),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error)[:300]
        raise PgkqError(f"the policy cannot be written as ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():  # these hold stack traces, with their paths
        node.metadata_props.clear()
    return program.model_proto.SerializeToString()
