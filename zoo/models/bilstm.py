"""A bidirectional recurrent text classifier."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from zoo.data import TextDataModule, ZooDataModule
from zoo.models.base import MIN_SAMPLES_TO_VALIDATE, ZooModule
from zoo.models.cost import BatchTimer, RunCost
from zoo.models.initialization import bag_of_words, token_embeddings
from zoo.models.initialization.bag_of_words import fit_bag_of_words, get_default_blend_weight, select_blend_weight
from zoo.models.initialization.token_embeddings import compute_lsa_embeddings
from zoo.networks.recurrent import RecurrentClassifier
from zoo.preprocessing import Text

# The standard deviations of the initial embeddings, large enough that the first steps do not overwrite them.
LSA_STD, PRETRAINED_STD = 0.5, 0.3
TIMED_TOKEN_COUNT = 40_000  # the bag-of-words model's fit is timed on this many tokens, and is linear in them
LSA_SECONDS_PER_VALUE = 2e-8  # per token and embedding dimension


class BiLSTM(ZooModule):
    """A bidirectional LSTM or GRU on token embeddings, blended with a bag-of-words model.

    Example:
        >>> data = zoo.data.TextDataModule(train="reviews.csv", text="text", target="label")
        >>> zoo.training.Trainer().fit(BiLSTM(cell="gru"), data)
    """

    architecture = "BiLSTM"
    accepts = (Text,)
    preferred_batch_size = 64
    preferred_epochs = 5
    preferred_monitor = "loss"
    preferred_optimizer = staticmethod(partial(torch.optim.AdamW, lr=6e-3, weight_decay=0.05))
    min_samples_to_validate = MIN_SAMPLES_TO_VALIDATE
    network: RecurrentClassifier

    def __init__(
        self,
        cell: Literal["lstm", "gru"] = "lstm",
        embedding_size: int = 128,
        hidden: int = 64,
        layers: int = 1,
        word_dropout: float = 0.15,
        dropout: float = 0.3,
        bag_of_words: bool = True,
        pooling: Literal["max", "mean"] = "max",
        **options: Any,
    ) -> None:
        """
        Args:
            cell: The type of recurrent layer.
            embedding_size: The size of a token embedding. Pretrained embeddings override it.
            hidden: The hidden size of each direction.
            layers: The number of recurrent layers.
            word_dropout: The probability that a token is masked during training.
            dropout: The dropout probability of the head's inputs.
            bag_of_words: Blend the output with that of a linear model on TF-IDF features.
            pooling: How the hidden states are pooled over the tokens.
        """
        super().__init__(**options)

    def initialize_from_data(self, data: ZooDataModule) -> None:
        if self.network.bag:
            fit_bag_of_words(self.network.bag, data.datasets["train"], self.objective)
        if self.warm_start:
            return
        embeddings = self.network.get_parameter("embed.weight").data
        if isinstance(data, TextDataModule) and (vectors := data.load_pretrained_vectors()):
            matrix = torch.from_numpy(np.stack(list(vectors.values())))
            matrix -= matrix.mean(0)
            embeddings[list(vectors)] = matrix * PRETRAINED_STD / matrix.std().clamp_min(1e-9)
        elif (lsa_embeddings := compute_lsa_embeddings(data.datasets["train"], *embeddings.shape)) is not None:
            embeddings += LSA_STD * lsa_embeddings

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        cost, train = super().estimate_cost(timer), self.data.datasets["train"]
        assert train.lengths is not None
        token_count = int(train.lengths[train.row_indices].sum())
        embedding_size = self.network.embed.embedding_dim
        setup_seconds = LSA_SECONDS_PER_VALUE * min(token_count, token_embeddings.MAX_TOKENS) * embedding_size
        if self.network.bag:
            sample = train.subsample(1 + len(train) * TIMED_TOKEN_COUNT // token_count)
            start_time = time.perf_counter()
            fit_bag_of_words(self.network.bag.cpu(), sample, self.objective.cpu())
            size_ratio = len(train) / len(sample) * min(1, bag_of_words.MAX_TOKENS / token_count)
            setup_seconds += size_ratio * (time.perf_counter() - start_time)
        return replace(cost, setup_seconds=cost.setup_seconds + setup_seconds)

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        if self.network.bag and self.trainer.state.fn == "fit":
            default_weight = get_default_blend_weight(len(self.data.datasets["train"]))
            with self.trainer.precision_plugin.forward_context():
                weight = select_blend_weight(self.network, self.data.datasets["val"], self.objective, default_weight)
            self.network.bag.blend_weight.fill_(weight)
