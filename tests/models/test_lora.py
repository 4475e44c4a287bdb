"""`model.finetune=lora`: only adapters train, runs resume exactly, and loading merges them without peft."""

import shlex
import sys

import lightning
import pytest
import torch
from helpers import find_latest_file, get_cli_error, get_scores, load_latest_checkpoint, read_metric_history, run_cli

import zoo
from zoo.data import ImageFolderDataModule
from zoo.models import ResNet

LORA_FLAGS = "--model.finetune lora --model.lora_rank 2"


def test_merged_convolutions_equal_peft_and_the_backbone_is_unchanged(image_flags, backbone_flags):
    lightning.seed_everything(0)
    path = shlex.split(backbone_flags["resnet"])[3]
    model = ResNet("test_resnet.r160_in1k", weights=path, input_size=32, finetune="lora", lora_rank=2)
    zoo.training.Trainer(max_epochs=1, precision=32, logger=False).fit(model, ImageFolderDataModule("photos"))
    weights = {key.replace("base_layer.", ""): value for key, value in model.encoder.backbone.state_dict().items()}
    assert all(weights[key].equal(value) for key, value in torch.load(path).items() if not key.startswith("fc."))
    assert all(value.any() for key, value in weights.items() if "lora_B" in key)

    merged = zoo.load(find_latest_file("last.ckpt")).network
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(merged(pixels), model.network.eval()(pixels), rtol=1e-3, atol=1e-3)
    assert not any("lora" in key for key in merged.state_dict())


def test_text_run_resumes_exactly_and_is_scored_without_peft(text_finetune_flags, monkeypatch):
    fit = f"fit {text_finetune_flags} {LORA_FLAGS} --lr_scheduler ExponentialLR --lr_scheduler.gamma 0.9"
    run_cli(fit)
    expected, loss = load_latest_checkpoint()["state_dict"], read_metric_history("val_loss")[-1]
    run_cli(f"{fit} --trainer.max_epochs 1")
    run_cli(f"fit --ckpt_path {find_latest_file('last.ckpt')} --trainer.max_epochs 2")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)
    assert any(value.any() for key, value in expected.items() if "lora_B" in key)

    monkeypatch.setitem(sys.modules, "peft", None)
    assert get_scores(checkpoint="last.ckpt", command="validate")["loss"] == pytest.approx(loss, rel=1e-2)
    assert "Weights" in run_cli(f"fit {text_finetune_flags} --model.init_from {find_latest_file('last.ckpt')}")
    assert "pip install peft" in get_cli_error(fit)


def test_rank_must_be_positive(text_finetune_flags):
    assert "model.lora_rank" in get_cli_error(f"fit {text_finetune_flags} --model.finetune lora --model.lora_rank 0")
