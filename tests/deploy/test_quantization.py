"""`export --quantize int8`, and the commands that take an export in place of a checkpoint."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import fit_once, get_cli_error, get_scores, make_review_rows, run_cli, write_csv, write_encoder
from onnx import TensorProto, helper, numpy_helper

import zoo
from zoo.deploy import quantization
from zoo.workflows import quantize

QUANTIZE_COMMAND = "export --ckpt_path best.ckpt --quantize int8 --output out"


def read_card_line(topic):
    return re.search(rf"(?m)^    {topic}: +(.*)", Path("out/README.md").read_text("utf-8"))[1]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("quantize_activations", [False, True])
def test_linear_layer_keeps_small_channels_and_rows_accurate(quantize_activations):
    rng = np.random.default_rng(0)
    channel_scales, row_scales = np.logspace(-3, 3, 64), np.logspace(-3, 3, 8)[:, None]
    weight = (rng.normal(size=(128, 64)) * channel_scales).astype(np.float32)
    x = (rng.normal(size=(8, 128)) * row_scales).astype(np.float32)
    values = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "linear", *values, [numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), "float.onnx")

    before, after = quantization.quantize_graph(Path("float.onnx"), Path("int8.onnx"), quantize_activations)
    assert before / after > 3.7 and quantization.has_integer_products(Path("int8.onnx")) == quantize_activations
    session = onnxruntime.InferenceSession("int8.onnx")
    (y,) = session.run(None, {"x": x})
    assert abs((y - x @ weight) / channel_scales / row_scales).max() < 0.08 * 128**0.5
    np.testing.assert_allclose(session.run(None, {"x": x[:1]})[0], y[:1], rtol=1e-4)


@pytest.mark.slow
def test_text_model_is_scored_with_its_holdout_head_and_loads_without_running_code():
    write_csv("reviews.csv", make_review_rows())
    write_encoder("encoder", hidden_size=64, intermediate_size=256, num_hidden_layers=1)
    run_cli(
        "fit --config text_finetune --data.train reviews.csv --data.text text --data.target label "
        "--model.backbone encoder --model.finetune head --data.val_fraction 0.3"
    )
    output = run_cli(QUANTIZE_COMMAND)
    assert "activations" in read_card_line("Quantized") and "before it was refitted" in read_card_line("Data")
    assert read_card_line("int8") in output
    float_loss = float(read_card_line("float32").rpartition("loss ")[2])
    assert float_loss == pytest.approx(get_scores(command="validate")["loss"], rel=1e-3)

    for path in Path("out").rglob("*.py"):
        path.write_text("raise SystemExit('this file was run')")
    texts = [row["text"] for row in make_review_rows(40, seed=1)]
    model = zoo.load("out")
    batched, single, expected = (
        [row["confidence"] for row in rows]
        for rows in (
            model.predict(texts),
            model.predict(texts, batch_size=1),
            zoo.load(get_scores()["checkpoint"]).predict(texts),
        )
    )
    assert single == pytest.approx(batched, abs=1e-3) and batched == pytest.approx(expected, abs=0.03)
    assert get_scores(checkpoint="out")["computed_in"] == "int8"
    with pytest.raises(zoo.ZooError, match="needs the checkpoint"):
        model.predict(texts, embeddings=True)

    assert b"reviews.csv" not in b"".join(read_files("out").values())
    overlaps = [get_scores("--data.test reviews.csv", path)["overlap"] for path in ("out", "best.ckpt")]
    assert overlaps[0] == overlaps[1] > 100  # with the validation rows, on which the head was refitted
    shutil.rmtree(".state")  # as on another machine
    assert "does not contain the paths" in get_cli_error("test --ckpt_path out")
    assert "not checked" in run_cli("test --ckpt_path out --data.test reviews.csv")
    assert "does not apply to an export" in get_cli_error("test --ckpt_path out --trainer.precision bf16-mixed")
    assert "needs a checkpoint file" in get_cli_error("threshold --ckpt_path out --positive good")
    assert "needs a checkpoint file" in get_cli_error("export --ckpt_path out")
    Path("out/model.onnx").write_bytes(b"truncated")
    assert "Could not load the graphs" in get_cli_error("predict --ckpt_path out --input reviews.csv")


@pytest.mark.slow
def test_loss_above_the_tolerance_replaces_nothing(image_flags, monkeypatch):
    fit_once(f"--config mlp {image_flags} --trainer.max_epochs 3 --data.val_fraction 0.3")
    run_cli(QUANTIZE_COMMAND)
    sizes = [float(size) for size in re.findall(r"([\d.]+) MB", read_card_line("Size"))]
    assert sizes[0] > 3 * sizes[1] and sizes[1] == pytest.approx(Path("out/model.onnx").stat().st_size / 1e6, abs=0.01)
    files = read_files("out")

    def negate_weight(*arguments):
        levels, scales = quantize_weight(*arguments)
        return -levels, scales

    quantize_weight = quantization._quantize_weight
    monkeypatch.setattr(quantization, "_quantize_weight", negate_weight)
    assert "is above --tolerance 2" in get_cli_error(f"{QUANTIZE_COMMAND} --tolerance 2")
    assert read_files("out") == files


@pytest.mark.slow
def test_out_of_fold_rows_are_described_as_training_rows(tabular_flags, monkeypatch):
    fit_once(f"{tabular_flags} --model.members 2 --model.hidden [8] --model.groups 1 --data.target price")
    monkeypatch.setattr(quantize, "MIN_SAVED_FRACTION", 0)
    run_cli(QUANTIZE_COMMAND)
    assert "both scores are optimistic" in read_card_line("Data") and "percent of rms" in read_card_line("Loss")
    assert "only the checkpoint can score" in get_cli_error("validate --ckpt_path out")
    monkeypatch.setattr(quantize, "MIN_SAVED_FRACTION", 0.1)
    with pytest.raises(zoo.ZooError, match="gains nothing"):
        quantize._quantize_graphs(Path("out"), Path(), quantize_activations=False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--quantize int8 --format pt2", "does not support --format pt2"),
        ("--quantize int8 --tolerance -1", "--tolerance must be 0 or more"),
        ("--data.val other.csv", "applies only with --quantize int8"),
    ],
)
def test_invalid_options_are_refused_before_the_checkpoint_is_read(flags, expected):
    assert expected in get_cli_error(f"export --ckpt_path missing.ckpt {flags}")


def test_directory_that_is_not_an_export_is_refused():
    with pytest.raises(zoo.ZooError, match="not an export"):
        zoo.load(".")
