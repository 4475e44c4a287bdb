"""Timing of training steps on an asynchronous device."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import torch


class MeasurementComplete(Exception):
    """Ends a training loop without its final validation and checkpoint."""


@dataclass
class StepTimer:
    """Times steps for `seconds` after `warmup_steps`. It synchronizes only at the two ends of that interval."""

    seconds: float
    warmup_steps: int
    start_time: float = field(default_factory=time.perf_counter)
    step_count: int = 0
    sample_count: int = 0
    result: dict[str, float] = field(default_factory=dict)

    def record_step(self, sample_count: int) -> None:
        """Count a step that has been launched. After the last one, set `result` and raise MeasurementComplete."""
        self.step_count += 1
        if self.step_count <= self.warmup_steps:
            if self.step_count == self.warmup_steps:
                self.result["warmup_seconds"] = self._get_elapsed_seconds()
                self.start_time = time.perf_counter()
            return
        self.sample_count += sample_count
        if time.perf_counter() - self.start_time > self.seconds:
            seconds = self._get_elapsed_seconds()
            self.result["samples_per_second"] = self.sample_count / seconds
            self.result["step_milliseconds"] = 1000 * seconds / (self.step_count - self.warmup_steps)
            raise MeasurementComplete

    def measure_loop(self, run_loop) -> dict[str, float]:
        """Call `run_loop`, which calls `record_step`, and return the result."""
        self.start_time = time.perf_counter()
        with suppress(MeasurementComplete):
            run_loop()
        if "samples_per_second" not in self.result:
            raise RuntimeError(f"Training ended after {self.step_count} steps, before the measurement did.")
        return self.result

    def _get_elapsed_seconds(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - self.start_time
