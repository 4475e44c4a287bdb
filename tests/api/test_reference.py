"""The public API is documented, and docs/reference.md is up to date."""

import inspect
import runpy

import pytest
from helpers import REPO_ROOT

import zoo
from zoo import data, models, optim, preprocessing, serving, training
from zoo.models import layers
from zoo.utils.options import get_options

PUBLIC_NAMES = {
    zoo: zoo.__all__,
    data: data.__all__,
    models: models.__all__,
    optim: optim.__all__,
    layers: ["Dropout", "Network", "Normalise"],
    preprocessing: ["Columns", "Images", "Mixed", "Text"],
    serving: ["application"],
    training: ["Trainer"],
}
PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in PUBLIC_NAMES.items()
    for name in names
    if callable(getattr(module, name))
} | {"zoo.TrainedModel.predict": zoo.TrainedModel.predict}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_object_has_the_docstring_sections(name):
    public = PUBLIC_OBJECTS[name]
    if inspect.isclass(public):
        constructor = vars(public).get("__init__")
        docstring = f"{public.__doc__}\n{constructor and constructor.__doc__}"
        sections = [] if issubclass(public, Exception) else ["Example:"]
    else:
        docstring, sections = public.__doc__, ["Args:", "Returns:", "Raises:", "Example:"]
    assert [section for section in sections if section not in docstring] == []


NOT_CONSTRUCTED_BY_USERS = ("zoo.preprocessing.", "zoo.TrainedModel", "zoo.ZooError")


@pytest.mark.parametrize(
    "name",
    [name for name in PUBLIC_OBJECTS if not name.startswith(NOT_CONSTRUCTED_BY_USERS)] + ["zoo.TrainedModel.predict"],
)
def test_each_parameter_has_help(name):
    public = PUBLIC_OBJECTS[name]
    parameters = inspect.signature(public).parameters
    assert [name for name, option in get_options(public).items() if name in parameters and not option.help] == []


def test_reference_is_up_to_date():
    script = runpy.run_path(str(REPO_ROOT / "scripts" / "build_reference.py"))
    is_current = script["REFERENCE_PATH"].read_text("utf-8") == script["build_reference"]()
    assert is_current, "docs/reference.md is stale. Run: python scripts/build_reference.py"
