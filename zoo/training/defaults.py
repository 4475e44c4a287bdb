"""zoo's defaults for the options of Lightning's Trainer."""

from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import FSDPStrategy

from zoo.artifacts.run_directories import DEFAULT_ROOT
from zoo.errors import ZooError
from zoo.storage.urls import is_url
from zoo.training.callbacks.checkpointing import SafeCheckpointIO
from zoo.training.callbacks.progress import RunProgressBar
from zoo.training.distributed.cluster import get_launcher_topology, get_slurm_environment
from zoo.training.distributed.fsdp import ShardedStrategy, validate_fsdp_options
from zoo.utils.hardware import get_default_device, select_precision

STRATEGY_NAMES = ("auto", "ddp", "ddp_find_unused_parameters_true", "fsdp", "single_device")


def apply_trainer_defaults(options: dict[str, Any]) -> None:
    """Fill in the Trainer `options` that the user did not set, in place."""
    if is_url(options.get("default_root_dir")):
        raise ZooError("`trainer.default_root_dir` must be a local or mounted directory, not a URL.")
    callbacks = options["callbacks"] = _ensure_list(options.get("callbacks"))
    plugins = options["plugins"] = _ensure_list(options.get("plugins"))
    is_silent = options.get("enable_progress_bar") is False or options.get("barebones")
    if not is_silent and not _has_instance(callbacks, ProgressBar):
        callbacks.append(RunProgressBar())
    if not _has_instance(plugins, CheckpointIO):
        plugins.append(SafeCheckpointIO())
    defaults = {"default_root_dir": DEFAULT_ROOT, "num_sanity_val_steps": 0, "enable_model_summary": False}
    if not _has_instance(plugins, Precision):
        precision = select_precision(_get_root_device(options))
        is_unsupported = precision == "16-mixed" and options.get("strategy") == "fsdp"  # it has no loss scaling
        defaults["precision"] = "32-true" if is_unsupported else precision
    options |= {key: value for key, value in defaults.items() if options.get(key) is None}
    # `Trainer.prepare_run` adds the loggers and checkpoints, so a run that fails before it leaves no directory.
    if options.get("logger") in (None, True):
        options["logger"] = False
    options["enable_checkpointing"] = _has_instance(callbacks, Checkpoint)


def configure_strategy(options: dict[str, Any]) -> None:
    """Validate the strategy in the Trainer `options`, and adapt them in place to fsdp, SLURM and torchrun."""
    strategy = options.get("strategy", "auto")
    if isinstance(strategy, FSDPStrategy) or (isinstance(strategy, str) and strategy not in STRATEGY_NAMES):
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        raise ZooError(f"`trainer.strategy={name}` is not supported. Use ddp or fsdp.")
    if options.get("sync_batchnorm") and _get_root_device(options).type != "cuda":
        raise ZooError("`trainer.sync_batchnorm` needs CUDA GPUs.")
    has_environment = getattr(strategy, "cluster_environment", None) is not None
    if not (has_environment or _has_instance(options["plugins"], ClusterEnvironment)):
        options["plugins"] += _ensure_list(get_slurm_environment())
    if not isinstance(options.get("devices"), list):
        options |= get_launcher_topology()
    if strategy == "fsdp":
        validate_fsdp_options(options.get("precision"), options["callbacks"])
        # Gathering weights writes to them in place, which inference mode forbids.
        options |= {"strategy": ShardedStrategy(), "inference_mode": False}


def _get_root_device(options: dict[str, Any]) -> torch.device:
    accelerator = options.get("accelerator", "auto")
    if accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator):
        return get_default_device()
    return torch.device("mps" if "mps" in str(accelerator).lower() else "cpu")


def _ensure_list(value: Any) -> list:
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def _has_instance(items: list, cls: type) -> bool:
    return any(isinstance(item, cls) for item in items)
