"""The default text encoders, and the head for few samples per class."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    find_latest_file,
    get_predictions,
    load_latest_checkpoint,
    make_review_rows,
    run_cli,
    write_csv,
    write_encoder,
)
from sklearn.linear_model import RidgeCV
from tokenizers import BertWordPieceTokenizer
from transformers import AutoModel

from zoo import load
from zoo.data.sources import text_encoders
from zoo.models.initialization import few_shot_head
from zoo.models.text_transformer import FewShotUnfreezing

FIT = "fit --config text_finetune --data.train reviews.csv --data.text text --data.target label"


@pytest.fixture
def default_encoders(encoder_directory, monkeypatch):
    """Replace the default encoders with local directories. The large ones do not exist."""
    for name in ("english", "english_base", "other", "other_base"):
        shutil.copytree(encoder_directory, name)
    constants = {
        "ENGLISH_ENCODER": "english",
        "MULTILINGUAL_ENCODER": "other",
        "AUXILIARY_ENCODER": write_encoder("auxiliary", hidden_size=8),
        "LARGER_ENGLISH_ENCODERS": {"base": "english_base", "large": "owner/english_large"},
        "LARGER_MULTILINGUAL_ENCODERS": {"base": "other_base", "large": "owner/other_large"},
    }
    for name, value in constants.items():
        monkeypatch.setattr(text_encoders, name, value)


def generate_class_features(class_count=5, noise=0.5):
    """Return features, targets and class centers for ten samples per class."""
    generator = torch.Generator().manual_seed(0)
    centers, targets = torch.randn(class_count, 12, generator=generator), torch.arange(10 * class_count) % class_count
    return centers[targets] + noise * torch.randn(len(targets), 12, generator=generator), targets, centers


def test_leave_one_out_error_equals_that_of_scikit_learn():
    features, targets, _ = generate_class_features()
    indicators = torch.eye(5)[targets]
    reference = RidgeCV([few_shot_head.RIDGE_PENALTY], store_cv_results=True).fit(features.numpy(), indicators.numpy())
    error = few_shot_head.compute_loo_error(features - features.mean(0), indicators)
    assert float(error) == pytest.approx(reference.cv_results_.mean(), rel=1e-3)


@pytest.mark.parametrize("informative_index", [0, 1])
def test_informative_encoder_gets_most_of_the_variance(informative_index):
    informative, targets, _ = generate_class_features()
    blocks = [100 * torch.randn(len(targets), 12, generator=torch.Generator().manual_seed(1))]
    blocks.insert(informative_index, informative)
    features = torch.cat(blocks, 1)
    scaled = features * few_shot_head.compute_feature_scales(features, targets, 12)
    variances = scaled.var(0, correction=0).view(2, 12).sum(1)
    assert variances[informative_index] > 0.9 and float(variances.sum()) == pytest.approx(1, rel=1e-4)


def test_class_names_are_used_only_if_they_predict_the_targets():
    features, targets, centers = generate_class_features()
    assert few_shot_head.are_names_informative(features, targets, centers)
    assert not few_shot_head.are_names_informative(features, targets, centers.roll(1, 0))
    assert not few_shot_head.are_names_informative(features, targets, torch.zeros_like(centers))


@pytest.mark.usefixtures("default_encoders")
@pytest.mark.parametrize(
    ("text", "size", "expected"),
    [
        ("the film was quite good", "base", "english_base"),
        ("Der Film war ziemlich gut", "base", "other_base"),
        ("Der Film war ziemlich gut", "large", "other_base"),
    ],
)
def test_encoder_size_respects_the_language_and_the_availability(text, size, expected):
    write_csv("reviews.csv", [{"text": f"{text} {n}", "label": n % 2} for n in range(30)])
    assert f"tokens of {expected}" in run_cli(f"{FIT} --model.encoder_size {size} --model.finetune head")


@pytest.mark.parametrize(("text", "expected"), [("cancel overdrafts", True), ("cancel dato", False)])
def test_short_text_with_a_rare_word_is_english_if_its_subwords_are_long(monkeypatch, text, expected):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "cancel", "over", "##draft", "##s", "d", "##a", "##t", "##o"]
    Path("english").mkdir()
    BertWordPieceTokenizer({token: index for index, token in enumerate(tokens)}).save("english/tokenizer.json")
    monkeypatch.setattr(text_encoders, "ENGLISH_ENCODER", "english")
    assert text_encoders.is_english([text]) == expected


@pytest.mark.usefixtures("default_encoders")
def test_auxiliary_encoder_stays_frozen_and_is_stored_in_the_checkpoint():
    write_csv("reviews.csv", make_review_rows(60))
    run_cli(f"{FIT} --trainer.max_epochs 1")
    texts = ["the film was goodgood"]
    references = [AutoModel.from_pretrained(name).eval() for name in ("english", "auxiliary")]
    for name in ("english", "auxiliary"):
        shutil.rmtree(name)
    model = load(find_latest_file("last.ckpt"))
    input_ids = torch.tensor([model.data_spec.inputs.tokenizer.encode(texts[0]).ids])
    pretrained, auxiliary = (reference(input_ids)[0].mean(1) for reference in references)
    tokens = model.data_spec.inputs.tokenize(texts).arrays["tokens"][np.arange(1)]
    features = model.network.encoder(torch.from_numpy(tokens))
    torch.testing.assert_close(features[:, 16:], auxiliary)
    assert not torch.allclose(features[:, :16], pretrained, atol=1e-5)
    predictions = get_predictions("reviews.csv", checkpoint="last.ckpt")
    assert np.mean([row["prediction"] == ["good", "bad", "odd"][n % 3] for n, row in enumerate(predictions)]) > 0.8


@pytest.mark.usefixtures("default_encoders")
@pytest.mark.parametrize(
    ("flags", "loss_threshold", "has_auxiliary", "is_frozen"),
    [
        ("--data.val_fraction 0.3", 10.0, True, True),
        ("--data.val_fraction 0.3 --trainer.max_steps 1", 0.0, True, False),
        ("--data.val_fraction 0.3 --model.finetune top --model.epochs_per_10k 0.1", 10.0, False, False),
        ("--data.val_fraction 0.1 --model.epochs_per_10k 0.1", 10.0, True, False),  # too few to decide by
    ],
)
def test_accurate_few_shot_head_keeps_the_encoder_frozen(monkeypatch, flags, loss_threshold, has_auxiliary, is_frozen):
    monkeypatch.setattr(FewShotUnfreezing, "loss_threshold", loss_threshold)
    write_csv("reviews.csv", make_review_rows(120))
    run_cli(f"{FIT} {flags}")
    checkpoint = load_latest_checkpoint()
    assert ("network.encoder.auxiliary.backbone.embeddings.LayerNorm.bias" in checkpoint["state_dict"]) == has_auxiliary
    key = "encoder.layer.1.output.dense.weight"
    pretrained = AutoModel.from_pretrained("english").state_dict()[key]
    assert (checkpoint["global_step"] == 0) == is_frozen
    assert checkpoint["state_dict"][f"network.encoder.backbone.{key}"].equal(pretrained) == is_frozen


def test_default_learning_rate_is_lower_for_a_deep_encoder():
    write_csv("reviews.csv", make_review_rows(12))
    run_cli(f"{FIT} --model.backbone {write_encoder('deep', num_hidden_layers=24)} --trainer.max_steps 1")
    groups = load_latest_checkpoint()["optimizer_states"][0]["param_groups"]
    assert {group["lr_factor"] for group in groups} == {1.0, 0.25}
