"""Type checks of single option values, for the cases that the config parser skips."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

from zoo.config.classes import find_class
from zoo.config.overrides import NULL_MESSAGE, RawArgument
from zoo.errors import ZooError
from zoo.utils.options import get_options


def is_valid_value(parser: ArgumentParser, name: str, value: Any) -> bool:
    """Return whether `value` has the type of the option `name` of `parser`."""
    namespace = Namespace(**{name: str(value) if isinstance(value, RawArgument) else value})
    try:
        parser.validate(namespace, skip_unset=False, skip_required=True)
    except (TypeError, KeyError):
        return False
    return True


def validate_null_value(owner: type | None, setting: str, value: Any) -> None:
    """Raise if `value` is None and the option `setting` of the class `owner` is not optional.

    jsonargparse treats None as unset and skips its type check, but still passes it to the constructor.
    The options of a nested class in `value`, such as a callback, are checked too.
    """
    if value is None and owner and not _is_optional(owner, setting.rpartition(".")[2]):
        raise ZooError(NULL_MESSAGE.format(setting))
    for spec in value if isinstance(value, list) else [value]:
        if isinstance(spec, Namespace) and "init_args" in spec:
            for name, nested_value in vars(spec.init_args).items():
                validate_null_value(find_class("model", spec.class_path), f"{setting}.{name}", nested_value)


def _is_optional(owner: type, name: str) -> bool:
    option = get_options(owner).get(name)
    if option and option.default is None:  # the usual case, which needs no parser
        return True
    parser = ArgumentParser()
    parser.add_class_arguments(owner, fail_untyped=False)
    return is_valid_value(parser, name, None)
