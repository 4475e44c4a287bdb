"""`zoo tune`: search for a recipe's best settings with Optuna."""

import gc
import math
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from zoo.artifacts.checkpoints import read_checkpoint, write_checkpoint
from zoo.artifacts.run_directories import create_run_directory, flatten_config, initialize_run, track_run
from zoo.config.diff import format_config_diff
from zoo.config.resolver import ResolvedConfig
from zoo.config.search_space import SearchSpace
from zoo.data.pipeline import PreparedData
from zoo.errors import ZooError
from zoo.evaluation.reports.search_report import render_search_page
from zoo.models.loss_log import DivergenceError
from zoo.utils.files import atomic_write_text
from zoo.utils.formatting import format_number, format_path
from zoo.utils.hardware import get_default_device
from zoo.utils.log import discard_message, log_info, log_warning, redirect_logs
from zoo.utils.options import DATA_PATH, get_options
from zoo.utils.out_of_memory import OUT_OF_MEMORY_MESSAGE, is_out_of_memory
from zoo.workflows.drift_reference import store_drift_reference
from zoo.workflows.experiments.directories import open_result_directory
from zoo.workflows.experiments.keys import Experiment
from zoo.workflows.experiments.trial_store import TrialStore
from zoo.workflows.experiments.trials import TrialRunner
from zoo.workflows.fit import run_fit
from zoo.workflows.single_device import build_single_device_trainer

DEFAULT_TRIAL_COUNT = 20
SAMPLER_STARTUP_TRIALS = 6
OUT_OF_MEMORY = "out of memory"


def run_tune(
    config: ResolvedConfig, minutes: float | None, trials: int | None, storage: str | None
) -> tuple[Path, dict[str, float], dict[str, Any], PreparedData]:
    """Run trials, and return the best one's run directory, validation scores and config, and the prepared data."""
    if minutes is not None and not minutes > 0:
        raise ZooError(f"`minutes` must be above 0, not {minutes}.")
    if trials is not None and trials < 1:
        raise ZooError(f"`trials` must be 1 or more, not {trials}.")
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    search = HyperparameterSearch(config, storage)
    longest_duration = 0.0  # of this process's trials
    while search.needs_trial(trials or (math.inf if minutes else DEFAULT_TRIAL_COUNT)):
        start_time = time.monotonic()
        if search.has_run_trial and start_time + longest_duration / 2 > deadline:
            break  # another trial could end far past the deadline
        search.run_next_trial()
        longest_duration = max(longest_duration, time.monotonic() - start_time)
    return search.save_best_run()


class HyperparameterSearch:
    """An Optuna study, keyed on every input that affects its trials, so that only the same inputs continue it."""

    def __init__(self, config: ResolvedConfig, storage: str | None) -> None:
        self.config = config
        self.space = SearchSpace.from_dict(config.overrides.search_space)
        self.has_run_trial = False  # in this process
        trainer = build_single_device_trainer(config, "tune")
        if trainer.requested_options.get("enable_checkpointing") is False:
            raise ZooError("zoo tune needs checkpoints to keep the best trial. Remove `trainer.enable_checkpointing`")
        self.runner = TrialRunner()
        model, data = self.runner.build_modules(config)
        self.data = data
        self.recipe_values = flatten_config(config.to_dict(model, data))
        datasets = {name: raw for name, raw in data.raw_datasets.items() if name == "train" or data.has_split(name)}
        experiment = Experiment(config, model, data, datasets, [data.split], self.space)
        directory = open_result_directory(experiment, config.get_recipe_directory(trainer, model))
        self.store = TrialStore(directory, storage)
        log_info("Search", f"{', '.join(self.space.distributions)}, in {format_path(directory)}")

    def needs_trial(self, trial_count: float) -> bool:
        """Clean up after ended trials, and return whether the search needs another.

        A search with no completed trial gets one more per command, even if it has reached `trial_count`.
        """
        self.store.recover_trials()
        self.store.remove_obsolete_runs()
        has_trials_left = len(self.store.get_counted_trials()) < trial_count
        return has_trials_left or not (self.has_run_trial or self.store.get_best_trial())

    def run_next_trial(self) -> None:
        """Run one trial and log its outcome. The first trial uses the recipe's own settings."""
        self.has_run_trial = True
        with self.store.start_trial() as trial:
            index = self.store.get_schedule_index(trial)
            is_recipe = index == 0 or trial.user_attrs.get("is_recipe", False)
            settings = {} if is_recipe else self._suggest_settings(trial, index)
            outcome = self._train_trial(trial, settings)
        if outcome == OUT_OF_MEMORY:
            gc.collect()  # the model and its trainer form a reference cycle
        log_info(f"Trial {trial.number}", f"{outcome}: {_format_settings(settings)}")

    def _suggest_settings(self, trial: optuna.Trial, index: int) -> dict[str, Any]:
        """Return the best settings so far with some resampled, because resampling all rarely beats a recipe."""
        best = self.store.get_best_trial()
        varied = self.space.select_varied_options(index)
        fixed = {name: value for name, value in best.params.items() if name not in varied} if best else {}
        if index <= len(self.space.distributions):
            alternatives = self.space.get_first_alternatives(self.recipe_values)
            fixed |= {name: value for name, value in alternatives.items() if name in varied}
        with warnings.catch_warnings(action="ignore"):  # PartialFixedSampler is experimental
            # With one seed for all trials, parallel processes would sample the same values.
            sampler = optuna.samplers.TPESampler(n_startup_trials=SAMPLER_STARTUP_TRIALS, seed=index)
            self.store.study.sampler = optuna.samplers.PartialFixedSampler(fixed, sampler)
        names = trial.user_attrs.get("names") or sorted({*fixed, *varied})  # a retry keeps the original names
        trial.set_user_attr("from", best and best.number)
        trial.set_user_attr("names", names)
        return self.space.suggest_params(trial, names)

    def _train_trial(self, trial: optuna.Trial, settings: dict[str, Any]) -> str:
        """Train, record the outcome, and return it as text. An error that `settings` did not cause is not recorded."""
        try:
            directory = self.store.get_run_directory(trial.number)
            objective_value = self.runner.run_trial(trial, self.config.with_overrides(settings), directory)
        except (optuna.TrialPruned, DivergenceError) as error:
            outcome = "diverged" if isinstance(error, DivergenceError) else "pruned"
            self.store.record_failure(trial, outcome, TrialState.PRUNED)
            return outcome
        except Exception as error:
            if is_out_of_memory(error):
                self.store.record_failure(trial, OUT_OF_MEMORY)
                return OUT_OF_MEMORY
            if settings and not isinstance(error.__cause__ or error, OSError):
                self.store.record_failure(trial, "failed")
            raise
        self.store.study.tell(trial, objective_value)
        return _format_score(trial)

    def save_best_run(self) -> tuple[Path, dict[str, float], dict[str, Any], PreparedData]:
        """Make the best trial an ordinary run with a search.html, and return the result of `run_tune`."""
        trials = [trial for trial in self.store.get_counted_trials() if trial.state.is_finished()]
        if not (best := self.store.get_best_trial()):
            if any(trial.user_attrs.get("failure") == OUT_OF_MEMORY for trial in trials):
                raise ZooError(f"No trial has finished. {OUT_OF_MEMORY_MESSAGE}")
            raise ZooError("No trial has finished. Try a lower `optimizer.lr`, or more `trials`.")
        settings = self.space.decode_params(best.params)
        config = self.config.with_overrides(settings)
        scores = best.user_attrs["scores"]
        if (trial_directory := self.store.get_run_directory(best.number)).is_dir():
            directory = self._copy_run(trial_directory)
            with redirect_logs(discard_message):
                model, data = self.runner.build_modules(config)
            store_drift_reference(directory, model, data, get_default_device())
        else:
            reason = "was only backtested" if self.data.split.backtest else "was trained in another directory"
            log_info("Winner", f"{reason}, so it is trained again here")
            with redirect_logs(discard_message):
                # Without the ladder, a GPU trains the size that the trials compared.
                checkpoints = run_fit(config.with_overrides({"ladder": None}))[0]
            directory, scores = checkpoints.run_directory or Path(), checkpoints.best
        page = render_search_page(trials, best, self.space.decode_params, self.recipe_values)
        atomic_write_text(directory / "search.html", page)
        log_info("Best", f"trial {best.number}, {_format_score(best)}: {_format_settings(settings)}")
        log_warning("Note", f"as the best of {len(trials)}, that score is optimistic. `zoo test` gives an unbiased one")
        log_info("Saved", f"checkpoints/best.ckpt, config.yaml and search.html in {format_path(directory)}")
        assert self.data.prepared_data
        return directory, scores, config.to_dict(), self.data.prepared_data

    def _copy_run(self, trial_directory: Path) -> Path:
        """Copy a trial to a new run directory with this command's data paths, because the data may have moved."""
        checkpoint = read_checkpoint(trial_directory / "checkpoints" / "best.ckpt")
        path_options = get_options(type(self.data), DATA_PATH)
        data_paths = {name: value for name, value in self.data.hparams.items() if name in path_options}
        checkpoint["datamodule_hyper_parameters"] |= data_paths
        checkpoint["zoo"]["config"]["data"]["init_args"] |= data_paths
        directory = create_run_directory(self.store.directory.parent)
        try:
            with track_run(directory):
                ignore = shutil.ignore_patterns("best.ckpt")
                shutil.copytree(
                    trial_directory, directory, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True
                )
                write_checkpoint(checkpoint, directory / "checkpoints" / "best.ckpt")
                initialize_run(directory, checkpoint["zoo"]["config"])
        except BaseException:  # otherwise `ckpt_path=best.ckpt` would resolve to the incomplete run
            shutil.rmtree(directory, ignore_errors=True)
            raise
        return directory


def _format_score(trial: optuna.Trial | FrozenTrial) -> str:
    metric = trial.user_attrs["metric"]
    return f"{metric} {format_number(trial.user_attrs['scores'][metric])}"


def _format_settings(settings: dict[str, Any]) -> str:
    return format_config_diff(settings) or "the recipe itself"
