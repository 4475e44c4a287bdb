"""`zoo --help` and `zoo COMMAND --help`, which are built from the public functions' docstrings."""

import inspect
import textwrap

from zoo.cli.arguments import COMMANDS, get_flags, get_metavar, has_parameter
from zoo.config.overrides import DATA_SETTINGS
from zoo.config.recipes import read_recipe_summaries
from zoo.utils.options import parse_argument_help

LINE_WIDTH = 100
# The most used settings outside the data section, which the functions take only through `settings`.
TRAINING_HELP = {
    "--trainer.max_epochs N": "By default it depends on the size of the data.",
    "--optimizer.lr NUMBER": "The peak learning rate.",
    "--model.metrics A,B": "Additional metrics from torchmetrics.",
}
DEVICES_HELP = {"--trainer.devices N": "The number of devices, with --trainer.strategy ddp or fsdp."}
SETTINGS_HELP = {
    "fit": TRAINING_HELP | DEVICES_HELP,
    "crossval": TRAINING_HELP,
    "tune": {"--search.SETTING CHOICES": "[16, 32], {low: 0.01, high: 0.1, log: true}, or null for none."},
    **dict.fromkeys(["validate", "test", "predict"], DEVICES_HELP),
}
EPILOG = """
All settings: --model.help ViT, --data.help TabularDataModule, --optimizer.help AdamW and
--trainer.help. --print_config shows their values."""


def format_main_help() -> str:
    """Return the text of `zoo --help`."""
    commands = _format_entries({name: get_summary(name) for name in COMMANDS})
    return (
        f"usage: zoo COMMAND [options]\n\nCommands:\n{commands}\n"
        f"Recipes, for --config:\n{_format_entries(read_recipe_summaries())}\n"
        "Start with `zoo fit --config vit`. `zoo COMMAND --help` lists a command's options."
    )


def format_command_help(command: str) -> str:
    """Return the text of `zoo COMMAND --help`."""
    entries = {f"--{name} {get_metavar(option)}": option.help for name, option in get_flags(command).items()}
    for name, text in get_data_help(command).items():
        entries[f"--data.{name} {'PATH' if f'data.{name}' in DATA_SETTINGS else 'VALUE'}"] = text
    positionals = "A.ckpt B.ckpt ... " if has_parameter(command, "checkpoints") else ""
    return (
        f"usage: zoo {command} {positionals}[options]\n\n{get_summary(command)}\n\n"
        f"{_format_entries(entries | SETTINGS_HELP.get(command, {}))}{EPILOG if has_parameter(command, 'data') else ''}"
    )


def get_summary(command: str) -> str:
    """Return the first line of a command's docstring."""
    return (inspect.getdoc(COMMANDS[command]) or "").partition("\n")[0]


def get_data_help(command: str) -> dict[str, str]:
    """Return the help of the data keywords that a command's docstring lists, by name."""
    documented = parse_argument_help(COMMANDS[command].__doc__)
    return {name: text for name, text in documented.items() if not has_parameter(command, name)}


def _format_entries(entries: dict[str, str]) -> str:
    """Return `entries` as two columns."""
    indent = max(map(len, entries)) + 4
    return "".join(
        textwrap.fill(text, LINE_WIDTH, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent) + "\n"
        for name, text in entries.items()
    )
