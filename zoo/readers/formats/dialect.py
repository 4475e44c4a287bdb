"""Inferring the separator and the quoting of a delimited file."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.readers.formats.header import HEADER_SEARCH_ROWS, count_nonblank, score_header
from zoo.readers.formats.text_lines import MAX_LINE_LENGTH, open_text, read_lines
from zoo.readers.options import ReadOptions
from zoo.utils.formatting import format_path

SEPARATORS = ",\t;|"
UNSUPPORTED_FORMATS = {"ARFF": r"(?im)^@relation\s", "fastText": r"\A__label__\S+ "}


@dataclass(frozen=True)
class Dialect:
    """A file's separator and quoting rules."""

    separator: str
    is_quoted: bool = True
    has_escapes: bool = False  # \" for a quote inside quotes, as Spark and R write it

    def create_reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        """Return a `csv.reader` of `lines` in this dialect."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        quoting: Any = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        if self.has_escapes:  # R leaves other backslashes as they are
            lines = (re.sub(r'\\(["\\])', lambda match: '""' if match[1] == '"' else "\\", line) for line in lines)
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, strict=strict, skipinitialspace=True)


def infer_dialect(path: Path, required_columns: Sequence[str], read_options: ReadOptions) -> Dialect:
    """Infer the separator from the first lines, and the quoting from the whole file."""
    head = list(islice(read_lines(path, read_options.encoding), HEADER_SEARCH_ROWS))
    for name, pattern in UNSUPPORTED_FORMATS.items():
        if re.search(pattern, "".join(head)):
            raise ZooError(f"{format_path(path)} is in {name}'s format, which is not supported. Convert it to CSV.")
    dialect = Dialect(_infer_separator(head, required_columns, read_options.columns or [], ".tsv" in path.suffixes))
    has_quotes, has_escapes = _detect_quoting(path, read_options.encoding)
    if not has_escapes and not (has_quotes and dialect.separator == "\t"):
        return dialect
    quoted_widths = _get_row_widths(path, read_options, dialect)
    if has_escapes and len(set(quoted_widths)) != 1:
        escaped = replace(dialect, has_escapes=True)
        # With escapes, the data rows must have one distinct width; two are allowed if parsing failed without escapes.
        if 1 <= len(set(_get_row_widths(path, read_options, escaped)[1:])) <= (1 if quoted_widths else 2):
            return escaped
    if dialect.separator != "\t":
        return dialect
    # Spreadsheets quote the values in a TSV file, and most other programs treat quotes as text.
    # If every line is a complete row, quotes that would join lines are text too.
    unquoted_widths = _get_row_widths(path, read_options, replace(dialect, is_quoted=False))
    is_quoted = bool(quoted_widths) and (quoted_widths == unquoted_widths or len(set(unquoted_widths)) > 1)
    return replace(dialect, is_quoted=is_quoted)


def _infer_separator(head: list[str], required_columns: Sequence[str], columns: Sequence[str], is_tsv: bool) -> str:
    """Return the separator that yields the most required names or, if `columns` is given, that many values per row."""

    def score_separator(separator: str) -> tuple[int, ...]:
        rows = [row for line in head for row in Dialect(separator).create_reader([line], strict=False)]
        rows = [row for row in rows if count_nonblank(row)] or [[]]
        row_scores = enumerate(score_header(row, required_columns) for row in rows)
        header_score = max((matches, width > 1, -index, width) for index, (matches, width) in row_scores)
        match_count, *_, header_width = header_score
        if separator == " ":  # spaces also occur inside values, so nearly all rows must have the same width
            last_width = count_nonblank(rows[-1])
            if sum(count_nonblank(row) != last_width for row in rows) > 3 or last_width < max(2, header_width):
                return (-1,)
        if columns:
            return sum(len(row) == len(columns) for row in rows), match_count
        return header_score if match_count else (0, min(map(len, rows[:5])))

    # With a single column all scores tie, so the file's suffix decides.
    best = max(("\t" if is_tsv else "") + SEPARATORS, key=score_separator)
    return " " if score_separator(" ")[0] > score_separator(best)[0] else best


def _detect_quoting(path: Path, encoding: str) -> tuple[bool, bool]:
    """Return whether the file contains a double quote, and whether it contains one after a backslash."""
    has_quotes = has_backslashes = False
    with open_text(path, encoding) as file:
        while not (has_quotes and has_backslashes) and (block := file.buffer.read(2**22)):
            has_quotes |= b'"' in block
            has_backslashes |= b"\\" in block
    return has_quotes, has_quotes and has_backslashes and any('\\"' in line for line in read_lines(path, encoding))


def _get_row_widths(path: Path, read_options: ReadOptions, dialect: Dialect) -> list[int]:
    """Return the number of values in each row, or [] if a quoted value is not closed."""
    try:
        return [len(cells) for cells in dialect.create_reader(read_lines(path, read_options.encoding)) if cells]
    except csv.Error:
        return []


def starts_with_header(path: Path, column: str, read_options: ReadOptions) -> bool:
    """Return whether the file is a table that has `column`, rather than lines of text that mention its name."""
    head = list(islice(read_lines(path, read_options.encoding), HEADER_SEARCH_ROWS))
    if not head:
        return False
    if 1 < len(read_options.columns or []) == head[0].count("\t") + 1:
        return True
    for separator in SEPARATORS:
        header, *rows = Dialect(separator).create_reader(head, strict=False)
        if len(header) > 1 and score_header(header, [column])[0]:
            is_prose = separator != "\t" and f"{separator} " in head[0] and any(" " in name for name in header)
            widths = {len(row) for row in rows[:-1] or rows if row}  # the last row may be truncated
            return separator == "\t" or (not is_prose and widths == {len(header)})
    return False
