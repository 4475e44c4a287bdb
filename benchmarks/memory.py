"""Measure the memory per process under ddp and fsdp, for a ViT of 85M parameters on two CPU processes."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from lightning import Callback

FIT_ARGUMENTS = (
    "fit --config vit --model.width 768 --model.depth 12 --model.heads 12 --model.mlp_ratio 4 "
    "--optimizer AdamW --data.batch_size 16 --data.val_fraction 0 --trainer.max_steps 3 "
    "--trainer.accelerator cpu --trainer.devices 2 --trainer.enable_checkpointing false "
    "--trainer.callbacks memory.MemoryReporter"
)


def count_local_megabytes(tensors: Iterable[torch.Tensor]) -> float:
    """Return the size of `tensors` in this process. Only the local shard of a DTensor counts."""
    local_tensors = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return sum(tensor.nbytes for tensor in local_tensors) / 2**20


class MemoryReporter(Callback):
    """Prints a table row with the rank, and the megabytes of its weights, optimizer state and peak memory."""

    def on_train_end(self, trainer, model) -> None:
        optimizer_state = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        weight_megabytes = count_local_megabytes(model.parameters())
        optimizer_megabytes = count_local_megabytes(filter(torch.is_tensor, optimizer_state))
        cells = " | ".join(f"{size:,.0f}" for size in (weight_megabytes, optimizer_megabytes, peak_megabytes))
        # A single write that includes the newline, so that the rows of two ranks cannot interleave.
        print(f"| {trainer.global_rank} | {cells} |\n", end="", flush=True)


if __name__ == "__main__":
    # The mmap threshold makes malloc release freed blocks immediately, so the peak counts only memory in use.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.absolute()), "MALLOC_MMAP_THRESHOLD_": "65536"}
    print("| Strategy | Rank | Weights, MB | Optimizer state, MB | Peak, MB |\n" + "|---" * 5 + "|")
    for strategy in ("ddp", "fsdp"):
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, "-m", "zoo", *FIT_ARGUMENTS.split(), f"--trainer.strategy={strategy}"]
            output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
        for row in sorted(line for line in output.splitlines() if line.startswith("|")):
            print(f"| `{strategy}` {row}")
