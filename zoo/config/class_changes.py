"""The rules for a section's earlier options when a later layer changes its class."""

from typing import Any

from jsonargparse import ArgumentParser

from zoo.config.classes import MODULE_SECTIONS, find_class
from zoo.config.overrides import ConfigOverrides, Layer
from zoo.config.validation import is_valid_value
from zoo.errors import ZooError


def drop_stale_options(overrides: ConfigOverrides, section: str) -> list[Layer]:
    """Return the layers without the options of `section` that do not carry over to its final class.

    A model's or data module's option carries over if the new class accepts its name and value. An optimizer
    or scheduler starts from its defaults, because one optimizer's learning rate does not suit another.

    Raises:
        ZooError: If an explicit flag or keyword does not carry over.
    """
    layers = overrides.layers
    change_index, final_class = 0, None
    for index, (values, _) in enumerate(layers):
        if section not in values:
            continue
        named_class = find_class(section, values[section]) or values[section]  # an unknown class stays a name
        if named_class != final_class:
            change_index, final_class = index, named_class
    has_earlier_options = any(key.startswith(f"{section}.") for layer in layers[:change_index] for key in layer.values)
    if not has_earlier_options or isinstance(final_class, str):
        return layers  # the parser reports an unknown class
    class_name = layers[change_index].values[section]
    parser, accepted_names = ArgumentParser(), []
    if section in MODULE_SECTIONS and isinstance(final_class, type):
        accepted_names = parser.add_class_arguments(final_class, fail_untyped=False)

    def carries_over(key: str, value: Any, is_explicit: bool) -> bool:
        if not key.startswith(f"{section}."):
            return True
        name = key.rstrip("+").split(".")[1]
        is_whole_value = key == f"{section}.{name}" and not overrides.is_verbatim(key)
        if name in accepted_names and (not is_whole_value or is_valid_value(parser, name, value)):
            return True
        if is_explicit:
            raise ZooError(
                f"`{key.rstrip('+')}` would be discarded, because `{section}={class_name}` follows it. "
                "Give the class first, and then its options."
            )
        return False

    earlier_layers = [
        Layer({key: value for key, value in values.items() if carries_over(key, value, is_explicit)}, is_explicit)
        for values, is_explicit in layers[:change_index]
    ]
    return earlier_layers + layers[change_index:]
