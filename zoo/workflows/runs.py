"""`zoo runs`: list the runs, with their validation scores and the settings in which they differ."""

from pathlib import Path
from typing import Any

from zoo.artifacts.checkpoints import get_backtest_scores, read_checkpoint
from zoo.artifacts.run_directories import DEFAULT_ROOT
from zoo.config.diff import diff_configs, format_config_diff
from zoo.errors import ZooError
from zoo.utils.formatting import format_number, format_path
from zoo.utils.log import log_table, log_warning


def list_runs(root: str | Path | None) -> list[dict[str, Any]]:
    """Log and return a row for each run under `root`, from the oldest to the newest."""
    root = Path(root or DEFAULT_ROOT).expanduser()
    config_paths = [*root.glob("*/version_*/config.yaml"), *root.glob("version_*/config.yaml")]
    runs = {}  # each run's checkpoint, without the weights
    for config_path in sorted(config_paths, key=lambda path: path.stat().st_mtime_ns):
        try:
            checkpoint = read_checkpoint(config_path.parent / "checkpoints" / "best.ckpt")
            keys = "zoo", "callbacks", "datamodule_hyper_parameters"
            runs[format_path(config_path.parent)] = {key: checkpoint.get(key, {}) for key in keys}
        except ZooError as error:
            log_warning("Left out", str(error))
    if not runs:
        raise ZooError(f"There is no run with a checkpoint in {root}/. Give the directory of the runs as `root`")
    rows = []
    table = [["", "validation", "loss", "settings"]]
    for (name, checkpoint), diff in zip(runs.items(), diff_configs([*runs.values()]), strict=True):
        if (scores := get_backtest_scores(checkpoint)) is None:
            scores = checkpoint["callbacks"].get("RunCheckpoints", {}).get("best", {})
        rows.append({"run": name, "scores": scores, "settings": diff})
        main_score = next((f"{metric} {format_number(score)}" for metric, score in scores.items()), "none")
        table.append([name, main_score, format_number(scores.get("loss", "")), format_config_diff(diff)])
    log_table("Runs", table)
    return rows
