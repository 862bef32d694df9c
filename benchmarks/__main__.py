"""`python -m benchmarks NAME` prints that benchmark's tables. Finished runs are not repeated."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click
import torch

from benchmarks import (
    airfoil,
    baselines,
    capacity,
    cost,
    full_length,
    overlap,
    paper,
    robustness,
    rqmc,
    sac,
    sobolev,
    speed,
    summary,
)
from benchmarks.curves import run_all
from benchmarks.speed import growth, interfaces, peers
from benchmarks.tasks import SUITE

SEEDS = range(3)
SPEED_PARTS = {
    "sampling": peers.sampling,
    "training": peers.training,
    "slow-reward": peers.slow_reward,
    "interfaces": interfaces.ways_in,
    "rewards": interfaces.reward_transports,
    "sizes": interfaces.sizes,
    "growth": growth.report,
}
processes = click.option("--processes", default=2, show_default=True)


def _on_each_task(measure: Callable[..., object], processes: int) -> None:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(measure, seeds=SEEDS), SUITE))


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)


@main.command("suite", help=summary.__doc__)
@processes
def run_suite(processes: int) -> None:
    _on_each_task(summary.measure, processes)
    print(summary.report(SEEDS))


@main.command("overlap", help=overlap.__doc__)
@processes
def run_overlap(processes: int) -> None:
    _on_each_task(overlap.measure, processes)
    print(overlap.report(SEEDS))


@main.command("paper", help=paper.__doc__)
@click.argument("envs", nargs=-1, type=click.Choice(paper.ITERATIONS))
@processes
def run_paper(envs: tuple[str, ...], processes: int) -> None:
    names = list(envs or paper.ITERATIONS)
    run_all(paper.jobs(names, SEEDS), processes)
    print(paper.report(names, SEEDS))


@main.command("full-length", help=full_length.__doc__)
@processes
def run_full_length(processes: int) -> None:
    run_all(full_length.jobs(), processes)
    print(full_length.report())


@main.command("traps", help="Tasks on which a reward model goes wrong.")
@processes
def run_traps(processes: int) -> None:
    run_all(robustness.jobs(), processes)
    print(robustness.report())


@main.command("coverage", help="How often the final interval holds the true return.")
def run_coverage() -> None:
    print(robustness.coverage_report())


@main.command("cost", help=cost.__doc__)
def run_cost() -> None:
    print(cost.report())


@main.command("sobolev", help=sobolev.__doc__)
def run_sobolev() -> None:
    print(sobolev.report())


@main.command("airfoil", help=airfoil.__doc__)
def run_airfoil() -> None:
    print(airfoil.report(SEEDS))


@main.command("baselines", help=baselines.__doc__)
def run_baselines() -> None:
    print(baselines.report())


@main.command("rqmc", help="How much lower RQMC makes the error of a policy's estimated value.")
def run_rqmc() -> None:
    print(rqmc.evaluation_report())


@main.command("lqr", help="VPG with RQMC, a baseline and each optimiser, alone and together.")
def run_lqr() -> None:
    print(rqmc.learning_report(SEEDS))


@main.command("sac", help=sac.__doc__)
@processes
def run_sac(processes: int) -> None:
    run_all(sac.jobs(SEEDS), processes)
    print(sac.report(SEEDS), sac.variance_report(), sep="\n\n")


@main.command("capacity", help=capacity.__doc__)
def run_capacity() -> None:
    print(capacity.report())


@main.command("speed", help=speed.__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(SPEED_PARTS))
def run_speed(parts: tuple[str, ...]) -> None:
    for part in parts or SPEED_PARTS:
        print(SPEED_PARTS[part](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
