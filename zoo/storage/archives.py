"""Extracting zip and tar archives into the cache."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import IO

from zoo.errors import ZooError
from zoo.readers.file_discovery import is_visible
from zoo.storage.cache import get_or_build_entry
from zoo.utils.console import ProgressReporter
from zoo.utils.formatting import format_path, register_path_alias

ARCHIVE_SUFFIX = r"(?i:\.(?:zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz))"
EXTRACTION_VERSION = 2  # increment it when the names or the selection of the extracted members change
CORRUPT_ARCHIVE_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError),
    *(RuntimeError, KeyError),  # encryption, an unknown compression method, or a link to a missing member
)
ArchiveMember = tuple[str, int, IO[bytes] | None]  # name, size and contents (None unless it is a file)


def is_archive(path: Path) -> bool:
    return re.search(f"{ARCHIVE_SUFFIX}$", path.name) is not None and path.is_file()


def extract_archive(archive: Path) -> Path:
    """Extract `archive` into the cache unless it is there, and return a directory that is named after it."""
    stem = re.sub(f"{ARCHIVE_SUFFIX}$", "", archive.name).strip(".") or "archive"
    iter_members = _iter_zip_members if archive.suffix.lower() == ".zip" else _iter_tar_members

    def extract_members(entry: Path) -> None:
        (entry / stem).mkdir()
        free_bytes = shutil.disk_usage(entry).free
        try:
            with ProgressReporter("Unpacking", None) as progress:
                for name, size, contents in iter_members(archive):
                    if (free_bytes := free_bytes - size) < 0:
                        raise OSError(f"the contents of {format_path(archive)} exceed the free disk space")
                    if contents and (components := _split_member_path(name, archive)):
                        _write_member(entry.joinpath(stem, *components), contents)
                        progress.advance()
        except CORRUPT_ARCHIVE_ERRORS as error:
            raise ZooError(f"Could not unpack {format_path(archive)}: {error}.") from error

    entry = get_or_build_entry(("archive", str(archive.absolute())), [archive], extract_members, EXTRACTION_VERSION)
    register_path_alias(entry / stem, format_path(archive))
    return entry / stem


def _split_member_path(name: str, archive: Path) -> tuple[str, ...]:
    """Return the components of a member's relative path, or () for a hidden file. Raise ZooError for ".."."""
    path = PureWindowsPath(name)  # splits at both / and \
    if ".." in path.parts:
        raise ZooError(f"{format_path(archive)} has a member whose path is outside the archive: {name!r}.")
    components = path.parts[1:] if path.anchor else path.parts
    return components if all(map(is_visible, components)) else ()


def _write_member(path: Path, contents: IO[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(contents, file)


def _iter_zip_members(path: Path) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(("/", "\\")):
                with archive.open(member) as contents:
                    yield _decode_zip_name(member), member.file_size, contents


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Return the member's name: code page 437 if it lacks the UTF-8 flag and is not valid UTF-8.

    macOS and Linux write UTF-8 without the flag.
    """
    with suppress(UnicodeError):
        if not member.flag_bits & 0x800:
            return member.filename.encode("cp437").decode()
    return member.filename


def _iter_tar_members(path: Path) -> Iterator[ArchiveMember]:
    with tarfile.open(path) as archive:
        for member in archive:
            yield member.name, member.size, archive.extractfile(member)
        # tarfile treats a truncated or corrupt header as the end of the archive. A valid end is a block of zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is truncated")
