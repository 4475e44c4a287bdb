"""An encoder-decoder transformer."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.models.base import ZooModule
from zoo.models.cost import BatchTimer, RunCost
from zoo.objectives.generation import GenerationObjective
from zoo.optim import MuonAdamW
from zoo.preprocessing import Text
from zoo.preprocessing.targets.text import EXTRA_OUTPUT_TOKENS

MAX_EPOCHS_WITHOUT_DROPOUT, DROPOUT_PER_DOUBLING, MAX_AUTO_DROPOUT = 4, 0.12, 0.3


def compute_auto_dropout(epoch_count: float) -> float:
    """Return the dropout probability for a run of `epoch_count` epochs. It helps only once samples repeat often."""
    doubling_count = math.log2(max(1, epoch_count / MAX_EPOCHS_WITHOUT_DROPOUT))
    return min(MAX_AUTO_DROPOUT, DROPOUT_PER_DOUBLING * doubling_count)


class Seq2Seq(ZooModule):
    """A pre-norm encoder-decoder transformer with tied embeddings, for sentences, symbols or characters.

    Example:
        >>> data = zoo.data.Seq2SeqDataModule(train="pairs.tsv", source="en", target="de")
        >>> zoo.training.Trainer().fit(Seq2Seq(width=128), data)
    """

    objective: GenerationObjective
    architecture = "Seq2Seq"
    accepts = (Text,)
    is_generative = True
    preferred_epochs = 6.0
    preferred_optimizer = staticmethod(partial(MuonAdamW, lr=3e-3, weight_decay=0.05))

    def __init__(
        self,
        width: int = 256,
        encoder_layers: int = 3,
        decoder_layers: int = 2,
        heads: int = 4,
        mlp_ratio: float = 2.0,
        dropout: float | Literal["auto"] = 0.0,
        consistency_weight: float = 0.0,
        **options: Any,
    ) -> None:
        """
        Args:
            width: The embedding size.
            encoder_layers: The number of encoder blocks.
            decoder_layers: The number of decoder blocks, which determines the speed of generation.
            heads: The number of attention heads.
            mlp_ratio: The feed-forward size as a multiple of the width.
            dropout: The dropout probability of each block's output. auto grows with the number of epochs, from 0 for
                up to 4 epochs to 0.3.
            consistency_weight: The weight of a loss that makes two passes with different dropout masks agree
                (R-Drop). It doubles the cost of a step, and helps in long runs. 0 disables it.

        Raises:
            ZooError: If `consistency_weight` is negative.
        """
        super().__init__(**options)
        if consistency_weight < 0:
            raise ZooError(f"`model.consistency_weight` must be 0 or more, not {consistency_weight}.")

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.hparams["dropout"] == "auto":
            batch_count = self.trainer.estimated_stepping_batches * self.trainer.accumulate_grad_batches
            for layer in self.network.modules():
                if isinstance(layer, nn.Dropout):
                    layer.p = compute_auto_dropout(batch_count / self.trainer.num_training_batches)

    def compute_loss(self, inputs: list[Tensor], targets: Tensor, loss_weight: Tensor, **extras: Tensor) -> Tensor:
        if not (weight := self.hparams["consistency_weight"]):
            return super().compute_loss(inputs, targets, loss_weight, **extras)
        inputs, targets = [torch.cat([tensor, tensor]) for tensor in inputs], torch.cat([targets, targets])
        logits = self.network(*inputs, targets)
        loss = self.objective.compute_cross_entropy(logits, targets)
        return (loss + weight * self.objective.compute_disagreement(logits, targets)) * loss_weight

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        # An untrained network never ends its output, so limit that to the length of a typical long target.
        train = self.data.datasets["train"]
        source: Any = train.inputs["tokens"]
        assert train.loss_term_counts is not None
        target_length = 1.3 * float(train.loss_term_counts.mean())
        ratio = max(0.0, (target_length - EXTRA_OUTPUT_TOKENS) / float(source.lengths.mean()))
        self.objective.target = replace(self.objective.target, max_length_ratio=ratio)
        self.objective.prediction_options = replace(self.prediction_options, beam_size=1)
        return super().estimate_cost(timer)
