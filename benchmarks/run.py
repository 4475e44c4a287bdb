"""Benchmark zoo against its competitors, one process at a time. See docs/benchmarks.md."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from commands import report_commands
from forecasts import report_forecasts
from harness import build_script_command
from scale import report_scale
from scores import report_scores
from search import report_search
from serving import report_serving
from suites import SCORE_SUITES
from throughput import report_avx2, report_profile, report_throughput

SYNTHETIC_SUITES = {"commands": report_commands, "serving": report_serving, "scale": report_scale}  # need no --data
SUITE_NAMES = (
    *SCORE_SUITES,
    "search",
    "throughput",
    "profile",
    "avx2",
    "dated",
    "forecast",
    "sklearn",
    "drift",
    "int8",
    *SYNTHETIC_SUITES,
)
EPILOG = "Two benchmarks have their own options: scripts/benchmark gpu --help, and scripts/benchmark minutes --help"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__, epilog=EPILOG)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITE_NAMES)}")
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), help="the directory of the datasets")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds for runs under two minutes")
    parser.add_argument("--rival-python", action="append", help="an interpreter with competitors' packages; repeatable")
    parser.add_argument("--without", action="append", default=[], help="a competitor to skip; repeatable")
    parser.add_argument("--reuse-rivals", action="store_true", help="use the competitors' cached results")
    parser.add_argument("--keep", type=Path, help="a directory to copy zoo's runs into")
    options = parser.parse_args()
    options.suites = options.suites or SUITE_NAMES
    options.interpreters = [
        os.path.abspath(shutil.which(name) or parser.error(f"--rival-python {name} is not an executable"))
        for name in options.rival_python or [sys.executable]
    ]
    if unknown_suites := set(options.suites) - set(SUITE_NAMES):
        parser.error(f"unknown suite: {', '.join(unknown_suites)}. Choose from {', '.join(SUITE_NAMES)}")
    if not options.data and set(options.suites) - SYNTHETIC_SUITES.keys():
        parser.error(f"--data is required for all suites except {', '.join(SYNTHETIC_SUITES)}")
    return options


if __name__ == "__main__":
    options = parse_arguments()
    if score_suite_names := [name for name in options.suites if name in SCORE_SUITES]:
        report_scores(score_suite_names, options)
    if "throughput" in options.suites:
        report_throughput(options.data)
    if "profile" in options.suites:
        report_profile(options.data)
    if "avx2" in options.suites:
        report_avx2(options.data)
    if "dated" in options.suites:
        subprocess.run(build_script_command("dated_tables.py", options.data), check=True)
    if "forecast" in options.suites:
        report_forecasts(options)
    if "sklearn" in options.suites:
        subprocess.run(build_script_command("sklearn_estimator.py", options.data), check=True)
    if "drift" in options.suites:
        subprocess.run(build_script_command("drift_detection.py", options.data), check=True)
    if "int8" in options.suites:
        subprocess.run(build_script_command("quantization.py", options.data), check=True)
    if "search" in options.suites:
        report_search(options.data)
    for name in options.suites:
        if name in SYNTHETIC_SUITES:
            SYNTHETIC_SUITES[name]()
