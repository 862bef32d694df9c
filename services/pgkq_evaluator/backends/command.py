"""`cmd:`: a program in any language, with a folder of its own for each call."""

import fcntl
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import IO, Any

from pgkq_evaluator.job import Job, Lasting, Stopped
from pgkq_evaluator.pool import kill_group
from pgkq_evaluator.values import read_answer
from pgkq_protos.aside import Aside
from pgkq_protos.codec import episode_json
from pgkq_protos.errors import PgkqError, Unscorable
from pgkq_protos.settings import RewardSettings
from pgkq_protos.storage import replace_file, writing

EPISODE, SCORE, OUTPUT, EXIT = "episode.json", "score.json", "output.log", "exit_code"
# The exit code goes to a file, where a restarted server finds it. The words are never parsed.
WRAPPER = ["/bin/sh", "-c", f'"$@"; echo $? > {EXIT}', "pgkq"]
NUMBER = re.compile(rb"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*")
MAX_SCORE_BYTES = 16 * 2**20
SETTLE_SECONDS = 1.0  # a deferred job's score must stay the same for this long


def words_of(settings: RewardSettings) -> list[str]:
    """Split the command. It runs in the call's folder, so the files it names get full paths."""
    try:
        words = shlex.split(settings.reward.removeprefix("cmd:"))
    except ValueError as error:
        raise PgkqError(f"cannot read the command: {error}") from None
    if not words:
        raise PgkqError("cmd: needs a program, as in cmd:./score.sh")
    base = settings.workdir.absolute()
    return [str(base / word) if os.path.isfile(base / word) else word for word in words]


class Command:
    """The program holds a lock on its output, which tells a restarted server that it still runs."""

    def __init__(self, settings: RewardSettings, default_root: Path) -> None:
        self._words, self._is_deferred = words_of(settings), settings.cmd_deferred
        self._root = (
            settings.workdir / settings.cmd_root if settings.cmd_root else default_root
        ).absolute()
        if not shutil.which(self._words[0]):
            raise PgkqError(f"{self._words[0]} is not found, or not executable")

    def score(self, job: Job) -> Any:
        folder = self._root / job.episode.id
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            output = (folder / OUTPUT).open("ab")
        with output:
            was_begun = job.store.attempts(job.episode.id) > 0
            if was_begun:
                job.start()
            while not _try_lock(output):
                job.pause(0.1)
                if not self._is_deferred:
                    job.check()
            if not (was_begun and (self._is_deferred or _read(folder / EXIT))):
                self._run(job, folder, output)
        _check_exit(folder)
        return read_answer(self._await(job, folder / SCORE), job.episode.id)

    def _run(self, job: Job, folder: Path, output: IO[bytes]) -> None:
        replace_file(folder / EPISODE, episode_json(job.episode).encode())
        for stale in SCORE, EXIT:
            (folder / stale).unlink(missing_ok=True)
        paths = {"episode": str(folder / EPISODE), "score": str(folder / SCORE)}
        words = [word.format_map(paths) if word[1:-1] in paths else word for word in self._words]
        variables = {
            name: value for name, value in os.environ.items() if not name.startswith("PGKQ_")
        }
        variables |= {f"PGKQ_{name.upper()}": path for name, path in paths.items()}
        job.bill()
        try:
            process = subprocess.Popen(
                [*WRAPPER, *words],
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            job.refund()
            raise Lasting(f"cannot run {words[0]}: {error.strerror}") from None
        try:
            _wait(process, job)
        except (Stopped, Unscorable) as error:
            # A submission that is cut short could neither be trusted nor be repeated.
            if not (self._is_deferred and isinstance(error, Stopped)):
                kill_group(process)
            raise

    def _await(self, job: Job, path: Path) -> Any:
        text = _read(path)
        while self._is_deferred:
            job.pause(SETTLE_SECONDS)
            text, before = _read(path), text
            if text and text == before:
                break
        if not text.strip():
            raise Unscorable(f"the program left no score in {SCORE}")
        try:
            # JSON has no .5 or +1.0E+00, as bc and Fortran write numbers.
            return float(text) if NUMBER.fullmatch(text) else json.loads(text)
        except ValueError:
            raise Unscorable(f"{SCORE} holds neither JSON nor one number: {text[:80]!r}") from None

    def close(self) -> None:
        """Each job ends its own program."""


def _check_exit(folder: Path) -> None:
    code = _read(folder / EXIT).decode(errors="replace").strip()
    if code != "0":
        with (folder / OUTPUT).open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
            last = " ".join(output.read().decode(errors="replace").split())
        ending = f"ended with exit code {code}" if code else "was killed"
        raise Unscorable(f"the program {ending}: {last}")


def _wait(process: subprocess.Popen[bytes], job: Job) -> None:
    ending = Aside(process.wait)  # with a timeout of its own, it would poll and notice late
    while not ending.wait(0.05):
        job.check()


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read(path: Path) -> bytes:
    if not path.is_file():
        return b""
    if path.stat().st_size > MAX_SCORE_BYTES:
        raise Unscorable(f"{path.name} is larger than {MAX_SCORE_BYTES >> 20} MiB")
    return path.read_bytes()
