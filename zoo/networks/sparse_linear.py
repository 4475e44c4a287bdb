"""A linear model on a multimodal table's terms, categories and binned numbers."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from zoo.networks.bag_of_words import BagOfWords
from zoo.networks.tabular.column_layers import PiecewiseLinearEncoding, get_category_offsets
from zoo.preprocessing import Mixed
from zoo.preprocessing.features.text import PAD

MAX_BINS = 8  # per numeric column
MAX_OUTPUT_COUNT = 128  # the time of the fit is proportional to the output count


class SparseLinear(nn.Module):
    """The sum of weights for TF-IDF terms, categories, binned numbers and the text's length: (batch, outputs).

    It is fitted once before training, and then stays frozen. The weights of an absent input are None.
    """

    def __init__(self, inputs: Mixed, output_count: int) -> None:
        super().__init__()
        self.input_names = list(inputs.dynamic_axes)
        text, columns = inputs.text, inputs.columns

        def create_weight(row_count: int) -> nn.Parameter | None:
            return nn.Parameter(torch.zeros(row_count, output_count), requires_grad=False) if row_count else None

        self.bag: BagOfWords | None = None
        if text and BagOfWords.is_supported(text.vocabulary_size, output_count):
            self.bag = BagOfWords(text, output_count)
        self.length = create_weight(1 if text else 0)
        self.bins = PiecewiseLinearEncoding(list(map(_subsample_edges, columns.edges if columns else [])))
        column_count, bin_count = self.bins.starts.shape
        self.numbers = create_weight(column_count * (bin_count + 1))
        offsets, category_count = get_category_offsets(columns) if columns else (torch.zeros(0, dtype=torch.int64), 0)
        self.offsets = nn.Buffer(offsets, persistent=False)
        self.categories = create_weight(category_count)

    def compute_dense_features(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return features of shape (batch, features), by the name of the parameter that multiplies them."""
        features = {}
        if self.length is not None:
            features["length"] = (tensors["tokens"] != PAD).sum(1, keepdim=True).to(self.length.dtype).log1p()
        if self.numbers is not None:
            features["numbers"] = self.bins(tensors["numbers"]).flatten(1).to(self.numbers.dtype)
        return features

    def add_to_output(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """Return `output`, (batch, outputs), plus this model's output for `inputs`."""
        tensors = dict(zip(self.input_names, inputs, strict=True))
        for name, features in self.compute_dense_features(tensors).items():
            output = output + features @ getattr(self, name)
        if self.categories is not None:
            output = output + embedding(tensors["codes"] + self.offsets, self.categories).sum(1)
        return output + self.bag(tensors["tokens"]) if self.bag else output


def _subsample_edges(edges: list[float]) -> list[float]:
    """Return at most MAX_BINS + 1 of `edges`, including the first and the last."""
    return sorted({edges[round(index * (len(edges) - 1) / MAX_BINS)] for index in range(MAX_BINS + 1)})
