"""Run directories, <root>/<recipe>/version_N/, and finding the checkpoints in them."""

import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from zoo.errors import ZooError
from zoo.storage.locations import DataLocation
from zoo.storage.outputs import OutputTarget
from zoo.storage.remote_outputs import create_output_target
from zoo.utils.files import atomic_write_text, compute_digest, get_state_path, remove_stale_staging, to_absolute_path
from zoo.utils.formatting import format_path
from zoo.utils.processes import is_rank_zero

DEFAULT_ROOT = "runs"
CHECKPOINT_NAMES = ("best.ckpt", "last.ckpt")
# These do not affect the trained model, and a logger's URL may contain a password.
IGNORED_OPTIONS = ("trainer.default_root_dir", "trainer.logger", "trainer.enable_progress_bar")


def create_run_directory(parent: Path) -> Path:
    """Create and return the next `version_N` directory in `parent`. Concurrent calls get distinct directories."""
    suffixes = [path.name.removeprefix("version_") for path in parent.glob("version_*")]
    version = max(map(int, filter(str.isdecimal, suffixes)), default=-1) + 1
    while True:
        run = parent / f"version_{version}"
        try:
            run.mkdir(parents=True)
            return run
        except FileExistsError:
            version += 1
        except OSError as error:
            raise ZooError(
                f"Could not create the run directory {run}: {error.strerror}.\n"
                "Choose another directory with `trainer.default_root_dir`."
            ) from error


def is_fold_or_trial(run: Path) -> bool:
    """Return whether `run` is the directory of a tuning trial, or of a fold of a cross-validation or backtest."""
    return re.fullmatch(r"(crossval|tune|backtest)_\w{8}/(fold|trial)_\d+", f"{run.parent.name}/{run.name}") is not None


def initialize_run(run: Path, config: dict[str, Any]) -> None:
    """Write `config` to the config.yaml of a new or resumed run, and remove stale temporary files."""
    atomic_write_text(run / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    remove_stale_staging(run, recursive=True)


def find_run_directory(checkpoint: Path) -> Path | None:
    """Return the run directory that contains `checkpoint`, or None if there is none."""
    directory = checkpoint.absolute().parent
    is_in_run = directory.name == "checkpoints" and (directory.parent / "config.yaml").is_file()
    return directory.parent if is_in_run else None


def resolve_output_target(
    checkpoint: Path, default_name: str, output: str | Path | None, overwrite: bool, inputs: Iterable[object]
) -> OutputTarget:
    """Return where a command on `checkpoint` writes, guarded against overwriting `inputs` and the run's files.

    That is `output` if given, else `default_name` in the checkpoint's run directory, else a path in the working
    directory.
    """
    run = find_run_directory(checkpoint)
    protected = [checkpoint.resolve(), *inputs]
    if run:
        protected += [run.resolve() / "config.yaml", run.resolve() / "metrics.csv"]
    if output:
        return create_output_target(output, overwrite, protected)
    default_path = run / default_name if run else Path(f"{checkpoint.stem}-{default_name}")
    return OutputTarget(default_path, overwrite, run is not None, protected)


@contextmanager
def track_run(run: Path) -> Iterator[None]:
    """Record the start and end times of `run` in the state directory, for `find_checkpoint`.

    The record is locked while the run is training.
    """
    path = get_state_path("runs", Path.cwd()) / f"{compute_digest(to_absolute_path(run))}.json"
    record = {"run": to_absolute_path(run), "started": time.time(), "finished": None}
    with ExitStack() as stack:
        with suppress(ZooError, OSError, NotImplementedError):  # training works without the record
            atomic_write_text(path, json.dumps(record))
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
            stack.callback(lambda: atomic_write_text(path, json.dumps(record | {"finished": time.time()})))
        yield


def _read_run_times() -> dict[Path, tuple[float, float]]:
    """Return the start and end times of the runs that `track_run` recorded. An active run ends at infinity."""
    run_times = {}
    for path in get_state_path("runs", Path.cwd()).glob("*.json"):
        record = json.loads(path.read_bytes())
        try:
            with FileLock(path.with_suffix(".lock"), timeout=0):
                end = record["finished"] or record["started"]  # a killed run has no end time
        except Timeout:
            end = math.inf
        run_times[Path(record["run"])] = record["started"], end
    return run_times


def find_checkpoint(name: str | os.PathLike, root: str | Path | None) -> Path:
    """Return the checkpoint's path. "best.ckpt" and "last.ckpt" mean the latest run's, unless such a file exists.

    The candidates are the runs under `root`. Without `root`, they are those under DEFAULT_ROOT and those started
    from the working directory. Raise ZooError if there is none, or if concurrent runs make "latest" ambiguous.
    """
    name = os.fspath(name)
    if Path(name).is_file():
        return Path(name)
    filename = name.removesuffix(".ckpt") + ".ckpt"
    if filename not in CHECKPOINT_NAMES:
        return DataLocation.from_value(name, "ckpt_path").path
    run_times = _read_run_times()
    directory = Path(root or DEFAULT_ROOT).expanduser()
    candidates = {*Path(os.path.abspath(directory)).glob("*/version_*"), *([] if root else run_times)}
    runs = [run for run in candidates if (run / "config.yaml").is_file()]
    if not runs:
        raise ZooError(
            f"There is no {filename} here, and no run in {directory}/.\nTrain with `zoo fit` first, pass "
            "the checkpoint's path, or set the runs' directory with `trainer.default_root_dir`."
        )
    latest, *earlier = sorted(runs, key=lambda run: (run / "config.yaml").stat().st_mtime_ns, reverse=True)
    start, end = run_times.get(latest, (math.inf, 0))
    ambiguous_runs = [run for run in earlier if run in run_times and run_times[run][1] > start]  # overlapping runs
    if not ambiguous_runs and end == math.inf:  # the latest run is still training
        ambiguous_runs = earlier[:1]
    if ambiguous_runs and is_rank_zero():  # on other ranks, this job's own run may appear active
        paths = "".join(f"\n  {format_path(run / 'checkpoints' / filename)}" for run in (latest, *ambiguous_runs))
        raise ZooError(f"{filename} is ambiguous: these runs overlap or are still training. Pass one path:{paths}")
    if not (latest / "checkpoints" / filename).is_file():
        raise ZooError(f"The latest run, {format_path(latest)}, has no {filename}. Pass a checkpoint's path.")
    return latest / "checkpoints" / filename


def find_checkpoints(names: Iterable[Any], root: str | Path | None) -> list[Path]:
    """Resolve each of `names` like `find_checkpoint`, and expand glob and brace patterns."""
    paths: list[Path] = []
    for name in map(os.fspath, names):
        is_pattern = "*" in name or "{" in name
        paths += DataLocation.from_value(name, "").paths if is_pattern else [find_checkpoint(name, root)]
    return paths


def get_custom_classes(config: dict[str, Any]) -> dict[str, str]:
    """Return the paths of the user-defined model, data module and network. A checkpoint never imports them."""
    class_paths = {section: config[section]["class_path"] for section in ("model", "data")}
    class_paths["model.network"] = config["model"].get("init_args", {}).get("network")
    return {setting: path for setting, path in class_paths.items() if path and not path.startswith("zoo.")}


def format_checkpoint_options(path: str | Path, config: dict[str, Any]) -> str:
    """Format the options that every command on a checkpoint requires: its path and any user-defined classes."""
    options = {"ckpt_path": format_path(path), **get_custom_classes(config)}
    return " ".join(f"`{name}={value}`" for name, value in options.items())


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of a nested `config` by dotted name, without IGNORED_OPTIONS."""
    flat_config: dict[str, Any] = {}
    for key, value in config.items():
        name = prefix if key in ("class_path", "init_args") else f"{prefix}.{key}".lstrip(".")
        if name not in IGNORED_OPTIONS:
            flat_config |= flatten_config(value, name) if isinstance(value, Mapping) else {name: value}
    return flat_config
