"""`zoo lr_find` sweeps the learning rate, and suggests one that trains well."""

import re

import numpy as np
import pytest
from helpers import get_cli_error, read_metric_history, run_cli
from PIL import Image

from zoo.workflows.lr_find import LearningRateSweep


def find_learning_rate(flags):
    return float(re.search(r"--optimizer.lr (\S+)", run_cli(f"lr_find {flags}"))[1])


@pytest.mark.parametrize(
    "model_flags", ["mlp", "tiny_cnn", "vit", "resnet", "tabular", "bilstm", "seq2seq"], indirect=True
)
def test_suggestion_is_a_tenth_of_the_applied_rate_with_the_lowest_loss(model_flags, monkeypatch):
    applied_rates, sweeps = [], set()

    def record_rate(sweep, trainer, *_):
        applied_rates.append(max(group["lr"] for group in trainer.optimizers[0].param_groups))
        sweeps.add(sweep)

    monkeypatch.setattr(LearningRateSweep, "on_train_batch_start", record_rate)
    suggestion = find_learning_rate(f"{model_flags} --steps 20 --output sweep.png")
    (sweep,) = sweeps
    assert len(sweep.losses) >= 10
    # Parameter groups may scale the rate, so compare its growth.
    expected_rates = np.geomspace(1e-6, 10, 20)[: len(applied_rates)]
    np.testing.assert_allclose(np.divide(applied_rates, applied_rates[0]), expected_rates / 1e-6)
    best_rate = expected_rates[5 + np.argmin(sweep.losses[5:])]
    assert suggestion == float(f"{best_rate / 10:.1g}")
    assert Image.open("sweep.png").size == (720, 480)


def test_suggested_rate_trains_better_than_a_far_lower_one(tabular_flags):
    flags = f"{tabular_flags} --data.target price --model.members 2"
    suggestion = find_learning_rate(f"{flags} --steps 40")
    losses = []
    for rate in (suggestion, suggestion / 100):
        run_cli(f"fit {flags} --trainer.max_epochs 6 --optimizer.lr {rate:f}")
        losses.append(read_metric_history("val_loss")[-1])
    assert losses[0] < losses[1] / 2
    assert "--steps" in get_cli_error(f"lr_find {flags} --steps 9")
