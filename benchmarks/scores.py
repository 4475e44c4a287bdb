"""Compare the test scores and training times of zoo's recipes with those of their competitors."""

import json
import shutil
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, mean
from tempfile import TemporaryDirectory

from harness import BENCHMARK_DIRECTORY, ZOO_COMMAND, build_script_command, print_header, print_row, time_command
from suites import SCORE_SUITES, Case, Competitor

RESULT_CACHE_PATH = BENCHMARK_DIRECTORY.parent / "runs" / "benchmark-rivals.json"
MAX_SECONDS_TO_REPEAT = 120
Result = dict[str, float]  # "score", "seconds", "megabytes" and, for translation, "search" (decoding seconds)


def compute_test_score(directory: str, metric: str) -> float:
    """Run `zoo test` on the best checkpoint in `directory`, and return its `metric`."""
    time_command([*ZOO_COMMAND, "test", "--ckpt_path", "best.ckpt", "--output", "scores"], directory)
    return json.loads(Path(directory, "scores", "metrics.json").read_text())[metric]


def run_zoo(case: Case, data_directory: Path, output_directory: Path | None, seed: int) -> Result:
    """Train and test the recipe of `case`. Copy the run into `output_directory`, if there is one."""
    with TemporaryDirectory() as directory:
        fit_result = time_command(case.build_command(data_directory, f"--seed_everything={seed}"), directory)
        score = compute_test_score(directory, case.metric)
        result = {"score": score, "seconds": fit_result.seconds, "megabytes": fit_result.peak_megabytes}
        if case.metric == "bleu":
            source_language = case.data_flags.partition("--data.source ")[2].split()[0]
            command = build_script_command("python_api.py", data_directory / f"test2016.{source_language}")
            result["search"] = time_command(command, directory)["bulk_seconds"]
        if output_directory:
            shutil.copytree(f"{directory}/runs", output_directory / f"{case.dataset_name}-{seed}", dirs_exist_ok=True)
    return result


def run_competitor(competitor: Competitor, case: Case, data_directory: Path, python: str, seed: int) -> Result:
    with TemporaryDirectory() as directory:
        process = time_command(competitor.build_command(data_directory, seed, python), directory)
    seconds = process.seconds - process["test_seconds"]  # zoo's time also excludes testing
    result = {"score": process["score"], "seconds": seconds, "megabytes": process.peak_megabytes}
    if case.metric == "bleu":
        result["search"] = process["test_seconds"]
    return result


def average_over_seeds(run_seed: Callable[[int], Result], seed_count: int) -> Result:
    """Return the mean result of `seed_count` seeds, or that of seed 0 if it takes MAX_SECONDS_TO_REPEAT or longer."""
    results = [run_seed(0)]
    if results[0]["seconds"] < MAX_SECONDS_TO_REPEAT:
        results += map(run_seed, range(1, seed_count))
    return {name: mean(result[name] for result in results) for name in results[0]}


@cache
def is_installed(package: str, python: str) -> bool:
    code = f"from importlib.util import find_spec; exit(not find_spec({package!r}))"
    return subprocess.run([python, "-c", code]).returncode == 0


class CompetitorRunner:
    """Runs each competitor once per dataset, and caches the results on disk for --reuse-rivals."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.cached_results = json.loads(RESULT_CACHE_PATH.read_text()) if RESULT_CACHE_PATH.exists() else {}
        self.valid_keys = set(self.cached_results) if options.reuse_rivals else set()

    def get_result(self, competitor: Competitor, case: Case, is_measuring: bool = True) -> Result | None:
        """Return the cached or newly measured result, or None if `competitor` is not installed or is excluded."""
        key = f"{competitor.invocation} {case.directory}"
        if key not in self.valid_keys:
            interpreters = [sys.executable] if competitor.required_package == "lightning" else self.options.interpreters
            python = next((path for path in interpreters if is_installed(competitor.required_package, path)), None)
            if not (python and is_measuring) or competitor.name in self.options.without:
                return None
            run_seed = partial(run_competitor, competitor, case, self.options.data / case.directory, python)
            self.cached_results[key] = average_over_seeds(run_seed, self.options.seeds)
            self.valid_keys.add(key)
            RESULT_CACHE_PATH.parent.mkdir(exist_ok=True)
            RESULT_CACHE_PATH.write_text(json.dumps(self.cached_results, indent=2))
        return self.cached_results[key]


def format_cells(result: Result, metric: str) -> list[str]:
    default_format = ",.0f" if result["score"] >= 1000 else "#.4g"
    score = format(result["score"], {"accuracy": ".2%", "bleu": ".1f"}.get(metric, default_format))
    return [score, f"{result['seconds']:.1f}", f"{result['megabytes']:,.0f}"]


def report_scores(suite_names: list[str], options: Namespace) -> None:
    """Print the results of each case in `suite_names`, and a summary of the `tables` suite relative to CatBoost."""
    print_header("Recipe, data", "Trained by", "Score", "Seconds", "Peak MB", "zoo's speedup")
    runner = CompetitorRunner(options)
    notes = []
    error_ratios = defaultdict(list)  # on the `tables` suite, by model name
    total_seconds = defaultdict(float)
    for case in (case for name in suite_names for case in SCORE_SUITES[name]):
        run_seed = partial(run_zoo, case, options.data / case.directory, options.keep)
        zoo_result = average_over_seeds(run_seed, options.seeds)
        results = {"zoo": zoo_result}
        print_row([f"`{case.recipe}`, {case.dataset_name}", "zoo", *format_cells(zoo_result, case.metric), ""])
        for competitor in case.competitors:
            if not (result := runner.get_result(competitor, case)):
                notes.append(
                    f"Skipped {competitor.name}: the package {competitor.required_package} is not installed, "
                    "or --without excludes it."
                )
                continue
            results[competitor.name] = result
            speedup = f"{result['seconds'] / zoo_result['seconds']:.3g}×"
            print_row(["", competitor.name, *format_cells(result, case.metric), speedup])
            if "search" in zoo_result:
                notes.append(
                    f"Translating the test set: {zoo_result['search']:.1f} s with zoo's five beams, "
                    f"{result['search']:.1f} s with the competitor's greedy search."
                )
        if case in SCORE_SUITES["tables"] and "CatBoost" in results:
            for name, result in results.items():
                error_ratios[name].append(result["score"] / results["CatBoost"]["score"])
                total_seconds[name] += result["seconds"]
    if error_ratios:
        print_header("Model", "Error relative to CatBoost, geometric mean", "Worst case", "Total seconds")
    for name, ratios in error_ratios.items():
        print_row([name, f"{geometric_mean(ratios):.3f}", f"{max(ratios):.3f}", f"{total_seconds[name]:.0f}"])
    print("", *dict.fromkeys(notes), sep="\n")
