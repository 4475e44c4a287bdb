"""A bidirectional recurrent text classifier."""

import torch
from torch import Tensor, nn

from zoo.networks.bag_of_words import BagOfWords
from zoo.networks.base import Dropout, Network
from zoo.preprocessing.features.text import PAD, Text

EMBEDDING_INIT_STD = 0.02  # small, so that a rare token's few updates outweigh its initialization


class BidirectionalLayer(nn.Module):
    """A bidirectional RNN layer on padded batches, which a CPU runs far faster than packed sequences.

    The reverse RNN reads each sequence reversed within its own length, so padding always comes last.
    """

    def __init__(self, rnn_class: type[nn.LSTM | nn.GRU], input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.forward_rnn = rnn_class(input_size, hidden_size, batch_first=True)
        self.reverse_rnn = rnn_class(input_size, hidden_size, batch_first=True)

    def forward(self, x: Tensor, reverse_indices: Tensor) -> Tensor:
        """Map (batch, length, input_size) to (batch, length, 2 × hidden_size).

        `reverse_indices`, of shape (batch × length,), reverses each sequence of the flattened batch.
        """
        if x.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16:
            # Autocast would run cuDNN's RNNs in float16, which needs a gradient scaler.
            with torch.autocast("cuda", enabled=False):
                return self._run_rnns(x.float(), reverse_indices)
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            # For float32 input, torch selects oneDNN's LSTM without checking that this CPU supports bfloat16.
            x = x.to(torch.get_autocast_dtype("cpu"))
        return self._run_rnns(x, reverse_indices)

    def _run_rnns(self, x: Tensor, reverse_indices: Tensor) -> Tensor:
        def reverse_time(sequences: Tensor) -> Tensor:
            return sequences.flatten(0, 1).index_select(0, reverse_indices).view_as(sequences)

        return torch.cat([self.forward_rnn(x)[0], reverse_time(self.reverse_rnn(reverse_time(x))[0])], 2)


class RecurrentClassifier(Network):
    """Token embeddings, bidirectional RNN layers, and a linear head on the pooled states.

    In eval mode, the output is blended with that of a bag-of-words model.
    """

    prediction_batch_size = 64
    refit_prefixes = ("bag.",)

    def __init__(
        self,
        text: Text,
        output_count: int,
        /,
        cell: str,
        embedding_size: int,
        hidden: int,
        layers: int,
        word_dropout: float,
        dropout: float,
        bag_of_words: bool,
        pooling: str,
        **_: object,
    ) -> None:
        super().__init__()
        self.uses_max_pooling = pooling == "max"
        self.embed = nn.Embedding(text.vocabulary_size, text.embedding_size or embedding_size)
        nn.init.normal_(self.embed.weight, std=EMBEDDING_INIT_STD)
        has_bag_of_words = bag_of_words and BagOfWords.is_supported(text.vocabulary_size, output_count)
        self.bag = BagOfWords(text, output_count) if has_bag_of_words else None
        self.word_dropout = nn.Dropout1d(word_dropout)
        rnn_class = nn.LSTM if cell == "lstm" else nn.GRU
        input_sizes = [self.embed.embedding_dim] + [2 * hidden] * (layers - 1)
        self.blocks = nn.ModuleList(BidirectionalLayer(rnn_class, size, hidden) for size in input_sizes)
        self.dropout = Dropout(dropout)
        self.head = nn.Linear(self.embed.embedding_dim + 2 * hidden, output_count)

    def forward(self, tokens: Tensor, return_components: bool = False) -> Tensor:
        """Map (batch, length) to (batch, outputs).

        With `return_components`, return the RNN's and the bag-of-words outputs separately: (batch, 2, outputs).
        """
        mask = tokens != PAD  # (batch, length)
        lengths = mask.sum(1, keepdim=True)
        positions = torch.arange(tokens.size(1), device=tokens.device)
        row_offsets = tokens.size(1) * torch.arange(tokens.size(0), device=tokens.device)[:, None]
        reverse_indices = (row_offsets + torch.where(mask, lengths - 1 - positions, positions)).flatten()
        x = embeddings = self.word_dropout(self.embed(tokens))  # (batch, length, embedding_size)
        for block in self.blocks:
            x = block(x, reverse_indices)  # (batch, length, 2 × hidden)
        mean_weights = (mask / lengths).to(embeddings.dtype)[:, None]  # (batch, 1, length)
        # RNN states are at least -1, so padding with -1 does not change the maximum.
        pooled = (
            x.masked_fill(~mask[..., None], -1).amax(1, keepdim=True) if self.uses_max_pooling else mean_weights @ x
        )
        output = self.head(self.dropout(torch.cat([mean_weights @ embeddings, pooled], 2).squeeze(1)))
        if self.training or not self.bag:
            return output
        bag_output = self.bag(tokens).to(output.dtype)
        if return_components:
            return torch.stack([output, bag_output], 1)
        return (1 - self.bag.blend_weight) * output + self.bag.blend_weight * bag_output
