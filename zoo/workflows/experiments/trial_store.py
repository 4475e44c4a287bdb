"""The Optuna study of a search, which stays consistent after a killed process, a signal or a full disk."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from zoo.errors import ZooError
from zoo.utils import compat
from zoo.utils.log import log_warning

PRUNER_STARTUP_TRIALS = 2
MAX_RETRIES = 1  # per killed trial. A trial that is killed twice has probably run out of memory


class RepairingJournal(JournalFileBackend):
    """An Optuna journal file that removes the incomplete record of a failed write before it appends."""

    def __init__(self, path: Path, lock: Any) -> None:
        super().__init__(str(path), lock)
        self.path, self.lock = path, lock
        self.valid_size = 0  # in bytes
        self.append_logs([])

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.lock:
            with self.path.open("rb+") as file:
                file.seek(self.valid_size)
                with suppress(ValueError):
                    while (line := file.readline()).endswith(b"\n"):
                        json.loads(line)
                        self.valid_size += len(line)
                file.truncate(self.valid_size)
            if logs:
                super().append_logs(logs)


class TrialStore:
    """The trials of a search, and their run directories.

    The process that runs a trial holds its file lock, so a running trial whose lock is free was killed.
    """

    def __init__(self, directory: Path, storage: str | None) -> None:
        self.directory = directory
        self.is_database = bool(storage)
        self.lock = FileLock(directory / "search.lock")
        backend = storage or JournalStorage(RepairingJournal(directory / "trials.log", self.lock))
        pruner = optuna.pruners.MedianPruner(PRUNER_STARTUP_TRIALS)
        try:
            self.study = optuna.create_study(
                storage=backend, study_name=directory.name, load_if_exists=True, pruner=pruner
            )
        except Exception as error:  # from SQLAlchemy, or from the database driver
            if not storage:
                raise
            raise ZooError(f"`storage` could not be opened: {error}") from error

    def get_run_directory(self, trial_number: int) -> Path:
        return self.directory / f"trial_{trial_number}"

    def get_best_trial(self) -> FrozenTrial | None:
        """Return the completed trial with the lowest objective value, or None."""
        complete = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return min(complete, key=lambda trial: trial.value or 0, default=None)

    def get_counted_trials(self) -> list[FrozenTrial]:
        """Return the trials that count toward `trials`: all but those that are waiting or were retried."""
        started = [trial for trial in self.study.get_trials(deepcopy=False) if trial.state != TrialState.WAITING]
        return [trial for trial in started if trial.state != TrialState.FAIL or "failure" in trial.user_attrs]

    def get_schedule_index(self, trial: optuna.Trial | FrozenTrial) -> int:
        """Return a trial's index in the search's schedule. A retry has the index of the trial that it repeats."""
        earlier = self.study.get_trials(deepcopy=False)[: trial.number]
        if (original := trial.user_attrs.get("retry_of")) is not None:
            return self.get_schedule_index(earlier[original])
        return sum("retry_of" not in other.user_attrs for other in earlier)

    @contextmanager
    def start_trial(self) -> Iterator[optuna.Trial]:
        """Yield the next trial. If the block raises before its outcome is recorded, the trial is queued again."""
        with self.lock:
            trial = self.study.ask()
            (trial_lock := self._get_trial_lock(trial.number)).acquire()
        directory = self.get_run_directory(trial.number)
        try:
            directory.mkdir(exist_ok=True)
            yield trial
        except BaseException:
            stored = self.study.get_trials(deepcopy=False)[trial.number]
            if stored.state == TrialState.RUNNING:
                # Removal succeeds on a full disk. `recover_trials` counts a kill only if the directory exists.
                shutil.rmtree(directory, ignore_errors=True)
                with suppress(OSError):
                    self._retry_trial(stored, stored.user_attrs.get("kill_count", 0))
            raise
        finally:
            trial_lock.release()

    def record_failure(self, trial: optuna.Trial, reason: str, state: TrialState = TrialState.FAIL) -> None:
        """End `trial` in `state` with no retry, and store the `reason` for the search report."""
        trial.set_user_attr("failure", reason)
        self.study.tell(trial, state=state)

    def recover_trials(self) -> None:
        """Retry the trials whose process ended without recording an outcome."""
        with self.lock:
            for number in [
                trial.number for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
            ]:
                was_started = self.get_run_directory(number).is_dir()
                if was_started or not self.is_database:  # otherwise it may be running on another machine
                    with suppress(Timeout), self._get_trial_lock(number):
                        self._recover_trial(self.study.get_trials(deepcopy=False)[number], was_started)

    def _recover_trial(self, trial: FrozenTrial, was_killed: bool) -> None:
        if trial.state != TrialState.RUNNING:  # it ended before this process acquired its lock
            return
        if (kill_count := trial.user_attrs.get("kill_count", 0) + was_killed) <= MAX_RETRIES:
            self._retry_trial(trial, kill_count)
        else:
            self.record_failure(compat.reopen_trial(self.study, trial), "killed")
            log_warning("Failed", f"trial {trial.number} was killed {kill_count} times, so it is skipped")

    def _retry_trial(self, trial: FrozenTrial, kill_count: int) -> None:
        """Mark `trial` as failed, and queue a trial with the same parameters unless one is queued already."""
        if all(other.user_attrs.get("retry_of") != trial.number for other in self.study.get_trials(deepcopy=False)):
            attributes = {key: value for key, value in trial.user_attrs.items() if key in ("names", "is_recipe")}
            attributes |= {"retry_of": trial.number, "kill_count": kill_count}
            enqueued = trial.system_attrs.get("fixed_params", {})  # set if `trial` is itself a retry
            self.study.enqueue_trial(enqueued | trial.params, attributes)
        self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def remove_obsolete_runs(self) -> None:
        """Remove the run directory of every finished trial but the best."""
        finished = [trial for trial in self.study.get_trials(deepcopy=False) if trial.state.is_finished()]
        best = self.get_best_trial()
        for trial in finished:
            if not best or trial.number != best.number:
                shutil.rmtree(self.get_run_directory(trial.number), ignore_errors=True)

    def _get_trial_lock(self, trial_number: int) -> FileLock:
        return FileLock(self.directory / f"trial_{trial_number}.lock", timeout=0)
