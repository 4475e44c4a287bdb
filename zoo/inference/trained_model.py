"""`zoo.load`, and the `TrainedModel` that it returns."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from zoo.artifacts import checkpoints
from zoo.artifacts.export_metadata import LOADABLE_FORMAT, read_export_metadata
from zoo.batching import Batch, to_device
from zoo.errors import ZooError
from zoo.inference.embeddings import predict_with_embeddings
from zoo.inference.ensemble_network import EnsembleNetwork
from zoo.inference.frames import collect_predictions
from zoo.inference.graph_loading import load_graphs
from zoo.inference.graph_network import GraphNetwork
from zoo.inference.prediction_loop import PredictionLoop
from zoo.networks import ARCHITECTURES, Network, build_network
from zoo.objectives import BatchOutputs, LossOptions, Objective, create_objective
from zoo.objectives.base import to_numpy
from zoo.preprocessing import BatchIndexable, DataSpec, EnsembleInputs, PredictionOptions
from zoo.preprocessing.chunks import EncodedChunk, iter_encoded_chunks
from zoo.readers import NameList, ReadOptions, parse_names
from zoo.readers.formats.datasets import convert_dataset, is_torch_dataset
from zoo.readers.formats.frames import resolve_column_keys
from zoo.storage.locations import DataLocation
from zoo.utils.formatting import format_path
from zoo.utils.hardware import disable_tf32
from zoo.utils.log import log_warning
from zoo.utils.options import PER_FILE, READING, add_options, get_options
from zoo.utils.scalars import accept_numpy_scalars

PREDICTION_OPTION_NAMES = tuple(get_options(PredictionOptions))
# The read options of training that also apply to new files.
PERSISTED_READ_OPTIONS = [
    name for name, option in get_options(ReadOptions, READING).items() if PER_FILE not in option.markers
]
TYPICAL_EMBEDDING_SIZE = 512  # only bounds the memory of a chunk
TABLE_SUFFIX = r"\.(csv|tsv|jsonl?|parquet|xlsx|txt)(\.gz)?"
# Both patterns exclude HTTP URLs, which a text model may be classifying.
REMOTE_TABLE_URL = re.compile(rf"(?!https?:)\w+://\S+{TABLE_SUFFIX}")
TABLE_FILE_NAME = re.compile(rf"(?!https?:)\S+{TABLE_SUFFIX}")


@dataclass(frozen=True)
class TrainedModel:
    """A trained network with its preprocessing, as `zoo.load` returns it.

    Prediction does not modify it, so threads can share one instance.

    Attributes:
        name: The name of the model class, or "Ensemble".
        data_spec: The fitted feature and target.
        network: The `torch.nn.Module` that computes raw outputs.
        objective: Converts raw outputs into probabilities, numbers or texts.
        read_options: The default options for reading input files.
        target_columns: The names of the training data's target columns.

    Example:
        >>> model = zoo.load("best.ckpt")
        >>> model.predict({"area": 71.5, "town": "Bern"})
    """

    name: str
    data_spec: DataSpec
    network: Network
    objective: Objective
    read_options: ReadOptions = field(default_factory=ReadOptions)
    target_columns: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"{self.name} from {self.data_spec.inputs} to {self.data_spec.target}"

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    @accept_numpy_scalars
    @add_options(ReadOptions, READING)
    @add_options(PredictionOptions)
    def predict(
        self,
        inputs: Any,
        *,
        carry: NameList = None,
        batch_size: int | None = None,
        skip_unreadable: bool = False,
        as_frame: bool = False,
        **options: Any,
    ) -> Any:
        """Return a prediction for each input.

        Args:
            inputs: The `Path` of a file or directory; a list of image paths, PIL images or arrays; a
                text or a list of texts; a data frame, one row of it, a list of rows as dicts, or a 2-D array; or a
                Hugging Face or torch dataset.
                A text model treats a `str` as a text even if a file has that name, unless it is the
                URL of a remote table, such as s3://bucket/new.csv. Other models treat it as a path.
            carry: The columns of an input table to copy into the result, such as an ID.
            batch_size: The number of inputs in one forward pass. It does not change the result.
            skip_unreadable: Log unreadable images and omit them, instead of raising an error.
            as_frame: Return a data frame: Polars or Arrow for such an input, and otherwise pandas, with the
                index of a pandas input.
            **options: The prediction options and read options above.

        Returns:
            One dict per input, in input order, with the columns that `zoo predict` writes; or a data frame.

        Raises:
            ZooError: If an input cannot be read, or an option does not apply to this model.

        Example:
            >>> rows = zoo.load("best.ckpt").predict(Path("new.csv"), carry="id", top_k=3)
            >>> rows[0]["id"], rows[0]["prediction"]
        """
        prediction_options = PredictionOptions(
            **{name: options.pop(name) for name in PREDICTION_OPTION_NAMES if name in options}
        )
        self.data_spec.target.validate_options(prediction_options)
        loop = self.create_prediction_loop(prediction_options, batch_size)
        chunks = self.iter_chunks(inputs, carry, skip_unreadable, prediction_options.embeddings, **options)
        return collect_predictions(partial(map, loop.predict_chunk), chunks, inputs, self.data_spec.inputs, as_frame)

    def iter_chunks(
        self,
        inputs: Any,
        carry: NameList,
        skip_unreadable: bool,
        has_embeddings: bool = False,
        column: str | None = None,
        **read_overrides: Any,
    ) -> Iterator[EncodedChunk]:
        """Return `inputs` as encoded chunks. `column` overrides the name of the text or image column."""
        feature = self.data_spec.inputs.with_input_column(column)
        read_options = _resolve_root(self.read_options.with_overrides(**read_overrides))
        source = self.resolve_inputs(inputs)
        if isinstance(source, DataLocation):
            source = source.local_source
        elif isinstance(source, str) and TABLE_FILE_NAME.fullmatch(source):
            log_warning("Input", f"{source!r} is read as a text. To read that file, pass a pathlib.Path")
        carry = parse_names(resolve_column_keys(source, carry))
        output_size = self.data_spec.target.output_size + TYPICAL_EMBEDDING_SIZE * has_embeddings
        return iter_encoded_chunks(feature, source, carry, read_options, skip_unreadable, output_size)

    def resolve_inputs(self, inputs: Any) -> Any:
        """Return a `DataLocation` for paths and URLs. Return a dataset's inputs, and other data unchanged."""
        if is_torch_dataset(inputs) and isinstance(inputs := convert_dataset(inputs), tuple):
            inputs = inputs[0]
        inputs = convert_dataset(inputs)
        kind = self.data_spec.inputs.scalar_kind
        if isinstance(inputs, list):
            first = inputs[0] if inputs and kind != "image" else None
            is_path = isinstance(first, os.PathLike) or (isinstance(first, str) and kind != "text")
        elif isinstance(inputs, str) and kind == "text":
            is_path = REMOTE_TABLE_URL.fullmatch(inputs) is not None
        else:
            is_path = isinstance(inputs, str | os.PathLike)
        return DataLocation.from_value(inputs, "input") if is_path else inputs

    def create_prediction_loop(self, options: PredictionOptions, batch_size: int | None = None) -> PredictionLoop:
        """Return a prediction loop that runs this network on its current device."""
        device = self.device

        def forward(arrays: dict[str, BatchIndexable], rows: np.ndarray) -> np.ndarray:
            inputs = [to_device(array[rows], device) for array in arrays.values()]
            predict = partial(self.objective.predict, self.network, inputs, options)
            with torch.no_grad(), disable_tf32:
                return predict_with_embeddings(self.network, predict) if options.embeddings else predict()

        return PredictionLoop(self.data_spec, options, forward, batch_size or self.network.prediction_batch_size)

    def predict_batch(self, batch: Batch, options: PredictionOptions) -> BatchOutputs:
        """Return the probabilities, numbers in the target's units, or texts of `batch`, under the key "output"."""
        with disable_tf32:
            return {"output": self.objective.predict(self.network, list(batch.inputs.values()), options)}

    def score_batch(self, batch: Batch) -> BatchOutputs:
        """Return the per-sample values that the objective computes its metrics from."""
        assert batch.targets is not None
        with disable_tf32:
            network = batch.bind_folds(self.network)
            outputs = self.objective.evaluate_batch(network, list(batch.inputs.values()), batch.targets)
        references = {} if batch.references is None else {"reference": batch.references}
        weights = {} if batch.weights is None else {"weight": to_numpy(batch.weights)}
        return outputs | references | weights | {"position": batch.indices}


def load(
    path: str | Path, device: str | torch.device = "cpu", model_class: type | None = None, network: Any = None
) -> TrainedModel:
    """Load a checkpoint or an ONNX export for prediction. This needs neither the training data nor a model hub.

    Args:
        path: The checkpoint file, or the export's directory. The Python files in an export are never run.
        device: The device that the model runs on. An export runs on the CPU.
        model_class: The model's class, if you defined it. A checkpoint cannot make zoo import a class.
        network: The value of `model.network`, if the model was trained with one.

    Returns:
        The model, in evaluation mode.

    Raises:
        ZooError: If `path` is not a checkpoint or ONNX export, or a required `model_class` or `network` is missing.

    Example:
        >>> model = zoo.load("runs/tabular/version_0/checkpoints/best.ckpt")
        >>> rows = model.predict("new-houses.csv", carry="id")
    """
    local_path = DataLocation.from_value(path, "ckpt_path").path
    if not local_path.is_dir():
        return restore_model(checkpoints.read_checkpoint(local_path), device, model_class, network)
    if torch.device(device).type != "cpu":
        raise ZooError(f"An export runs on the CPU. For `device={device}`, load the checkpoint.")
    return restore_export(local_path, read_export_metadata(local_path))


def restore_model(
    checkpoint: checkpoints.Checkpoint, device: str | torch.device = "cpu", model_class: Any = None, network: Any = None
) -> TrainedModel:
    """Return the model or ensemble of a checkpoint that is already in memory. See `load`."""
    if checkpoints.is_ensemble(checkpoint):
        return _restore_ensemble(checkpoint, device)
    class_path = checkpoint["zoo"]["model"]
    package, _, name = class_path.rpartition(".")
    if not model_class and (package != "zoo.models" or name not in ARCHITECTURES):
        raise ZooError(
            f"This checkpoint needs the class {class_path}, which is not part of zoo. If you trust "
            f"it, set `model={class_path}`, or pass model_class to zoo.load."
        )
    data_spec = DataSpec.from_dict(checkpoint["zoo"]["description"])
    hparams = checkpoint["hyper_parameters"] | ({} if network is None else {"network": network})
    with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's RNG
        if model_class:
            module = model_class(**hparams | dict.fromkeys(hparams.keys() & {"loss", "metrics"}))
            module.restore_checkpoint(checkpoint)
        else:
            module = nn.Module()  # has the state_dict keys of a ZooModule, without importing Lightning
            module.objective = objective = create_objective(data_spec.target, LossOptions())
            module.network = build_network(
                name, data_spec, objective.output_count, hparams, backbone_record=checkpoint["zoo"].get("backbone")
            )
            load_weights(module, checkpoint, name)
    module.to(device).eval()
    return _create_trained_model(name, checkpoint, data_spec, module.network, module.objective)


def restore_export(directory: Path, metadata: checkpoints.Checkpoint) -> TrainedModel:
    """Return a model that runs the ONNX graphs in `directory`."""
    data_spec, properties = DataSpec.from_dict(metadata["zoo"]["description"]), metadata["zoo"]["export"]
    try:
        graphs = load_graphs(directory, LOADABLE_FORMAT, data_spec.target.is_generative)
    except ImportError as error:
        raise ZooError("Loading an export needs another package: pip install onnxruntime") from error
    except Exception as error:  # onnxruntime's exceptions have no common base class
        cause = " ".join(str(error).split())[:300]
        raise ZooError(f"Could not load the graphs in {format_path(directory)}: {cause}") from error
    loss_options = LossOptions(regression_loss=metadata["hyper_parameters"].get("regression_loss", "mse"))
    objective = create_objective(data_spec.target, loss_options)  # uncalibrated, as the graphs include calibration
    network = GraphNetwork(graphs, data_spec.inputs, objective, properties["parameter_count"]).eval()
    return _create_trained_model(properties["name"], metadata, data_spec, network, objective)


def _restore_ensemble(checkpoint: checkpoints.Checkpoint, device: str | torch.device) -> TrainedModel:
    members = [restore_model(member, device) for member in checkpoints.get_members(checkpoint)]
    data_spec = DataSpec.from_dict(checkpoint["zoo"]["description"])
    objective = create_objective(data_spec.target, LossOptions()).to(device)
    network = EnsembleNetwork(
        [member.network for member in members],
        [member.objective for member in members],
        [len(member.data_spec.inputs.dynamic_axes) for member in members],
        objective,
    ).eval()
    return _create_trained_model("Ensemble", checkpoint, data_spec, network, objective)


def _create_trained_model(
    name: str, checkpoint: checkpoints.Checkpoint, data_spec: DataSpec, network: Network, objective: Objective
) -> TrainedModel:
    """Return the model with the read options and the target columns of `checkpoint`."""
    data_hparams = [member["datamodule_hyper_parameters"] for member in checkpoints.get_members(checkpoint)]
    read_options = [ReadOptions(**{key: item.get(key) for key in PERSISTED_READ_OPTIONS}) for item in data_hparams]
    target_columns = data_spec.target.column_names or parse_names(data_hparams[0].get("target"))
    if isinstance(data_spec.inputs, EnsembleInputs):  # each member applies its own read options
        data_spec = replace(
            data_spec, inputs=data_spec.inputs.with_read_options(list(map(_resolve_root, read_options)))
        )
        return TrainedModel(name, data_spec, network, objective, target_columns=target_columns)
    return TrainedModel(name, data_spec, network, objective, read_options[0], target_columns)


def _resolve_root(options: ReadOptions) -> ReadOptions:
    """Return `options` with `root` as a `DataLocation`, which may be remote."""
    return replace(options, root=DataLocation.from_value(options.root, "data.root")) if options.root else options


def load_weights(module: nn.Module, checkpoint: checkpoints.Checkpoint, model_name: str) -> None:
    """Load the checkpoint's `state_dict` into `module`, or raise ZooError if its keys or shapes differ."""
    try:
        module.load_state_dict(checkpoint["state_dict"])
    except (KeyError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ZooError(f"The checkpoint's weights do not match {model_name}: {cause}") from error
