"""An explanation first names the column, word or image region that determines the target."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    fit_once,
    get_cli_error,
    get_predictions,
    get_scores,
    make_listing_rows,
    make_review_rows,
    run_cli,
    write_csv,
)

import zoo


@pytest.mark.parametrize("cause", ["a", "flag", "town"])
def test_explanation_names_the_causal_column(cause):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(600, 4)).round(2), columns=[*"abcd"])
    frame = frame.assign(flag=rng.random(600) < 0.2, town=rng.choice([*"pqrst"], 600))
    y = {"a": 3 * frame.a, "flag": frame.flag, "town": frame.town.isin(["p", "q"])}[cause]
    settings = {"trainer.max_epochs": 6, "model.members": 2}
    run = zoo.fit("tabular", train=frame[:500].assign(y=y[:500]), target="y", settings=settings)
    rows = run.predict(frame[500:], explain=True)
    assert np.mean([row["explanation"].startswith(f"{cause} = ") for row in rows]) >= 0.9


def test_explanation_names_the_causal_word_in_short_and_long_texts(bilstm_flags):
    fit_once(bilstm_flags)
    new = make_review_rows(30, seed=1)
    padding = " ".join(f"w{number}" for number in range(90))
    Path("new.txt").write_text("\n".join([*(row["text"] for row in new), f"{padding} badbad", ""]) + "\n")
    *rows, long_row, empty_row = get_predictions("new.txt", "--explain true")
    first_words = [row["explanation"].split()[0] for row in rows]
    assert np.mean([word == row["label"] * 2 for word, row in zip(first_words, new, strict=True)]) >= 0.9
    assert "badbad" in long_row["explanation"].partition(";")[0] and empty_row["explanation"] == ""


def test_explanation_names_the_causal_image_region():
    rng = np.random.default_rng(0)
    images = rng.integers(90, 160, (340, 20, 20), np.uint8)
    corners = rng.integers(17, size=(340, 2))
    for image, (y, x) in zip(images[::2], corners[::2], strict=True):
        image[y : y + 4, x : x + 4] = 255
    settings = {"trainer.max_epochs": 5, "model.widths": [8, 16]}
    run = zoo.fit("tiny_cnn", train=(images[:300], ["spot", "none"] * 150), settings=settings)
    is_located = []
    for row, (y, x) in zip(run.predict(images[300::2], explain=True), 5 * corners[300::2] + 10, strict=True):
        left, right, top, bottom = map(int, re.findall(r"\d+", row["explanation"])[:4])
        is_located.append(left <= x <= right and top <= y <= bottom)
    assert np.mean(is_located) >= 0.9


@pytest.mark.slow
def test_multimodal_explanations_cover_each_input_type_and_appear_in_the_report(multimodal_flags):
    run_cli(f"fit {multimodal_flags}")
    write_csv("new.csv", make_listing_rows(12, seed=1))
    explanations = " ".join(row["explanation"] for row in get_predictions("new.csv", "--explain true"))
    assert "area = " in explanations and "%, y " in explanations and re.search(r"(good|bad|odd){2}", explanations)
    get_scores()
    assert Path("scores/report.html").read_text("utf-8").count("<dt>explanation") == 6


def test_explain_raises_an_error_for_text_generation(seq2seq_flags):
    run_cli(f"fit {seq2seq_flags} --trainer.max_steps 1 --data.val_fraction 0")
    assert "explain" in get_cli_error("predict --ckpt_path best.ckpt --input pairs.tsv --explain true")
