"""Parameter groups, learning rate schedules and Muon."""

import numpy as np
import pytest
import torch
from helpers import load_latest_checkpoint, read_metric_history, run_cli

from zoo.optim import MuonAdamW

EVERY_STEP = "--trainer.log_every_n_steps 1 --data.batch_size 7"  # four steps in an epoch


def load_parameter_groups():
    return load_latest_checkpoint()["optimizer_states"][0]["param_groups"]


def test_default_schedule_warms_up_and_decays_per_step(image_flags):
    run_cli(
        f"fit --config mlp {image_flags} {EVERY_STEP} --trainer.max_epochs 2 --optimizer.lr 0.06 --model.warmup 0.4"
    )
    np.testing.assert_allclose(read_metric_history("lr"), np.array([2, 4, 6, 5, 4, 3, 2, 1]) / 100, rtol=1e-5)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "RMSprop", "Adafactor", "MuonAdamW"])
def test_any_optimizer_keeps_parameter_groups_and_supports_clipping(image_flags, optimizer):
    flags = f"--optimizer {optimizer} --optimizer.weight_decay 0.01 --trainer.gradient_clip_val 1"
    run_cli(f"fit --config vit {image_flags} --trainer.max_epochs 1 {flags} --trainer.accumulate_grad_batches 2")
    decay = {name: group["weight_decay"] for group in load_parameter_groups() for name in group["param_names"]}
    assert decay["head.weight"] == decay["blocks.0.attention.project.weight"] == 0.01
    assert decay["head.bias"] == decay["norm.weight"] == decay["positions"] == 0


def test_recipe_learning_rate_does_not_apply_to_another_optimizer(image_flags):
    run_cli(f"fit --config vit {image_flags} --trainer.max_epochs 1 --optimizer Adam")
    assert {(group["initial_lr"], group["weight_decay"]) for group in load_parameter_groups()} == {(0.001, 0)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("StepLR --lr_scheduler.step_size 1 --lr_scheduler.gamma 0.5", [8] * 4 + [4] * 4),
        (
            "StepLR --lr_scheduler.step_size 2 --lr_scheduler.gamma 0.5 --model.lr_interval step",
            [8, 8, 4, 4, 2, 2, 1, 1],
        ),
        (
            "CyclicLR --lr_scheduler.base_lr 0.001 --lr_scheduler.max_lr 0.003 --lr_scheduler.step_size_up 2",
            [1, 2, 3, 2] * 2,
        ),
        (
            "ReduceLROnPlateau --lr_scheduler.patience 0 --lr_scheduler.factor 0.5 --lr_scheduler.threshold 9 "
            "--lr_scheduler.threshold_mode abs --trainer.val_check_interval 2",
            [8, 8, 8, 8, 4, 4, 2, 2],
        ),
    ],
)
def test_scheduler_steps_at_its_default_or_requested_interval(image_flags, flags, expected):
    run_cli(
        f"fit --config mlp {image_flags} {EVERY_STEP} --trainer.max_epochs 2 --optimizer.lr 0.008 --lr_scheduler {flags}"
    )
    np.testing.assert_allclose(read_metric_history("lr"), np.array(expected) / 1000, rtol=1e-5)


def test_muon_matches_torch_muon():
    torch.manual_seed(0)
    weight, reference = (torch.zeros(48, 16, requires_grad=True) for _ in range(2))
    optimizers = [
        MuonAdamW([{"params": [weight], "inner": True}], lr=0.1, weight_decay=0.1),
        torch.optim.Muon([reference], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        weight.grad = torch.randn(48, 16)
        reference.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (weight - reference).norm() < 0.05 * reference.norm()
