"""Hyperparameter search, `zoo runs` and experiment tracking."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from helpers import (
    find_latest_file,
    get_cli_error,
    get_scores,
    load_latest_checkpoint,
    make_churn_rows,
    make_house_rows,
    read_csv,
    render_in_browser,
    run_cli,
    write_csv,
)

import zoo
from zoo.artifacts.run_directories import flatten_config
from zoo.config import recipes
from zoo.config.overrides import build_overrides
from zoo.config.resolver import resolve_config
from zoo.config.search_space import SearchSpace
from zoo.data import TabularDataModule
from zoo.networks.pretrained import timm_encoder

SMALL = "--data.target price --model.members 2"


@pytest.mark.slow
def test_best_trial_becomes_a_run_that_its_config_reproduces(tabular_flags, monkeypatch):
    read_splits = []
    read_split = TabularDataModule.read_split

    def record_read(data, split_name, fitted):
        read_splits.append(split_name)
        return read_split(data, split_name, fitted)

    monkeypatch.setattr(TabularDataModule, "read_split", record_read)
    command = f"tune {tabular_flags} {SMALL} --optimizer.lr 0.0001 --search.model.hidden '[[4], [8, 8]]'"
    output = run_cli(f"{command} --trials 7")
    assert read_splits == ["train"] and "optimistic" in output and "Trial 0" in output.partition("the recipe itself")[0]
    run = Path("runs/tabular/version_0")
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["optimizer"]["init_args"]["lr"] > 0.01
    assert "model.hidden [4]\n" in output.partition("Trial 1")[2].partition("Trial 2")[0]
    assert "importance" in (run / "search.html").read_text("utf-8")
    assert load_latest_checkpoint("best.ckpt")["zoo"]["drift_reference"]["predictions"]
    assert len(list(Path("runs/tabular").glob("tune_*/trial_*/checkpoints/*"))) == 1
    expected_rmse = get_scores()["rmse"]
    run_cli(f"fit --config {run}/config.yaml")
    assert get_scores()["rmse"] == expected_rmse
    continued = run_cli(f"{command} --trials 8")
    assert "Trial 7" in continued and "Trial 6" not in continued


@pytest.mark.slow
def test_killed_search_continues_in_two_parallel_processes(tabular_flags):
    command = [sys.executable, "-m", "zoo", "tune", *f"{tabular_flags} {SMALL} --trials 8".split()]
    killed = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while not list(Path().glob("runs/*/tune_*/trial_1/config.yaml")) and killed.poll() is None:
        time.sleep(0.01)
    killed.kill()
    killed.wait()
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    lines = [line for process in processes for line in process.communicate()[0].splitlines()]
    numbers = [int(line.split()[1]) for line in lines if line.startswith("Trial")]
    assert [process.returncode for process in processes] == [0, 0] and 0 not in numbers
    assert len(set(numbers)) == len(numbers) and 5 <= len(numbers) <= 8


@pytest.mark.slow
def test_best_trial_in_a_shared_database_is_retrained_if_it_ran_elsewhere():
    options = {"train": make_house_rows(), "target": "price", "trials": 2, "storage": "sqlite:///s.db"}
    settings = {"trainer.max_epochs": 1, "model.members": 2}
    first = zoo.tune("tabular", **options, settings=settings)
    second = zoo.tune("tabular", **options, settings=settings | {"trainer.default_root_dir": "other"})
    assert second.folder.is_relative_to(Path("other").absolute())
    assert first.test()["rmse"] == second.test()["rmse"]


def test_frozen_features_are_computed_once(image_flags, backbone_flags, monkeypatch):
    batch_sizes = []
    extract_features = timm_encoder.TimmEncoder.extract_features

    def record_batch(encoder, images):
        batch_sizes.append(len(images))
        return extract_features(encoder, images)

    monkeypatch.setattr(timm_encoder.TimmEncoder, "extract_features", record_batch)
    flags = f"--config vit_finetune {backbone_flags['vit_finetune']} {image_flags} --data.test_fraction 0"
    run_cli(f"tune {flags} --search.model.finetune '[head]' --trials 3")
    assert sum(batch_sizes) == 2 * 36  # for all trials, and for the drift reference of the best one


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--search.optimizer.lr 0.1", "--search.optimizer.lr"),
        ("--search.data.split_seed [1,2]", "--data.split_seed"),
        ("--search.model.depth [1,2]", "--model.depth"),
        ("--trainer.limit_val_batches 0", "--trainer.limit_val_batches"),
        ("--minutes 0", "--minutes"),
        ("--trials 0", "--trials"),
    ],
)
def test_errors_name_the_invalid_option(tabular_flags, flags, expected):
    assert expected in get_cli_error(f"tune {tabular_flags} {SMALL} {flags}")


@pytest.mark.parametrize("recipe", recipes.read_recipe_summaries())
def test_every_choice_and_bound_of_a_recipe_search_space_configures_its_modules(recipe):
    config = resolve_config(build_overrides(recipe, None, {}), None, is_training=True)
    candidates = {
        name: values if isinstance(values, list) else [values["low"], values["high"]]
        for name, values in SearchSpace.from_dict(config.overrides.search_space).to_list()
    }
    assert "optimizer.lr" in candidates
    for index in range(max(map(len, candidates.values()))):
        settings = {name: values[index % len(values)] for name, values in candidates.items()}
        trial_config = config.with_overrides(settings)
        model, data = trial_config.build_modules()  # which validate their options
        actual = flatten_config(trial_config.to_dict())
        for section, module in (("model", model), ("data", data)):
            actual |= {f"{section}.{name}": value for name, value in module.hparams.items()}
        assert {name: actual[name] for name in settings} == settings


def test_runs_and_compare_show_the_settings_that_differ(tabular_flags):
    for flags in ("", "--optimizer.lr 0.01 --model.dropout 0.1"):
        run_cli(f"fit {tabular_flags} {SMALL} {flags}")
    first, second = zoo.runs()
    assert first["settings"] == {"optimizer.lr": 0.05, "model.dropout": 0.25}
    assert second["scores"] == load_latest_checkpoint("best.ckpt")["callbacks"]["RunCheckpoints"]["best"]
    assert "model.dropout 0.1, optimizer.lr 0.01" in run_cli("runs")
    rows = zoo.compare(*(f"{run['run']}/checkpoints/best.ckpt" for run in (first, second)), part="val")
    assert sorted(row["rmse"] for row in rows) == pytest.approx(
        sorted(run["scores"]["rmse"] for run in (first, second))
    )
    assert {row["settings"]["optimizer.lr"] for row in rows} == {0.05, 0.01}
    assert "--root" in get_cli_error("runs --root elsewhere")


@pytest.mark.slow
def test_mlflow_receives_all_settings_and_the_run_keeps_its_learning_curves(tabular_flags, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    tracking_uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    run_cli(f"fit {tabular_flags} {SMALL} --trainer.logger MLFlowLogger --trainer.logger.tracking_uri {tracking_uri}")
    client = MlflowClient(tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    expected = {"optimizer.lr": "0.05", "data.target": "price", "trainer.max_epochs": "2", "model.members": "2"}
    assert run.data.params.items() >= expected.items() and "mlflow.db" not in str(run.data.params)
    losses = [float(row["val_loss"]) for row in read_csv(find_latest_file("metrics.csv")) if row["val_loss"]]
    assert [metric.value for metric in client.get_metric_history(run.info.run_id, "val_loss")] == losses
    get_scores()
    assert "learning curve" in Path("scores/report.html").read_text("utf-8").lower()


@pytest.mark.slow
def test_search_and_label_reports_escape_user_text():
    markup = "<img src=x onerror=document.write('ran')>"
    write_csv("t.csv", [row | {"plan": markup + row["plan"]} for row in make_churn_rows(90)])
    flags = "--config tabular --data.train t.csv --data.target status --trainer.max_epochs 1 --model.members 2"
    run_cli(f"tune {flags} --trials 6")
    run_cli(f"crossval {flags} --folds 2")
    search, issues = (render_in_browser(find_latest_file(name)) for name in ("search.html", "label_issues.html"))
    assert "6 trials</title>" in search and "data:image/svg+xml" in search
    assert issues.count('class="card"') == 90 and "&lt;img src=x" in issues and "<img src=" not in issues
