"""Compare zoo's int8 export of `text_finetune` on product_reviews with onnxruntime's plain dynamic quantization.

Usage: python quantization.py DATA_DIRECTORY [CHECKPOINT]
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import onnx
import pandas as pd
from harness import print_header, print_row
from onnxruntime.quantization import quantize_dynamic

import zoo

SINGLE_TEXT_COUNT = 100


def write_dynamic_export(source: Path, destination: Path) -> None:
    """Copy the export at `source`, with its graph replaced by the result of `quantize_dynamic`."""
    shutil.copytree(source, destination)
    graph = onnx.load(source / "model.onnx")
    graph.graph.ClearField("value_info")  # the quantizer transposes weights without updating their recorded shapes
    quantize_dynamic(graph, destination / "model.onnx")


def measure_export(directory: Path, test: pd.DataFrame) -> list[str]:
    """Return the cells of one export's row."""
    model, texts = zoo.load(directory), test["text"].tolist()
    start_time = perf_counter()
    batched = model.predict(texts, as_frame=True)
    batch_time = perf_counter()
    single = pd.DataFrame([model.predict(text)[0] for text in texts[:SINGLE_TEXT_COUNT]])
    single_seconds = (perf_counter() - batch_time) / SINGLE_TEXT_COUNT
    return [
        f"{(directory / 'model.onnx').stat().st_size / 1e6:.1f}",
        f"{(batched['prediction'] == test['label']).mean():.1%}",
        f"{len(texts) / (batch_time - start_time):.0f}",
        f"{1000 * single_seconds:.1f}",
        f"{(single['confidence'] - batched['confidence']).abs().max():.0e}",
    ]


def main(data_directory: Path, checkpoint: Path | None = None) -> None:
    """Print a row for each export of `checkpoint`, or else of a new run of the recipe."""
    train_path, test_path = (data_directory / "product_reviews" / f"{name}.csv" for name in ("train", "test"))
    with TemporaryDirectory() as root:
        if checkpoint is None:
            options = {"train": train_path, "test": test_path, "text": "text", "target": "label", "quiet": True}
            checkpoint = zoo.fit("text_finetune", settings={"trainer.default_root_dir": root}, **options).ckpt_path
        directories = {name: Path(root, name) for name in ("float32", "zoo int8", "quantize_dynamic")}
        zoo.export(checkpoint, "onnx", directories["float32"], quiet=True)
        zoo.export(checkpoint, "onnx", directories["zoo int8"], quantize="int8")
        write_dynamic_export(directories["float32"], directories["quantize_dynamic"])
        print_header("Export", "MB", "Test accuracy", "Texts per second", "One text, ms", "Largest batch effect")
        for name, directory in directories.items():
            print_row([name, *measure_export(directory, pd.read_csv(test_path))])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
