"""Time each recipe's training step on a GPU, beside plain Lightning, transformers' Trainer and a bare captured step.

It generates its data and weights, and needs no network. Each case has its own process. All of them prepare their
data in parallel, and then they are timed one at a time.
"""

import argparse
import contextlib
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, build_environment, print_header, print_row

sys.path += [str(BENCHMARK_DIRECTORY.parent), str(BENCHMARK_DIRECTORY.parent / "tests")]  # to run from a checkout

RECIPES = "mlp tiny_cnn vit tabular bilstm seq2seq resnet text_finetune vit_finetune multimodal".split()  # noqa: SIM905
VARIANT_NAMES = ("lightning", "transformers", "eager", "captured", "bare")
RUN_FLAGS = "--trainer.max_epochs 5000 --trainer.limit_val_batches 0 --trainer.devices 1 --seed_everything 0"
RUN_FLAGS += " --trainer.enable_checkpointing false"  # no variant validates or saves
REHEARSAL_SAMPLE_COUNT = 128
CASE_TIMEOUT_SECONDS = 150


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark gpu", description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"default: all of {', '.join(RECIPES)}")
    parser.add_argument("--variants", nargs="+", default=VARIANT_NAMES, choices=VARIANT_NAMES)
    parser.add_argument("--seconds", type=float, default=2, help="the timed interval of each variant")
    parser.add_argument(
        "--timeout", type=float, default=560, help="seconds after which the remaining cases are skipped"
    )
    parser.add_argument("--flags", default="", help='more flags for zoo, as in --flags="--data.batch_size 256"')
    parser.add_argument("--rehearse", action="store_true", help="test the script on a CPU, with simulated graphs")
    parser.add_argument("--cudnn-benchmark", action="store_true", help="let cuDNN time its convolution algorithms")
    parser.add_argument("--no-cudnn-attention", action="store_true", help="disable cuDNN's attention in all variants")
    parser.add_argument("--logs", type=Path, help="a directory for each case's output")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown_recipes := set(options.recipes) - set(RECIPES):
        parser.error(f"unknown recipe: {', '.join(unknown_recipes)}")
    return options


def run_worker(recipe: str, options: argparse.Namespace) -> None:
    """Prepare a case, wait for a line on stdin, and time its variants. Each event is a line of JSON on stdout."""
    import torch
    from gpu.cases import CASES
    from gpu.variants import VARIANTS, Workload

    events = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    case, device = CASES[recipe], torch.device("cpu" if options.rehearse else "cuda:0")
    flags = case.write_files(REHEARSAL_SAMPLE_COUNT if options.rehearse else case.sample_count, options.rehearse)
    flags = f"--config {recipe} {flags} {case.flags} {RUN_FLAGS} --trainer.accelerator {device.type}"
    if options.rehearse:
        from simulated_graphs import simulate_graphs

        simulate_graphs()
        flags += f" {case.rehearsal_flags} --data.batch_size 16"
    workload = Workload(f"{flags} {options.flags}", device, options.seconds)
    workload.build_run()  # fills the data cache
    print("{}", file=events)
    input()
    torch.backends.cudnn.benchmark = options.cudnn_benchmark
    torch.backends.cuda.enable_cudnn_sdp(not options.no_cudnn_attention)
    for variant, measure in VARIANTS.items():
        if variant not in options.variants or (variant == "transformers" and recipe != "text_finetune"):
            continue
        try:
            result = measure(workload)
        except Exception:
            result = {"error": traceback.format_exc(-8)[-2000:]}
            traceback.print_exc()
        print(json.dumps({"variant": variant} | result), file=events)
        gc.collect()


def start_worker(recipe: str, directory: Path, log_path: Path) -> subprocess.Popen:
    directory.mkdir()
    environment = build_environment(str(directory)) | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    environment.setdefault("OMP_NUM_THREADS", "4")
    command = [sys.executable, str(Path(__file__).absolute()), "--worker", recipe, *sys.argv[1:]]
    with log_path.open("w") as log_file:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log_file}
        return subprocess.Popen(command, cwd=directory, env=environment, text=True, start_new_session=True, **pipes)


def kill_worker(worker: subprocess.Popen) -> None:
    """Kill `worker` and its DataLoader processes, which hold its stdout open."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, 9)


@contextlib.contextmanager
def kill_on_timeout(worker: subprocess.Popen, deadline: float):
    timer = threading.Timer(min(CASE_TIMEOUT_SECONDS, deadline - time.monotonic()), kill_worker, [worker])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def collect_results(recipe: str, worker: subprocess.Popen, log_path: Path) -> dict[str, float | None]:
    """Start `worker`, print its results as they arrive, and return each variant's throughput, or None if it failed."""
    throughputs = {}
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write("\n")
        worker.stdin.close()
    for result in map(json.loads, worker.stdout):
        throughputs[result["variant"]] = throughput = result.get("samples_per_second")
        summary = f"FAILED\n{result.get('error')}"
        if throughput:
            summary = f"{throughput:10,.0f} samples/s {result['step_milliseconds']:7.2f} ms/step"
            summary += f"   warm-up {result['warmup_seconds']:.1f} s"
            summary += f", {result['graph_count']} shapes" if "graph_count" in result else ""
        print(f"{recipe:<14}{result['variant']:<13}{summary}", flush=True)
    if status := worker.wait():
        print(f"{recipe:<14}FAILED or timed out, with status {status}\n{log_path.read_text()[-1500:]}", flush=True)
        throughputs["process"] = None
    return throughputs


def print_summary(throughputs_by_recipe: dict[str, dict[str, float | None]]) -> None:
    """Print the samples per second, and the ratios to the competitor and to the ceiling."""
    print_header("Recipe", *VARIANT_NAMES, "eager / competitor", "captured / competitor", "captured / bare")
    for recipe, throughputs in throughputs_by_recipe.items():
        lightning, transformers, eager, captured, bare = values = list(map(throughputs.get, VARIANT_NAMES))
        competitor = transformers if recipe == "text_finetune" else lightning
        ratios = [(eager, competitor), (captured, competitor), (captured, bare)]
        cells = [f"{value:,.0f}" if value else "" for value in values]
        print_row([recipe, *cells, *(f"{top / bottom:.2f}" if top and bottom else "" for top, bottom in ratios)])


def run_cases(options: argparse.Namespace, directory: Path) -> bool:
    """Run the selected cases, and return whether all of them succeeded."""
    deadline, throughputs = time.monotonic() + options.timeout, {}
    log_directory = (options.logs or directory).absolute()
    log_directory.mkdir(parents=True, exist_ok=True)
    log_paths = {recipe: log_directory / f"{recipe}.log" for recipe in options.recipes or RECIPES}
    workers = {recipe: start_worker(recipe, directory / recipe, path) for recipe, path in log_paths.items()}
    try:
        for worker in workers.values():
            with kill_on_timeout(worker, deadline):
                worker.stdout.readline()
        for recipe, worker in workers.items():
            with kill_on_timeout(worker, deadline):
                throughputs[recipe] = collect_results(recipe, worker, log_paths[recipe])
    finally:
        for worker in workers.values():
            if worker.poll() is None:
                kill_worker(worker)
    print_summary(throughputs)
    return all(all(values.values()) for values in throughputs.values())


if __name__ == "__main__":
    options = parse_arguments()
    if options.worker:
        run_worker(options.worker, options)
    else:
        with tempfile.TemporaryDirectory() as directory:
            sys.exit(0 if run_cases(options, Path(directory)) else 1)
