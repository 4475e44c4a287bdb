import json
from pathlib import Path

import pytest
import torch
from cluster import run_distributed
from helpers import find_latest_file, get_scores, load_latest_checkpoint, read_metric_history, run_cli
from lightning.pytorch.callbacks import StochasticWeightAveraging

from zoo import ZooError
from zoo.training import Trainer

ADD_CALLBACK = "--trainer.callbacks+="
SWA = (
    f"{ADD_CALLBACK}StochasticWeightAveraging --trainer.callbacks.swa_lrs 0.01 "
    "--trainer.callbacks.swa_epoch_start 0.5 --trainer.callbacks.annealing_epochs 2"
)
EMA = f"{ADD_CALLBACK}EMAWeightAveraging --trainer.callbacks.decay 0.7"
RESIDUAL_WITH_TTA = "--model.depth 3 --model.tta shift --data.augment auto"


def assert_validate_reproduces_best_scores():
    best = load_latest_checkpoint("best.ckpt")["callbacks"]["RunCheckpoints"]["best"]
    scores = get_scores(command="validate")
    assert {name: scores[name] for name in best} == pytest.approx(best, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("callback", [f"{ADD_CALLBACK}WeightAveraging", SWA], ids=["mean", "swa"])
def test_validate_reproduces_the_scores_of_the_averaged_weights(tabular_flags, callback):
    run_cli(f"fit {tabular_flags} --data.target band --trainer.max_epochs 4 --trainer.precision 32 {callback}")
    assert_validate_reproduces_best_scores()
    average, latest = map(load_latest_checkpoint().get, ("state_dict", "current_model_state"))
    assert not average["network.head.deep.0.weight"].equal(latest["network.head.deep.0.weight"])


@pytest.mark.parametrize("flags", [EMA, f"--trainer.strategy fsdp {RESIDUAL_WITH_TTA}"], ids=["ddp-ema", "fsdp"])
@pytest.mark.slow
def test_validate_reproduces_the_scores_of_a_distributed_run(image_flags, flags):
    run_distributed(2, f"fit --config tiny_cnn {image_flags} --trainer.max_epochs 2 --trainer.precision 32 {flags}")
    assert_validate_reproduces_best_scores()


def test_validate_reproduces_mixed_precision_regression_scores(tabular_flags):
    run_cli(f"fit {tabular_flags} --data.target price --trainer.precision bf16-mixed")
    assert_validate_reproduces_best_scores()


def test_validate_approximates_the_mixed_precision_classification_loss(bilstm_flags):
    run_cli(f"fit {bilstm_flags} --trainer.precision bf16-mixed")
    scores = get_scores(checkpoint="last.ckpt", command="validate")
    assert scores["loss"] == pytest.approx(read_metric_history("val_loss")[-1], rel=0.01)


def test_swa_saves_the_mean_of_its_epochs_and_anneals_the_learning_rate(image_flags):
    run_cli(
        f"fit --config mlp --model.hidden [16] {image_flags} --trainer.max_epochs 6 {SWA} {ADD_CALLBACK}training.callbacks.EpochWeightsRecorder"
    )
    mean = torch.stack([torch.load(f"head{epoch}.pt") for epoch in range(2, 6)]).mean(0)
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"]["network.head.weight"], mean)
    first_lr, *later_lrs = read_metric_history("lr")[2:]
    assert later_lrs == pytest.approx([(first_lr + 0.01) / 2, 0.01, 0.01], rel=1e-4)


def test_average_equals_the_current_weights_before_its_first_update(image_flags):
    fit = f"fit --config mlp --model.hidden [16] {image_flags} --trainer.max_epochs 2"
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    run_cli(f"{fit} {EMA} --trainer.callbacks.update_starting_at_step 1000")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("callback", [EMA, SWA], ids=["ema", "swa"])
def test_interrupted_averaging_resumes_bit_identical(image_flags, callback):
    flags = f"{callback} {ADD_CALLBACK}training.callbacks.SignalSender"
    fit = f"fit --config mlp --model.hidden [16] {image_flags} --data.batch_size 7 --trainer.max_epochs 4 {flags}"
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    Path("signal.json").write_text(json.dumps([9, 0, "SIGTERM"]))
    with pytest.raises(AssertionError):  # its exit status is not 0
        run_cli(fit)
    Path("signal.json").unlink()
    assert load_latest_checkpoint()["global_step"] == 10
    run_cli(f"fit --ckpt_path last.ckpt --config {find_latest_file('config.yaml')}")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


def test_swa_subclass_is_rejected():
    class CustomSWA(StochasticWeightAveraging):
        pass

    with pytest.raises(ZooError, match="CustomSWA"):
        Trainer(callbacks=[CustomSWA(0.01)])
