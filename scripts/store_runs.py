"""Write small run directories, an ensemble and a thresholded model to tests/stored/runs_N/.

Run it once for each released format N, with that release's zoo. It uses only built-in samples, so
that the files name no local path, and stores what they predict and score in expected.json.
"""

import contextlib
import json
import shlex
import shutil
import tempfile
from pathlib import Path

import torch

import zoo
import zoo.cli

STORED_DIRECTORY = Path(__file__).absolute().parent.parent / "tests" / "stored"
FIT_TABLE_COMMAND = "fit --config tabular --model.hidden [4] --model.members 2 --trainer.max_epochs 2"
COMMANDS = [
    f"{FIT_TABLE_COMMAND} --data.target sex",
    f"{FIT_TABLE_COMMAND} --data.target sex --seed_everything 1 --data.exclude year",
    f"{FIT_TABLE_COMMAND} --data.target body_mass_g --data.group flipper_length_mm"
    " --data.val_fraction 0.3 --lr_scheduler ReduceLROnPlateau",
    "fit --config tiny_cnn --model.widths [2,4] --data ImageFolderDataModule --trainer.max_epochs 1"
    " --trainer.callbacks+=EMAWeightAveraging",
    "ensemble runs/tabular/version_0/checkpoints/best.ckpt"
    " runs/tabular/version_1/checkpoints/best.ckpt --output ensemble.ckpt",
    "threshold --ckpt_path runs/tabular/version_0/checkpoints/best.ckpt --positive female"
    " --false_negative_cost 3 --output thresholded.ckpt",
]
PENGUIN_ROW = {
    "species": "Adelie",
    "island": "Dream",
    "bill_length_mm": 40.1,
    "bill_depth_mm": None,
    "flipper_length_mm": 190,
    "body_mass_g": 3700,
    "sex": "male",
    "year": 2008,
}


def get_expected_results(path: Path) -> dict:
    """Return a checkpoint's test scores and, for a table, its prediction for PENGUIN_ROW."""
    scores = zoo.test(path, output="scores", quiet=True)
    expected = {"scores": {name: scores[name] for name in ("samples", "loss", "overlap")}}
    if "tiny_cnn" in path.parts:
        return expected
    options = {"interval": 0.9} if "rmse" in scores else {}
    rows = zoo.load(path).predict([PENGUIN_ROW], **options)
    return expected | {"inputs": [PENGUIN_ROW], "options": options, "rows": rows}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for command in COMMANDS:
            zoo.cli.run_command(shlex.split(command))
        paths = sorted([*Path().glob("*.ckpt"), *Path().rglob("best.ckpt")])
        expected = {path.as_posix(): get_expected_results(path) for path in paths}
        Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        version = torch.load("ensemble.ckpt")["zoo"]["format"]
        ignored = shutil.ignore_patterns("scores", "events.*", ".*")  # events name the host
        shutil.copytree(".", STORED_DIRECTORY / f"runs_{version}", ignore=ignored)
