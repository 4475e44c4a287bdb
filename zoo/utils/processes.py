"""Detecting ranks and launchers from the environment, and ending child ranks when rank zero exits."""

import os
import threading
import time

RANK_ZERO_PID_ENV_VAR = "ZOO_FIRST_PROCESS"  # inherited by the processes that Lightning starts
MIN_RESERVED_STEP_ID = 0xFFFFFFF0  # SLURM's step IDs for a batch script and for salloc's shell start here


def is_slurm_job_step() -> bool:
    """Return whether srun started several tasks. A batch script has SLURM_NTASKS too, but is a single process."""
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    return (
        step.isdigit()
        and int(step) < MIN_RESERVED_STEP_ID
        and "SLURM_PTY_PORT" not in os.environ
        and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
        and int(os.environ.get("SLURM_NTASKS", 1)) > 1
    )


def is_externally_launched() -> bool:
    """Return whether srun or torchrun started this process as one of several ranks."""
    return is_slurm_job_step() or "TORCHELASTIC_RUN_ID" in os.environ


def is_rank_zero() -> bool:
    """Return whether the rank in the environment variables is 0 or unset."""
    names = ["RANK", "LOCAL_RANK", *(["SLURM_PROCID"] if is_slurm_job_step() else [])]
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


def is_child_rank() -> bool:
    """Return whether Lightning started this process from rank zero."""
    return os.environ.get(RANK_ZERO_PID_ENV_VAR) == str(os.getppid()) and "LOCAL_RANK" in os.environ


def can_launch_processes() -> bool:
    """Return whether zoo runs as a command. Lightning starts the other ranks by running that command again."""
    return RANK_ZERO_PID_ENV_VAR in os.environ


def bind_to_rank_zero() -> None:
    """Make each child rank exit when rank zero does. Lightning only stops rank zero if a child fails."""
    if is_child_rank():
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    elif "LOCAL_RANK" not in os.environ:
        os.environ[RANK_ZERO_PID_ENV_VAR] = str(os.getpid())


def _exit_with_parent() -> None:
    while is_child_rank():
        time.sleep(1)
    os._exit(1)
