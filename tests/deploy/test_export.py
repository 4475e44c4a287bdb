"""An export's script predicts from raw input as `zoo predict` does, in every format."""

import contextlib
import io
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from helpers import (
    RECIPE_NAMES,
    REPO_ROOT,
    approx_row,
    fit_once,
    get_cli_error,
    get_predictions,
    get_scores,
    make_house_rows,
    make_listing_rows,
    make_pair_rows,
    make_review_rows,
    run_cli,
    write_csv,
)

from zoo.deploy import graphs
from zoo.deploy.export_directory import PACKAGE_DIRECTORY, SCRIPTS, VENDORED_FILES
from zoo.deploy.exporters import EXPORTERS
from zoo.deploy.runtime.predict import build_parser
from zoo.inference.graph_loading import GRAPH_LOADERS

SMALL_TABULAR_MODEL = "--model.members 2 --model.hidden [8]"
ISOLATED_SCRIPT = """
import runpy, sys
sys.modules.update(dict.fromkeys({blocked_packages}))
sys.path.insert(0, "out")
runpy.run_path("out/predict.py", run_name="__main__")
"""


def write_new_inputs(fit_flags):
    """Return the path of inputs for the dataset in `fit_flags`, with missing and unseen values."""
    if "listings" in fit_flags:
        rows = make_listing_rows(42, seed=1)
        return write_csv("new.csv", [*rows, rows[0] | {"photo": "", "text": "", "area": ""}])
    if "photos" in fit_flags:
        return "photos"
    if "houses" in fit_flags:
        unseen_row = make_house_rows()[1] | {"town": "Oslo", "sold": "NA", "garden": ""}
        return write_csv("new.csv", [*make_house_rows(40, seed=1), unseen_row])
    if "reviews" in fit_flags:
        texts = [row["text"] for row in make_review_rows(40, 1)]
    else:
        texts = [row["digits"] for row in make_pair_rows(40, 1)]
    Path("new.txt").write_text("\n".join([*texts, "", "Ünseen " * 99]) + "\n", encoding="utf-8")
    return "new.txt"


def run_script_without(blocked_packages, source):
    """Return the output of out/predict.py in a subprocess that cannot import `blocked_packages`."""
    code = ISOLATED_SCRIPT.format(blocked_packages=blocked_packages)
    return subprocess.check_output([sys.executable, "-c", code, source], text=True)


def run_script_in_process(arguments):
    with (
        mock.patch.object(sys, "path", [str(Path("out").absolute()), *sys.path]),
        mock.patch.object(sys, "argv", ["predict.py", *arguments.split()]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_path("out/predict.py", run_name="__main__")
        finally:
            for name in [name for name in sys.modules if name.startswith("zoo_runtime")]:
                del sys.modules[name]
    return output.getvalue()


def assert_output_matches_predict(script_output, source, flags=""):
    expected = list(map(approx_row, get_predictions(source, flags)))
    assert list(map(json.loads, script_output.splitlines())) == expected


def export_and_compare(format, source):
    run_cli(f"export --ckpt_path best.ckpt --format {format} --output out")
    assert_output_matches_predict(run_script_in_process(str(source)), source)


def get_numeric_scores(checkpoint):
    return {name: value for name, value in get_scores(checkpoint=checkpoint).items() if isinstance(value, int | float)}


def fit_recipe(model_flags):
    fit_once(f"{model_flags} {'--model.depth 1' if 'vit ' in model_flags else ''}")


@pytest.mark.slow
@pytest.mark.parametrize("model_flags", RECIPE_NAMES, indirect=True)
def test_onnx_script_matches_predict_without_zoo_or_torch(model_flags):
    fit_recipe(model_flags)
    run_cli("export --ckpt_path best.ckpt --format onnx --output out")
    blocked_packages = ["zoo", "torch", *(["PIL", "tokenizers"] if "houses" in model_flags else [])]
    source = write_new_inputs(model_flags)
    assert_output_matches_predict(run_script_without(blocked_packages, source), source)
    assert not any(bytes(REPO_ROOT) in path.read_bytes() for path in Path("out").glob("*.*"))
    assert "Validation:" in Path("out/README.md").read_text(encoding="utf-8")
    assert get_predictions(source, checkpoint="out") == list(map(approx_row, get_predictions(source)))
    assert get_numeric_scores("out") == pytest.approx(get_numeric_scores("best.ckpt"), rel=1e-3, abs=1e-4)


# ONNX also traces with torch.export, so these cases cover only the code that is specific to the torch formats.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_flags", "format"),
    [
        ("tiny_cnn", "pt2"),
        ("bilstm", "safetensors"),  # an LSTM traced as a loop
        ("seq2seq", "pt2"),  # two graphs, with named parameters and several outputs
        ("seq2seq", "safetensors"),  # two graphs that share one weights file
        ("multimodal", "safetensors"),  # the buffers of a timm backbone, a text encoder and a tabular network
    ],
    indirect=["model_flags"],
)
def test_torch_script_matches_predict(model_flags, format):
    fit_recipe(model_flags)
    export_and_compare(format, write_new_inputs(model_flags))
    assert not any(bytes(REPO_ROOT) in path.read_bytes() for path in Path("out").glob("*.*"))
    assert f"has the format {format}, which zoo does not load" in get_cli_error("test --ckpt_path out")


# test_target_offsets.py exports a table that has only numeric columns.
@pytest.mark.slow
def test_multilabel_table_with_only_categorical_columns_exports():
    rows = [
        {"a": "abcd"[index % 4], "b": "abc"[index % 3], "y": int(index % 4 == 2), "z": int(index % 3 == 1)}
        for index in range(600)
    ]
    write_csv("all.csv", rows)
    run_cli(f"fit --config tabular {SMALL_TABULAR_MODEL} --data.train all.csv --data.target y,z --trainer.max_epochs 1")
    for format in ("onnx", "safetensors"):
        export_and_compare(format, write_csv("new.csv", rows[:12]))


@pytest.mark.slow
def test_stacked_grus_export_to_onnx_and_read_text_tables(bilstm_flags):
    fit_once(f"{bilstm_flags} --model.cell gru --model.layers 2")
    export_and_compare("onnx", write_new_inputs(bilstm_flags))
    assert_output_matches_predict(run_script_in_process("reviews.csv"), "reviews.csv")
    code = "from read import read; print([list(batch) for batch in read(['a film'])])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd="out", text=True) == "[['tokens']]\n"


@pytest.mark.slow
def test_gru_exports_to_pt2(bilstm_flags):
    fit_once(f"{bilstm_flags} --model.cell gru --model.layers 1 --trainer.max_epochs 1")
    export_and_compare("pt2", write_new_inputs(bilstm_flags))


@pytest.mark.slow
def test_script_accepts_the_file_formats_and_flags_of_predict(tabular_flags):
    run_cli(f"fit {tabular_flags} {SMALL_TABULAR_MODEL} --data.target band --data.gaps unknown")
    rows = [row | {"area": "unknown"} if row["id"] == 2 else row for row in make_house_rows(9, seed=1)]
    lines = [", ".join(f'"{value}"' if name == "town" else str(value) for name, value in row.items()) for row in rows]
    Path("spaced.csv").write_text("\n".join(["Houses", ",".join(rows[0]), *lines]))
    frame = pd.DataFrame(make_house_rows(9, seed=1)).replace("", None)
    frame.to_json("nulls.jsonl", orient="records", lines=True)
    frame.to_excel("sheet.xlsx")
    frame.to_csv("german.csv", sep=";", decimal=",")
    run_cli("export --ckpt_path best.ckpt --format pt2 --output out")
    flags = "--threshold 0.3 --carry id"
    for source in ("spaced.csv", "nulls.jsonl", "sheet.xlsx", "german.csv"):
        assert_output_matches_predict(run_script_in_process(f"{source} {flags}"), source, flags)


@pytest.mark.slow
def test_failed_parity_check_writes_nothing(image_flags, monkeypatch):
    def forward_with_static_batch_size(self, *inputs):
        batch_size = inputs[0].size(0)  # symbolic during tracing
        return forward(self, *inputs) + (batch_size if isinstance(batch_size, int) else 3)

    fit_once(f"--config mlp {image_flags} --trainer.max_epochs 1")
    forward = graphs.EndToEndModule.forward
    monkeypatch.setattr(graphs.EndToEndModule, "forward", forward_with_static_batch_size)
    assert "batch size 1" in get_cli_error("export --ckpt_path best.ckpt --format pt2 --output out")
    assert not Path("out").exists()


def test_output_directory_with_other_files_is_rejected(image_flags):
    fit_once(f"--config mlp {image_flags} --trainer.max_epochs 1")
    assert "photos" in get_cli_error("export --ckpt_path best.ckpt --output photos")


def test_every_format_has_a_loader():
    assert EXPORTERS.keys() == GRAPH_LOADERS.keys()


def test_vendored_files_import_only_each_other():
    paths = {path for pattern in VENDORED_FILES for path in PACKAGE_DIRECTORY.glob(pattern)}
    paths.remove(PACKAGE_DIRECTORY / "preprocessing" / "__init__.py")  # an export has its own
    for path in [*paths, *(PACKAGE_DIRECTORY / "deploy" / "runtime" / name for name in SCRIPTS)]:
        for module, names in re.findall(r"(?m)^ *from zoo\.([\w.]+) import (\w*)", path.read_text("utf-8")):
            stem = PACKAGE_DIRECTORY.joinpath(*module.split("."))
            assert paths & {stem.with_suffix(".py"), stem / "__init__.py", stem / f"{names}.py"}, (path, module)


def test_script_flags_come_from_the_option_declarations(capsys):
    arguments = build_parser().parse_args(["new.csv", "--top_k", "2", "--explain", "False", "--data.day_first", "TRUE"])
    assert vars(arguments) == {"input": Path("new.csv"), "top_k": 2, "explain": False, "day_first": True}
    assert "--data.sheet" in build_parser().format_help()
    with pytest.raises(SystemExit):
        build_parser().parse_args(["new.csv", "--explain", "maybe"])
    assert "--explain: must be true or false" in capsys.readouterr().err
