"""Option declarations: markers for `Annotated`, and the function that reads them.

An option is a constructor parameter or a dataclass field. Its annotation holds its type and its
markers, and the `Args` section of the docstring holds its help:

    def __init__(self, vocab_size: Annotated[int, FITTED] = 30_000) -> None:

Flags, Python keywords, the server's schema and docs/reference.md are derived from that declaration.
"""

import inspect
import re
import textwrap
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, get_args, get_origin


class Marker:
    """A property of an option. An option with this marker also has the `implied` markers.

    `closure` is the transitive closure: this marker and all that it implies.
    """

    def __init__(self, name: str, description: str, *implied: "Marker") -> None:
        self.name = name
        self.description = description
        self.closure: frozenset[Marker] = frozenset([self]).union(*(marker.closure for marker in implied))

    def __repr__(self) -> str:
        return self.name


# How the value is parsed. YAML would read a path or a column name as a number, a comment or a class.
VERBATIM = Marker("VERBATIM", "is taken as typed, not parsed as YAML")
VERBATIM_LIST = Marker("VERBATIM_LIST", "takes several values, as `a,b` or `[a, b]`", VERBATIM)
COLUMN = Marker("COLUMN", "names a column or, with VERBATIM_LIST, several", VERBATIM)
# Whether the value can change after training has started.
FITTED = Marker("FITTED", "shapes the split or the preprocessing, so a checkpoint fixes it")
RESUMABLE = Marker("RESUMABLE", "can change when a run is resumed")
UNSEARCHABLE = Marker("UNSEARCHABLE", "changes what is scored, so `zoo tune` cannot vary it")
BATCHING = Marker("BATCHING", "does not affect the encoded samples, so trials that differ in it share them")
# What the value refers to.
INPUT_PATH = Marker("INPUT_PATH", "can name files, which no output may replace", VERBATIM)
DATA_PATH = Marker("DATA_PATH", "locates the dataset, and takes several paths", INPUT_PATH, RESUMABLE, UNSEARCHABLE)
SELECTS_SAMPLES = Marker("SELECTS_SAMPLES", "selects the samples to read, so compared models share it")
READING = Marker("READING", "describes the input files, and also applies at prediction time")
PER_FILE = Marker("PER_FILE", "describes one file, so it is not inherited from a checkpoint for other files", READING)
# Where the option is offered.
SCORING = Marker("SCORING", "is also an option of `zoo validate` and `zoo test`")


@dataclass(frozen=True)
class Option:
    """One declared option. `default` is `inspect.Parameter.empty` if the option is required."""

    name: str
    markers: frozenset[Marker]
    help: str
    annotation: Any  # without the markers
    default: Any

    @property
    def value_type(self) -> type:
        """The scalar type that a flag's text is converted to: bool, int, float or str."""
        types = get_args(self.annotation) or [self.annotation]
        return next((scalar for scalar in (bool, int, float) if scalar in types), str)

    @property
    def choices(self) -> tuple[Any, ...]:
        """The allowed values if the annotation is a `Literal`, or else an empty tuple."""
        return get_args(self.annotation) if get_origin(self.annotation) is Literal else ()


def get_options(owner: Callable[..., Any], marker: Marker | None = None) -> dict[str, Option]:
    """Return the options of a class, dataclass or function by name; with `marker`, only those that have it.

    A class also has the options of its base classes. An option that it redeclares keeps their markers,
    and their help unless it has its own.
    """
    if inspect.isclass(owner):
        bases: Any = owner.__mro__[:-1]
        functions = [base.__init__ for base in bases if "__init__" in vars(base)]
        docstrings = [text for base in bases for text in (vars(base).get("__init__").__doc__, base.__doc__)]
    else:
        functions, docstrings = [owner], [owner.__doc__]
    help_texts = ChainMap(*map(parse_argument_help, docstrings))
    options: dict[str, Option] = {}
    for name, parameter in (item for function in functions for item in inspect.signature(function).parameters.items()):
        if name == "self" or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation, metadata = parameter.annotation, []
        if get_origin(annotation) is Annotated:
            annotation, *metadata = get_args(annotation)
        markers = frozenset().union(*(item.closure for item in metadata if isinstance(item, Marker)))
        option = options.get(name) or Option(name, markers, help_texts.get(name, ""), annotation, parameter.default)
        options[name] = replace(option, markers=option.markers | markers)
    return {name: option for name, option in options.items() if marker is None or marker in option.markers}


def parse_argument_help(docstring: str | None) -> dict[str, str]:
    """Return the entries of a Google-style docstring's `Args` section, each on one line."""
    section = re.search(r"(?m)^( *)Args:\n((?:\1 .*\n?)+)", docstring or "")
    entries = re.findall(r"(?m)^\**(\w+): (.*(?:\n .*)*)", textwrap.dedent(section[2]) if section else "")
    return {name: " ".join(text.split()) for name, text in entries}


def add_options[F: Callable[..., Any]](owner: type, marker: Marker | None = None) -> Callable[[F], F]:
    """Return a decorator that lists the options of `owner` in a function's signature and docstring.

    The function receives them in its `**` parameter.
    """

    def decorate(function: F) -> F:
        options, signature = get_options(owner, marker), inspect.signature(function)
        *parameters, var_keyword = signature.parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        for name, option in options.items():
            parameters.append(inspect.Parameter(name, kind, default=option.default, annotation=option.annotation))
        function.__signature__ = signature.replace(parameters=[*parameters, var_keyword])  # type: ignore[attr-defined]
        add_argument_help(function, {name: option.help for name, option in options.items()})
        return function

    return decorate


def add_argument_help(function: Callable[..., Any], entries: dict[str, str]) -> None:
    """Append the `entries` that it lacks to the `Args` section of a function's docstring, before any `**` entry."""
    docstring = f"{inspect.getdoc(function)}\n"
    documented = parse_argument_help(docstring)
    lines = "".join(
        textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8) + "\n"
        for name, text in entries.items()
        if name not in documented
    )
    function.__doc__ = re.sub(r"Args:\n(?: {4}(?!\*\*).*\n)*", lambda section: section[0] + lines, docstring)


def pop_options(owner: type, keywords: dict[str, Any], marker: Marker | None = None) -> dict[str, Any]:
    """Remove the options of `owner` from `keywords`, and return them."""
    return {name: keywords.pop(name) for name in get_options(owner, marker) if name in keywords}
