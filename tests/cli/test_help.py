"""`zoo --help`, each command's help, and each class's help."""

import subprocess
import sys

import pytest
from helpers import RECIPE_NAMES, run_cli

from zoo.cli.arguments import COMMANDS, get_flags


def test_help_lists_the_recipes_without_importing_torch_or_numpy():
    code = """
import sys, zoo.cli
for arguments in (["--help"], ["fit", "--help"], ["predict", "--help"]):
    zoo.cli.run_command(arguments)
assert not sys.modules.keys() & {"torch", "numpy"}
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"  {name} " in output for name in RECIPE_NAMES)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_fits_one_screen_and_describes_each_flag(command):
    text = run_cli(f"{command} --help")
    assert text.count("\n") < 30 and max(map(len, text.splitlines())) <= 100
    assert all(f"--{name} " in text and option.help for name, option in get_flags(command).items())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.help ViT", "The number of transformer blocks"),
        ("--config tabular --data.help=TabularDataModule", "--data.balanced {true,false}"),
        ("--trainer.help", "--trainer.patience"),
    ],
)
def test_class_help_lists_options_without_markers(flags, expected):
    text = " ".join(run_cli(f"fit {flags}").split())
    assert expected in text and "Annotated" not in text
