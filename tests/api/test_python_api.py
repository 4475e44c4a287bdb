"""The public functions, called from Python."""

import json
import logging
import os
import random
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import yaml
from helpers import (
    approx_row,
    find_latest_file,
    fit_once,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_house_rows,
    run_cli,
    write_images,
)
from PIL import Image

import zoo
from zoo.config import recipes

HOUSES = pd.DataFrame(make_house_rows()).replace("", None)
SMALL_SETTINGS = {"trainer.max_epochs": 2, "model.hidden": [16]}


def fit_houses(train=HOUSES, target="price", settings=None, **options):
    return zoo.fit("tabular", train=train, target=target, settings=SMALL_SETTINGS | (settings or {}), **options)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: pl.read_csv("houses.csv", schema_overrides={"zip": pl.String}),
        lambda frame: Path("houses.csv"),
    ],
    ids=["pandas", "polars", "path"],
)
def test_fit_matches_the_cli(tabular_flags, convert):
    fit_once(f"{tabular_flags} --data.target price --model.hidden [16] --optimizer.lr 0.01")
    expected, rows = get_scores(), get_predictions("houses.csv")
    run = fit_houses(convert(HOUSES), settings={"optimizer.lr": 0.01})
    assert run.ckpt_path == find_latest_file().absolute()
    assert run.test()["rmse"] == expected["rmse"] and run.validate()["rmse"] == pytest.approx(run.scores["rmse"])
    assert run.predict(convert(HOUSES)) == list(map(approx_row, rows))


@pytest.mark.slow
def test_every_command_is_a_function():
    first, second = fit_houses(), fit_houses(settings={"seed_everything": 1})
    ranked = zoo.compare(first, second)
    assert [row["rmse"] for row in ranked] == pytest.approx(sorted(run.test()["rmse"] for run in (first, second)))
    assert first.test(HOUSES[:30])["samples"] == zoo.test(first.ckpt_path, test=HOUSES[:30])["samples"] == 30
    assert zoo.predict(first, HOUSES, output="out.parquet") == Path("out.parquet")
    assert (first.export("pt2") / "model.pt2").is_file()
    options = {"train": HOUSES, "target": "price", "settings": SMALL_SETTINGS}
    folds = zoo.crossval("tabular", folds=3, **options)
    assert folds["samples"] == len(pd.read_csv(folds.folder / "predictions.csv")) == 120
    assert 1e-6 < zoo.lr_find("tabular", steps=20, **options) < 10
    resumed = zoo.fit(
        ckpt_path=first.folder / "checkpoints/last.ckpt", train=HOUSES, settings={"trainer.max_epochs": 3}
    )
    assert resumed.folder == first.folder and load_latest_checkpoint()["epoch"] == 2


@pytest.mark.parametrize("form", ["pair", "keywords", "frame", "floats"])
def test_images_in_memory(form):
    paths = sorted(write_images("photos", noise=10).rglob("*.png"))
    images, labels = (np.stack([np.asarray(Image.open(path)) for path in paths]), [path.parent.name for path in paths])
    images = images / 255 if form == "floats" else images
    data = {
        "keywords": {"train": images, "target": labels},
        "frame": {"train": pd.DataFrame({"x": list(images), "y": labels}), "image": "x", "target": "y"},
    }.get(form, {"train": (images, labels)})
    run = zoo.fit("mlp", settings=SMALL_SETTINGS | {"trainer.max_epochs": 10}, **data)
    assert [row["prediction"] for row in run.predict(images)] == labels and run.test()["accuracy"] == 1


def get_process_state():
    return {
        "environment": dict(os.environ),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warnings": list(warnings.filters),
        "logging": [
            (logging.getLogger(name).level, list(logging.getLogger(name).handlers))
            for name in ("", "zoo", "lightning.pytorch")
        ],
        "torch": (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
            torch.is_grad_enabled(),
        ),
        "paths": (list(sys.path), os.getcwd()),
    }


def test_quiet_commands_print_nothing_and_restore_the_process_state(capfd):
    import zoo.training  # whose libraries set some of these on import

    with torch.no_grad():
        before = get_process_state()
        run = fit_houses(quiet=True, settings={"trainer.deterministic": True})
        run.test(), run.predict(HOUSES), zoo.load(run).predict(HOUSES)
        assert get_process_state() == before
    assert capfd.readouterr() == ("", "")
    fit_houses()
    assert "Best      epoch" in capfd.readouterr().out


def test_commands_work_in_threads():
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: fit_houses(quiet=True), range(2)))
    assert runs[0].folder != runs[1].folder and runs[0].scores == runs[1].scores == fit_houses().scores


def test_threads_keep_their_own_options():
    model = zoo.load(fit_houses(target="band"))

    def predict_classes(threshold):
        return {row["prediction"] for row in model.predict(HOUSES[:8], threshold=threshold)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(predict_classes, [0, 1] * 60)) == [{"low"}, {"high"}] * 60


def test_ctrl_c_saves_and_is_a_keyboard_interrupt():
    class Interrupt(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                signal.raise_signal(signal.SIGINT)

    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit_houses(settings={"trainer.callbacks": [Interrupt()]})
    assert load_latest_checkpoint()["global_step"] == 3 and signal.getsignal(signal.SIGINT) is before


def test_a_notebook_shows_scores_and_report():
    run = fit_houses(HOUSES.assign(band=HOUSES.band.replace("low", "<b>low")), "band")
    page = run._repr_html_()
    assert "<th>accuracy</th>" in page and "validation samples" in page and "<b>low" not in page
    assert "12 test samples" in run.test()._repr_html_() and "12 test samples" in run._repr_html_()


def test_errors_name_settings_rather_than_flags():
    with pytest.raises(zoo.ZooError, match=r"`data.max_epochs` is not .* Did you mean `trainer.max_epochs`"):
        fit_houses(max_epochs=3)


@pytest.mark.slow
def test_predicting_never_imports_lightning(tabular_flags):
    run_cli(f"fit {tabular_flags} --data.target price")
    code = f"""
import sys, zoo, zoo.cli
assert len(zoo.load({str(find_latest_file())!r}).predict("houses.csv")) == 120
zoo.cli.run_command("predict --ckpt_path best.ckpt --input houses.csv --data.encoding utf-8 --carry id".split())
zoo.cli.run_command("export --ckpt_path best.ckpt --format pt2".split())
assert not [name for name in sys.modules if "lightning" in name]
"""
    assert "120 predictions" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_data_module_is_prepared_again_for_each_model():
    for path in write_images("photos").rglob("*.png"):
        Image.open(path).resize((80, 80)).save(path)
    data = zoo.data.ImageFolderDataModule(train="photos")
    for model, size in ((zoo.models.MLP(hidden=[4]), 32), (zoo.models.TinyCNN(widths=[2]), 64)):
        lightning.Trainer(max_steps=1, logger=False, enable_checkpointing=False).fit(model, data)
        assert model.data_spec.inputs.height == size


def test_trainer_selects_the_epochs_and_writes_a_run_directory(tabular_flags):
    model, data = (
        zoo.models.MLP(hidden=[4], epochs_per_10k=0.5),
        zoo.data.TabularDataModule(train="houses.csv", target="price"),
    )
    trainer = zoo.training.Trainer()
    trainer.fit(model, data)
    assert trainer.current_epoch == 2 and Path("runs/mlp/version_0/metrics.csv").is_file()
    assert trainer.test(ckpt_path="best", datamodule=data)[0]["test_rmse"] == pytest.approx(
        get_scores()["rmse"], rel=0.02
    )
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 3")
    assert load_latest_checkpoint()["epoch"] == 2


@pytest.mark.parametrize("name", ["mlp", "tiny_cnn", "vit", "resnet", "bilstm", "seq2seq", "text_finetune"])
def test_model_defaults_match_the_recipe(name):
    recipe = yaml.safe_load(recipes.find_config_file(name).read_bytes())
    model = getattr(zoo.models, recipe["model"]["class_path"])()
    data = getattr(zoo.data, recipe["data"]["class_path"])()
    optimizer = model.preferred_optimizer([torch.zeros(1, requires_grad=True)])
    defaults = {
        "model": {**model.hparams, "epochs_per_10k": model.preferred_epochs},
        "data": {**data.hparams, "augment": model.preferred_augment},
        "optimizer": optimizer.defaults,
    }
    for section, values in defaults.items():
        options = recipe[section].get("init_args", {})
        assert json.loads(json.dumps({key: values[key] for key in options})) == options
    assert type(optimizer).__name__ == recipe["optimizer"]["class_path"]


@pytest.mark.parametrize(
    ("options", "name"),
    [({"finetune": "top"}, "model.finetune"), ({"backbone": "test_vit", "depth": 5}, "model.depth")],
)
def test_vit_rejects_options_that_it_would_ignore(options, name):
    with pytest.raises(zoo.ZooError, match=name):
        zoo.models.ViT(**options)
