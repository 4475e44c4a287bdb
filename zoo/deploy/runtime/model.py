"""Predicting with the files of an export directory."""

import json
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.inference.graph_loading import GRAPH_BATCH_SIZE, NO_EMBEDDINGS_MESSAGE, Graph, load_graphs, to_graph_inputs
from zoo.inference.prediction_loop import PredictionLoop
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.chunks import EncodedChunk, iter_encoded_chunks
from zoo.preprocessing.data_spec import DataSpec
from zoo.preprocessing.prediction_columns import to_json_rows
from zoo.preprocessing.serialization import Serializable
from zoo.readers import NameList, ReadOptions, parse_names


class ExportedModel:
    """The counterpart of `TrainedModel` that runs exported graphs instead of a network."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config = json.loads((directory / "preprocessing.json").read_bytes())
        self.data_spec = DataSpec(self._load_preprocessor("inputs"), self._load_preprocessor("target"))

    def _load_preprocessor(self, role: str) -> Any:
        """Return the feature if `role` is "inputs", or the target if it is "target"."""
        fields = dict(self.config[role])
        if (tokenizer_path := self.directory / f"{role}_tokenizer.json").is_file() and "style" in fields:
            fields["tokenizer_json"] = tokenizer_path.read_text("utf-8")
        classes = {name.lower(): cls for name, cls in Serializable.REGISTRY.items()}
        return classes[fields.pop("kind")](**fields)

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        return load_graphs(self.directory, self.config["format"], self.data_spec.target.is_generative)

    def iter_chunks(
        self,
        source: Any,
        carry: NameList = None,
        skip_unreadable: bool = False,
        column: str | None = None,
        **read_overrides: Any,
    ) -> Iterator[EncodedChunk]:
        """Return `source` as encoded chunks. `column` overrides the name of the text or image column."""
        feature = self.data_spec.inputs.with_input_column(column)
        read_options = ReadOptions(**self.config["reading"]).with_overrides(**read_overrides)
        output_size = self.data_spec.target.output_size
        return iter_encoded_chunks(feature, source, parse_names(carry), read_options, skip_unreadable, output_size)

    def predict(self, source: Any, options: PredictionOptions | None = None, **input_options: Any) -> Iterator[dict]:
        """Yield a JSON-compatible row for each input. `input_options` are the keywords of `iter_chunks`."""
        options = options or PredictionOptions()
        self.data_spec.target.validate_options(options)
        if options.embeddings:
            raise ZooError(NO_EMBEDDINGS_MESSAGE)
        loop = PredictionLoop(self.data_spec, options, partial(self._forward, options), GRAPH_BATCH_SIZE)
        for chunk in self.iter_chunks(source, **input_options):
            yield from to_json_rows(loop.predict_chunk(chunk))

    def _forward(self, options: PredictionOptions, arrays: dict[str, Any], rows: np.ndarray) -> np.ndarray:
        inputs = to_graph_inputs(self.data_spec.inputs, arrays, rows)
        target: Any = self.data_spec.target
        if not target.is_generative:
            return self.graphs["model"](**inputs)[0]
        from zoo.inference.graph_decoder import generate_texts  # imports tokenizers

        return generate_texts(self.graphs, target, inputs["tokens"], options.beam_size)
