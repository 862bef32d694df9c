"""pgkq beside RLlib's PPO and Stable-Baselines3's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import summary
from benchmarks.speed.timing import CORES, ONE_CORE, Timing, probe
from benchmarks.tables import table
from benchmarks.tasks import SUITE

# Episodes a batch, and iterations. Each run has about as many steps as a default one.
RUNS = {
    "Pendulum-v1": (12, 100),
    "Hopper-v5": (32, 30),
    "HalfCheetah-v5": (8, 30),
    "Humanoid-v5": (64, 30),
}
PEER_STEPS = 16_000  # their iterations are all alike, so a few tell their rate
SB3 = [
    {"envs": 16},
    {"envs": 16, "threads": 2},
    {"envs": 8, "processes": True},
]
RLLIB = [{"runners": 0, "envs": 16}, {"runners": 2, "envs": 8}]


def sampling() -> str:
    rows = []
    for env, episodes in ("HalfCheetah-v5", 8), ("HalfCheetah-v5", 64), ("Hopper-v5", 256):
        marks = probe("samplers", ONE_CORE, env=env, episodes=episodes, rounds=4).marks[1:]
        rates = [mark["env_steps"] / np.array(mark["seconds"]) for mark in marks]
        ours, bare, *rllib = np.median(rates, axis=0)
        figures = (f"{rate:,.0f}" for rate in (ours, bare, max(rllib)))
        rows.append([env, episodes, *figures, f"{ours / bare:.0%}", f"{ours / max(rllib):.2f}x"])
    return table(["Steps a second", "N", "pgkq", "Bare", "RLlib", "Of bare", "Over RLlib"], rows)


def _best(name: str, choices: list[dict], env: str, batch: int) -> tuple[float, float]:
    """Return a peer's highest rate and its quickest launch."""
    options = {"env": env, "batch": batch, "iterations": 1 + max(PEER_STEPS // batch, 2)}
    timings = [probe(name, **options, **choice) for choice in choices]
    return max(timing.rate for timing in timings), min(timing.launch for timing in timings)


def _ours(env: str, cores: list[int] = CORES, **settings: object) -> Timing:
    episodes, iterations = RUNS[env]
    options = {"env": env, "episodes": episodes, "iterations": iterations, "budget": 20}
    return probe("pgkq_train", cores, **options, **settings)


def training() -> str:
    rates, cores, launches = [], [], []
    for env in RUNS:
        ours, alone = _ours(env), _ours(env, ONE_CORE, actors=0)
        ahead = max(_ours(env, overlap=True, actors=actors).rate for actors in (1, 2))
        batch = 16 * round(ours.marks[-1]["env_steps"] / len(ours.marks) / 16)
        peers = _best("rllib", RLLIB, env, batch), _best("sb3", SB3, env, batch)
        beside = [f"{rate:,.0f} ({ours.rate / rate:.2f}x)" for rate, _ in peers]
        rates.append([env, f"{batch:,}", f"{ours.rate:,.0f}", *beside])
        both = (f"{rate:,.0f} ({rate / alone.rate:.2f}x)" for rate in (ours.rate, ahead))
        cores.append([env, f"{alone.rate:,.0f}", *both])
        seconds = ours.launch, alone.launch, *(launch for _, launch in peers)
        launches.append([env, *(f"{value:.1f}" for value in seconds)])
    peers = ["RLlib", "Stable-Baselines3"]
    tables = [
        table(["Steps a second", "Batch", "pgkq", *peers], rates),
        table(["pgkq's steps a second", "One core", "Two", "Two, with `--overlap`"], cores),
        table(["Seconds to the first iteration's end", "pgkq", "`--actors 0`", *peers], launches),
    ]
    return "\n\n".join(tables)


def slow_reward(delay: float = 1.0, task: str = "pendulum") -> str:
    """Really wait for each episode's reward, until the suite's target for the task is reached."""
    options = {"delay": delay, "target": summary.measure(task, range(3))["bayes"].target}
    # rl-zoo's settings for this task, on one runner since the reward has one worker.
    rllib = {"batch": 4096, "runners": 0, "envs": 4, "minibatch_size": 64, "iterations": 25}
    rllib |= {"gamma": 0.9, "lambda_": 0.95, "lr": 1e-3, "vf_clip_param": 1e6, "clip_param": 0.2}
    runs = {"pgkq": probe("pgkq_on_slow_reward", task=task, **options)}
    with ThreadPoolExecutor() as pool:  # they mostly wait, so they can share the machine
        sb3 = pool.submit(probe, "sb3_on_slow_reward", task=task, **options)
        runs["RLlib"] = probe("rllib", env=SUITE[task].make().spec.id, **options, **rllib)
        runs["Stable-Baselines3"] = sb3.result()
    rows = []
    for name, run in runs.items():
        last = run.marks[-1]
        figures = last["paid"], last["at"], last["at"] / runs["pgkq"].marks[-1]["at"]
        rows.append([name, *(f"{'>' * (not last.get('reached', True))}{x:.3g}" for x in figures)])
    return table([task, "Paid", "Seconds", "Over pgkq's"], rows)
