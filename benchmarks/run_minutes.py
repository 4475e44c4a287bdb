"""Measure `zoo fit --minutes`: the score against time beside the competitors, and how well a run keeps its limit.

Each result is cached, so an interrupted benchmark continues. See docs/benchmarks.md.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean
from tempfile import TemporaryDirectory

from harness import BENCHMARK_DIRECTORY, CommandError, print_header, print_row, time_command
from scores import CompetitorRunner, Result, compute_test_score
from suites import SCORE_SUITES, Case

RESULTS_PATH = BENCHMARK_DIRECTORY.parent / "runs" / "benchmark-minutes.json"
CHART_PATH = BENCHMARK_DIRECTORY.parent / "docs" / "time-limit.png"
AXIS_LABELS = {"accuracy": "test accuracy", "bleu": "test BLEU"}
Points = dict[str, list[tuple[float, float]]]  # (seconds, score) by the name of the tool


@dataclass(frozen=True)
class Curve:
    """The cases whose mean score is plotted against time. Several cases are scored relative to CatBoost."""

    title: str
    cases: list[Case]
    limits: tuple[float, ...]  # in minutes


CURVES = {
    "tables": Curve("Eleven tables", SCORE_SUITES["tables"], (0.5, 1, 2)),
    "tiny_cnn": Curve("Fashion-MNIST", SCORE_SUITES["tiny_cnn"], (1, 2, 6, 30)),
    "vit_finetune": Curve("Flowers", SCORE_SUITES["vit_finetune"][:1], (1, 3, 10)),
    "text_finetune": Curve("Product reviews", SCORE_SUITES["text_finetune"][1:2], (1, 4, 20)),
    "seq2seq": Curve("Multi30k de→en", SCORE_SUITES["seq2seq"], (3, 10, 60)),
}
# Each recipe's larger dataset, and the shortest of its three limits. The smaller dataset is its built-in sample.
ADHERENCE_CASES = [
    *((SCORE_SUITES[recipe][0], 0.4) for recipe in ("mlp", "tiny_cnn", "vit", "tabular")),
    *((SCORE_SUITES[recipe][2], 0.5) for recipe in ("bilstm", "text_finetune")),
    *((SCORE_SUITES[recipe][0], 0.6) for recipe in ("resnet", "vit_finetune", "multimodal", "seq2seq")),
]
LIMIT_FACTORS = (1, 1.5, 2.5)


def load_or_measure(key: str, measure: Callable[[], Result], is_measuring: bool) -> Result | None:
    """Return the cached result of `key`. If there is none, measure and cache it, or return None."""
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    if key not in results and is_measuring:
        results[key] = measure()
        RESULTS_PATH.parent.mkdir(exist_ok=True)
        RESULTS_PATH.write_text(json.dumps(results, indent=2))
    return results.get(key)


def run_with_limit(case: Case, data_root: Path, minutes: float, is_scored: bool) -> Result:
    """Return the duration of a run, whether it was refused or explained an early end, and its test score."""
    with TemporaryDirectory() as directory:
        try:
            process = time_command(case.build_command(data_root / case.directory, f"--minutes {minutes}"), directory)
        except CommandError as error:
            if "is too short" not in error.result.output:
                raise
            return {"seconds": error.result.seconds, "is_refused": True}
        print(*(line for line in process.output.splitlines() if line.startswith("Plan")), sep="\n", file=sys.stderr)
        result = {"seconds": process.seconds, "is_explained": "more time cannot help" in process.output}
        return result | ({"score": compute_test_score(directory, case.metric)} if is_scored else {})


def measure_curve(curve: Curve, options: argparse.Namespace) -> Points:
    """Return the points of zoo and of each competitor for which every case of `curve` has a result."""
    runner = CompetitorRunner(options)
    results: dict[tuple[str, float], list[Result | None]] = {}
    for case in curve.cases:
        for minutes in curve.limits:
            measure = partial(run_with_limit, case, options.data, minutes, is_scored=True)
            is_measuring = minutes in (options.limits or curve.limits)
            result = load_or_measure(f"{case.recipe} {case.directory} {minutes}", measure, is_measuring)
            results.setdefault(("zoo", minutes), []).append(result if result and "score" in result else None)
        for competitor in case.competitors:
            for minutes in curve.limits if competitor.name == "AutoGluon" else [0]:
                invocation = competitor.invocation.replace("autogluon", f"autogluon:{60 * minutes:g}")
                is_measuring = not minutes or minutes in (options.limits or curve.limits)
                result = runner.get_result(replace(competitor, invocation=invocation), case, is_measuring)
                results.setdefault((competitor.name, minutes), []).append(result)
    references = results["CatBoost", 0] if len(curve.cases) > 1 else [{"score": 1}]
    points: Points = {}
    for (name, _), runs in results.items():
        if all(runs) and all(references):
            score = geometric_mean(run["score"] / other["score"] for run, other in zip(runs, references, strict=True))
            points.setdefault(name, []).append((mean(run["seconds"] for run in runs), score))
    return points


def draw_chart(curves: dict[str, Points]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(curves), 3.2), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        for tool, pairs in points.items():
            axes.plot(*zip(*pairs, strict=True), marker="o" if tool == "zoo" else "s", label=tool)
        label = AXIS_LABELS.get(CURVES[name].cases[0].metric, "error relative to CatBoost")
        axes.set(title=CURVES[name].title, xlabel="seconds", ylabel=label, xscale="log")
        axes.legend(frameon=False)
    figure.savefig(CHART_PATH, dpi=110)


def report_curves(names: list[str], options: argparse.Namespace) -> None:
    print_header("Data", "Trained by", "Seconds", "Score")
    curves = {}
    for name in names:
        curves[name] = measure_curve(CURVES[name], options)
        for tool, pairs in curves[name].items():
            for seconds, score in pairs:
                print_row([CURVES[name].title, tool, f"{seconds:.0f}", f"{score:#.4g}"])
    if options.chart:
        draw_chart(curves)


def report_adherence(options: argparse.Namespace) -> None:
    """Print the fraction of its limit that each run used. An asterisk marks a run that said why it ended early."""
    print_header("Recipe", "Data", "Shortest limit, s", *(f"{factor}×" for factor in LIMIT_FACTORS))
    for large_case, minutes in ADHERENCE_CASES:
        for case in (replace(large_case, directory="sample", data_flags=""), large_case):
            cells = []
            for limit in (round(minutes * factor, 2) for factor in LIMIT_FACTORS):
                measure = partial(run_with_limit, case, options.data, limit, is_scored=False)
                result = load_or_measure(f"adherence {case.recipe} {case.directory} {limit}", measure, True)
                fraction = f"{result['seconds'] / (60 * limit):.0%}{'*' * result.get('is_explained', False)}"
                cells.append(f"refused at {fraction}" if "is_refused" in result else fraction)
            print_row([f"`{case.recipe}`", case.dataset_name, f"{60 * minutes:.0f}", *cells])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark minutes", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=[*CURVES, "adherence"], help="default: all")
    parser.add_argument("--data", required=True, type=lambda path: Path(path).absolute(), help="the datasets")
    parser.add_argument("--limits", type=float, nargs="+", help="measure only these limits, in minutes")
    parser.add_argument("--rival-python", action="append", dest="interpreters", default=[sys.executable])
    parser.add_argument("--without", action="append", default=[], help="a competitor to skip; repeatable")
    parser.add_argument("--chart", action="store_true", help=f"write {CHART_PATH.name} into docs/")
    parser.set_defaults(seeds=1, reuse_rivals=True)
    options = parser.parse_args()
    suites = options.suites or [*CURVES, "adherence"]
    if curve_names := [name for name in suites if name in CURVES]:
        report_curves(curve_names, options)
    if "adherence" in suites:
        report_adherence(options)
