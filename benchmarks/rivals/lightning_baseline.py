"""The plain Lightning baseline: float32, metrics at every step, AdamW at a constant learning rate, no validation."""

import os
import time

import torch
from callbacks import ThroughputMeter
from lightning import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Accuracy

__all__ = ["Classifier", "fit_and_test", "seed_everything"]


class Classifier(LightningModule):
    """Trains `network` with cross-entropy, and logs its test accuracy as "score"."""

    def __init__(self, network: nn.Module, class_count: int, lr: float = 1e-3) -> None:
        super().__init__()
        self.network, self.lr = network, lr
        self.train_accuracy = Accuracy("multiclass", num_classes=class_count)
        self.test_accuracy = Accuracy("multiclass", num_classes=class_count)

    def training_step(self, batch: tuple) -> Tensor:
        *inputs, labels = batch
        logits = self.network(*inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        self.train_accuracy(logits, labels)
        self.log_dict({"loss": loss, "accuracy": self.train_accuracy}, prog_bar=True)
        return loss

    def test_step(self, batch: tuple) -> None:
        *inputs, labels = batch
        self.test_accuracy(self.network(*inputs), labels)
        self.log("score", self.test_accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def fit_and_test(model: LightningModule, train_loader: DataLoader, test_loader: DataLoader, epoch_count: int) -> float:
    """Return the test score of `model` after training, and print the duration of the test."""
    callback = ThroughputMeter() if "MEASURE_THROUGHPUT" in os.environ else None
    trainer = Trainer(max_epochs=epoch_count, devices=1, callbacks=callback)
    trainer.fit(model, train_loader)
    start_time = time.perf_counter()
    score = trainer.test(model, test_loader, verbose=False)[0]["score"]
    print(f"\ntest_seconds={time.perf_counter() - start_time}")
    return score
