"""What limits a run as actors are added, from the CPU time and the bytes of each of its parts."""

import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks import ours
from benchmarks.tables import table
from benchmarks.tasks import Task
from pgkq_actors.local_ray import ray_session
from pgkq_actors.policy import weights_of
from pgkq_actors.pool import RaySampler
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_learner.learner import SKETCH_WIDTH
from pgkq_protos.settings import RolloutSettings

ENV, STEPS, EPISODES, ITERATIONS = "HalfCheetah-v5", 200, 100, 8
ACTORS = (10, 100, 1000)
SLOWER = (1e-3, 1e-2, 1e-1)  # seconds a step, of simulators that are not MuJoCo
NETWORK = 10e9 / 8  # bytes a second


def rollout_costs() -> tuple[float, int]:
    """Return the seconds that an actor spends on a step, and the bytes of an episode."""
    with closing(LocalSampler(RolloutSettings(env=ENV, max_episode_steps=STEPS))) as sampler:
        roll_out = partial(sampler.sample, weights_of(sampler.policy), Batch("size", 0, 1, 48))
        first, began = roll_out()[0], time.process_time()
        roll_out()
    arrays = first.episode.observations, first.episode.actions, first.draws
    return (time.process_time() - began) / (48 * STEPS), sum(array.nbytes for array in arrays)


def seconds_a_step(**settings: object) -> float:
    """Of the whole loop, once the first fits are over."""
    task = Task(partial(gym.make, ENV, max_episode_steps=STEPS))
    points = ours.train(task, episodes=EPISODES, iterations=ITERATIONS, budget=9, **settings)
    seconds = np.median(np.diff([point.cpu_seconds for point in points]))
    return float(seconds) / (EPISODES * STEPS)


def seconds_a_call(calls: int = 300) -> float:
    """The learner's own cost of sending an actor a shard, and taking its episodes."""
    settings = RolloutSettings(env=ENV, max_episode_steps=1)
    weights = weights_of(LocalSampler(settings).policy)
    with ray_session(None, 1), closing(RaySampler(settings, 1, 120, False)) as sampler:
        sampler.wait_until_ready()
        began = time.process_time()
        for iteration in range(calls):
            sampler.sample(weights, Batch("calls", 0, iteration, 1))
        return (time.process_time() - began) / calls


def report() -> str:
    (step, size), call = rollout_costs(), seconds_a_call()
    serial, lean = (seconds_a_step(epochs=epochs) - step for epochs in (10, 1))
    sent = size + STEPS * SKETCH_WIDTH * 4
    costs = [
        ["An actor's step", f"{step * 1e6:.0f} µs"],
        ["The learner and the selector, a step", f"{serial * 1e6:.0f} µs"],
        ["The same with `--epochs 1`", f"{lean * 1e6:.0f} µs"],
        ["The learner, a call to an actor", f"{call * 1e3:.1f} ms"],
        [f"An episode of {STEPS} steps, from its actor", f"{size / 1e3:.0f} kB"],
        ["The same with its sketch, to the selector", f"{sent / 1e3:.0f} kB"],
    ]
    per_episode = STEPS * serial + call + (size + sent) / NETWORK
    rows = [
        [f"{cost * 1e3:.3g} ms"]
        + [f"{STEPS * cost / (STEPS * cost + actors * per_episode):.1%}" for actors in ACTORS]
        + [f"{STEPS * cost / per_episode:,.0f}"]
        for cost in (step, *SLOWER)
    ]
    header = ["A step takes", *(f"{actors:,} actors" for actors in ACTORS), "Half busy at"]
    return f"{table(['Cost of', ''], costs)}\n\n{table(header, rows)}"
