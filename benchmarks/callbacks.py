"""Callbacks that print training measurements as `name=value`, which `harness.ProcessResult` parses."""

import re
import sys
import threading
import time
from pathlib import Path

import torch
from lightning import Callback

WARMUP_SECONDS = 2
MIN_MEASURED_SECONDS = 5
MIN_MEASURED_STEPS = 8
PROFILED_STEPS = 4
MATRIX_KERNEL_PATTERN = re.compile(r"aten::.*(mm$|convolution|conv2d|rnn_layer)")


class ThroughputMeter(Callback):
    """Prints the samples per second after a warm-up and the estimated remaining time, and then exits the process."""

    def on_train_start(self, trainer, model) -> None:
        self.start_time = time.perf_counter()
        self.warmup_end_time = None
        self.sample_count = self.step_count = 0

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx) -> None:
        now = time.perf_counter()
        if self.warmup_end_time is None:
            if now - self.start_time > WARMUP_SECONDS:
                self.warmup_end_time = now
            return
        self.sample_count += len(batch.indices if hasattr(batch, "indices") else batch[0])  # zoo's Batch, or a list
        self.step_count += 1
        seconds = now - self.warmup_end_time
        if seconds > MIN_MEASURED_SECONDS and self.step_count >= MIN_MEASURED_STEPS:
            remaining_seconds = (trainer.estimated_stepping_batches - trainer.global_step) * seconds / self.step_count
            print(f"\nthroughput={self.sample_count / seconds} remaining_seconds={remaining_seconds}")
            sys.exit()

    def on_train_end(self, trainer, model) -> None:
        print("\nremaining_seconds=0")


class StepProfiler(Callback):
    """Prints the step time and the fractions of it in matrix kernels and other kernels, and then exits the process."""

    def on_train_start(self, trainer, model) -> None:
        self.start_time = time.perf_counter()
        self.profiler = None
        self.step_count = 0

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx) -> None:
        seconds = time.perf_counter() - self.start_time
        if self.profiler:
            self.step_count += 1
        elif seconds > WARMUP_SECONDS and trainer.global_step >= 2 * PROFILED_STEPS:
            self.profiler = torch.profiler.profile()
            self.profiler.start()
            self.start_time = time.perf_counter()
        if self.step_count == PROFILED_STEPS:
            self.profiler.stop()
            fractions = {
                event.key: event.self_cpu_time_total / 1e6 / seconds
                for event in self.profiler.key_averages()
                if event.key.startswith("aten::")
            }
            matrix_fraction = sum(fraction for name, fraction in fractions.items() if MATRIX_KERNEL_PATTERN.match(name))
            print(f"\nstep_seconds={seconds / self.step_count} matrix_kernel_fraction={matrix_fraction}")
            print(f"other_kernel_fraction={sum(fractions.values()) - matrix_fraction}")
            sys.exit()


class EpochTimer(Callback):
    """Times an epoch, excluding validation, and the saving of one checkpoint."""

    def on_train_epoch_start(self, trainer, model) -> None:
        print(f"first_step_time={time.time()}")
        self.start_time = time.perf_counter()
        self.sample_count = 0

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx) -> None:
        self.sample_count += len(batch.indices)
        if trainer.is_last_batch:
            end_time = time.perf_counter()
            trainer.save_checkpoint("timed.ckpt", weights_only=False)
            seconds = end_time - self.start_time
            print(f"throughput={self.sample_count / seconds} epoch_seconds={seconds}")
            print(f"save_seconds={time.perf_counter() - end_time}")


class AnonymousMemoryMonitor(Callback):
    """Prints the peak resident memory excluding memory-mapped files, polled every 10 ms from its construction."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        threading.Thread(target=self._poll_memory, daemon=True).start()

    def _poll_memory(self) -> None:
        while True:
            kilobytes = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]
            self.peak_bytes = max(self.peak_bytes, 1024 * int(kilobytes))
            time.sleep(0.01)

    def teardown(self, trainer, model, stage) -> None:
        print(f"peak_anonymous_bytes={self.peak_bytes}")
