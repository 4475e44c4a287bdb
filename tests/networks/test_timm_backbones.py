"""timm's architectures: their outputs, block discovery, and download errors."""

import json
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import timm
import torch
from helpers import find_latest_file, get_cli_error, load_latest_checkpoint, run_cli
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_model

import zoo
from zoo.networks.pretrained.timm_blocks import get_blocks_by_depth, get_top_parameter_names

TINY_VIT = {"embed_dim": 32, "depth": 4, "num_heads": 2}
PIXELS = torch.randint(256, (2, 56, 56, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def fit_random_backbone(architecture, model_args, flags):
    """Fit a head on a random backbone. Return the trained network, timm's own model, and its input for PIXELS."""
    torch.manual_seed(0)
    reference = timm.create_model(architecture, num_classes=0, **model_args).eval()
    for weight in reference.parameters():  # layer scales start near 0, which would hide the blocks
        weight.data += 0.1 * torch.randn_like(weight)
    config = {key: reference.pretrained_cfg[key] for key in ("mean", "std", "first_conv", "classifier")}
    Path("backbone").mkdir()
    Path("backbone/config.json").write_text(
        json.dumps({"architecture": architecture, "model_args": model_args, "pretrained_cfg": config})
    )
    save_model(reference, "backbone/model.safetensors")
    run_cli(
        "fit --config vit_finetune --model.backbone local-dir:backbone --model.input_size 56 --data.image_size 56 "
        f"--model.finetune head --model.drop_path 0.1 --trainer.logger false {flags}"
    )
    inputs = (PIXELS / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    return zoo.load(find_latest_file()).network, reference, inputs.permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("architecture", "model_args"),
    [
        ("test_convnext", {}),
        ("test_efficientnet", {}),
        ("test_resnet", {}),
        ("swin_tiny_patch4_window7_224", {"img_size": 56, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}),
        ("eva02_tiny_patch14_224", TINY_VIT | {"img_size": 56}),
    ],
)
def test_features_equal_timms(image_flags, architecture, model_args):
    network, reference, inputs = fit_random_backbone(architecture, model_args, image_flags)
    torch.testing.assert_close(network.encoder(PIXELS), reference(inputs), rtol=1e-3, atol=1e-3)


def test_token_features_are_the_class_and_mean_patch_tokens_without_registers(image_flags):
    model_args = TINY_VIT | {"img_size": 56}
    network, reference, inputs = fit_random_backbone(
        "vit_base_patch14_reg4_dinov2", model_args, f"{image_flags} --model.token_blocks 2"
    )
    expected = []
    for block in reference.blocks[-2:]:
        block.register_forward_hook(lambda _, __, output: expected.append(reference.norm(output)))
    pooled = reference(inputs)
    vectors = [vector for tokens in expected for vector in (tokens[:, 0], tokens[:, -16:].mean(1))]
    torch.testing.assert_close(network.encoder(PIXELS), torch.cat(vectors, 1), rtol=1e-3, atol=1e-3)
    assert vectors[2].equal(pooled)


def test_input_size_that_the_backbone_rejects_is_an_error(image_flags):
    with pytest.raises(zoo.ZooError, match="fails on images of 8 pixels"):
        fit_random_backbone("test_convnext", {}, f"{image_flags} --model.input_size 8")


@pytest.mark.parametrize(
    ("name", "options", "block_count", "first_prefix"),
    [
        ("vit_small_patch16_dinov3", TINY_VIT, 4, "blocks.2."),
        ("eva02_tiny_patch14_224", TINY_VIT, 4, "blocks.2."),
        ("beit_base_patch16_224", TINY_VIT, 4, "blocks.2."),
        ("vit_small_patch14_reg4_dinov2", TINY_VIT, 4, "blocks.2."),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 24}, 12, "layers.2.blocks.2."),
        ("convnext_atto", {}, 12, "stages.2.blocks.2."),
        ("efficientnet_b0", {}, 16, "blocks.4.0."),
        ("resnet18", {}, 8, "layer3.0."),
    ],
)
def test_top_half_starts_at_the_middle_block(name, options, block_count, first_prefix):
    with torch.device("meta"):
        backbone = timm.create_model(name, num_classes=0, **options)
    names = [name for name, _ in backbone.named_parameters()]
    first_index = next(index for index, name in enumerate(names) if name.startswith(first_prefix))
    assert len(get_blocks_by_depth(backbone)) == block_count
    assert get_top_parameter_names(backbone, 0.5) == set(names[first_index:])


@pytest.mark.slow
def test_module_list_blocks_train_and_resuming_keeps_the_trainable_set(image_flags, monkeypatch):
    name, create = "vit_small_patch16_dinov3.lvd1689m", timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: create(*args, **kwargs | TINY_VIT))
    before = timm.create_model(name).state_dict()
    torch.save(before, "dino.pt")
    fit = f"fit --config vit_finetune --model.backbone {name} --model.weights dino.pt --model.input_size 32 --model.finetune top {image_flags} --trainer.max_epochs 1"
    run_cli(f"{fit} --model.activation_checkpointing true")
    after = load_latest_checkpoint()["state_dict"]
    changed = [key for key in before if not before[key].equal(after[f"network.encoder.backbone.{key}"])]
    assert {key[:8] for key in changed if "norm" not in key} == {"blocks.2", "blocks.3"}

    run_cli("export --ckpt_path last.ckpt --format safetensors --output out")
    assert timm.get_pretrained_cfg(name).license in Path("out/README.md").read_text()

    with monkeypatch.context() as patch:
        patch.setattr("zoo.networks.pretrained.timm_encoder.get_top_parameter_names", lambda backbone, fraction: set())
        run_cli(fit)
    last = find_latest_file("last.ckpt")
    before = load_latest_checkpoint()["state_dict"]
    run_cli(f"fit --ckpt_path {last} --trainer.max_epochs 2")
    after = load_latest_checkpoint()["state_dict"]
    changed = {key for key in before if not before[key].equal(after[key])}
    assert changed <= {"network.head.weight", "network.head.bias", "objective.temperature"}
    assert load_latest_checkpoint()["epoch"] == 1


def test_gated_repository_error_names_the_token_and_license(image_flags, bilstm_flags, monkeypatch):
    message = "401 Client Error.\n\nCannot access gated repo.\nAccess to this model is restricted."
    download = Mock(side_effect=GatedRepoError(message, response=Mock(headers={})))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    backbone_error = get_cli_error(f"fit --config resnet --model.backbone convnextv2_atto.fcmae {image_flags}")
    assert "cc-by-nc-4.0" in backbone_error
    for error in (backbone_error, get_cli_error(f"fit {bilstm_flags} --data.embeddings some/model")):
        assert "is restricted" in error and "HF_TOKEN" in error and "connection" not in error
