"""Runs each timed thing in a process of its own, so that start-up and memory count."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
PROBLEMS = Path(__file__).with_name("problems.py")
CORES = sorted(os.sched_getaffinity(0))[:2]
ONE_CORE = CORES[:1]


@dataclass(frozen=True)
class Timing:
    seconds: float  # from launch to exit
    megabytes: float  # the peak of the process itself, without any that it starts
    marks: list[dict[str, Any]]  # an iteration each, with `at` in seconds since the launch

    @property
    def launch(self) -> float:
        return self.marks[0]["at"]

    @property
    def rate(self) -> float:
        """Steps a second, after the first iteration."""
        first, last = self.marks[0], self.marks[-1]
        return (last["env_steps"] - first["env_steps"]) / (last["at"] - first["at"])

    def stage(self, *names: str) -> float:
        """Return the seconds of these stages, after the first iteration."""
        return sum(mark["stage_seconds"][name] for mark in self.marks[1:] for name in names)


def timed(*arguments: object, cores: list[int] = CORES) -> Timing:
    """Run `python -m ARGUMENTS`. Its marks are the lines of JSON that it prints."""
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", *arguments]
    with tempfile.TemporaryFile("w+") as output:
        began = time.time()
        child = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=output, stderr=output)
        megabytes = 0.0
        while child.poll() is None:  # `getrusage` would report this process's peak, if higher
            if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                megabytes = int(peak[1]) / 1024
            time.sleep(0.02)
        seconds = time.time() - began
        output.seek(0)
        lines = output.read().splitlines()
    if child.returncode:
        raise RuntimeError("\n".join([f"{arguments} failed:", *lines[-30:]]))
    marks = [json.loads(line) for line in lines if line.startswith('{"at"')]
    return Timing(seconds, megabytes, [m | {"at": m["at"] - began} for m in marks])


def probe(name: str, cores: list[int] = CORES, **options: Any) -> Timing:
    """Run a function of `probes.py`."""
    return timed("benchmarks.speed.probes", name, json.dumps(options), cores=cores)


def command_line(folder: Path, *arguments: object, cores: list[int]) -> Timing:
    """Run a `pgkq` command that trains in `folder`, and take its marks from the run's log."""
    began, timing = time.time(), timed("pgkq", *arguments, cores=cores)
    log = folder / "progress.jsonl"
    lines = list(map(json.loads, log.read_text().splitlines()))
    start = log.stat().st_mtime - lines[-1]["seconds"] - began
    marks = [line | {"at": start + line["seconds"]} for line in lines]
    return Timing(timing.seconds, timing.megabytes, marks)


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
