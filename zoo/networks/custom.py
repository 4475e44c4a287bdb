"""Adapting a user's plain `nn.Module` to zoo's inputs and outputs."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.networks.base import Network, Normalise
from zoo.preprocessing import Columns, Images

EXAMPLE_BATCH_SIZE, EXAMPLE_LENGTH = 3, 16


class DenseColumns(nn.Module):
    """Encodes a table as one float matrix, in the table's column order: scaled numbers and one-hot categories."""

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        source_indices: list[int] = []  # of each feature, among the numbers and then the codes
        codes: list[int] = []  # of each feature's category; 0 for a number
        for name in columns.column_order or columns.kinds:
            key, span = columns.layout[name]
            if key == "numbers":
                source_indices += range(span.start, span.stop)
                codes += [0] * (span.stop - span.start)
            else:
                source_indices += [len(columns.edges) + span.start] * len(columns.categories[name])
                codes += range(1, len(columns.categories[name]) + 1)
        scales = [float(np.std(edges)) or 1.0 for edges in columns.edges]  # the edges are quantiles
        self.scales = nn.Buffer(torch.tensor(scales), persistent=False)
        self.source_indices = nn.Buffer(torch.tensor(source_indices), persistent=False)
        self.codes = nn.Buffer(torch.tensor(codes), persistent=False)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        scaled = numbers.masked_fill(numbers.isnan(), 0) / self.scales
        x = torch.cat([scaled.float(), codes.float()], 1).index_select(1, self.source_indices)  # (batch, features)
        return torch.where(self.codes > 0, (x == self.codes).float(), x).to(scaled.dtype)


class CustomNetwork(Network):
    """A user's module after the encoding of zoo's inputs. `source` is the value of `model.network`."""

    def __init__(self, inputs: Any, output_count: int, source: Any, arguments: Mapping[str, Any] | None) -> None:
        super().__init__()
        self.encode: nn.Module
        if isinstance(inputs, Columns):
            self.encode = DenseColumns(inputs)
            input_size = len(self.encode.codes)
        elif isinstance(inputs, Images):
            self.encode, input_size = Normalise(inputs.mean, inputs.std), inputs.channels
        else:
            self.encode, input_size = nn.Identity(), inputs.vocabulary_size
        self.module = _create_module(source, {"input_size": input_size, "output_size": output_count}, arguments or {})
        self.head = nn.Identity()  # type: ignore[assignment]
        self._validate_output(inputs, output_count)

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self.module(self.encode(*inputs))
        return output[:, None] if output.ndim == 1 else output  # (batch, outputs)

    def repeated_blocks(self) -> list[nn.Module]:
        lists = [child for child in self.module.children() if isinstance(child, nn.ModuleList | nn.Sequential)]
        blocks = [block for container in lists for block in container.children()]
        return [
            block for block in blocks if next(block.children(), None) and next(block.parameters(), None) is not None
        ]

    def get_embedding_modules(self) -> list[nn.Module]:
        if not (layers := [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]):
            raise ZooError("`embeddings` are the inputs of the last nn.Linear, and `model.network` has none.")
        return [layers[-1]]

    def _validate_output(self, inputs: Any, output_count: int) -> None:
        """Run an example batch, which also initializes lazy layers. Raise if the module does not fit the data."""
        arrays = inputs.create_example_inputs(EXAMPLE_BATCH_SIZE, EXAMPLE_LENGTH, np.random.default_rng(0))
        tensors = [torch.from_numpy(array[np.arange(EXAMPLE_BATCH_SIZE)]) for array in arrays.values()]
        example = self.encode(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors))
        input_description = f"a {example.dtype} input of shape {_format_shape(example)}"
        try:
            with torch.no_grad():
                output = self.module.eval()(example)
        except Exception as error:  # from the user's code
            raise ZooError(f"`model.network` fails on {input_description}: {error}") from error
        self.module.train()
        valid_shapes = [(EXAMPLE_BATCH_SIZE, output_count), *[(EXAMPLE_BATCH_SIZE,)] * (output_count == 1)]
        if not (isinstance(output, Tensor) and tuple(output.shape) in valid_shapes):
            actual = f"shape {_format_shape(output)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ZooError(
                f"`model.network` must return a tensor of shape (batch, {output_count}), with one value for each "
                f"class, label or numeric target, but it returns {actual} for {input_description}."
            )
        if not any(weight.requires_grad for weight in self.module.parameters()):
            raise ZooError("`model.network` has no trainable parameters.")


def _create_module(source: Any, sizes: dict[str, int], arguments: Mapping[str, Any]) -> nn.Module:
    if isinstance(source, nn.Module):
        return deepcopy(source).cpu()  # so that the user's module is unchanged, and every fold starts from it
    if not callable(source):
        raise ZooError(
            f"This model needs its network, {source}, which zoo does not import from a checkpoint. If you trust it, "
            "set `model.network`, or pass network to zoo.load."
        )
    parameters = inspect.signature(source).parameters
    try:
        module = source(**{name: size for name, size in sizes.items() if name in parameters} | dict(arguments))
    except TypeError as error:
        raise ZooError(
            f"`model.network` cannot be created: {error}. It gets input_size and output_size if it has such "
            "parameters. Give any others in `model.network_args`."
        ) from error
    if not isinstance(module, nn.Module):
        raise ZooError(f"`model.network` must create a torch.nn.Module, not a {type(module).__name__}.")
    return module


def _format_shape(tensor: Tensor) -> str:
    return str(tuple(tensor.shape)).replace(f"({EXAMPLE_BATCH_SIZE},", "(batch,")
