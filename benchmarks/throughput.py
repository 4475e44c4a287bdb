"""Compare the training throughput of zoo with that of plain Lightning, and profile zoo's training steps."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import ProcessResult, print_header, print_row, time_command
from suites import SCORE_SUITES, Case, Competitor

# Together, these flags give each recipe the network, batch size, optimizer and augmentation of plain Lightning.
COMMON_BASELINE_FLAGS = "--optimizer AdamW --trainer.max_epochs 99 --trainer.limit_val_batches 0"
BASELINE_FLAGS = {
    "mlp": "--model baseline_models.BaselineMLP --data.batch_size 128",
    "tiny_cnn": "--model baseline_models.BaselineTinyCNN --data.batch_size 128 --data.augment none",
    "vit": "--model baseline_models.BaselineViT --data.batch_size 128 --data.augment none",
    "resnet": "--model.backbone resnet18.a1_in1k --model.finetune whole --model.two_stages false "
    "--model.freeze_batchnorm false --data.batch_size 32 --data.augment crop_flip",
    "bilstm": "--model.hidden 256 --model.layers 2 --data.tokenizer basic_english "
    "--data.batch_size 64 --model.bag_of_words false --model.pooling mean",
    "seq2seq": "--model.decoder_layers 3 --model.heads 8 --model.dropout 0.1 --data.batch_size 128",
}
AVX2_VARIABLES = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def find_lightning_case(recipe: str) -> tuple[Case, Competitor]:
    """Return the first case of `recipe` that has a plain Lightning competitor, and that competitor."""
    return next(
        (case, competitor)
        for case in SCORE_SUITES[recipe]
        for competitor in case.competitors
        if competitor.required_package == "lightning"
    )


def measure_training(command: list[str], **variables: str) -> ProcessResult:
    """Run a training `command` with the environment `variables`, until its callback has measured it and exits."""
    with TemporaryDirectory() as directory:
        return time_command(command, directory, MEASURE_THROUGHPUT="1", **variables)


def measure_lightning_and_zoo(recipe: str, data_root: Path, flags: str, **variables: str) -> list[ProcessResult]:
    """Return the results of ThroughputMeter for plain Lightning, and for `recipe` with `flags`."""
    case, competitor = find_lightning_case(recipe)
    commands = (
        competitor.build_command(data_root / case.directory, 0, sys.executable),
        case.build_command(data_root / case.directory, f"{flags} --trainer.callbacks callbacks.ThroughputMeter"),
    )
    return [measure_training(command, **variables) for command in commands]


def report_throughput(data_root: Path) -> None:
    """Print the samples per second of zoo and of its competitors on the same networks."""
    print_header("Network", "Competitor", "Competitor, samples per second", "zoo", "Ratio")
    for recipe, flags in BASELINE_FLAGS.items():
        lightning_result, zoo_result = measure_lightning_and_zoo(recipe, data_root, f"{flags} {COMMON_BASELINE_FLAGS}")
        throughputs = {"plain Lightning": lightning_result["throughput"]}
        if recipe == "mlp":
            case, _ = find_lightning_case(recipe)
            bare_loop = Competitor("bare PyTorch loop", "bare_loop.py")
            command = bare_loop.build_command(data_root / case.directory, 0, sys.executable)
            throughputs[bare_loop.name] = measure_training(command)["throughput"]
        zoo_throughput = zoo_result["throughput"]
        for name, throughput in throughputs.items():
            ratio = f"{zoo_throughput / throughput:.2f}×"
            print_row([f"`{recipe}`", name, f"{throughput:,.0f}", f"{zoo_throughput:,.0f}", ratio])


def report_avx2(data_root: Path) -> None:
    """Print the extrapolated training times of plain Lightning and zoo, with the CPU restricted to AVX2."""
    print_header("Recipe, restricted to AVX2", "Plain Lightning, extrapolated seconds", "zoo", "Ratio")
    for recipe in (*BASELINE_FLAGS, "vit_finetune"):
        results = measure_lightning_and_zoo(recipe, data_root, "", **AVX2_VARIABLES)
        lightning_seconds, zoo_seconds = (result.seconds + result["remaining_seconds"] for result in results)
        ratio = f"{lightning_seconds / zoo_seconds:.2f}×"
        print_row([f"`{recipe}`", f"{lightning_seconds:.0f}", f"{zoo_seconds:.0f}", ratio])


def report_profile(data_root: Path) -> None:
    """Print the time breakdown of a training step, for each recipe and for its competitor's network."""
    print_header("Network", "Step time, ms", "Matrix kernels", "Other kernels", "Python")
    for recipe, baseline_flags in BASELINE_FLAGS.items():
        case, _ = find_lightning_case(recipe)
        for label, flags in (("recipe", ""), ("competitor's network", f"{baseline_flags} {COMMON_BASELINE_FLAGS}")):
            command = case.build_command(
                data_root / case.directory, f"{flags} --trainer.callbacks callbacks.StepProfiler"
            )
            result = measure_training(command)
            kernel_fractions = result["matrix_kernel_fraction"], result["other_kernel_fraction"]
            fractions = *kernel_fractions, 1 - sum(kernel_fractions)
            step_time = f"{1000 * result['step_seconds']:,.1f}"
            print_row([f"`{recipe}`, {label}", step_time, *(f"{fraction:.0%}" for fraction in fractions)])
