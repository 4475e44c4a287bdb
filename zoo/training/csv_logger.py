"""The logger that writes metrics.csv. Lightning's CSVLogger deletes that file when a run resumes."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from zoo.utils.files import atomic_write


class ResumableCSVLogger(Logger):
    """Rewrites a run's metrics.csv atomically, whenever a checkpoint is saved."""

    name = ""

    def __init__(self, run_directory: Path, first_step: int) -> None:
        """Load the existing rows before `first_step`. A resumed run logs the later ones again."""
        super().__init__()
        self.path = run_directory / "metrics.csv"
        self.rows: list[dict[str, Any]] = []
        if self.path.is_file():
            with self.path.open(newline="", encoding="utf-8") as file:
                self.rows = [row for row in csv.DictReader(file) if int(row["step"]) < first_step]
        self.has_unsaved_rows = False

    @property
    def version(self) -> str:
        return self.path.parent.name

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since config.yaml has the hyperparameters."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.rows.append({**metrics, "step": step, "epoch": int(metrics.get("epoch", 0))})
        self.has_unsaved_rows = True

    def finalize(self, status: str) -> None:
        self.flush_rows()

    def flush_rows(self) -> None:
        """Write all rows. This is not `save`, which Lightning calls after every row."""
        if not self.has_unsaved_rows:
            return
        self.has_unsaved_rows = False
        columns = dict.fromkeys(["epoch", "step", *(key for row in self.rows for key in row)])
        with atomic_write(self.path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(self.rows)
