"""Generate docs/reference.md from the option declarations, the docstrings and the recipes.

Run it after changing any of them. tests/api/test_reference.py fails while the page is stale.
"""

import inspect
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import yaml

from zoo import optim
from zoo.cli.arguments import COMMANDS, get_flags, get_metavar, has_parameter
from zoo.cli.help import get_data_help, get_summary
from zoo.config.classes import BASE_CLASSES, BUILTIN_CLASSES, get_section_options
from zoo.config.recipes import find_config_file, read_recipe_summaries
from zoo.training import Trainer
from zoo.utils import options as markers
from zoo.utils.options import Option, get_options

REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "reference.md"
MARKER_LABELS = {
    markers.VERBATIM: "verbatim",
    markers.VERBATIM_LIST: "list",
    markers.FITTED: "fitted",
    markers.RESUMABLE: "resumable",
    markers.READING: "reading",
    markers.PER_FILE: "per file",
    markers.UNSEARCHABLE: "unsearchable",
}
INTRODUCTION = """# Reference

`python scripts/build_reference.py` generates this page from the source code. Edit the docstrings, not the page.

Contents: [commands](#commands), [option properties](#option-properties), [data modules](#data-modules),
[models](#models), [trainer](#trainer), [optimizers and schedulers](#optimizers-and-schedulers), [recipes](#recipes).

| Command line | Python | YAML |
|---|---|---|
| A command's flag: `--threshold 0.3` | `threshold=0.3` | |
| A data option: `--data.target price` | `target="price"` | `data: {init_args: {target: price}}` |
| Another setting: `--optimizer.lr 0.01` | `settings={"optimizer.lr": 0.01}` | `optimizer: {init_args: {lr: 0.01}}` |
| A class: `--model MLP` | `settings={"model": "MLP"}` | `model: {class_path: MLP}` |

`--seed_everything` sets the run's seed, which is 0 by default. `--print_config` prints the resulting configuration
instead of running the command."""


def render_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows))
    return "\n".join([next(lines), "|---" * len(header) + "|", *lines])


def escape_html(text: str) -> str:
    return text.replace("<", "&lt;")


def format_type(option: Option) -> str:
    """Return an option's type without module names and `None`, in the same form on every Python version."""
    text = inspect.formatannotation(option.annotation)
    text = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])", "", text)
    text = re.sub(r"^Optional\[(.*)\]$", r"\1", text).replace(" | None", "")
    return re.sub(r"Literal\[(.*?)\]", lambda match: match[1].replace(", ", " | "), text)


def format_default(option: Option) -> str:
    if option.default is inspect.Parameter.empty:
        return "required"
    return f"`{option.default if isinstance(option.default, str) else json.dumps(option.default)}`"


def render_command(name: str) -> str:
    rows = [[f"`--{flag} {get_metavar(option)}`", escape_html(option.help)] for flag, option in get_flags(name).items()]
    rows += [[f"`--data.{option}`", text] for option, text in get_data_help(name).items()]
    usage = f"`zoo {name} A.ckpt B.ckpt ...` " if has_parameter(name, "checkpoints") else ""
    return f"### zoo {name}\n\n{usage}{get_summary(name)}\n\n{render_table(['Flag', 'Description'], rows)}"


def render_options(section: str, options: dict[str, Option]) -> str:
    rows = [
        [
            f"`{section}.{name}`",
            f"`{format_type(option)}`",
            format_default(option),
            escape_html(option.help),
            ", ".join(label for marker, label in MARKER_LABELS.items() if marker in option.markers),
        ]
        for name, option in options.items()
    ]
    return render_table(["Option", "Type", "Default", "Description", "Properties"], rows) if rows else ""


def render_class(section: str, cls: type, options: dict[str, Option], note: str = "") -> str:
    summary = " ".join((inspect.getdoc(cls) or "").partition("\n\n")[0].split())
    return f"### {cls.__name__}\n\n{summary} {note}".rstrip() + f"\n\n{render_options(section, options)}".rstrip()


def get_module_options(section: str, cls: type) -> dict[str, Option]:
    """Return a model's or data module's options by name, but for those that only Python can set."""
    declarations = get_section_options(section, cls)
    return {
        name: replace(option, markers=declarations[f"{section}.{name}"].markers)
        for name, option in get_options(cls).items()
        if name not in ("optimizer", "lr_scheduler")
    }


def render_modules(section: str) -> list[str]:
    """Return the base class with its options, and then each class with those that it adds or changes."""
    (base,) = BASE_CLASSES[section]
    shared = get_module_options(section, base)
    parts = [render_class(section, base, shared, "Every class below also has these options.")]
    for cls in BUILTIN_CLASSES[section].values():
        if cls is not base:
            options = get_module_options(section, cls)
            parts.append(render_class(section, cls, {n: o for n, o in options.items() if o != shared.get(n)}))
    return parts


def render_subclass(section: str, cls: type) -> str:
    """Return a subclass of a library's class, with only the options that the subclass declares."""
    names = inspect.signature(cls).parameters.keys() - {"params", "optimizer"}
    options = {name: option for name, option in get_options(cls).items() if name in names}
    flag = "--trainer.help" if cls is Trainer else f"--{section}.help {cls.__name__}"
    return render_class(section, cls, options, f"`zoo fit {flag}` also lists the inherited options.")


def render_recipe(name: str, summary: str) -> str:
    config = yaml.safe_load(find_config_file(name).read_bytes())
    text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=116)
    return f"### {name}\n\n{summary}\n\n```yaml\n{text}```"


def build_reference() -> str:
    """Return the contents of docs/reference.md."""
    properties = ([label, f"The option {marker.description}."] for marker, label in MARKER_LABELS.items())
    parts = [
        INTRODUCTION,
        "## Commands",
        "Each command is also a function of `zoo`. The tables list only the most used data options.",
        *map(render_command, COMMANDS),
        "## Option properties",
        render_table(["Property", "Meaning"], properties),
        "## Data modules",
        *render_modules("data"),
        "## Models",
        "A checkpoint fixes every model option, except those of `ZooModule` and the resumable ones.",
        *render_modules("model"),
        "## Trainer",
        render_subclass("trainer", Trainer),
        "## Optimizers and schedulers",
        "`--optimizer` and `--lr_scheduler` take any class of `torch.optim`, or one of these.",
        render_subclass("optimizer", optim.MuonAdamW),
        render_subclass("lr_scheduler", optim.ReduceLROnPlateau),
        "## Recipes",
        "The files in `configs/` also have a comment on each value.",
        *(render_recipe(name, summary) for name, summary in read_recipe_summaries().items()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference(), "utf-8")
