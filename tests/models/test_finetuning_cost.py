"""The cost estimates and the ladders of the pretrained image recipes."""

import pytest
import timm
import yaml
from helpers import REPO_ROOT, load_latest_checkpoint, run_cli, write_images

from zoo.data import ImageFolderDataModule
from zoo.models import ResNet, ViT
from zoo.models.cost import BatchTimer
from zoo.models.finetuning import base
from zoo.models.finetuning.cost import RECOMPUTATION_FACTOR


@pytest.mark.parametrize(("mode", "trains_blocks"), [("head", False), ("auto", True), ("lora", True)])
def test_estimate_covers_feature_extraction_and_the_trainable_layers(backbone_flags, monkeypatch, mode, trains_blocks):
    """One forward pass of a sample counts as a millisecond, and a step as 1 or 2 if it runs the encoder."""
    costs, estimate = [], base.estimate_finetuning_cost
    monkeypatch.setattr(base, "estimate_finetuning_cost", lambda *args: costs.append(estimate(*args)) or costs[-1])
    monkeypatch.setattr(BatchTimer, "_time_dataset", lambda timer, dataset, function: len(dataset) / 1000)
    monkeypatch.setattr(BatchTimer, "time_training_step", lambda timer: 1 + (timer.model.train_features is None))
    monkeypatch.setattr(BatchTimer, "time_call", lambda *_: 0)
    monkeypatch.setattr(BatchTimer, "estimate_saving", lambda _: 0)
    write_images("photos", 20, noise=0)
    flags = f"{backbone_flags['vit_finetune']} --model.finetune {mode} --data.val_fraction 0.5 --data.test_fraction 0"
    run_cli(f"fit --config vit_finetune {flags} --data.train photos --minutes 60 --ladder null --trainer.logger false")
    assert (costs[0].setup_seconds, costs[0].epoch_seconds) == pytest.approx((0.06, 0.03))
    assert costs[0].step_seconds == (1 + trains_blocks) * (RECOMPUTATION_FACTOR if mode == "lora" else 1)
    assert (load_latest_checkpoint()["global_step"] > 0) == (mode == "lora")  # the probe suffices for auto


@pytest.mark.parametrize(("name", "model_class"), [("resnet", ResNet), ("vit_finetune", ViT)])
def test_every_rung_has_valid_options_and_published_weights(name, model_class):
    recipe = yaml.safe_load((REPO_ROOT / "configs" / f"{name}.yaml").read_text())
    for rung in recipe["ladder"]:
        model, data = (
            {key.partition(".")[2]: value for key, value in rung.items() if key.startswith(prefix)}
            for prefix in ("model.", "data.")
        )
        ImageFolderDataModule(**data)
        backbone = model_class(**recipe["model"]["init_args"] | model).hparams["backbone"]
        assert timm.get_pretrained_cfg(backbone).has_weights
    costs = [rung["cost"] for rung in recipe["ladder"]]
    assert costs == sorted(costs)
