"""Small synthetic datasets, and functions that run the CLI."""

import contextlib
import csv
import gzip
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from zoo import ZooError
from zoo.cli import run_command

REPO_ROOT = Path(__file__).parent.parent
STATE_DIRECTORIES = ("cache", ".state")  # in each test's working directory
TINY_TABLE_COMMAND = "fit --config tabular --model.hidden [16] --trainer.logger false"
RECIPE_NAMES = [
    "mlp",
    "tiny_cnn",
    "vit",
    "resnet",
    "vit_finetune",
    "tabular",
    "bilstm",
    "seq2seq",
    "seq2seq_finetune",
    "text_finetune",
    "multimodal",
]
COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def run_cli(command):
    """Run a command in this process, and return what it printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output):
        try:
            run_command(shlex.split(command))
        except SystemExit as exit_request:
            assert not exit_request.code
    return output.getvalue()


def get_cli_error(command):
    """Run a command that must raise ZooError, and return its message."""
    with pytest.raises(ZooError) as error:
        run_cli(command)
    return str(error.value)


def run_cli_subprocess(command, **options):
    arguments = [sys.executable, "-m", "zoo", *shlex.split(command)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)


def find_latest_file(name="best.ckpt"):
    return max(Path("runs").rglob(name), key=lambda path: path.stat().st_mtime_ns)


def load_latest_checkpoint(name="last.ckpt"):
    return torch.load(find_latest_file(name), weights_only=True)


def get_scores(flags="", checkpoint="best.ckpt", command="test"):
    run_cli(f"{command} --ckpt_path {checkpoint} --output scores {flags}")
    return json.loads(Path("scores/metrics.json").read_text())


def get_predictions(source, flags="", checkpoint="best.ckpt"):
    run_cli(f"predict --ckpt_path {checkpoint} --input {source} --output out.jsonl {flags}")
    with open("out.jsonl", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_metric_history(column):
    return [float(row[column]) for row in read_csv(find_latest_file("metrics.csv")) if row.get(column)]


def write_images(root, per_class=12, classes=COLORS, seed=0, noise=60):
    """Write noisy single-color images to one directory for each class."""
    rng = np.random.default_rng(seed)
    for name in classes:
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            color = np.add(COLORS.get(name, (128, 128, 128)), rng.normal(0, noise, 3))
            pixels = (color + rng.normal(0, 20, (16, 16, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{index:02}.png"))
    return Path(root)


def write_idx(root, count=60, gzipped=False, prefixes=("train", "t10k")):
    """Write idx files of images whose brightness determines their class."""
    Path(root).mkdir(parents=True, exist_ok=True)
    for seed, prefix in enumerate(prefixes):
        labels = np.arange(count) % 3
        images = np.random.default_rng(seed).integers(0, 60, (count, 12, 12)) + 90 * labels[:, None, None]
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            content = struct.pack(f">3xB{values.ndim}I", values.ndim, *values.shape)
            content = b"\0\0\x08" + content[3:] + values.astype(np.uint8).tobytes()
            path = Path(root, f"{prefix}-{name}-ubyte{'.gz' if gzipped else ''}")
            path.write_bytes(gzip.compress(content) if gzipped else content)
    return Path(root)


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def make_house_rows(count=120, seed=0):
    """Return rows with every column type, and the targets `price` and `band` that depend on them."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        area, town = round(rng.uniform(30, 200), 2), rng.choice(["Arles", "Bern", "Cork"])
        garden = rng.random() < 0.5
        price = 2000 * area + 90_000 * (town == "Bern") + 20_000 * garden + rng.normal(0, 9000)
        rows.append(
            {
                "id": index + 1,
                "area": area,
                "rooms": "" if index % 9 == 0 else rng.integers(1, 7),
                "town": "" if index % 13 == 0 else str(town),
                "zip": f"0{rng.integers(1230, 1234)}",
                "garden": "yes" if garden else "no",
                # Unsorted dates that span 50 years are not detected as `data.time`, so the split is shuffled.
                "sold": str(np.datetime64("1975-01-01") + np.timedelta64(20 * rng.integers(900), "D")),
                "country": "here",
                "notes": f"seen on visit number {index}",
                "price": round(price),
                "band": "high" if price > 270_000 else "low",
            }
        )
    return rows


def make_churn_rows(count=300, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        months, calls = round(rng.uniform(0, 60), 1), int(rng.integers(6))
        plan = str(rng.choice(["monthly", "weekly", "yearly"]))
        risk = calls / 2 - months / 12 - (plan == "yearly") + rng.logistic()
        rows.append({"months": months, "calls": calls, "plan": plan, "status": "Churned" if risk > 0 else "Stayed"})
    return rows


def make_review_rows(count=120, seed=0):
    """Return texts in which one word determines the label."""
    rng, rows = np.random.default_rng(seed), []
    filler = ["the", "a", "film", "book", "was", "is", "rather", "quite", "and", "then", "it", "very"]
    for index in range(count):
        label = ["good", "bad", "odd"][index % 3]
        words = [*rng.choice(filler, rng.integers(2, 12)), label * 2]
        rows.append({"text": " ".join(rng.permutation(words)), "label": label})
    return rows


def make_listing_rows(count=120, seed=0):
    """Return rows whose price depends equally on a number, a word in a text and an image's color."""
    rng, rows = np.random.default_rng(seed), []
    photos = sorted(write_images(f"shots{seed}", count // 3, seed=seed, noise=10).rglob("*.png"))
    for review, photo in zip(make_review_rows(count, seed), rng.permutation(photos), strict=True):
        area = round(rng.uniform(30, 200), 2)
        price = area + 100 * (review["label"] == "good") + 100 * (photo.parent.name == "red")
        rows.append(
            {"area": area, "town": rng.choice(["Arles", "Bern"]), "text": review["text"]}
            | {"photo": photo.as_posix(), "price": round(price, 1)}
        )
    return rows


def make_pair_rows(count=200, seed=0):
    """Return pairs of digits and their English names."""
    rng = np.random.default_rng(seed)
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    numbers = [rng.integers(0, 10, rng.integers(3, 7)) for _ in range(count)]
    return [
        {"digits": "".join(map(str, number)), "words": " ".join(names[digit] for digit in number)} for number in numbers
    ]


def make_sales_rows(day_count=120, future_count=0):
    """Return three stores' daily sales, with a weekly season and promotions. Future rows have no `units`."""
    rows = []
    for index, (store, region) in enumerate([("Arles", "south"), ("Bern", "north"), ("Cork", "north")]):
        rng = np.random.default_rng(index)
        for day in range(day_count + future_count):
            promotion = int(rng.random() < 0.25)
            units = 10**index * (20 + 8 * (day % 7 > 4) + 10 * promotion + rng.normal())
            rows.append(
                {"store": store, "day": str(np.datetime64("2024-01-01") + np.timedelta64(day, "D"))}
                | {"region": region, "promotion": promotion, "units": round(units, 1) if day < day_count else None}
            )
    return rows


def approx_row(row):
    """Return a matcher for a row with equal strings, and numbers within 1e-4."""
    return {
        key: value if isinstance(value, str) else pytest.approx(value, rel=1e-5, abs=1e-4) for key, value in row.items()
    }


def fit_table(rows, flags="", name="t.csv", target="y", epochs=1):
    """Train a tiny network on rows, or on a file's text, and return what `fit` printed."""
    if isinstance(rows, str):
        Path(name).write_text(rows, encoding="utf-8")
    elif rows is not None:
        write_csv(name, rows)
    return run_cli(
        f"{TINY_TABLE_COMMAND} --data.train {name} --data.target {target} --trainer.max_epochs {epochs} {flags}"
    )


def get_fit_table_error(rows, flags="", **options):
    with pytest.raises(ZooError) as error:
        fit_table(rows, flags, **options)
    return str(error.value)


def parse_suggested_flags(message):
    """Return the flags, with their values, that an error message suggests."""
    return re.findall(r"(?:--data\.\S+|'--data\.[^']+'|--overwrite) (?:'[^']+'|\S+)", message)


def setup_data_module(module_class, train, **options):
    """Return a data module that has read its data."""
    data = module_class(train=train, **options)
    data.setup("fit")
    return data


def filter_metrics(scores):
    """Return the numeric entries of metrics.json."""
    return {name: value for name, value in scores.items() if not isinstance(value, str)}


def write_encoder(directory, kind="bert", **options):
    """Write a tiny encoder with random weights, whose vocabulary has the words of `make_review_rows`."""
    from transformers import AutoConfig, AutoModel

    words = sorted({word for row in make_review_rows() for word in row["text"].split()})
    vocabulary = {word: id for id, word in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 40}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 32, **options}
    torch.manual_seed(0)
    AutoModel.from_config(
        AutoConfig.for_model(kind, vocab_size=len(vocabulary), pad_token_id=1, **sizes)
    ).save_pretrained(directory)
    tokenizer.save(str(Path(directory, "tokenizer.json")))
    return directory


def render_in_browser(page):
    """Return the page's DOM after Chromium has loaded it. Skip the test if Chromium is not installed."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    offline_flags = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = [*offline_flags.split(), *root_flags, f"--user-data-dir={Path('profile').absolute()}", "--dump-dom"]
    command = ["chromium", "--headless", *options, Path(page).absolute().as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def run_exported_script(directory, *arguments):
    """Run an export's predict.py in a subprocess, and return the rows that it prints."""
    command = [sys.executable, Path(directory, "predict.py"), *arguments]
    return list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))


def fit_once(flags):
    """Run `zoo fit` once per test session for these flags and input files, and return its output.

    Training runs on a private copy of the working directory, to which the checkpoint's data paths refer. Each caller
    gets its own copy of `runs/`, so it may resume, export or overwrite the run.
    """
    paths = sorted(path for path in Path().rglob("*") if path.is_file() and path.parts[0] not in STATE_DIRECTORIES)
    key = hashlib.sha256(repr([flags, [(str(path), path.read_bytes()) for path in paths]]).encode()).hexdigest()
    directory = Path(os.environ["TRAINED_RUNS_DIRECTORY"], key[:16])
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "fit.log").is_file():
            shutil.rmtree(directory, ignore_errors=True)
            shutil.copytree(".", directory, ignore=shutil.ignore_patterns(*STATE_DIRECTORIES))
            with contextlib.chdir(directory):
                Path("fit.log").write_text(run_cli(f"fit {flags}"), "utf-8")
    shutil.copytree(directory / "runs", "runs", dirs_exist_ok=True)
    return (directory / "fit.log").read_text("utf-8")
