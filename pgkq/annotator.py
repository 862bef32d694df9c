"""Runs the user's cheap functions of an episode: its key, known reward, features and baseline."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pgkq.config import TAKE_FUNCTIONS, Functions
from pgkq.results import Results, records_of
from pgkq_evaluator.values import as_reward
from pgkq_protos.codec import content_digest, to_json
from pgkq_protos.episode import Array, Episode
from pgkq_protos.errors import PgkqError, describe
from pgkq_protos.selection import Candidate
from pgkq_protos.settings import Settings, is_code
from pgkq_protos.user_code import load_function

MAX_FEATURES = 65_536


class Annotator:
    """These functions are free, so a fault in one stops the run before its batch is paid for."""

    def __init__(self, settings: Settings, given: Functions) -> None:
        self._settings, self._feature_count = settings, 0
        self._functions = {
            name: given.get(name) or load_function(spec, settings.workdir)
            for name in TAKE_FUNCTIONS
            if name != "reward" and is_code(spec := getattr(settings, name) or "")
        }
        self.baseline = self._baseline if "baseline" in self._functions else None

    def __call__(self, episode: Episode) -> Candidate:
        known = self._run("known_reward", episode, lambda value: as_reward(value, len(episode)))
        features = self._run("features", episode, self._as_features)
        return Candidate(
            episode, self._key(episode), None if known is None else np.atleast_1d(known), features
        )

    def check_unchanged(self, folder: Path) -> None:
        """Refuse to go on if the functions no longer give what the run's ledger has from them."""
        if not self._functions.keys() & {"known_reward", "features"}:
            return
        for record, episode in Results.with_episodes(folder, records_of(folder)[-3:]):
            now = record.noting(self(episode))
            for name, field in ("known_reward", "known"), ("features", "features"):
                old, new = (np.array(getattr(r, field) or 0.0) for r in (record, now))
                if old.shape != new.shape or abs(new - old).max() > 1e-3 * abs(old).max():
                    raise PgkqError(
                        f"{name} now gives other values: start a new run with --ledger {folder}"
                    )

    def _run(self, name: str, argument: Any, convert: Callable[[Any], Any]) -> Any:
        if name not in self._functions:
            return None
        try:
            return convert(self._functions[name](argument))
        except Exception as error:
            cause = describe(error).removeprefix("Unscorable: ")
            raise PgkqError(f"{name} {getattr(self._settings, name)}: {cause}") from error

    def _key(self, episode: Episode) -> str:
        """Return what names an episode for the reuse of scores. The empty name never matches."""
        name = self._settings.key or ""
        if not self._settings.deterministic:
            return ""
        last = (
            self._run("key", episode, lambda v: v) if is_code(name) else episode.last_info.get(name)
        )
        if last is None:
            return content_digest(episode)
        return f"{name.rpartition(':')[2]}={to_json(last)}"

    def _as_features(self, value: Any) -> Array:
        features = np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.float32)
        self._feature_count = self._feature_count or features.size
        if not 0 < features.size <= MAX_FEATURES:
            raise PgkqError(f"expected 1 to {MAX_FEATURES:,} numbers, got {features.size:,}")
        if features.size != self._feature_count:
            raise PgkqError(f"it gave {self._feature_count} numbers, and then {features.size}")
        if not np.isfinite(features).all():
            raise PgkqError("it gave NaN, infinity or None")
        return features.ravel()

    def _baseline(self, episode: Episode) -> Array:
        """It sees one observation at a time, so it cannot depend on the action and add bias."""
        seen = episode.observations
        states = [
            {path: part[step] for path, part in seen.items()}
            if isinstance(seen, dict)
            else seen[step]
            for step in range(len(episode))
        ]
        values = [self._run("baseline", state, lambda v: as_reward(v, 1)) for state in states]
        return np.array([np.sum(v) for v in values]) * (-1 if self._settings.minimize else 1)
