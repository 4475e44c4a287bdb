"""Logging gradients, throughput, sample predictions and the network's graph to TensorBoard."""

import html
import time
import warnings
from io import BytesIO
from typing import Any

import numpy as np
import torch
from lightning import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.graph_pb2 import GraphDef
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.evaluation.reports import charts
from zoo.models.loss_log import is_logging_step
from zoo.objectives import BatchOutputs
from zoo.training.callbacks.checkpointing import RunCheckpoints
from zoo.utils.sharding import gather_full_tensor

MAX_LOGGED_SAMPLES = 8


class TensorBoardCallback(Callback):
    """Logs gradients, throughput, hyperparameters and sample predictions. It runs on every rank, to gather shards."""

    def __init__(self, logger: TensorBoardLogger, checkpoints: RunCheckpoints) -> None:
        self.logger, self.checkpoints = logger, checkpoints

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self.sample_count, self.start_time = 0, time.monotonic()  # of the current logging interval
        if trainer.log_graph and trainer.is_global_zero:
            batch = next(iter(model.data.create_loader(model.data.datasets["train"]))).to(model.device)
            inputs = (*batch.inputs.values(), batch.targets) if model.is_generative else tuple(batch.inputs.values())
            self.logger.experiment.file_writer.add_event(_build_graph_event(model.network.eval(), inputs))
            model.train()

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        self.sample_count += len(batch.indices) * trainer.world_size

    def on_before_optimizer_step(self, trainer: Any, model: Any, optimizer: Any) -> None:
        if not is_logging_step(trainer):
            return
        step, writer = trainer.global_step, self.logger.experiment
        weights = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
        norm = gather_full_tensor(torch.nn.utils.get_total_norm([weight.grad for weight in weights.values()])).item()
        writer.add_scalar("gradient_norm", norm, step)
        writer.add_scalar("samples_per_second", self.sample_count / (time.monotonic() - self.start_time), step)
        if trainer.log_histograms and trainer.is_last_batch and np.isfinite(norm):
            for name, weight in weights.items():
                writer.add_histogram(f"weights/{name}", gather_full_tensor(weight.detach()).float(), step)
                writer.add_histogram(f"gradients/{name}", gather_full_tensor(weight.grad).float(), step)
        self.sample_count, self.start_time = 0, time.monotonic()

    def on_train_end(self, trainer: Any, model: Any) -> None:
        hparams = {key: self.checkpoints.config.get(key) for key in ("model", "data", "optimizer", "lr_scheduler")}
        scores = {f"best/{name}": score for name, score in self.checkpoints.best.items()}
        self.logger.log_hyperparams(hparams, scores, self.checkpoints.best_step)
        if self.checkpoints.best_outputs and trainer.is_global_zero:
            self._log_predictions(model, self.checkpoints.best_outputs, self.checkpoints.best_step)

    def _log_predictions(self, model: Any, outputs: BatchOutputs, step: int) -> None:
        """Log the first validation samples with their predictions, and the confusion matrix."""
        objective, writer = model.objective, self.logger.experiment
        samples = {key: values[:MAX_LOGGED_SAMPLES] for key, values in outputs.items()}
        row_indices = model.data.val_dataloader().dataset.row_indices[samples["position"]]
        targets, columns = objective.decode_targets(samples), objective.format_predictions(samples)
        predictions = columns.get("prediction") or list(map(list, zip(*columns.values(), strict=True)))
        for index, preview in enumerate(model.data.raw_datasets["val"].get_previews(row_indices)):
            text = f"truth: {targets[index]}\nprediction: {predictions[index]}"
            if isinstance(preview, np.ndarray):
                writer.add_image(f"samples/{index}", preview, step, dataformats="HWC")
            else:
                text = f"input: {preview}\n{text}"
            writer.add_text(f"samples/{index}", f"<pre>{html.escape(text)}</pre>", step)
        if model.data_spec.target.is_multiclass:
            image = Image.open(BytesIO(charts.plot_confusion_matrix(*objective.compute_confusion_matrix(outputs))))
            writer.add_image("confusion_matrix", np.asarray(image.convert("RGB")), step, dataformats="HWC")


def _build_graph_event(network: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """Return an event with one node per exported operation, nested by module, with its shape."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(network, inputs)
    except Exception as error:  # a user's network can fail to export in any way
        reason = str(error).strip().partition("\n")[0]
        raise ZooError(
            f"torch.export failed on {type(network).__name__}: {reason}\n"
            "To train without logging the graph, set `trainer.log_graph=false`."
        ) from error
    signature, graph = program.graph_signature, GraphDef()
    state_names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    node_names: dict[torch.fx.Node, str] = {}
    for node in program.graph.nodes:
        scopes = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        name = state_names.get(node.name) or ".".join([*scopes[-1:], node.name])
        node_names[node] = name.replace(".", "/")  # TensorBoard nests by slashes
        entry = graph.node.add(
            name=node_names[node],
            op=str(node.target) if node.op == "call_function" else node.op,
            input=[node_names[parent] for parent in node.all_input_nodes],
        )
        if isinstance(value := node.meta.get("val"), Tensor):
            shape = entry.attr["_output_shapes"].list.shape.add()
            for size in value.shape:
                shape.dim.add(size=size if isinstance(size, int) else -1)
    return Event(graph_def=graph.SerializeToString())
