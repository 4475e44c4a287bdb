"""Detecting torchrun and SLURM, reading the topology from them, and sharing a value between processes."""

import json
import os
from collections.abc import Callable
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_only

from zoo.errors import ZooError
from zoo.utils import compat
from zoo.utils.processes import is_child_rank, is_slurm_job_step

SHARED_VALUE_ENV_VAR = "ZOO_RANK_ZERO_VALUE"


class SLURMStepEnvironment(compat.SkipSrunValidationMixin, SLURMEnvironment):
    """The tasks of one srun step. Lightning validates against the whole job, which may have more tasks."""

    detect = staticmethod(is_slurm_job_step)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        is_uneven = "," in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 3,1
        if is_uneven or num_devices * num_nodes != self.world_size():
            raise ZooError(
                f"srun started {self.world_size()} tasks, which is not {num_devices} on each of "
                f"{num_nodes} nodes. Give it --ntasks-per-node, with one task for each device."
            )


def get_slurm_environment() -> ClusterEnvironment | None:
    """Return the environment for a SLURM job, or None. Lightning assumes that srun started any process in a job."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    return SLURMStepEnvironment() if SLURMStepEnvironment.detect() else LightningEnvironment()


def reset_slurm_rank() -> None:
    """Set the rank to 0 outside an srun step. On import, Lightning reads it from SLURM_PROCID in any process."""
    has_launcher_rank = "RANK" in os.environ or "LOCAL_RANK" in os.environ
    if "SLURM_PROCID" in os.environ and not has_launcher_rank and not SLURMStepEnvironment.detect():
        rank_zero_only.rank = 0  # type: ignore[attr-defined]


def get_launcher_topology() -> dict[str, Any]:
    """Return the Trainer options `devices` and `num_nodes` that torchrun or srun implies, or {} without either."""
    if TorchElasticEnvironment.detect():
        device_count, world_size = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    elif SLURMStepEnvironment.detect():
        world_size = int(os.environ["SLURM_NTASKS"])
        device_count = world_size // int(os.environ.get("SLURM_NNODES", 1))
    else:
        return {}
    return {"devices": device_count, "num_nodes": world_size // device_count}


def is_self_launching(strategy: Strategy) -> bool:
    """Return whether rank zero starts the other processes, and so can choose their number."""
    return type(getattr(strategy, "cluster_environment", None)) is LightningEnvironment


def compute_on_rank_zero(trainer: Trainer, compute: Callable[[], Any]) -> Any:
    """Return the same JSON value in every process, from one call of `compute` before `trainer.fit`."""
    if is_child_rank():
        return json.loads(os.environ[SHARED_VALUE_ENV_VAR])
    if trainer.world_size == 1 or is_self_launching(trainer.strategy):
        value = compute()
        os.environ[SHARED_VALUE_ENV_VAR] = json.dumps(value)  # the other processes do not exist yet
        return value
    trainer.strategy.setup_environment()
    try:
        result = compute() if trainer.is_global_zero else None
    except ZooError as error:
        result = ZooError(str(error))
    if isinstance(result := trainer.strategy.broadcast(result), ZooError):
        raise result
    return result
