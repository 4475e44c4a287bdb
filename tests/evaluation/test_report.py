import re
from html import escape
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from helpers import (
    fit_once,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_house_rows,
    make_review_rows,
    read_csv,
    render_in_browser,
    run_cli,
    write_csv,
)
from sklearn import metrics

HTML_INJECTION = "<img src=x onerror=document.title='hacked'>$^$"


def read_report():
    return Path("scores/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("model_flags", "headings"),
    [
        ("tiny_cnn", ["Confusion matrix", "Per-class scores", "Calibration"]),
        ("tabular", ["Residuals", "Feature importance", "The largest errors"]),
        ("seq2seq", ["The worst outputs", "The best outputs"]),
    ],
    indirect=["model_flags"],
)
def test_report_is_self_contained_and_has_the_sections_of_its_task(model_flags, headings):
    run_cli(f"fit {model_flags}")
    scores = get_scores()
    assert all(f"<h2>{heading}" in read_report() for heading in headings)
    assert read_report().count("A learning curve") == 2
    assert not re.search(r'(src|href)="(?!data:)|<script', read_report())
    assert len(read_csv("scores/predictions.csv")) == scores["samples"]
    assert scores["loss_low"] <= scores["loss"] <= scores["loss_high"]


def test_baselines_and_feature_importance(tabular_flags):
    rows, test_rows = make_house_rows(), make_house_rows(80, seed=1)
    write_csv("test.csv", test_rows)
    run_cli(
        f"fit {tabular_flags} --data.target price --data.exclude band --data.test test.csv --data.val_fraction 0 --trainer.max_epochs 20 --model.members 2"
    )
    mean, targets = np.mean([row["price"] for row in rows]), [row["price"] for row in test_rows]
    assert get_scores()["baseline_rmse"] == pytest.approx(metrics.root_mean_squared_error(targets, [mean] * 80))
    assert re.findall(r'class="name">(\w+)', read_report())[:2] == ["area", "town"]
    predictions = read_csv("scores/predictions.csv")
    assert [(int(row["line"]), float(row["target"])) for row in predictions] == list(enumerate(targets, 2))

    run_cli(f"fit {tabular_flags} --model.members 2 --data.target band --data.test test.csv")
    bands = [row["band"] for row in rows]
    most_frequent = max(bands, key=bands.count)
    assert get_scores()["baseline_accuracy"] == np.mean([row["band"] == most_frequent for row in test_rows])


def test_the_baseline_for_generation_copies_the_source(seq2seq_flags):
    write_csv(
        "test.tsv", [{"digits": f"1 2 3 {n} five", "words": f"one 2 3 {n} five"} for n in range(9)], delimiter="\t"
    )
    run_cli(f"fit {seq2seq_flags} --data.test test.tsv --data.val_fraction 0")
    expected = sacrebleu.corpus_bleu([f"1 2 3 {n} five" for n in range(9)], [[f"one 2 3 {n} five" for n in range(9)]])
    assert get_scores("--beam_size 1")["baseline_bleu"] == expected.score


def test_overlap_conflicts_and_imbalance_are_counted(bilstm_flags):
    train = [row | {"text": f"{row['text']} {n}"} for n, row in enumerate(make_review_rows())]
    new_rows = [row | {"text": f"{row['text']} new"} for row in make_review_rows(20, seed=1)]
    write_csv("reviews.csv", [*train, train[0] | {"label": "rare"}])
    write_csv("test.csv", train[1:6] + new_rows)
    write_csv("new.csv", new_rows)
    output = run_cli(f"fit {bilstm_flags} --data.test test.csv --data.val_fraction 0")
    assert "5 of the 25 test" in output
    assert "1 training input" in output and re.search(r"40 times.*'rare'", output)
    scores_on_new_rows, scores = get_scores("--data.test new.csv"), get_scores()
    assert (scores_on_new_rows["overlap"], scores["overlap"]) == (0, 5)
    assert scores["loss_without_overlap"] == pytest.approx(scores_on_new_rows["loss"])
    assert "Without overlap" in read_report()


def test_confidence_uses_the_stored_temperature(bilstm_flags):
    run_cli(
        f"fit {bilstm_flags} --data.val reviews.csv --data.test_fraction 0 --trainer.max_epochs 6 --optimizer.lr 0.02"
    )
    assert (
        load_latest_checkpoint("best.ckpt")["state_dict"]["objective.temperature"] < 1
    )  # label smoothing makes it underconfident
    rows, names = get_predictions("reviews.csv", "--carry label"), ["bad", "good", "odd"]
    probabilities = [[row[f"probability_{name}"] for name in names] for row in rows]
    expected = metrics.log_loss([row["label"] for row in rows], probabilities)
    assert get_scores(command="validate")["loss"] == pytest.approx(expected)


@pytest.fixture
def injected_report(bilstm_flags):
    rows = [{"text": f"{HTML_INJECTION} {n}", "label": f"{HTML_INJECTION}{n % 100}"} for n in range(600)]
    write_csv("reviews.csv", rows)
    fit_once(f"{bilstm_flags} --trainer.max_epochs 1")
    get_scores()


def test_user_text_is_escaped(injected_report):
    assert "<img src=x" not in read_report() and escape("<img src=x") in read_report()


@pytest.mark.slow
def test_browser_renders_100_classes_and_runs_no_script(injected_report):
    document = render_in_browser("scores/report.html")
    matrix = document.partition('class="matrix dense"')[2].partition("</table>")[0]
    assert re.search(r"<title>BiLSTM on \S*reviews\.csv</title>", document)
    assert "A heatmap of the confusion matrix" in document
    assert matrix.count("<tr>") == 101 and matrix.count("<td") == 100 * 100
