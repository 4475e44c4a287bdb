"""Convert raw input to the exported graph's input arrays, for code that runs the graph itself."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from zoo.deploy.runtime.model import ExportedModel
from zoo.inference.graph_loading import GRAPH_BATCH_SIZE, to_graph_inputs
from zoo.inference.prediction_loop import split_into_batches

MODEL = ExportedModel(Path(__file__).parent)


def read(source: Any, **options: Any) -> Iterator[dict[str, np.ndarray]]:
    """Yield the graph's inputs, one batch at a time, in input order.

    Args:
        source: A local path, texts, images or a data frame, as for `zoo.load(...).predict`.
        **options: Read options such as `encoding`, and `skip_unreadable`.

    Yields:
        An array for each input of the graph, by name.

    Raises:
        ValueError: If an input cannot be read.

    Example:
        >>> session = onnxruntime.InferenceSession("model.onnx")
        >>> outputs = [session.run(None, batch)[0] for batch in read(Path("new.csv"))]
    """
    for chunk in MODEL.iter_chunks(source, **options):
        for rows in split_into_batches(chunk.rows, GRAPH_BATCH_SIZE):
            yield to_graph_inputs(MODEL.data_spec.inputs, chunk.encoded.arrays, rows)
