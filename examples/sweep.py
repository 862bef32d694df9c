"""A Ray Tune sweep over pgkq's settings. Each trial pays for its own budget.

python examples/sweep.py [ITERATIONS]
"""

import sys
from pathlib import Path

from ray import tune

from pgkq.rllib import PGKQ, PGKQConfig, local_ray

iterations = int(sys.argv[1]) if len(sys.argv) > 1 else 30
config = PGKQConfig().environment("InvertedPendulum-v5")
config.pgkq(budget=10, iterations=iterations, learning_rate=tune.grid_search([3e-4, 3e-3]))

with local_ray(cpus=2):  # on a cluster, call ray.init() in its place
    results = tune.Tuner(
        PGKQ,
        param_space=config,
        run_config=tune.RunConfig(storage_path=str(Path("runs").absolute()), verbose=0),
    ).fit()

for result in results:
    rate, last = result.config["pgkq_settings"]["learning_rate"], result.metrics["pgkq"]
    print(f"{rate}: return {last['evaluation']['mean']:.0f} on {last['paid']} paid episodes")
    print(f"  pgkq report {result.metrics['run_dir']}")
