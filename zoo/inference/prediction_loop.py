"""The prediction loop of `TrainedModel`, `zoo predict`, the server and exports.

Exports contain a copy of this module, so it must not import torch.
"""

import math
from dataclasses import dataclass

import numpy as np

from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable, get_sequence_lengths
from zoo.preprocessing.chunks import EncodedChunk
from zoo.preprocessing.data_spec import DataSpec
from zoo.preprocessing.explanations import ForwardFunction
from zoo.preprocessing.prediction_columns import PredictionColumns


def split_into_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Return `indices` in the fewest batches of at most `batch_size`, all of about the same size."""
    return np.array_split(indices, math.ceil(len(indices) / batch_size))


@dataclass(frozen=True)
class PredictionLoop:
    """Converts encoded chunks into output columns, one batch at a time.

    Args:
        data_spec: The model's feature and target.
        options: The prediction options, which the caller has validated for that target.
        forward: Computes the outputs of one batch, from the encoded arrays and the batch's row indices. With
            `options.embeddings`, it returns a structured array with the fields "output" and "embedding".
        batch_size: The maximum number of rows in a call to `forward`.
        explanation_forward: Computes the outputs that explanations compare. By default `compute_outputs`.
    """

    data_spec: DataSpec
    options: PredictionOptions
    forward: ForwardFunction
    batch_size: int
    explanation_forward: ForwardFunction | None = None

    def predict_chunk(self, chunk: EncodedChunk) -> PredictionColumns:
        """Return the output columns for the rows of `chunk`."""
        outputs = self.compute_outputs(chunk.encoded.arrays, chunk.rows)
        return chunk.build_output_columns(self.data_spec, outputs, self.options, self._compute_explained_outputs)

    def _compute_explained_outputs(self, arrays: dict[str, BatchIndexable], rows: np.ndarray) -> np.ndarray:
        outputs = (self.explanation_forward or self.compute_outputs)(arrays, rows)
        return outputs["output"] if self.options.embeddings else outputs

    def compute_outputs(self, arrays: dict[str, BatchIndexable], rows: np.ndarray) -> np.ndarray:
        """Return the probabilities, numbers in the target's units, or texts for `rows` of `arrays`, in that order."""
        lengths = get_sequence_lengths(arrays)
        if lengths is None:
            return self._forward_in_batches(arrays, rows)
        order = np.argsort(lengths[rows], kind="stable")  # similar lengths need the least padding
        return self._forward_in_batches(arrays, rows[order]).take(np.argsort(order), 0)

    def _forward_in_batches(self, arrays: dict[str, BatchIndexable], rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self.forward(arrays, batch) for batch in split_into_batches(rows, self.batch_size)])
