"""A run's progress as TensorBoard logs."""

from pathlib import Path

from tensorboardX import SummaryWriter

from pgkq_learner.checkpoint import Progress

FOLDER = "tensorboard"


class Board:
    def __init__(self, folder: Path) -> None:
        self._writer = SummaryWriter(str(folder / FOLDER), flush_secs=10)

    def add(self, progress: Progress) -> None:
        returns = {
            "predicted": progress.predicted_return,
            "measured": progress.measured_return,
            "final": progress.evaluation and progress.evaluation.mean,
        }
        groups = {
            "return": returns,
            "return_by_paid": returns,
            "spent": progress.model_dump(
                include={"paid", "failed", "repeated", "reused", "env_steps"}
            ),
            "learner": {"kl": progress.kl, "confidence": progress.confidence},
            "seconds": progress.stage_seconds,
        }
        for group, values in groups.items():
            step = progress.paid if group == "return_by_paid" else progress.iteration
            for name, value in values.items():
                if value is not None:
                    self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        self._writer.close()
