"""`model.cuda_graph` against the eager step. `simulated_graphs` stands in for the CUDA graph API."""

import numpy as np
import pytest
import torch
from helpers import find_latest_file, load_latest_checkpoint, read_metric_history, run_cli
from lightning import Callback
from simulated_graphs import SimulatedGraphPool, simulate_graphs
from training.test_resuming import assert_same_run_state, fit_until_signal, load_run_state

from zoo.batching import BatchLoader, EncodedDataset
from zoo.batching.bucketing import ShapeBucketer, round_up_to_bucket
from zoo.models import MLP
from zoo.preprocessing import RaggedArray

CAPTURE = "--model.cuda_graph true"
LOG_EVERY_STEP = "--trainer.log_every_n_steps 1 --trainer.precision 32-true"
SMALL_MLP = "--config mlp --model.hidden [16] --data.batch_size 6 --trainer.max_epochs 2"


class SynchronizingMLP(MLP):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return loss if loss.item() < 100 else loss / 2


class GradientReader(Callback):
    def on_after_backward(self, trainer, model):
        assert model.network.head.weight.grad is not None


@pytest.fixture
def simulation(monkeypatch):
    simulate_graphs(monkeypatch.setattr)


def fit_and_get_results(flags):
    output = run_cli(f"fit {flags} {LOG_EVERY_STEP}")
    history = [read_metric_history(name) for name in ("train_loss", "lr", "step", "val_loss")]
    return output, np.concatenate(history), load_latest_checkpoint()["state_dict"]


def resume_latest_run():
    return run_cli(f"fit --ckpt_path last.ckpt --config {find_latest_file('config.yaml')}")


def assert_capture_matches_eager(flags):
    _, expected_history, expected_weights = fit_and_get_results(flags)
    output, history, weights = fit_and_get_results(f"{flags} {CAPTURE}")
    assert "eager" not in output
    assert SimulatedGraphPool.capture_count >= 2
    assert history == pytest.approx(expected_history, rel=2e-3)
    torch.testing.assert_close(weights, expected_weights, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("model_flags", ["tiny_cnn", "tabular", "bilstm", "seq2seq", "text_finetune"], indirect=True)
def test_captured_step_matches_eager_step(model_flags, simulation):
    # The dropout mask of a sequence depends on its padded length.
    no_dropout = "--model.word_dropout 0" * ("bilstm" in model_flags)
    assert_capture_matches_eager(f"{model_flags} {no_dropout} --trainer.gradient_clip_val 0.5")


def test_unfreezing_recaptures(image_flags, backbone_flags, simulation):
    flags = f"--config resnet {backbone_flags['resnet']} {image_flags} --data.batch_size 7 --trainer.max_epochs 3"
    assert_capture_matches_eager(f"{flags} --model.finetune gradual")


@pytest.mark.parametrize(
    "flags",
    [
        "--lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.05 --lr_scheduler.total_steps 20",  # it changes betas
        "--lr_scheduler StepLR --lr_scheduler.step_size 1",  # it steps after each epoch
        "--trainer.callbacks+=EMAWeightAveraging --trainer.callbacks.decay 0.5",
    ],
)
def test_schedulers_and_weight_averaging_match_eager_step(image_flags, flags, simulation):
    assert_capture_matches_eager(f"{SMALL_MLP} {image_flags} {flags}")


def test_resuming_is_exact_with_and_without_graphs(image_flags, monkeypatch):
    flags = f"{SMALL_MLP} {image_flags} --optimizer MuonAdamW {CAPTURE}"
    with monkeypatch.context() as patch:
        simulate_graphs(patch.setattr)
        run_cli(f"fit {flags}")
        expected = load_run_state()
        assert SimulatedGraphPool.capture_count <= 3  # two batch sizes, and the update
        fit_until_signal(flags, 2)
        resume_latest_run()
        assert_same_run_state(load_run_state(), expected)
        fit_until_signal(flags, 2)
    groups = load_latest_checkpoint()["optimizer_states"][0]["param_groups"]
    assert {(type(group["lr"]), group["capturable"]) for group in groups} == {(float, False)}
    assert "without a CUDA graph: the device is cpu" in resume_latest_run()
    assert load_run_state()[2][-1]["step"] == expected[2][-1]["step"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--trainer.accumulate_grad_batches 2", "accumulate_grad_batches"),
        ("--optimizer SGD --optimizer.lr 0.1", "SGD is not a fused"),
        (f"--trainer.callbacks+={__name__}.GradientReader", "GradientReader overrides on_after_backward"),
        (f"--model {__name__}.SynchronizingMLP", "synchronizes with the host"),
    ],
)
def test_unsupported_runs_are_eager(image_flags, flags, reason, simulation):
    flags = f"{SMALL_MLP} {image_flags} {flags}"
    *_, expected_weights = fit_and_get_results(flags)
    output, _, weights = fit_and_get_results(f"{flags} {CAPTURE}")
    assert output.count("eager, without a CUDA graph") == 1 and reason in output
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_buckets_are_few_and_add_little_padding():
    buckets = {size: round_up_to_bucket(size) for size in range(1, 513)}
    assert len(set(buckets.values())) == 20
    assert all(size <= bucket < max(size + 8, 1.25 * size) for size, bucket in buckets.items())


def test_padding_stops_at_the_longest_sequence():
    lengths = np.array([2, 3, 9, 11])
    tokens = RaggedArray.from_lengths(np.full(lengths.sum(), 7, np.int32), lengths)
    dataset = EncodedDataset({"tokens": tokens, "numbers": np.ones((4, 3))}, tokens, np.arange(4))
    short, long = map(ShapeBucketer(dataset, pads_rows=True).pad_batch, BatchLoader(dataset, 2))
    assert [tuple(x.shape) for x in (*short.inputs.values(), short.targets)] == [(8, 8), (8, 3), (8, 8)]
    assert long.inputs["tokens"].shape == (8, 11)
    assert long.targets.count_nonzero(1).tolist() == [9, 11, 0, 0, 0, 0, 0, 0]
