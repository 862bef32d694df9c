"""Reinforcement learning for problems where the reward is the expensive part."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgkq.api import Run, resume, train
    from pgkq.comparison import compare
    from pgkq.evaluation import evaluate
    from pgkq.exporting import export
    from pgkq.mirror import fetch
    from pgkq.policy import load_policy
    from pgkq.reporting import report
    from pgkq.services import serve
    from pgkq_protos.episode import Episode
    from pgkq_protos.errors import PgkqError, Unscorable
    from pgkq_selector.quadrature import quadrature

__all__ = [
    "Episode",
    "PgkqError",
    "Run",
    "Unscorable",
    "compare",
    "evaluate",
    "export",
    "fetch",
    "load_policy",
    "quadrature",
    "report",
    "resume",
    "serve",
    "train",
]

# Loaded on first use, so that a reward function's `import pgkq` doesn't import torch.
_HOMES = {
    "Episode": "pgkq_protos.episode",
    "PgkqError": "pgkq_protos.errors",
    "Run": "pgkq.api",
    "Unscorable": "pgkq_protos.errors",
    "compare": "pgkq.comparison",
    "evaluate": "pgkq.evaluation",
    "export": "pgkq.exporting",
    "fetch": "pgkq.mirror",
    "load_policy": "pgkq.policy",
    "quadrature": "pgkq_selector.quadrature",
    "report": "pgkq.reporting",
    "resume": "pgkq.api",
    "serve": "pgkq.services",
    "train": "pgkq.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pgkq' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
