"""A reward of your own: HalfCheetah should hold 2 m/s, and stay level.

pgkq train HalfCheetah-v5 --max-episode-steps 200 --reward examples/steady_pace.py:reward
"""

import numpy as np

import pgkq


def reward(episode: pgkq.Episode) -> float:
    pitch, speed = episode.observations[1:, 1], episode.observations[1:, 8]
    return float(np.mean(-np.abs(speed - 2) - np.abs(pitch)))
