"""Fine-tuning Hugging Face text encoders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    approx_row,
    find_latest_file,
    fit_once,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_review_rows,
    run_cli,
    write_csv,
    write_encoder,
)
from tokenizers import Tokenizer, processors
from transformers import AutoModel

from zoo import load
from zoo.data.sources import text_encoders
from zoo.networks.pretrained.text_encoder import ADDITIVE_MASK_MODEL_TYPES, TextEncoder

# By model type, the options of the tiny model. Large weights make the outputs sensitive to each option.
FAMILY_OPTIONS = {model_type: {} for model_type in (*ADDITIVE_MASK_MODEL_TYPES, "deberta", "nomic_bert", "xlm")} | {
    "albert": {"embedding_size": 8},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 4,
        "pos_att_type": ["p2c", "c2p"],
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "position_biased_input": False,
    },
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2, "local_rope_theta": 3.0},
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"},
}
TEXTS = ["the film was rather good and the film was odd", "odd", ""]


def write_family(model_type):
    """Write a tiny model of `model_type`, with a config and a tokenizer in the form of its published models."""
    directory = write_encoder(model_type, model_type, initializer_range=0.3, **FAMILY_OPTIONS[model_type])
    if model_type == "modernbert":
        config = json.loads(Path(directory, "config.json").read_text())
        del config["layer_types"], config["rope_parameters"]
        Path(directory, "config.json").write_text(json.dumps(config | FAMILY_OPTIONS[model_type]))
    if model_type == "t5":
        tokenizer = Tokenizer.from_file("t5/tokenizer.json")
        tokenizer.post_processor = processors.TemplateProcessing("$A [SEP]", special_tokens=[("[SEP]", 2)])
        tokenizer.save("t5/tokenizer.json")
    return directory


def compute_reference_features(directory):
    """Return the mean of transformers' own last hidden states for each of TEXTS, without padding."""
    model = AutoModel.from_pretrained(directory).eval()
    encoder = model.encoder if model.config.is_encoder_decoder else model
    tokenizer = Tokenizer.from_file(f"{directory}/tokenizer.json")
    return torch.cat([encoder(torch.tensor([tokenizer.encode(text).ids]))[0].mean(1) for text in TEXTS])


def tokenize_texts(feature):
    return torch.from_numpy(feature.tokenize(TEXTS).arrays["tokens"][np.arange(len(TEXTS))])


@pytest.mark.parametrize("model_type", FAMILY_OPTIONS)
def test_features_equal_those_of_transformers(model_type):
    feature = text_encoders.build_pretrained_text(write_family(model_type), "text", TEXTS, 512)
    expected = compute_reference_features(model_type)
    pretrained = TextEncoder(feature, True, dropout=0.0)
    shutil.rmtree(model_type)
    restored = TextEncoder(feature, False, dropout=0.0)
    restored.load_state_dict(pretrained.state_dict())
    for encoder in (pretrained, restored):  # in training mode, so that any remaining dropout fails the test
        torch.testing.assert_close(encoder(tokenize_texts(feature)), expected, atol=1e-4, rtol=1e-4)
    restored.unfreeze_top_blocks(0.5)
    assert any(weight.requires_grad for weight in restored.parameters())


def test_checkpoint_of_a_frozen_encoder_has_the_features_of_transformers(text_finetune_flags):
    run_cli(f"fit {text_finetune_flags} --model.backbone {write_family('modernbert')} --model.finetune head")
    model = load(find_latest_file())
    features = model.network.encoder(tokenize_texts(model.data_spec.inputs))
    torch.testing.assert_close(features, compute_reference_features("modernbert"))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["modernbert", "deberta-v2"])
def test_fine_tuned_encoder_with_a_2d_mask_exports_to_onnx(text_finetune_flags, model_type):
    run_cli(f"fit {text_finetune_flags} --model.backbone {write_family(model_type)} --model.finetune whole")
    run_cli(f"export --ckpt_path {find_latest_file()} --format onnx --output exported")
    model = load(find_latest_file())
    tokens = tokenize_texts(model.data_spec.inputs)
    session = pytest.importorskip("onnxruntime").InferenceSession("exported/model.onnx")
    (probabilities,) = session.run(None, {"tokens": tokens.numpy()})
    expected = model.objective.postprocess_output(model.network(tokens))
    torch.testing.assert_close(torch.from_numpy(probabilities), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gpt2", "decoder-only model of type gpt2"),
        ("llama", "decoder-only model of type llama"),
        ("bart", "encoder-decoder of type bart"),
        ("yoso", "downloads code"),
        ("custom_bert", "never runs a repository's code"),
    ],
)
def test_model_that_is_not_an_encoder_is_refused_without_its_weights(
    text_finetune_flags, encoder_directory, model_type, expected
):
    shutil.copytree(encoder_directory, "other", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("other/config.json").write_text(json.dumps({"model_type": model_type}))
    assert expected in get_cli_error(f"fit {text_finetune_flags} --model.backbone other")


def test_encoder_that_needs_more_than_token_ids_is_refused(text_finetune_flags):
    assert "token IDs alone" in get_cli_error(
        f"fit {text_finetune_flags} --model.backbone {write_encoder('x', 'xmod')}"
    )


@pytest.mark.parametrize(
    ("flags", "metric"), [("label", "accuracy"), ("tags --data.label_separator ';'", "micro_f1"), ("stars", "r2")]
)
def test_encoder_learns_and_its_checkpoint_is_self_contained(text_finetune_flags, encoder_directory, flags, metric):
    shutil.copytree(encoder_directory, "local")
    write_csv(
        "reviews.csv",
        [row | {"tags": f"{row['label']};any", "stars": n % 3 + 0.5} for n, row in enumerate(make_review_rows(300))],
    )
    run_cli(
        f"fit {text_finetune_flags} --model.backbone local --data.target {flags} --optimizer.lr 0.01 --trainer.max_epochs 8"
    )
    before = AutoModel.from_pretrained("local").state_dict()
    after = load_latest_checkpoint()["state_dict"]
    changed = {
        key.split(".")[0]
        for key, weight in before.items()
        if not weight.equal(after.get(f"network.encoder.backbone.{key}", weight))
    }
    shutil.rmtree("local")
    assert changed == {"encoder"} and get_scores()[metric] > 0.75
    model = load(find_latest_file())
    assert model.predict("word " * 500) == [approx_row(model.predict("word " * 36)[0])]


def test_untrusted_checkpoint_config_cannot_load_code(text_finetune_flags):
    fit_once(text_finetune_flags)
    untrusted, expected = load_latest_checkpoint("best.ckpt"), get_predictions("reviews.csv")
    config = untrusted["zoo"]["description"]["inputs"]["PretrainedText"]["config"]
    config |= {
        "auto_map": {"AutoModel": "marker.Model"},
        "_attn_implementation": "someone/kernel",
        "attn_implementation": "someone/kernel",
        "experts_implementation": "kernel",
        "per_layer_config": {"0": {"_attn_implementation": "someone/kernel"}},
        "quantization_config": {"quant_method": "someone"},
    }
    torch.save(untrusted, "untrusted.ckpt")
    assert get_predictions("reviews.csv", checkpoint="untrusted.ckpt") == expected
    config["model_type"] = "timm_wrapper"
    torch.save(untrusted, "untrusted.ckpt")
    assert "timm_wrapper" in get_cli_error("predict --ckpt_path untrusted.ckpt --input reviews.csv")


def test_errors_name_the_invalid_option(text_finetune_flags, encoder_directory):
    assert "bilstm" in get_cli_error(f"fit {text_finetune_flags} --model.backbone null")
    assert "data.tokenizer" in get_cli_error(f"fit {text_finetune_flags} --data.tokenizer word")
    config = json.loads((shutil.copytree(encoder_directory, Path("deep")) / "config.json").read_text())
    Path("deep/config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "encoder.layer.2" in get_cli_error(f"fit {text_finetune_flags} --model.backbone deep")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the film was quite good", "english"),
        ("Thrombolysis of the occluded artery", "english"),
        ("Der Film war ziemlich gut", "other"),
        ("这部电影很好看", "other"),
    ],
)
def test_default_encoder_depends_on_the_language(text_finetune_flags, encoder_directory, monkeypatch, text, expected):
    for name, constant in (("english", "ENGLISH_ENCODER"), ("other", "MULTILINGUAL_ENCODER")):
        monkeypatch.setattr(text_encoders, constant, str(shutil.copytree(encoder_directory, name)))
    write_csv("reviews.csv", [{"text": f"{text} {n}", "label": n % 2} for n in range(30)])
    assert f"tokens of {expected}" in run_cli(f"fit {text_finetune_flags} --model.backbone null --trainer.max_epochs 1")
