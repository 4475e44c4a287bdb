"""Each option is declared once, and everything else is derived from that declaration."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pytest
import yaml
from helpers import REPO_ROOT, get_cli_error, run_cli

import zoo
from zoo.artifacts.checkpoints import LOCATION_OPTIONS
from zoo.cli.arguments import COMMANDS, get_flags
from zoo.cli.help import get_data_help
from zoo.config.classes import get_builtin_options
from zoo.config.overrides import DATA_SETTINGS
from zoo.data import ImageFolderDataModule, TabularDataModule
from zoo.prediction_options import PredictionOptions
from zoo.readers import ReadOptions
from zoo.utils.options import COLUMN, DATA_PATH, FITTED, INPUT_PATH, READING, VERBATIM, get_options


class WeightedDataModule(TabularDataModule):
    """A user's data module with one marked option, which is required.

    Args:
        weight: The column of
            sample weights.
    """

    def __init__(self, weight: Annotated[str, COLUMN, FITTED], include=None, **options):
        super().__init__(include=include, **options)


def test_get_options_reads_type_markers_and_help():
    options = get_options(WeightedDataModule)
    assert (options["weight"].annotation, options["weight"].help) == (str, "The column of sample weights.")
    assert options["weight"].markers == {COLUMN, VERBATIM, FITTED}
    inherited = get_options(TabularDataModule)["include"]
    assert (options["include"].markers, options["include"].help) == (inherited.markers, inherited.help)


def test_markers_apply_to_a_custom_data_module(tabular_flags):
    data_flags = "--data WeightedDataModule --data.weight 007"
    config = yaml.safe_load(run_cli(f"fit {tabular_flags} {data_flags} --print_config"))
    assert config["data"]["init_args"]["weight"] == "007"
    assert "weight" in get_cli_error(f"fit {tabular_flags} --data WeightedDataModule")


USE_NEW_OPTION = """
import pytest, zoo, zoo.cli
from build_reference import build_reference

run = zoo.fit("tabular", new_option="1e3", settings={"trainer.max_epochs": 1}, quiet=True)
assert run.config["data"]["init_args"]["new_option"] == "1e3"
with pytest.raises(zoo.ZooError, match="data.new_option"):  # because it is FITTED
    run.test(new_option="other")
assert "| `data.new_option` | `str` | `null` | The new help. | verbatim, fitted |" in build_reference()
zoo.cli.run_command("fit --config tabular --data.new_option 007 --print_config".split())
zoo.cli.run_command("fit --data.help TabularDataModule".split())
"""


@pytest.mark.slow
def test_one_edit_adds_a_flag_a_keyword_and_a_reference_entry():
    for name in ("zoo", "configs", "scripts"):
        shutil.copytree(REPO_ROOT / name, name)
    module = Path("zoo/data/tabular.py")
    head, tail = module.read_text("utf-8").split("class TabularDataModule")
    tail = tail.replace("**options: Any", "new_option: Annotated[str | None, COLUMN, FITTED] = None, **options: Any", 1)
    indent = tail.partition("Args:\n")[0].rpartition("\n")[2]
    tail = tail.replace("Args:\n", f"Args:\n{indent}    new_option: The new help.\n", 1)
    module.write_text(f"{head}class TabularDataModule{tail}", "utf-8")

    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), "scripts"])}
    output = subprocess.check_output([sys.executable, "-c", USE_NEW_OPTION], text=True, env=environment)
    assert "new_option: '007'" in output
    assert "--data.new_option NEW_OPTION The new help." in " ".join(output.split())


def test_prediction_options_are_flags_and_keywords():
    names = get_options(PredictionOptions).keys()
    assert names <= get_flags("predict").keys() and names <= get_options(zoo.TrainedModel.predict).keys()
    assert names & get_flags("test").keys() == {"threshold", "beam_size", "interval"}


def test_data_modules_take_every_read_option_with_its_default():
    options = get_options(ImageFolderDataModule)
    assert all(options[name].default == option.default for name, option in get_options(ReadOptions, READING).items())


def test_names_used_without_the_classes_match_the_declarations():
    """Help, checkpoint reading and argument parsing cannot import the data modules, which import Lightning."""
    assert set(DATA_SETTINGS) == get_builtin_options(DATA_PATH).keys()
    paths = {name for name in get_builtin_options(INPUT_PATH) if name.startswith("data.")}
    assert {f"data.{name}" for name in LOCATION_OPTIONS} == paths
    declared = {name for cls in (ImageFolderDataModule, zoo.data.TextDataModule) for name in get_options(cls)}
    assert all(get_data_help(command).keys() <= declared for command in COMMANDS)
