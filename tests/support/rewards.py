"""Rewards for `Point`. Those that count their calls append to the file that $CALLS names."""

import os
import time


def distance(episode):
    return 2 - abs(episode.observations[1:, 0] - 1)


def counted(episode):
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(f"{episode.id}\n")
    time.sleep(float(os.environ.get("DELAY", 0)))
    return distance(episode)
