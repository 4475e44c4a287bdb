"""The `zoo` command. It parses the command line, and calls the public function of the same name."""

import atexit
import gc
import io
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from zoo import DriftResult, Run, Scores, __version__
from zoo.api.command import is_gc_deferred, run_isolated
from zoo.cli.arguments import COMMANDS, ParsedCommand, has_parameter, parse_command
from zoo.cli.help import format_command_help, format_main_help
from zoo.errors import ZooError
from zoo.utils import log
from zoo.utils.console import ConsoleHandler
from zoo.utils.formatting import format_cli_message, format_path, format_suggestion
from zoo.utils.processes import bind_to_rank_zero, is_child_rank


def main() -> None:
    """Run the command in `sys.argv`. Exit with status 2 if its input is invalid, and with 1 for drift."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a label's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        run_command(sys.argv[1:])
    except ZooError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    gc.freeze()  # skips a full collection at exit


def run_command(arguments: list[str]) -> None:
    """Run a command line in this process. Raise `ZooError`, with settings formatted as flags, if it is invalid."""
    name, *flags = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"zoo {__version__}" if name == "--version" else format_main_help())
    elif name not in COMMANDS:
        hint = format_suggestion(name, COMMANDS)
        raise ZooError(f"{name} is not a command.{hint} The command comes first: {', '.join(COMMANDS)}.")
    elif "-h" in flags or "--help" in flags:
        print(format_command_help(name))
    else:
        try:
            with _configure_process():
                _dispatch_command(name, flags)
        except ZooError as error:
            raise ZooError(format_cli_message(str(error))) from error


def _dispatch_command(name: str, flags: list[str]) -> None:
    for index, flag in enumerate(flags):
        if flag.startswith("--") and flag.partition("=")[0].endswith(".help"):
            from zoo.config.parser import ZooCLI

            ZooCLI(["--help"] if flag == "--trainer.help" else flags[index:], {})  # prints the help, and exits
    command = parse_command(name, flags)
    if command.print_config:
        _print_config(command)
    else:
        result = command.run()
        _suggest_next_command(name, result)
        if isinstance(result, DriftResult) and result.has_drifted:
            sys.exit(1)


@contextmanager
def _configure_process() -> Iterator[None]:
    """Set up signal handlers, logging, the import path and the garbage collector for one command."""
    with ExitStack() as stack:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, _exit_on_signal))
        stack.enter_context(log.redirect_logs(ConsoleHandler(format_cli_message)))
        bind_to_rank_zero()
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for --model my_file.MyModel
        # The workflow's imports create millions of permanent objects. Collecting among them takes most of a second.
        gc.disable()
        stack.callback(gc.enable)
        stack.callback(is_gc_deferred.reset, is_gc_deferred.set(True))
        yield


@atexit.register
def _discard_leak_report() -> None:
    """Redirect stderr for the interpreter's teardown, in which nanobind reports Triton's frozen objects as leaks.

    `gc.unfreeze` would also prevent the report, but the collection that follows takes over a second.
    """
    if "triton" in sys.modules and gc.get_freeze_count():
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _exit_on_signal(signal_number: int, frame: object) -> None:
    """Exit with the status that a shell expects. A child rank exits with 0, or Lightning would kill rank zero."""
    sys.exit(0 if is_child_rank() else 128 + signal_number)


def _print_config(command: ParsedCommand) -> None:
    from zoo.config.resolver import resolve_config

    ckpt_path = command.keywords.get("ckpt_path")
    is_training = has_parameter(command.name, "config")
    with run_isolated(quiet=True):  # so that the output is only YAML
        config = resolve_config(command.overrides, ckpt_path, is_training, require_modules=False)
    print(yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True), end="")


def _suggest_next_command(name: str, result: Any) -> None:
    """Log the command that usually follows the command `name`, given its `result`."""
    from zoo.artifacts.run_directories import format_checkpoint_options

    if isinstance(result, Run) and result.folder and result.ckpt_path.is_file():
        options = format_checkpoint_options(result.ckpt_path, result.config)
        has_test_set = "test" in result.split_names
        log.log_info("Next", f"zoo test {options}" if has_test_set else f"zoo predict {options} --input ...")
    elif isinstance(result, Scores) and name == "test":
        log.log_info("Next", f"zoo predict `ckpt_path={result['checkpoint']}` --input ...")
    elif isinstance(result, Path) and name == "export":
        log.log_info("Next", f"python {shlex.quote(format_path(result / 'predict.py'))} INPUT")
