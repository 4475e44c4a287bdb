"""Pretrained models from a hub cache or a directory, in each layout that repositories have."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch
import yaml
from fake_hub import cache_repository, clear_cache, serve_repository, write_timm_repository
from helpers import (
    find_latest_file,
    get_cli_error,
    load_latest_checkpoint,
    make_listing_rows,
    make_review_rows,
    run_cli,
    write_csv,
    write_images,
)
from PIL import Image
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoConfig, AutoModel, AutoTokenizer

from zoo import load
from zoo.artifacts.checkpoints import read_checkpoint
from zoo.data.sources.embeddings import load_model_embeddings
from zoo.data.sources.text_encoders import ENGLISH_ENCODER, MULTILINGUAL_ENCODER
from zoo.deploy.model_card import render_model_card
from zoo.storage.hub import ModelRepository

TEXTS = [row["text"] for row in make_review_rows()]
WORDS = sorted({word for text in TEXTS for word in text.split()})
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WEIGHT_LAYOUTS = ["safetensors", "bin", "sharded safetensors", "sharded bin"]
HEAD_ONLY_FLAGS = "--model.finetune head --trainer.max_epochs 1"


def convert_weights(directory, layout):
    path = Path(directory, "model.safetensors")
    if layout == "sharded safetensors":
        model = AutoModel.from_pretrained(directory)
        path.rename("original.safetensors")
        model.save_pretrained(directory, max_shard_size="4KB")
    elif layout.endswith("bin"):
        weights = load_file(path.rename("original.safetensors"))
        shards = {key: f"pytorch_model-{index % 2}.bin" for index, key in enumerate(weights)}
        if layout == "bin":
            shards = dict.fromkeys(weights, "pytorch_model.bin")
        else:
            index = json.dumps({"metadata": {}, "weight_map": shards})
            Path(directory, "pytorch_model.bin.index.json").write_text(index)
        for shard in set(shards.values()):
            torch.save({k: v for k, v in weights.items() if shards[k] == shard}, directory / shard)


def write_legacy_encoder(directory, model_type):
    """Write an encoder that has vocabulary files and no tokenizer.json."""
    directory.mkdir()
    if model_type == "bert":  # the duplicate line leaves an unused id
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", WORDS[0], *WORDS]
        (directory / "vocab.txt").write_text("\n".join(tokens))
    elif model_type == "roberta":
        tokenizer = ByteLevelBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        tokenizer.train_from_iterator(TEXTS, 300, special_tokens=special, show_progress=False)
        tokenizer.save_model(str(directory))
    else:
        pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_prefix=directory / "sentencepiece.bpe", vocab_size=30, minloglevel=2
        )
    config = AutoConfig.for_model(model_type, vocab_size=300, intermediate_size=32, **SIZES)
    AutoModel.from_config(config).save_pretrained(directory)
    return directory


def compute_text_features(text):
    model = load(find_latest_file())
    tokens = model.data_spec.inputs.tokenize([text]).arrays["tokens"][np.arange(1)]
    return model.network.encoder(torch.from_numpy(tokens))


def render_latest_model_card():
    """Return the latest run's model card, without the seconds that an export takes to trace the network."""
    path = find_latest_file()
    return render_model_card(load(path), read_checkpoint(path), "safetensors", graphs={}, report={})


def get_selected_model(flags):
    return yaml.safe_load(run_cli(f"fit {flags} --print_config"))["model"]["class_path"]


def forbid_downloads(monkeypatch):
    download = Mock(side_effect=AssertionError("unexpected download"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    return download


@pytest.mark.parametrize(
    ("name", "layout", "write_ref", "text"),
    [
        (MULTILINGUAL_ENCODER, "safetensors", True, "Der Film war ziemlich gut"),
        (MULTILINGUAL_ENCODER, "safetensors", True, "the film was quite good"),
        (ENGLISH_ENCODER, "bin", True, "the film was quite good"),
        (ENGLISH_ENCODER, "safetensors", False, "the film was quite good"),
    ],
)
def test_offline_recipe_selection_uses_a_cached_encoder(encoder_directory, name, layout, write_ref, text):
    convert_weights(shutil.copytree(encoder_directory, Path("source")), layout)
    commit = cache_repository(name, "source", write_ref)
    write_csv("t.csv", [{"text": f"{text} {n}", "label": "ab"[n % 2]} for n in range(60)])
    run_cli("fit --data.train t.csv --data.target label --trainer.max_epochs 1")
    assert load_latest_checkpoint()["zoo"]["model"] == "zoo.models.TextTransformer"
    assert f"{name}, revision {commit}" in render_latest_model_card()


def test_downloaded_shards_are_reused_offline(text_finetune_flags, encoder_directory, monkeypatch):
    convert_weights(shutil.copytree(encoder_directory, Path("source")), "sharded bin")
    fit = f"fit {text_finetune_flags} --model.backbone owner/encoder {HEAD_ONLY_FLAGS}"
    with serve_repository("source", monkeypatch) as commit:
        run_cli(fit)
    expected = compute_text_features("the film")
    run_cli(fit)
    torch.testing.assert_close(compute_text_features("the film"), expected)
    assert commit in render_latest_model_card()


def test_offline_recipe_selection_skips_an_encoder_of_another_language(encoder_directory):
    cache_repository(ENGLISH_ENCODER, encoder_directory)
    write_csv("t.csv", [{"text": f"Der Film war sehr gut {n}", "y": n % 2} for n in range(60)])
    assert get_selected_model("--data.train t.csv --data.target y") == "zoo.models.BiLSTM"


def test_offline_recipe_selection_uses_a_cached_resnet():
    for path in write_images("photos", 3).rglob("*.png"):
        Image.open(path).resize((90, 70)).save(path)
    write_timm_repository("source", "test_resnet")
    cache_repository("timm/resnet50.a1_in1k", "source")
    assert get_selected_model("--data.train photos") == "zoo.models.ResNet"


@pytest.mark.parametrize(
    ("model_type", "layout"), [("bert", "sharded bin"), ("roberta", "bin"), ("xlm-roberta", "sharded safetensors")]
)
def test_encoder_without_tokenizer_json_matches_transformers(text_finetune_flags, model_type, layout):
    directory = write_legacy_encoder(Path("source"), model_type)
    text = f"the film was very goodgood {WORDS[-1]}"
    tokens = AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt")
    expected = AutoModel.from_pretrained(directory).eval()(**tokens)[0].mean(1)
    convert_weights(directory, layout)
    (directory / "remote.py").write_text("import os; os.mkdir('ran')")
    auto_map = {"AutoTokenizer": ["remote.Tokenizer", None]}
    (directory / "tokenizer_config.json").write_text(json.dumps({"auto_map": auto_map}))
    cache_repository("owner/encoder", directory)
    run_cli(f"fit {text_finetune_flags} --model.backbone owner/encoder {HEAD_ONLY_FLAGS}")
    clear_cache()
    torch.testing.assert_close(compute_text_features(text), expected)
    assert not Path("ran").exists()


def test_encoder_without_a_vocabulary_is_rejected(text_finetune_flags, encoder_directory):
    (shutil.copytree(encoder_directory, Path("source")) / "tokenizer.json").unlink()
    assert "model.backbone" in get_cli_error(f"fit {text_finetune_flags} --model.backbone source")


def test_pickled_code_in_weights_is_not_run(text_finetune_flags, bilstm_flags, encoder_directory):
    class MakeDirectory:
        def __reduce__(self):
            return Path.mkdir, (Path("ran"),)

    (shutil.copytree(encoder_directory, Path("source")) / "model.safetensors").unlink()
    torch.save({"embeddings.weight": MakeDirectory()}, "source/pytorch_model.bin")
    assert "source" in get_cli_error(f"fit {text_finetune_flags} --model.backbone source")
    assert "data.embeddings" in get_cli_error(f"fit {bilstm_flags} --data.embeddings source")
    assert not Path("ran").exists()


@pytest.mark.parametrize("recipe_name", ["text_finetune", "multimodal", "bilstm"])
def test_added_tokens_get_distinct_embeddings(request, encoder_directory, recipe_name):
    tokenizer = Tokenizer.from_file(str(encoder_directory / "tokenizer.json"))
    tokenizer.add_tokens(["<first>", "<second>"])
    tokenizer.save(str(shutil.copytree(encoder_directory, Path("source")) / "tokenizer.json"))
    fixture, flags = {
        "text_finetune": ("text_finetune_flags", "--model.backbone source"),
        "multimodal": ("multimodal_flags", "--model.backbone source --data.exclude photo,area,town"),
        "bilstm": ("bilstm_flags", "--data.embeddings source"),
    }[recipe_name]
    run_cli(f"fit {request.getfixturevalue(fixture)} {flags} --trainer.max_epochs 1")
    first, second = load(find_latest_file()).predict([{"text": "<first>"}, {"text": "<second>"}])
    assert first != second
    if recipe_name == "text_finetune":
        key = "embeddings.word_embeddings.weight"
        pretrained = load_file(encoder_directory / "model.safetensors")[key]
        assert load_latest_checkpoint()["state_dict"][f"network.encoder.backbone.{key}"][:-2].equal(pretrained)


@pytest.mark.parametrize("layout", WEIGHT_LAYOUTS)
def test_embeddings_are_read_from_each_weight_layout(layout):
    directory = write_legacy_encoder(Path("source"), "bert")
    expected = load_file(directory / "model.safetensors")["embeddings.word_embeddings.weight"]
    convert_weights(directory, layout)
    cache_repository("owner/encoder", directory)
    tokenizer, matrix, *_ = load_model_embeddings("owner/encoder")
    assert tokenizer.token_to_id(WORDS[-1]) == len(matrix) - 1 == len(WORDS) + 5
    np.testing.assert_array_equal(matrix, expected[: len(matrix)])


def test_pinned_revision_of_embeddings_is_recorded(bilstm_flags, encoder_directory):
    commit = cache_repository("owner/encoder", encoder_directory)
    cache_repository("owner/encoder", write_legacy_encoder(Path("newer"), "bert"))
    run_cli(f"fit {bilstm_flags} --data.embeddings owner/encoder@{commit} --trainer.max_epochs 1")
    assert f"revision {commit}" in render_latest_model_card()


def test_revision_of_a_registry_backbone_is_recorded_and_inherited(image_flags):
    write_timm_repository("source", "test_resnet")
    commit = cache_repository("timm/test_resnet.r160_in1k", "source")
    fit = f"fit --config resnet --model.backbone test_resnet.r160_in1k --model.input_size 32 {image_flags} {HEAD_ONLY_FLAGS}"
    run_cli(fit)
    clear_cache()
    run_cli(f"{fit} --model.init_from {find_latest_file()}")
    assert f"test_resnet.r160_in1k, revision {commit}" in render_latest_model_card()


@pytest.mark.parametrize(
    ("name", "filename"), [("hf-hub:owner/vit", "model.safetensors"), ("local-dir:source", "pytorch_model.bin")]
)
def test_timm_repository_trains_and_its_checkpoint_needs_no_download(image_flags, monkeypatch, name, filename):
    reference = write_timm_repository("source", "test_vit", filename, depth=2, img_size=32)
    commit = cache_repository("owner/vit", "source")
    fit = f"fit --config vit_finetune --model.token_blocks 0 --model.backbone {name} --model.input_size null {image_flags} {HEAD_ONLY_FLAGS}"
    run_cli(fit)
    clear_cache()
    shutil.rmtree("source")
    download = forbid_downloads(monkeypatch)

    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    images = (pixels / 255 - torch.tensor([0.1, 0.2, 0.3])) / torch.tensor([0.3, 0.2, 0.4])
    reference.reset_classifier(0)
    expected = reference(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(load(find_latest_file()).network.encoder(pixels), expected, atol=1e-4, rtol=0)
    run_cli("test --ckpt_path best.ckpt")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    run_cli(f"{fit} --model.init_from {find_latest_file()}")
    card = render_latest_model_card()
    assert "test-license" in card and (commit in card) == name.startswith("hf-hub")

    untrusted = load_latest_checkpoint()
    config = untrusted["zoo"]["backbone"]["config"]
    config["model_args"] |= {"pretrained": True, "checkpoint_path": "missing.pt"}
    config["pretrained_cfg"] |= {"hf_hub_id": "owner/other"}
    torch.save(untrusted, "untrusted.ckpt")
    assert len(load("untrusted.ckpt").predict("photos")) == 36
    config["architecture"] = "hf-hub:owner/other"
    torch.save(untrusted, "untrusted.ckpt")
    assert "model.backbone" in get_cli_error("test --ckpt_path untrusted.ckpt")
    download.assert_not_called()


def test_multimodal_records_both_revisions(encoder_directory, monkeypatch):
    write_timm_repository("source", "test_resnet")
    commits = cache_repository("owner/image", "source"), cache_repository("owner/text", encoder_directory)
    run_cli(
        f"fit --config multimodal --data.train {write_csv('t.csv', make_listing_rows(60))} --data.target price "
        "--data.text text --data.exclude area,town --model.backbone owner/text --model.input_size null "
        f"--model.image_backbone hf-hub:owner/image {HEAD_ONLY_FLAGS}"
    )
    download = forbid_downloads(monkeypatch)
    run_cli("test --ckpt_path best.ckpt")
    card = render_latest_model_card()
    assert all(commit in card for commit in commits)
    download.assert_not_called()


def test_a_very_long_hub_timeout_does_not_overflow(monkeypatch):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"size": 3}')
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    with serve_repository("model", monkeypatch):
        assert ModelRepository.resolve("owner/model").read_config() == {"size": 3}
