"""The options that describe how input files are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from zoo.errors import ZooError
from zoo.readers.versions import READER_VERSION
from zoo.utils.options import DATA_PATH, PER_FILE, READING, VERBATIM, VERBATIM_LIST

NameList = list[str] | str | None  # a list, or one string with commas between the names


def parse_names(names: Sequence[str] | int | None) -> list[str]:
    """Return `names` as a list of strings. A single string is split at its commas."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    if isinstance(names, int):  # a data frame's default column label
        return [str(names)]
    return [] if names is None else list(map(str, names))


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a table. Those with a marker are also flags and keywords at prediction time.

    Args:
        encoding: The encoding of a text file that is not UTF-8.
        columns: The column names, for a file with no header.
        decimal: The decimal mark, if the file is ambiguous.
        day_first: Whether 01/02/2024 is in February, if the file is ambiguous.
        last_year: The latest year that a two-digit year can mean.
        gaps: Additional spellings of a missing value, such as -999.
        root: The directory of the images that a table names.
        sheet: The worksheet to read from a workbook.
        carry: The columns whose source values are kept in `Table.source_columns`.
        version: The version of the parsing rules. A checkpoint keeps the one that it was trained with.
    """

    encoding: Annotated[str, PER_FILE, VERBATIM] = "utf-8"
    columns: Annotated[Sequence[str] | None, READING, VERBATIM_LIST] = None
    decimal: Annotated[Literal[".", ","] | None, PER_FILE] = None
    day_first: Annotated[bool | None, PER_FILE] = None
    last_year: Annotated[int | None, PER_FILE] = None
    gaps: Annotated[Sequence[str] | None, READING, VERBATIM_LIST] = None
    root: Annotated[Any, READING, DATA_PATH] = None  # a path, or an object with `paths`
    sheet: Annotated[str | None, PER_FILE, VERBATIM] = None
    carry: Sequence[str] = ()
    version: int = READER_VERSION

    def __post_init__(self) -> None:
        for name in ("columns", "gaps"):
            object.__setattr__(self, name, parse_names(getattr(self, name)))
        if self.decimal not in (None, ".", ","):
            raise ZooError(f"`data.decimal` must be '.' or ',', not {self.decimal!r}.")

    def with_overrides(self, gaps: NameList = None, **changes: Any) -> Self:
        """Return a copy with `changes`. `gaps` extends the current missing-value markers instead of replacing them."""
        return replace(self, gaps=list(dict.fromkeys([*(self.gaps or []), *parse_names(gaps)])), **changes)
