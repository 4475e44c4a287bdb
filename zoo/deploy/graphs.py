"""The modules to export, with their signatures and example inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from zoo.inference import TrainedModel
from zoo.inference.graph_loading import to_graph_inputs
from zoo.networks.generative import GenerativeNetwork
from zoo.preprocessing.features.text import END

PAST_LENGTH_AXIS = "past_length"  # the only axis whose size can be 0, which it is on the first decoding step


@dataclass
class GraphSpec:
    """A module to export, with the names of its inputs and outputs."""

    module: nn.Module
    input_axes: dict[str, dict[int, str]]  # for each input, the names of its dynamic axes by index
    output_names: list[str]
    create_inputs: Callable[[int, int], tuple[Tensor, ...]]  # random inputs, for a batch size and a sequence length
    max_axis_sizes: dict[str, int] = field(default_factory=dict)  # by name, for the axes that have a limit

    @property
    def dynamic_shapes(self) -> tuple[dict[int, Dim], ...]:
        """The dynamic axes of each input, in the format of `torch.export`."""
        dims: dict[str, Dim] = {}
        for name in (name for axes in self.input_axes.values() for name in axes.values()):
            root, _, offset = name.partition(" + ")  # as in "length + 4"
            min_size = 0 if root == PAST_LENGTH_AXIS else 1
            dim = dims.setdefault(root, Dim(root, min=min_size, max=self.max_axis_sizes.get(root)))
            dims[name] = dim + int(offset) if offset else dim
        return tuple({axis: dims[name] for axis, name in axes.items()} for axes in self.input_axes.values())


class EndToEndModule(nn.Module):
    """Maps a graph's inputs to calibrated probabilities, or to numbers in the target's units."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network, self.objective = model.network, model.objective
        self.input_names = list(model.data_spec.inputs.dynamic_axes)
        for name, offsets in model.data_spec.inputs.input_offsets.items():
            self.register_buffer(f"{name}_offsets", torch.tensor(offsets, dtype=torch.float64))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.objective.postprocess_output(self.network(*map(self._center_input, self.input_names, inputs)))

    def _center_input(self, name: str, values: Tensor) -> Tensor:
        offsets = getattr(self, f"{name}_offsets", None)
        return values if offsets is None else (values - offsets).float()


class EncoderModule(nn.Module):
    """An encoder, which runs once per source sequence."""

    def __init__(self, network: GenerativeNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network.compute_source_cache(tokens)


class DecoderStepModule(EncoderModule):
    """One step of a decoder, which runs once per output token."""

    def forward(  # type: ignore[override]
        self, latest: Tensor, past: Tensor, source: Tensor, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.network.decode_token(latest, past, source, tokens)


def build_graph_specs(model: TrainedModel) -> dict[str, GraphSpec]:
    """Return the graphs to export by name: "model", or "encoder" and "decoder" for text generation."""
    feature = model.data_spec.inputs

    def create_inputs(batch_size: int, length: int) -> tuple[Tensor, ...]:
        length = min([length, *feature.max_axis_sizes.values()])
        arrays = feature.create_example_inputs(batch_size, length, np.random.default_rng([batch_size, length]))
        return tuple(map(torch.from_numpy, to_graph_inputs(feature, arrays, slice(None)).values()))

    if not isinstance(model.network, GenerativeNetwork):
        module = EndToEndModule(model).eval()
        return {"model": GraphSpec(module, feature.dynamic_axes, ["output"], create_inputs, feature.max_axis_sizes)}
    encoder, decoder = EncoderModule(model.network).eval(), DecoderStepModule(model.network).eval()

    def create_decoder_inputs(batch_size: int, length: int) -> tuple[Tensor, ...]:
        (tokens,) = create_inputs(batch_size, length)
        source = encoder(tokens)
        past = torch.randn_like(source)[:, :, :, : length // 2].contiguous()
        return torch.randint(END, model.objective.output_count, (batch_size,)), past, source, tokens

    prefix_length = encoder(*create_inputs(1, 1)).size(3) - 1  # the tokens that the network prepends to each source
    decoder_axes = {
        "latest": {0: "batch"},
        "past": {1: "batch", 3: PAST_LENGTH_AXIS},
        "source": {1: "batch", 3: f"length + {prefix_length}" if prefix_length else "length"},
        **feature.dynamic_axes,
    }
    return {
        "encoder": GraphSpec(encoder, feature.dynamic_axes, ["source"], create_inputs, feature.max_axis_sizes),
        "decoder": GraphSpec(decoder, decoder_axes, ["log_probabilities", "present"], create_decoder_inputs),
    }
