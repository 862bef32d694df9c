"""Drives the Docker engine of the live tests, and makes a user's project."""

import os
import subprocess
from pathlib import Path

from tests.support.runs import ENVS, ROOT

PACKAGES = {"PGKQ_PIP": "humanize", "PGKQ_APT": "hello"}


def run(*words, check=True, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, words)),
        env=os.environ | variables,
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert not (check and done.returncode), done.stdout
    return done


def compose(*words, folder=ROOT, **options):
    return run("docker-compose", "--ansi", "never", *words, cwd=folder, **options)


def inspect(container, field):
    return run("docker", "inspect", "--format", f"{{{{{field}}}}}", container).stdout.strip()


def write_project(folder):
    """An environment that needs a sibling module and an asset, and takes its time."""
    folder = Path(folder)
    (folder / "assets").mkdir(parents=True)
    (folder / "assets/steps.txt").write_text("8")
    (folder / "sibling.py").write_text(ENVS.read_text())
    (folder / "walk.py").write_text(
        "import time\n"
        "from sibling import Point\n"
        "class Walk(Point):\n"
        "    def __init__(self, render_mode=None):\n"
        "        super().__init__(int(open('assets/steps.txt').read()), render_mode=render_mode)\n"
        "    def reset(self, **options):\n"
        "        time.sleep(0.05)\n"
        "        return super().reset(**options)\n"
    )
    return folder
