"""LightningCLI with zoo's sections, and with errors of one or two lines."""

import re
from functools import partial
from typing import Annotated, Any, NoReturn, get_args, get_origin

import torch
from jsonargparse.typing import register_type
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from zoo.config.classes import BASE_CLASSES, BUILTIN_CLASSES
from zoo.data import ZooDataModule
from zoo.errors import ZooError
from zoo.models import ZooModule
from zoo.training import Trainer
from zoo.utils import compat
from zoo.utils.formatting import format_suggestion
from zoo.utils.options import get_options

UNKNOWN_OPTION_PATTERN = re.compile(r"Option '(.+?)' is not accepted|accept option '(.+?)'|arguments: -*([^\s=]+)")
UNKNOWN_CLASS_PATTERN = re.compile(r"Got value: (?:\[?\{'class_path': ')?(\w+).*\n.*\n.*Expected a dot")
IGNORED_LINE_PATTERN = re.compile(r"Expected a path|Known subclasses|Source: ")
OPTION_SUGGESTIONS = {  # by the option's name in other tools
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "epochs": "trainer.max_epochs",
}
register_type(torch.device)  # so that a callback's `device` can be written to config.yaml


class ConfigParser(LightningArgumentParser):
    """A parser that raises `ZooError` instead of exiting, and that ignores option markers."""

    def _add_signature_parameter(self, container: Any, nested_key: Any, param: Any, *args: Any, **kwargs: Any) -> None:
        # jsonargparse has no public hook here. It would print the markers in help and errors, and omit choices.
        if get_origin(param.annotation) is Annotated:
            param.annotation = get_args(param.annotation)[0]
        super()._add_signature_parameter(container, nested_key, param, *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ZooError(message) from ex


class ZooCLI(LightningCLI):
    """A LightningCLI that only parses `arguments` into `self.config`. `ResolvedConfig` builds the objects.

    `class_names` holds each section's class, for error messages.
    """

    def __init__(self, arguments: list[str], class_names: dict[str, Any]) -> None:
        self.arguments, self.class_names = arguments, class_names
        super().__init__(
            ZooModule,
            ZooDataModule,
            save_config_callback=None,
            trainer_class=Trainer,
            seed_everything_default=0,
            parser_class=ConfigParser,
            parser_kwargs={"prog": "zoo fit"},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        # No section is required here, so that `resolve_config` can say how to supply a missing one.
        add_section = partial(parser.add_subclass_arguments, instantiate=False)
        add_section(ZooModule, "model", skip={"optimizer", "lr_scheduler"})
        add_section(ZooDataModule, "data")
        add_section(torch.optim.Optimizer, "optimizer", skip={"params"})
        add_section(BASE_CLASSES["lr_scheduler"], "lr_scheduler", skip={"optimizer"})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(self.arguments)
        except ZooError as error:
            raise ZooError(self._format_error(str(error))) from error

    def instantiate_classes(self) -> None:
        pass

    def _format_error(self, message: str) -> str:
        """Return the parser's error `message`, reduced to the option, the cause and the likely remedy."""
        option = ".".join(re.findall(r'Parser key "(.+?)"', message)).removeprefix("config").lstrip(".")
        if unknown := UNKNOWN_OPTION_PATTERN.search(message):
            group = re.search(r"Group '(.+?)'", message)
            name = ".".join(filter(None, [group[1] if group else option, *unknown.groups()]))
            return self.format_unknown_option(name.replace("init_args.", ""))
        cause = _get_root_cause(message)
        return f"`{option}`: {cause}" if option else cause

    def format_unknown_option(self, name: str) -> str:
        """Return the error message for the unknown setting `name`, with a suggestion if there is one."""
        section, _, option = name.rpartition(".")
        class_name = str(self.class_names.get(section) or "").rpartition(".")[2]
        options_by_class = {
            cls.__name__: get_options(cls)
            for cls in BUILTIN_CLASSES.get(section, {}).values()
            if cls not in BASE_CLASSES[section]
        }
        settings = [flag.removeprefix("--") for flag in compat.get_option_strings(self.parser)]
        settings += [f"{section}.{known}" for known in options_by_class.get(class_name, ())]
        if option in OPTION_SUGGESTIONS:
            hint = f" Did you mean `{OPTION_SUGGESTIONS[option]}`?"
        elif owners := [owner for owner, options in options_by_class.items() if option in options]:
            hint = f" It belongs to `{section}` {' or '.join(owners)}."
        elif in_other_sections := [setting for setting in settings if setting.endswith(f".{option}")]:
            hint = f" Did you mean `{in_other_sections[0]}`?"
        else:
            siblings = [f"`{setting}`" for setting in settings if setting.rpartition(".")[0] == section]
            hint = format_suggestion(f"`{name}`", siblings)
        return f"`{name}` is not an option{f' of {class_name}' if class_name else ''}.{hint}"


def _get_root_cause(message: str) -> str:
    """Return the innermost error of a parser message, which nests one for each type that it tried."""
    if unknown := UNKNOWN_CLASS_PATTERN.search(message):
        known_classes = re.findall(r"\.(\w+)(?=,|$)", message, re.MULTILINE)
        return f"There is no class {unknown[1]}.{format_suggestion(unknown[1], known_classes)}"
    if missing := re.search(r"the following arguments are required: .*", message):
        return missing[0]
    innermost = re.split(r'Subtype errors:|Parser key ".+?":', message)[-1]
    lines = (line.strip(" -") for line in innermost.splitlines() if not IGNORED_LINE_PATTERN.search(line))
    return " ".join(filter(None, lines)).replace("Literal", "")
