"""Callbacks that tests name on the command line."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import torch
from lightning import Callback
from torch import nn

from zoo.utils.sharding import gather_full_tensor


class SignalSender(Callback):
    """Sends a signal to its own process after a batch. `signal.json` holds the batch index, rank and signal name."""

    def on_train_batch_end(self, trainer, *_):
        if not Path("signal.json").exists():
            return
        batch, rank, name = json.loads(Path("signal.json").read_text())
        if (trainer.fit_loop.total_batch_idx, trainer.global_rank) == (batch, rank):
            Path("signal.txt").write_text(str(trainer.global_step))
            os.kill(os.getpid(), getattr(signal, name))


class RankStateRecorder(Callback):
    """Saves each rank's full weights, and its local weight and optimizer state sizes, at the end of training."""

    def on_train_end(self, trainer, model):
        def count_local_elements(tensors):
            return sum((t.to_local() if hasattr(t, "to_local") else t).numel() for t in tensors)

        state = [t for state in trainer.optimizers[0].state.values() for t in state.values()]
        weights = {name: gather_full_tensor(weight.detach()) for name, weight in model.named_parameters()}
        sizes = {"weight_size": count_local_elements(model.parameters()), "state_size": count_local_elements(state)}
        torch.save({"weights": weights} | sizes, f"rank_state{trainer.global_rank}.pt")


class EagerCompileBackend(Callback):
    """Makes torch.compile trace as usual, but without a C++ compiler."""

    def setup(self, *_, **__):
        torch.compiler.set_stance(force_backend="aot_eager")


class EpochWeightsRecorder(Callback):
    """Saves the head's weights after each epoch."""

    def on_train_epoch_end(self, trainer, model):
        torch.save(model.network.head.weight.detach(), f"head{trainer.current_epoch}.pt")


class RNNWeightReallocator(Callback):
    """Flattens recurrent weights as cuDNN does: into new memory."""

    def setup(self, *_, **__):
        def flatten(layer):
            for weight in layer._flat_weights:
                if type(weight) is nn.Parameter:
                    weight.data = weight.data.clone()

        nn.RNNBase.flatten_parameters = flatten


class ProcessGroupBlocker(Callback):
    """Prevents the creation of a second process group."""

    def setup(self, *_, **__):
        torch.distributed.new_group = None


class WorkerPidRecorder(Callback):
    """Records the PIDs of the child processes after each validation."""

    def on_validation_end(self, *_):
        with open("workers.txt", "a") as file:
            print(sorted(child.pid for child in multiprocessing.active_children()), file=file)
