"""Removing a table's footer: final rows of sums, means or notes.

A summary row is detected by its values. That works in any language, and keeps a data row that is named "Total".
"""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from zoo.readers.cells import cast_to_text
from zoo.readers.parsing.numbers import coerce_numbers, get_numeric_mask
from zoo.readers.parsing.words import UNSPACED_CHARACTER, count_words
from zoo.readers.table import Table, concat_tables
from zoo.readers.versions import READER_VERSION, MinVersion
from zoo.utils.formatting import format_count
from zoo.utils.log import log_warning

MAX_FOOTER_ROWS = 8
MIN_DATA_ROWS = 3
MAX_SCANNED_COLUMNS = 60
MAX_P_VALUE = 1e-5  # the accepted probability of mistaking a data row for a summary
MAX_P_VALUE_IF_ANOMALOUS = 0.02  # the same, for a row that also has unexpected blanks or words
TOTAL_LABEL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
Moments = dict[str, np.ndarray]  # for each numeric column: its count, sum and sum of squares


def is_note(text: str, reader_version: int = READER_VERSION) -> bool:
    """Return whether `text` has several words, or a word and a colon."""
    text = text.strip()[:200]
    if reader_version >= MinVersion.UNSPACED_SCRIPTS and UNSPACED_CHARACTER.search(text) and count_words(text) >= 2:
        return True
    return re.search(r"[^\W\d_].*[ :]|[ :].*[^\W\d_]", text) is not None


def has_note_prefix(text: str, reader_version: int = READER_VERSION) -> bool:
    """Return whether `text` is like "Source: census". A full-width colon needs no space after it."""
    return ": " in text or (reader_version >= MinVersion.UNSPACED_SCRIPTS and "\N{FULLWIDTH COLON}" in text)


def drop_footer(chunks: Iterable[Table]) -> Iterator[Table]:
    """Yield `chunks`, with the footer removed from the last one. A small chunk is appended to the previous one."""
    moments: Moments | None = None  # of the chunks that have been yielded
    pending = None
    for chunk in chunks:
        if pending is not None and len(chunk) < 10 * MAX_FOOTER_ROWS:
            chunk = concat_tables([pending, chunk])
        elif pending is not None:
            moments = _init_moments(pending) if moments is None else moments
            moments = {name: moments[name] + _compute_moments(coerce_numbers(pending, name)) for name in moments}
            yield pending
        pending = chunk
    if pending is not None:
        yield _trim_footer(pending, moments) if len(pending) > MIN_DATA_ROWS else pending


def drop_named_total(table: Table) -> Table:
    """Drop a last row with a label such as "Total". This is the rule before `MinVersion.FOOTERS`."""
    for texts in map(cast_to_text, table.cells[:2]):
        label = texts[-1].as_py()
        if TOTAL_LABEL.fullmatch(label) and pc.equal(texts, label).true_count == 1:
            return table.take(slice(-1))
    return table


def _init_moments(table: Table) -> Moments:
    """Return zero moments for each column that is numeric in the first rows."""
    head = table.take(slice(min(50, max(1, len(table) - 1))))
    names = head.readable_names[:MAX_SCANNED_COLUMNS]
    return {name: np.zeros(3) for name in names if get_numeric_mask(head, name).mean() > 0.3}


def _compute_moments(values: np.ndarray) -> np.ndarray:
    finite = values[np.isfinite(values)]
    return np.array([len(finite), finite.sum(), np.square(finite).sum()])


def _trim_footer(table: Table, moments: Moments | None) -> Table:
    """Return the last chunk, `table`, without its footer. `moments` are those of any earlier chunks."""
    moments = _init_moments(table) if moments is None else moments
    start = max(MIN_DATA_ROWS, len(table) - MAX_FOOTER_ROWS)
    columns = {name: coerce_numbers(table, name) for name in moments}
    moments = {name: moments[name] + _compute_moments(columns[name][:start]) for name in moments}
    end = len(table)
    while end > start and _is_note_row(table, end - 1):
        end -= 1
    for index in range(start, end):  # `moments` cover the rows before `index`
        if _is_summary_row(table, index, columns, moments) and all(
            _count_anomalies(table, later, index) or _compute_p_value(columns, moments, later, index) < MAX_P_VALUE
            for later in range(index + 1, end)
        ):
            end = index
            break
        moments = {name: moments[name] + _compute_moments(columns[name][index : index + 1]) for name in moments}
    else:  # without a summary above it, an apparent note may be a data row with missing values
        if end == len(table) or len(table.names) < 3:
            return table
        follows_blank_row = table.row_numbers[end] > table.row_numbers[end - 1] + 1
        has_prefix = has_note_prefix(_get_row_texts(table, end)[0], table.read_options.version)
        if not (follows_blank_row or has_prefix or table.names[0] in columns):
            return table
    preview = ", ".join(filter(None, _get_row_texts(table, end)))[:40]
    log_warning(
        "Left out",
        f"{table.row_unit} {table.row_numbers[end]} of {table.source_name} ({preview!r}), as the table ends in "
        f"{format_count(len(table) - end, 'row')} of sums, means or notes",
    )
    return table.take(slice(end))


def _get_row_texts(table: Table, index: int) -> list[str]:
    return [cast_to_text(cells[index : index + 1])[0].as_py() for cells in table.cells[:MAX_SCANNED_COLUMNS]]


def _is_note_row(table: Table, index: int) -> bool:
    first, *rest = _get_row_texts(table, index)
    return bool(rest) and is_note(first, table.read_options.version) and not any(rest)


def _is_summary_row(table: Table, index: int, columns: dict[str, np.ndarray], moments: Moments) -> bool:
    """Return whether row `index` holds the sums or means of the preceding rows, which `moments` describe."""
    if (p_value := _compute_p_value(columns, moments, index, index)) < MAX_P_VALUE_IF_ANOMALOUS:
        return p_value < MAX_P_VALUE or _count_anomalies(table, index, index) > 0
    # It may be the total of a different set of rows. Require many anomalous cells, and large values or a label.
    numeric = [values for values in columns.values() if np.isfinite(values[index])]
    is_large = numeric and all(values[index] > 3 * np.fmax.reduce(abs(values[:index])) for values in numeric)
    is_candidate = is_large or any(map(TOTAL_LABEL.fullmatch, _get_row_texts(table, index)[:2]))
    min_anomaly_count = max(2, min(len(table.names), MAX_SCANNED_COLUMNS) / 3)
    return is_candidate and _count_anomalies(table, index, index) >= min_anomaly_count


def _compute_p_value(columns: dict[str, np.ndarray], moments: Moments, index: int, end: int) -> float:
    """Estimate the probability that a data row is as close as row `index` to the sums or means of rows [0, `end`)."""
    p_value = 1.0
    match_count = mismatch_count = 0
    for name, values in columns.items():
        count, total, sum_of_squares = moments[name]
        if not np.isfinite(value := values[index]) or count < MIN_DATA_ROWS:
            continue
        mean = total / count
        scale = max(max(sum_of_squares / count - mean**2, 0) ** 0.5, abs(value - mean), 1e-300)
        decimals = next((digits for digits in range(12) if round(value, digits) == value), 12)
        rounding_error = 0.5 * 10.0**-decimals + 1e-9 * abs(value)
        # Each term of a sum may have been rounded too.
        tolerances = {mean: rounding_error, total: rounding_error * (1 + count**0.5 if decimals else 1)}
        if matched := [tolerance for summary, tolerance in tolerances.items() if abs(value - summary) <= tolerance]:
            match_count += 1
            if not (values[:end] == value).any():  # a value that also occurs in the data is no evidence
                p_value *= min(1, 2 * matched[0] / scale)
        else:
            mismatch_count += 1
    return p_value * math.comb(match_count + mismatch_count, match_count) if match_count >= mismatch_count else 1.0


def _count_anomalies(table: Table, index: int, end: int) -> int:
    """Count the cells of row `index` that rows [0, `end`) lack: a blank, a new category, or text among numbers."""
    data_rows = table.take(slice(max(0, end - 1000), end))
    candidate = table.take(slice(index, index + 1))
    anomaly_count = 0
    for name in data_rows.readable_names[:MAX_SCANNED_COLUMNS]:
        texts, cell = data_rows.get_text(name), candidate.get_text(name)[0].as_py()
        if not (pc.equal(texts, cell).true_count or get_numeric_mask(candidate, name)[0]):
            is_categorical = len(texts.unique()) < len(texts) / 4
            anomaly_count += not cell or is_categorical or bool(get_numeric_mask(data_rows, name).any())
    return anomaly_count
