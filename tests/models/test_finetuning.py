import shlex
from pathlib import Path

import lightning
import numpy as np
import pytest
import timm
import torch
from helpers import (
    find_latest_file,
    get_cli_error,
    get_scores,
    load_latest_checkpoint,
    read_metric_history,
    run_cli,
    write_idx,
    write_images,
)
from sklearn.linear_model import LogisticRegression

import zoo
from zoo.data import ImageFolderDataModule
from zoo.models import ResNet
from zoo.models.finetuning import callbacks
from zoo.models.initialization.linear_head import L2_PENALTIES, fit_linear_head
from zoo.networks.pretrained import timm_encoder
from zoo.networks.pretrained.encoder import Encoder
from zoo.objectives import LossOptions, create_objective
from zoo.preprocessing import ClassTarget


def load_backbone_weights(flags):
    return torch.load(shlex.split(flags)[3])


def find_changed_weights(flags):
    before, after = load_backbone_weights(flags), load_latest_checkpoint()["state_dict"]
    return {key for key in before if not before[key].equal(after.get(f"network.encoder.backbone.{key}", before[key]))}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("head", set()),
        ("top", {"layer3", "layer4"}),
        ("whole", {"conv1", "layer1", "layer2", "layer3", "layer4"}),
        ("gradual", {"conv1", "layer1", "layer2", "layer3", "layer4"}),
    ],
)
def test_only_the_selected_layers_train_and_batchnorm_stays_frozen(image_flags, backbone_flags, flags, expected):
    run_cli(
        f"fit --config resnet {backbone_flags['resnet']} {image_flags} --trainer.max_epochs 4 --model.finetune {flags}"
    )
    changed = find_changed_weights(backbone_flags["resnet"])
    assert {key.partition(".")[0] for key in changed} == expected
    assert not [key for key in changed if "bn" in key or "running" in key]


def test_batchnorm_trains_on_request_only_in_unfrozen_layers(image_flags, backbone_flags):
    run_cli(
        f"fit --config resnet {backbone_flags['resnet']} {image_flags} --trainer.max_epochs 2 --model.freeze_batchnorm false"
    )
    statistics = {key.partition(".")[0] for key in find_changed_weights(backbone_flags["resnet"]) if "running" in key}
    assert statistics == {"layer3", "layer4"}


def test_gradual_unfreezing_starts_at_the_top(image_flags, backbone_flags):
    run_cli(
        f"fit --config resnet {backbone_flags['resnet']} {image_flags} --trainer.max_epochs 4 --model.finetune gradual"
    )
    optimizer = load_latest_checkpoint()["optimizer_states"][0]
    steps = {
        name: optimizer["state"][index]["step"].item()
        for group in optimizer["param_groups"]
        for name, index in zip(group["param_names"], group["params"], strict=True)
    }
    order = [
        "head.weight",
        "encoder.backbone.layer4.0.conv1.weight",
        "encoder.backbone.layer2.0.conv1.weight",
        "encoder.backbone.conv1.0.weight",
    ]
    assert [steps[name] for name in order] == [8, 7, 5, 4]


@pytest.mark.parametrize(
    "flags", ["", "--lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.01 --lr_scheduler.total_steps 9"]
)
def test_backbone_has_a_lower_learning_rate(image_flags, backbone_flags, flags):
    run_cli(
        f"fit --config resnet {backbone_flags['resnet']} {image_flags} --trainer.max_epochs 1 --model.backbone_lr_factor 0.2 {flags}"
    )
    lr_key = "lr" if flags else "initial_lr"
    learning_rates = {
        group["param_names"][0].partition(".")[0]: group[lr_key]
        for group in load_latest_checkpoint()["optimizer_states"][0]["param_groups"]
    }
    assert learning_rates["encoder"] == pytest.approx(0.2 * learning_rates["head"])


def test_normalization_comes_from_the_backbone_metadata(image_flags, backbone_flags):
    flags = backbone_flags["vit_finetune"]
    run_cli(
        f"fit --config vit_finetune {flags} {image_flags} --trainer.max_epochs 1 --model.finetune head --model.input_size 160 --data.image_size 160 --model.token_blocks 0"
    )
    reference = timm.create_model("test_vit.r160_in1k").eval()
    reference.load_state_dict(load_backbone_weights(flags))
    assert reference.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)  # not ImageNet's
    pixels = torch.randint(256, (2, 160, 160, 3), dtype=torch.uint8)
    features = reference.forward_head(
        reference.forward_features(pixels.permute(0, 3, 1, 2) / 127.5 - 1), pre_logits=True
    )
    model = zoo.load(find_latest_file())
    torch.testing.assert_close(model.network(pixels), model.network.head(features), atol=1e-2, rtol=1e-3)


def test_invalid_weights_error_names_the_file(image_flags, backbone_flags):
    Path("text.pt").write_text("hello")
    for path in ("missing.pt", "text.pt", shlex.split(backbone_flags["vit_finetune"])[3]):
        assert Path(path).name in get_cli_error(
            f"fit --config resnet {backbone_flags['resnet']} {image_flags} --model.weights {path}"
        )


def test_head_fit_equals_logistic_regression():
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 3, 190)
    features = 50 + np.arange(3, 8) * (rng.normal(size=(190, 5)) + np.eye(5)[targets])
    objective = create_objective(ClassTarget(["a", "b", "c"], [1, 1, 1]), LossOptions())
    tensor = torch.tensor(features, dtype=torch.float32)
    probabilities = fit_linear_head(tensor, torch.tensor(targets), objective, Encoder)(tensor).softmax(1).detach()
    scaled = (features - features.mean(0)) / features.std(0)
    reference = LogisticRegression(alpha=2 * L2_PENALTIES[0]).fit(scaled, targets)
    np.testing.assert_allclose(probabilities, reference.predict_proba(scaled), atol=2e-3)


def test_cached_features_give_the_same_head_with_one_backbone_pass(image_flags, backbone_flags, monkeypatch):
    batch_sizes, extract_features = [], timm_encoder.TimmEncoder.extract_features
    monkeypatch.setattr(
        timm_encoder.TimmEncoder,
        "extract_features",
        lambda self, x: batch_sizes.append(len(x)) or extract_features(self, x),
    )
    fit = f"fit --config vit_finetune {backbone_flags['vit_finetune']} {image_flags} --data.val_fraction 0 --data.test_fraction 0 --trainer.max_epochs 3 --trainer.precision 32 --optimizer SGD --optimizer.lr 0.001"
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    assert sum(batch_sizes) == 1 + 36  # one dummy image gives the feature count
    monkeypatch.setattr(callbacks, "MAX_CACHED_SAMPLES", 0)
    run_cli(fit)
    assert sum(batch_sizes) == 2 + 36 + 4 * 36
    torch.testing.assert_close(expected, load_latest_checkpoint()["state_dict"], rtol=1e-3, atol=1e-4)


def test_two_stages_concatenates_the_means_of_both_stages(image_flags, backbone_flags):
    run_cli(f"fit --config resnet {backbone_flags['resnet']} {image_flags} --trainer.max_epochs 1")
    network, images = zoo.load(find_latest_file()).network, torch.randn(2, 3, 32, 32)
    stages = timm.create_model("test_resnet", features_only=True, out_indices=(3, 4)).eval()
    stages.load_state_dict(network.encoder.backbone.state_dict())
    earlier, last = (maps.mean((2, 3)) for maps in stages(images))
    torch.testing.assert_close(network.encoder.extract_features(images), torch.cat([last, earlier], 1))


def test_head_on_random_features_gets_a_higher_penalty():
    torch.manual_seed(0)
    features, targets = torch.randn(400, 100), torch.randint(2, (400,))
    objective = create_objective(ClassTarget(["a", "b"], [1, 1]), LossOptions())
    head = fit_linear_head(features, targets, objective, Encoder)
    assert head(torch.randn(500, 100)).softmax(1).amax(1).mean() < 0.56


@pytest.mark.parametrize(("noise", "is_unfrozen"), [(0, False), (400, True)])
def test_auto_unfreezes_only_if_the_head_loss_is_high(backbone_flags, noise, is_unfrozen):
    write_images("photos", 40, noise=noise)
    flags = backbone_flags["vit_finetune"]
    fit = f"fit --config vit_finetune {flags} --data.train photos --data.val_fraction 0.3"
    output = run_cli(f"{fit} --trainer.max_epochs 1")
    assert (
        ("the upper blocks are unfrozen" in output) == bool(find_changed_weights(flags) - {"pos_embed"}) == is_unfrozen
    )
    before = load_latest_checkpoint()["state_dict"]
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")  # resuming keeps the decision
    changed = {key for key, value in load_latest_checkpoint()["state_dict"].items() if not value.equal(before[key])}
    assert any("blocks" in key for key in changed) == is_unfrozen


def test_prefitted_head_stays_best_if_training_is_worse(image_flags, backbone_flags):
    fit = f"fit --config resnet {backbone_flags['resnet']} {image_flags} --data.val_fraction 0.3 --trainer.monitor val_loss"
    assert "before the first step" in run_cli(f"{fit} --optimizer.lr 0.3 --trainer.max_epochs 2")
    best, last = (get_scores("", f"{name}.ckpt", "validate")["loss"] for name in ("best", "last"))
    assert load_latest_checkpoint("best.ckpt")["global_step"] == 0 and best < last
    run_cli("fit --ckpt_path best.ckpt")
    assert load_latest_checkpoint()["global_step"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["resnet", "vit_finetune"], indirect=True)
def test_small_grayscale_images_use_grid_features(recipe):
    fit = f"fit {recipe} --data MNISTDataModule --data.root {write_idx('digits')} --trainer.max_epochs 1 --model.input_size 160"
    run_cli(fit)
    encoder = zoo.load(find_latest_file()).network.encoder
    assert encoder.resize_to == 64 and get_scores()["accuracy"] > 0.9
    assert "Checked" in run_cli("export --ckpt_path best.ckpt")
    run_cli(f"{fit} --model.small_grey false")
    full_size_encoder = zoo.load(find_latest_file()).network.encoder
    assert full_size_encoder.resize_to == 160 and full_size_encoder.output_size < encoder.output_size / 4


def test_auto_takes_no_step_if_the_head_loss_is_low(backbone_flags):
    write_images("photos", 40, noise=0)
    run_cli(f"fit --config vit_finetune {backbone_flags['vit_finetune']} --data.train photos")
    assert load_latest_checkpoint()["global_step"] == 0 and get_scores()["accuracy"] == 1
    assert read_metric_history("val_accuracy") == [1] and "Done" in run_cli("fit --ckpt_path last.ckpt")


def test_lightning_trainer_gets_the_same_finetuning_as_zoo_trainer(image_flags, backbone_flags):
    weights = []
    for trainer_class in (lightning.Trainer, zoo.training.Trainer):
        lightning.seed_everything(0)
        path = shlex.split(backbone_flags["resnet"])[3]
        model = ResNet("test_resnet.r160_in1k", weights=path, input_size=32, finetune="gradual")
        trainer = trainer_class(max_epochs=2, precision=32, logger=False, enable_progress_bar=False)
        trainer.fit(model, ImageFolderDataModule("photos"))
        assert [trainer.callbacks.count(callback) for callback in model.fit_callbacks] == [1, 1]
        weights.append(model.network.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    # Later callbacks, such as the one that prunes trials, read the best score.
    assert trainer.callbacks.index(trainer.checkpoints) < trainer.callbacks.index(trainer.interrupt_handler)


def test_layer_decay_lowers_the_learning_rate_of_each_earlier_block(image_flags, backbone_flags):
    flags = "--model.finetune whole --model.backbone_lr_factor 0.1 --model.layer_decay 0.5 --optimizer.lr 0.001"
    run_cli(f"fit --config vit_finetune {backbone_flags['vit_finetune']} {image_flags} {flags} --trainer.max_steps 1")
    groups = load_latest_checkpoint()["optimizer_states"][0]["param_groups"]
    rates = {
        name.removeprefix("encoder.backbone."): group["initial_lr"] for group in groups for name in group["param_names"]
    }
    names = ["head.weight", "norm.weight", "blocks.5.mlp.fc1.bias", "blocks.4.attn.qkv.weight", "pos_embed"]
    assert [rates[name] for name in names] == pytest.approx([1e-3, 1e-4, 1e-4, 5e-5, 1e-4 / 2**6])
