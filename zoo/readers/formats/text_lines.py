"""Reading text files by line, with decoding errors reported as ZooError."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from zoo.errors import ZooError
from zoo.utils.formatting import format_count, format_path
from zoo.utils.log import log_warning

MAX_LINE_LENGTH = 10_000_000
NEWLINE_SAMPLE_SIZE = 1_000_000


@contextmanager
def open_text(path: Path, encoding: str, newline: str = "") -> Iterator[TextIO]:
    """Open a text file, which may be gzipped, and skip its byte-order mark. Line endings are not translated."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError as error:
        raise ZooError(
            f"`data.encoding={encoding}` is not a known text encoding. Use one such as utf-8 or cp1252."
        ) from error
    try:
        with opener(path, "rt", encoding=codec, newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise ZooError(
            f"{format_path(path)} is not {encoding.upper()} text ({error}).\nSave it as UTF-8, or set "
            "its encoding, such as `data.encoding=cp1252` or `data.encoding=utf-16`."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZooError(f"Could not read {format_path(path)}: {cause}.") from error


def read_block(file: TextIO, path: Path, size: int = 0) -> str:
    """Read `size` characters, and then to the end of the line. Raise ZooError for a NUL or an overlong line."""
    start = file.read(size) if size else ""
    if len(rest := file.readline(MAX_LINE_LENGTH + 1)) > MAX_LINE_LENGTH:
        raise ZooError(f"{format_path(path)} has a line of more than {MAX_LINE_LENGTH:,} characters, the limit.")
    if "\0" in (block := start + rest):
        if block.count("\0") > len(block) / 10:  # as in UTF-16
            raise UnicodeError("it contains NUL bytes")
        index = block.index("\0")
        raise ZooError(
            f"{format_path(path)} has a NUL character in {block[max(0, index - 30) : index + 30]!r}.\n"
            "Remove it or, if the file is UTF-16, add `data.encoding=utf-16`."
        )
    return block


def read_lines(path: Path, encoding: str, newline: str = "") -> Iterator[str]:
    """Yield the lines with their line endings: `newline`, or by default any of LF, CRLF and CR."""
    with open_text(path, encoding, newline) as file:
        while line := read_block(file, path):
            yield line


def read_line_samples(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines of a file with one sample per line. A line break of another style becomes a space."""
    with open_text(path, encoding) as file:
        head = read_block(file, path, NEWLINE_SAMPLE_SIZE)
    crlf_count = head.count("\r\n")
    lf_count = head.count("\n") - crlf_count
    cr_count = len(re.findall("\r(?!\r*\n)", head))
    # Concatenated files mix LF and CRLF, so LF ends a line unless it is rare.
    newline = "\r\n" if crlf_count > 10 * lf_count > 0 else "\n"
    if cr_count > crlf_count + lf_count:
        newline = "\r"
    stray_count = 0
    for line in read_lines(path, encoding, newline):
        text, break_count = re.subn("[\r\n]+", " ", line.strip("\r\n"))
        stray_count += break_count
        yield text
    if stray_count:
        log_warning("Joined", f"{format_count(stray_count, 'stray line break')} inside lines of {format_path(path)}")
