"""Near-duplicate inputs, and rows that share an unused ID, stay in one split."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import fit_table, get_scores, make_house_rows, run_cli, setup_data_module, write_csv

from zoo.data import MNISTDataModule, MultimodalDataModule, Seq2SeqDataModule, TabularDataModule, TextDataModule
from zoo.data.leakage.duplicate_detector import DuplicateDetector
from zoo.data.leakage.duplicate_texts import compute_signatures, group_texts
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.data.splitting.split import SplitPlan, build_fold_splits, split_dataset

GROUP_COUNT, GROUP_SIZE = 100, 6
GROUPS = np.repeat(np.arange(GROUP_COUNT), GROUP_SIZE)
LABELS = np.random.default_rng(1).choice(["a", "b"], GROUP_COUNT)[GROUPS]
ALPHABETS = {
    "latin": ("abcdeéfghiklmnoöprstu", " "),
    "cyrillic": ("абвгдежзийклмнопрст", " "),
    "devanagari": (["का", "खि", "गु", "चे", "जो", "त", "द", "न", "प", "म"], " "),
    "chinese": (list(map(chr, range(0x4E00, 0x5000))), ""),
    "thai": ("กขคงจชดตทนบปพมยรลวสห", ""),
}


def make_texts(script="latin", edits_words=True):
    """Return GROUP_SIZE variants of each of GROUP_COUNT random texts."""
    rng = np.random.default_rng(0)
    alphabet, separator = ALPHABETS[script]

    def make_word():
        return "".join(rng.choice(list(alphabet), 2 if script == "chinese" else 4))

    texts = []
    for _ in range(GROUP_COUNT):
        words = [make_word() for _ in range(rng.integers(8, 14) if edits_words else 2)]
        text = separator.join(words)
        texts += [text, f"{text}!!", f"«{text.upper()}»。", unicodedata.normalize("NFD", text) + "…"]
        if edits_words:
            texts += [f"{text} {make_word()}", text.replace(words[3], make_word())]
        else:
            texts += [",\u00a0 ".join(words), f"{text}\u200b 👍"]
    return texts


def make_device_rows(column_count=5, noise=0.01, seed=0):
    centers = np.random.default_rng(0).normal(size=(GROUP_COUNT, column_count))[GROUPS]
    values = centers + noise * np.random.default_rng(seed + 1).normal(size=centers.shape)
    return [
        {f"x{index}": value * 10**index for index, value in enumerate(row[:5])}
        | {f"z{index}": value for index, value in enumerate(row[5:])}
        | {"y": label}
        for row, label in zip(values, LABELS, strict=True)
    ]


def assert_groups_are_intact(data, model_defaults=None):
    """Check the held-out sets, the ensemble's folds and the cross-validation folds."""
    data.model_defaults = model_defaults or ModelDefaults()
    dataset = data.read_split("train", FittedState())
    plan = SplitPlan({"test": None, "val": None}, seed=0, fold_count=4)
    for split in (split_dataset(dataset, plan, None), *build_fold_splits(dataset, 3, plan, None)):
        assignment = split.folds.copy()
        assignment[split.get_rows("test")] = 9
        assert len(split.get_rows("test")) >= 0.08 * len(dataset)
        assert (np.ptp(assignment.reshape(GROUP_COUNT, GROUP_SIZE), axis=1) == 0).all()


@pytest.mark.parametrize("edits_words", [False, True])
@pytest.mark.parametrize("script", ALPHABETS)
def test_text_variants_stay_in_one_split(script, edits_words):
    frame = {"text": make_texts(script, edits_words), "y": LABELS.tolist()}
    assert_groups_are_intact(TextDataModule(train=frame, text="text", target="y"))


def test_text_variants_stay_in_one_split_for_pairs_and_mixed_tables(encoder_directory):
    frame = {"text": make_texts(), "x": np.sin(np.arange(len(GROUPS))), "y": LABELS.tolist()}
    assert_groups_are_intact(Seq2SeqDataModule(train=frame, source="text", target="y"))
    mixed = MultimodalDataModule(train=frame, text="text", target="y")
    assert_groups_are_intact(mixed, ModelDefaults(text_encoder=str(encoder_directory)))


@pytest.mark.parametrize(("column_count", "noise"), [(2, 0.002), (3, 0.01), (5, 1e-6), (5, 0.05), (30, 0.1)])
def test_near_equal_rows_stay_in_one_split(column_count, noise):
    rows = make_device_rows(column_count, noise)
    assert_groups_are_intact(TabularDataModule(train=rows, target="y"))


def test_near_equal_idx_images_stay_in_one_split():
    rng = np.random.default_rng(0)
    patterns = rng.integers(20, 230, (GROUP_COUNT, 7, 7)).repeat(4, 1).repeat(4, 2)[GROUPS]
    pixels = patterns + rng.integers(-2, 3, patterns.shape)
    Path("idx").mkdir()
    for name, array in (("images-idx3", pixels), ("labels-idx1", LABELS == "a")):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        Path(f"idx/train-{name}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())
    assert_groups_are_intact(MNISTDataModule(root="idx"))


@pytest.mark.parametrize("id_format", ["unit-{}", "{}"])
@pytest.mark.parametrize("options", [{"exclude": "device"}, {"include": "x0,x1"}])
def test_an_unused_id_column_groups_the_split(options, id_format):
    rows = make_device_rows(2, noise=0.5)
    rows = [row | {"device": id_format.format(group)} for row, group in zip(rows, GROUPS, strict=True)]
    assert_groups_are_intact(TabularDataModule(train=rows, target="y", **options))
    ungrouped = TabularDataModule(train=rows, target="y", group="none", **options)
    assert ungrouped.read_split("train", FittedState()).groups is None


@pytest.mark.slow
def test_random_labels_score_chance_and_shared_devices_are_overlap():
    rows = make_device_rows(noise=0.15)
    rows = [row | {"device": f"unit-{group}"} for row, group in zip(rows, GROUPS, strict=True)]
    flags = "--config tabular --data.target y --data.exclude device --data.test_fraction 0.5"
    run_cli(f"fit {flags} --data.train {write_csv('t.csv', rows)} --trainer.max_epochs 15")
    scores = get_scores()
    assert scores["accuracy"] < 0.72 and scores["overlap"] == 0
    write_csv("again.csv", [row | {"x0": 9.0} for row in rows])
    assert get_scores("--data.test again.csv")["overlap"] == 300


def test_near_duplicates_in_a_given_test_set_are_overlap():
    fit_table(make_device_rows()[:300], "--data.val_fraction 0 --data.test_fraction 0")
    write_csv("new.csv", make_device_rows(seed=1))
    assert 290 <= get_scores("--data.test new.csv")["overlap"] <= 312

    texts, labels = make_texts(), LABELS.tolist()
    train = {"text": texts[:300:GROUP_SIZE], "y": labels[:300:GROUP_SIZE]}
    options = {"test": {"text": texts, "y": labels}, "val_fraction": 0}
    data = setup_data_module(TextDataModule, train, text="text", target="y", **options)
    assert np.flatnonzero(data.split.get_seen_mask(data.raw_datasets["test"])).tolist() == list(range(300))


@pytest.mark.parametrize("column_count", [1, 2, 8])
def test_independent_rows_are_not_grouped(column_count):
    rng = np.random.default_rng(column_count)
    frame = {f"x{index}": rng.normal(size=3000) for index in range(column_count)}
    frame |= {"store": rng.choice(list("abcdefghijklmnopqrst"), 3000), "y": rng.normal(size=3000)}
    frame["secret"] = rng.integers(200, size=3000)
    data = TabularDataModule(train=frame, target="y", exclude="secret")
    assert len(set(DuplicateDetector(data.read_split("train", FittedState())).groups)) == 3000


def test_a_chain_of_edits_is_not_one_group():
    texts = [" ".join(f"w{index}" for index in range(start, start + 20)) for start in range(300)]
    assert np.bincount(group_texts(compute_signatures(texts), 1000)).max() < 20


@pytest.mark.parametrize(
    ("flags", "is_out_of_core"),
    [
        ("--data.exclude secret", False),
        ("--data.exclude secret", True),
        ("--data.include area,zip", True),
        ("--data.group secret", True),
    ],
)
def test_the_values_of_unused_columns_are_never_written(flags, is_out_of_core, monkeypatch):
    if is_out_of_core:
        monkeypatch.setattr("zoo.data.caching.large_tables.MAX_IN_MEMORY_BYTES", 20_000)
    rows = [
        row | {"secret": f"classified-{group}", "y": label}
        for row, group, label in zip(make_house_rows(len(GROUPS)), GROUPS, LABELS, strict=True)
    ]
    fit_table(rows, f"{flags} --model.members 2")
    scores = get_scores()
    assert scores["samples"] == 60 and scores["overlap"] == 0
    assert scores["accuracy_high"] - scores["accuracy_low"] > 0.1
    written = [path for path in Path().rglob("*") if path.is_file() and path.name != "t.csv"]
    assert any(path.name == "cells.arrows" for path in written) == is_out_of_core
    assert [path for path in written if b"classified-" in path.read_bytes()] == []
