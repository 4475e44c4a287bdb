"""Write a tiny checkpoint of each recipe to tests/stored/, with its predictions. Run it once for each new format."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch

import zoo.cli
from zoo.artifacts.migrations import FORMAT_VERSION

TESTS_DIRECTORY = Path(__file__).absolute().parent.parent / "tests"
sys.path.append(str(TESTS_DIRECTORY))

from encoder_decoders import write_encoder_decoder  # noqa: E402
from helpers import make_pair_rows, make_review_rows, write_csv, write_encoder  # noqa: E402

OUTPUT_DIRECTORY = TESTS_DIRECTORY / "stored" / f"format_{FORMAT_VERSION}"
IMAGES = np.random.default_rng(0).integers(0, 255, (2, 6, 6)).tolist()
TEXTS = ["a small bird", ""]
PENGUIN_ROW = {
    "island": "Dream",
    "bill_length_mm": 40.1,
    "bill_depth_mm": None,
    "flipper_length_mm": 190,
    "species": "Adelie",
    "sex": "male",
    "year": 2008,
}
IMAGE_BACKBONE_FLAGS = "--model.finetune head --model.input_size 32 --model.weights weights.pt"
TEXT_BACKBONE_FLAGS = "--model.backbone encoder --model.finetune head"
CASES = {  # each recipe's flags, and the inputs to predict on
    "mlp": ("--model.hidden [4]", IMAGES),
    "tiny_cnn": ("--model.widths [2,4]", IMAGES),
    "vit": ("--model.stem [2,4] --model.width 12 --model.depth 1", IMAGES),
    "resnet": (f"--model.backbone test_resnet.r160_in1k {IMAGE_BACKBONE_FLAGS}", IMAGES),
    "vit_finetune": (f"--model.backbone test_vit.r160_in1k {IMAGE_BACKBONE_FLAGS}", IMAGES),
    "tabular": ("--model.hidden [4] --model.members 2 --data.target body_mass_g", [PENGUIN_ROW]),
    "bilstm": ("--model.hidden 4 --model.embedding_size 8 --data.vocab_size 300", TEXTS),
    "text_finetune": (TEXT_BACKBONE_FLAGS, TEXTS),
    "multimodal": (
        f"{TEXT_BACKBONE_FLAGS} --data.train t.csv --data.target price",
        [{"area": 50, "text": "a good film"}],
    ),
    "seq2seq": (
        "--model.width 16 --model.encoder_layers 1 --model.decoder_layers 1 --optimizer.lr 0.03",
        ["zoo", "keeper"],
    ),
    "seq2seq_finetune": (
        "--model.backbone t5 --data.train t.csv --data.source digits --data.target words --data.max_length 8",
        ["314", "2718"],
    ),
    "forecast": (
        "--model.backbone null --model.hidden [4] --model.step_hidden 4 --model.members 1 --data.batch_size 8",
        [
            {"store": "A", "day": f"2026-01-{day:02}", "promotion": day % 2, "units": 50 + day if day < 15 else None}
            for day in range(1, 29)
        ],
    ),
}


def write_image_backbone(name: str) -> None:
    """Write random weights with few distinct values, which git compresses well."""
    weights = timm.create_model(name).state_dict()
    for key, value in weights.items():
        if value.ndim > 1:
            weights[key] = torch.randint(-1, 2, value.shape) / value[0].numel() ** 0.5
        elif key.endswith("weight"):
            value.fill_(1)
    torch.save(weights, "weights.pt")


def write_text_inputs() -> None:
    write_encoder("encoder")
    reviews = enumerate(make_review_rows(40))
    write_csv("t.csv", [{"area": index % 7, "text": row["text"], "price": index % 3 + 0.5} for index, row in reviews])


def make_paths_relative(value, directory: Path):
    """Return a checkpoint's contents without the temporary `directory` in any string."""
    if isinstance(value, dict):
        return {key: make_paths_relative(item, directory) for key, item in value.items()}
    return value.removeprefix(f"{directory}/") if isinstance(value, str) else value


def train_checkpoint(recipe: str, flags: str) -> dict:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        if TEXT_BACKBONE_FLAGS in flags:
            write_text_inputs()
        elif IMAGE_BACKBONE_FLAGS in flags:
            write_image_backbone(flags.split()[1])
        elif recipe == "seq2seq_finetune":
            write_encoder_decoder("t5", "flan-t5")
            write_csv("t.csv", make_pair_rows(40))
        zoo.cli.run_command(f"fit --config {recipe} {flags} --trainer.max_epochs 1".split())
        return make_paths_relative(torch.load(next(Path("runs").rglob("last.ckpt"))), Path.cwd())


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(parents=True)
    for recipe, (flags, inputs) in CASES.items():
        path = OUTPUT_DIRECTORY / f"{recipe}.ckpt"
        torch.save(train_checkpoint(recipe, flags), path)
        rows = zoo.load(path).predict([np.array(item, np.uint8) if isinstance(item, list) else item for item in inputs])
        path.with_suffix(".json").write_text(json.dumps({"inputs": inputs, "rows": rows}) + "\n")
