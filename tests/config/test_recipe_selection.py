"""Selection of a recipe from the data, when none is named."""

from functools import partial
from pathlib import Path

import pytest
import yaml
from helpers import (
    get_scores,
    make_house_rows,
    make_listing_rows,
    make_pair_rows,
    make_review_rows,
    run_cli,
    write_csv,
    write_idx,
    write_images,
)
from huggingface_hub import constants
from PIL import Image

from zoo.config import recipe_selection


def write_photographs():
    for path in write_images("photos", 3).rglob("*.png"):
        Image.open(path).resize((90, 70)).save(path)
    return "--data.train photos"


def write_image_table():
    rows = [{"file": path, "y": path.parent.name} for path in write_images("photos").rglob("*.png")]
    return f"--data.train {write_csv('t.csv', rows)} --data.target y"


def write_text_directories():
    for index, row in enumerate(make_review_rows(9)):
        Path("texts", row["label"]).mkdir(parents=True, exist_ok=True)
        Path("texts", row["label"], f"{index}.txt").write_text(row["text"])
    return "--data.train texts"


def write_table(rows, target, flags=""):
    return f"--data.train {write_csv('t.csv', rows)} --data.target {target} {flags}"


REVIEWS_WITH_IDS = [{"id": n, **row} for n, row in enumerate(make_review_rows())]
HOUSES_WITH_REVIEWS = [
    house | {"notes": row["text"]} for house, row in zip(make_house_rows(), make_review_rows(), strict=True)
]
SENTENCE_PAIRS = [{"a": " ".join(row["digits"]), "b": row["words"]} for row in make_pair_rows()]


@pytest.mark.parametrize(
    ("write_data", "online", "offline"),
    [
        (partial(write_table, make_house_rows(), "price"), "TabularEnsemble", "TabularEnsemble"),
        (partial(write_table, HOUSES_WITH_REVIEWS, "price"), "Multimodal", "TabularEnsemble"),
        (lambda: write_table(make_listing_rows(), "price", "--data.exclude text"), "Multimodal", "TinyCNN"),
        (partial(write_table, REVIEWS_WITH_IDS, "label"), "TextTransformer", "BiLSTM"),
        (partial(write_table, SENTENCE_PAIRS, "b"), "Seq2Seq", "Seq2Seq"),
        (write_text_directories, "TextTransformer", "BiLSTM"),
        (write_photographs, "ViT", "TinyCNN"),
        (write_image_table, "TinyCNN", "TinyCNN"),
        (lambda: f"--data.root {write_idx('digits')}", "TinyCNN", "TinyCNN"),
    ],
    ids=[
        "table",
        "table and texts",
        "table and images",
        "texts",
        "pairs",
        "text directories",
        "photographs",
        "image table",
        "idx",
    ],
)
def test_recipe_depends_on_the_data_and_on_available_weights(write_data, online, offline, monkeypatch):
    flags = write_data()
    for has_weights, expected in ((True, online), (False, offline)):
        monkeypatch.setattr(recipe_selection, "has_weights", lambda name, answer=has_weights: answer)
        assert yaml.safe_load(run_cli(f"fit {flags} --print_config"))["model"]["class_path"] == f"zoo.models.{expected}"


def test_recipe_reason_and_unused_columns_are_logged():
    output = run_cli(
        f"fit {write_table(make_house_rows(), 'band', '--data.text notes --data.batch_size 32')} --trainer.max_epochs 1"
    )
    assert "Recipe    bilstm, as the inputs are texts, and an encoder cannot be downloaded" in output
    assert "area, rooms, town, zip, garden, sold, price, which bilstm does not read" in output
    assert Path("runs/bilstm/version_0").is_dir() and get_scores()["samples"] == 12


def get_selected_model(rows, target):
    config = yaml.safe_load(run_cli(f"fit {write_table(rows, target)} --print_config"))
    return config["model"]["class_path"].removeprefix("zoo.models.")


def test_selection_samples_the_whole_file(monkeypatch):
    monkeypatch.setattr("zoo.readers.table.CELLS_PER_CHUNK", 6000)
    placeholders = [{"text": "no comment", "label": "none"}] * 5000
    reviews = [row | {"text": f"{row['text']} {n}"} for n, row in enumerate(make_review_rows(7000))]
    assert get_selected_model(placeholders + reviews, "label") == "BiLSTM"


@pytest.mark.parametrize(
    ("class_count", "row_count", "expected"), [(150, 900, "BiLSTM"), (3000, 12_000, "BiLSTM"), (900, 900, "Seq2Seq")]
)
def test_a_target_of_repeated_phrases_is_classes(class_count, row_count, expected):
    rows = [
        {
            "title": f"a product with the number {n}",
            "category": f"Home & Garden > Kitchen & Dining > Shelf {n % class_count}",
        }
        for n in range(row_count)
    ]
    assert get_selected_model(rows, "category") == expected


def test_chinese_sentences_choose_a_text_recipe():
    rows = [{"text": f"这个产品的质量非常不错{chr(0x4E00 + n)}", "y": n % 2} for n in range(60)]
    assert get_selected_model(rows, "y") == "BiLSTM"
    pairs = [{"en": f"the product number {n}", "zh": row["text"]} for n, row in enumerate(rows)]
    assert get_selected_model(pairs, "zh") == "Seq2Seq"


def make_sentence_pairs(count, word="Haus", repeat_count=1):
    return [
        {"a": "the house is red and old " * repeat_count + str(n), "b": f"{word} {n} {word} {word}"}
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        (make_sentence_pairs(60), "", "PretrainedSeq2Seq"),
        (make_sentence_pairs(60), "--data.source a", "PretrainedSeq2Seq"),
        (make_sentence_pairs(60), "--data.source a --model.width 32", "Seq2Seq"),
        (make_sentence_pairs(60, "дом"), "--data.source a", "Seq2Seq"),
        (make_sentence_pairs(60, "дом"), "--data.source a --model.backbone google/mt5-small", "PretrainedSeq2Seq"),
        (make_sentence_pairs(120), "", "Seq2Seq"),
        (make_sentence_pairs(120, repeat_count=12), "--data.source a", "PretrainedSeq2Seq"),
    ],
    ids=["inferred", "named", "width", "cyrillic", "backbone", "many sentences", "many documents"],
)
def test_pretrained_encoder_decoder_is_selected_for_few_or_long_texts(rows, flags, expected, monkeypatch):
    monkeypatch.setattr(recipe_selection, "has_weights", lambda name: True)
    monkeypatch.setattr(recipe_selection, "MAX_PAIRS_TO_FINE_TUNE", 100)
    config = yaml.safe_load(run_cli(f"fit {write_table(rows, 'b', flags)} --print_config"))
    assert config["model"]["class_path"] == f"zoo.models.{expected}"


def test_offline_selection_uses_weights_in_the_local_cache(monkeypatch):
    flags = write_photographs()
    assert "zoo.models.TinyCNN" in run_cli(f"fit {flags} --print_config")
    assert get_selected_model(REVIEWS_WITH_IDS, "label") == "BiLSTM"

    for repository in ("timm/resnet50.a1_in1k", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"):
        directory = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        for name, content in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/model.safetensors": ""}.items():
            (directory / name).parent.mkdir(parents=True)
            (directory / name).write_text(content)
    assert "zoo.models.ResNet" in run_cli(f"fit {flags} --print_config")
    assert get_selected_model(REVIEWS_WITH_IDS, "label") == "TextTransformer"
