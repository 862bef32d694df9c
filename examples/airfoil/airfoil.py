"""Shape an airfoil for lift over drag, scored by XFOIL.

apt-get install xfoil xvfb xfonts-base
pgkq train --config examples/airfoil/run.toml
"""

import atexit
import functools
import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import pgkq

TERMS = 5  # for the camber line, and as many for the thickness
THICKNESS, REYNOLDS, ANGLE = 0.12, 1e6, 4
X = (1 - np.cos(np.linspace(0, np.pi, 81))) / 2
BERNSTEIN = np.array(
    [math.comb(TERMS - 1, k) * X**k * (1 - X) ** (TERMS - 1 - k) for k in range(TERMS)]
)


class Airfoil(gym.Env[Any, Any]):
    """One step, whose action is the design. Drawing a shape is free: only XFOIL costs."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Box(-1, 1, (2 * TERMS,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, 0.0, True, False, {}


def outline(design: np.ndarray) -> np.ndarray:
    """Return points from the tail over the top to the nose and back. All are 12% thick."""
    camber = X * (1 - X) * ((0.1 + 0.4 * design[:TERMS]) @ BERNSTEIN)
    half = np.sqrt(X) * (1 - X) * (np.exp(0.9 * design[TERMS:]) @ BERNSTEIN)
    half = half * THICKNESS / (2 * half.max()) + 0.001 * X
    return np.array([[*X[::-1], *X[1:]], [*(camber + half)[::-1], *(camber - half)[1:]]]).T


def reward(episode: pgkq.Episode) -> float:
    return lift_over_drag(episode.actions[0])


def lift_over_drag(design: np.ndarray) -> float:
    commands = ["LOAD foil.dat", "PANE", "OPER", f"VISC {REYNOLDS:g}", "ITER 60"]
    commands += ["PACC", "polar.txt", "", f"ALFA {ANGLE}", "", "QUIT", ""]
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(Path(folder, "foil.dat"), outline(design), "%.6f", header="foil", comments="")
        try:
            subprocess.run(
                "xfoil",
                input="\n".join(commands).encode(),
                cwd=folder,
                env=os.environ | {"DISPLAY": _display()},
                capture_output=True,
                timeout=20,
                check=True,
            )
        except subprocess.SubprocessError as error:
            raise pgkq.Unscorable(f"XFOIL crashed or hung ({type(error).__name__})") from None
        last = Path(folder, "polar.txt").read_text().splitlines()[-1].split()
    if last[0].startswith("---"):
        raise pgkq.Unscorable("XFOIL did not converge")
    return float(last[1]) / float(last[2])


@functools.cache
def _display() -> str:
    """Debian's XFOIL crashes without a screen, so each process starts a virtual one."""
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    atexit.register(server.terminate)
    assert server.stdout is not None
    return f":{server.stdout.readline().strip()}"
