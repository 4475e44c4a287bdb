"""Downloading the files of an fsspec URL into a cache entry, which is called its mirror."""

import glob
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from zoo.errors import ZooError
from zoo.storage.cache import find_latest_entry, get_or_build_entry
from zoo.storage.patterns import is_visible_match, split_pattern
from zoo.storage.urls import CACHE_ONLY_PREFIX, HTTP_PATTERN, redact_url
from zoo.utils.clock import pause_clock
from zoo.utils.console import ProgressReporter
from zoo.utils.formatting import format_count, register_path_alias
from zoo.utils.log import log_info

RETRY_DELAYS = (0.5, 2.0)  # in seconds, before each retry
DOWNLOAD_THREADS = 8
# The keys in fsspec's file info, across stores, whose values change with a file's contents.
VERSION_KEY_PATTERN = re.compile(
    r"(?i)etag|md5|digest|mtime|modified|modify|modification|updated|created|oid|sha|blob_id|_hash"
)
VERSIONS_FILE = ".versions"  # in a mirror: the version of each file, by its relative path
NAME_FILE = ".name"  # in a mirror: the relative path or pattern that the URL names


class DataNotFoundError(ZooError):
    """A path, pattern or URL matches no file."""


class RemoteStore:
    """The fsspec file system of one URL. Its errors are raised as ZooError, without the URL's credentials."""

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self.url, self.redacted_url = url, redact_url(url)
        try:  # a cached instance would return the directory listings of an earlier command
            self.fs, self.path = url_to_fs(url, skip_instance_cache=True)
        except Exception as error:  # an unknown protocol, a missing package or a refused login
            raise ZooError(f"Could not open {self.redacted_url}: {self._format_cause(error)}") from error

    def call_with_retries[T](self, verb: str, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, retrying unless a file is missing or forbidden. `verb` is for the message."""
        delays = list(RETRY_DELAYS)
        while True:
            try:
                return function(*args)
            except Exception as error:  # each store's library has its own exception types
                if delays and not isinstance(error, FileNotFoundError | PermissionError):
                    time.sleep(delays.pop(0))
                    continue
                error_type = DataNotFoundError if isinstance(error, FileNotFoundError) else ZooError
                raise error_type(f"Could not {verb} {self.redacted_url}: {self._format_cause(error)}") from None

    def _format_cause(self, error: BaseException) -> str:
        is_not_found = isinstance(error, FileNotFoundError)
        if is_not_found and not (HTTP_PATTERN.match(self.url) and error.__cause__):
            return "it does not exist."
        cause = error.__cause__ if is_not_found else error
        return re.sub(r"\w+://\S+", lambda url: redact_url(url[0]), str(cause) or repr(cause))

    def list_files(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's info for each file that the URL names. An HTTP URL always names one file."""
        if HTTP_PATTERN.match(self.url):
            return {self.path: self.fs.info(self.path)}
        # `*` and `?` also match themselves, so only a name with brackets needs a request.
        base, pattern = split_pattern(self.path, lambda path: "[" in path and self.fs.exists(path))
        if pattern:
            matches = self.fs.glob(glob.escape(base) + pattern, detail=True)
        else:
            matches = {self.path: self.fs.info(self.path)}
        infos: dict[str, Any] = {}
        for path, info in matches.items():
            infos |= self.fs.find(path, detail=True) if info["type"] == "directory" else {path: info}
        # A path that ends in "/" is the empty object that a web console creates for a directory.
        files = {path: infos[path] for path in sorted(infos) if path[-1] != "/" and is_visible_match(path, self.path)}
        if not files:
            raise FileNotFoundError
        return files

    def download_file(self, path: str, size: int | None, local: Path) -> None:
        """Download `path` to `local`. Raise OSError if it does not have the expected `size`."""
        local.parent.mkdir(parents=True, exist_ok=True)
        self.fs.get_file(path, str(local))
        if size is not None and (received := local.stat().st_size) != size:
            raise OSError(f"received {received:,} of the {size:,} bytes of {local.name}.")


def get_file_version(info: dict[str, Any]) -> str | None:
    """Return a string that changes with the file's contents, or None if its fsspec `info` has no such key."""
    items = sorted((key, str(value)) for key, value in info.items() if VERSION_KEY_PATTERN.search(key))
    return repr([info.get("size"), *items]) if items else None


def fetch_url(url: str, option_name: str) -> tuple[Path, str]:
    """Return the mirror of `url`, downloading any changed files, and the URL's path or pattern relative to it."""
    name = redact_url(url)
    is_cache_only = url.startswith(CACHE_ONLY_PREFIX)
    mirror = find_latest_entry(("remote", name)) if is_cache_only else _download_to_cache(RemoteStore(url))
    if mirror is None:
        raise DataNotFoundError(
            f"This checkpoint names {name}, and the cache has no copy of it. zoo opens only the "
            f"URLs that you name. If you trust it: `{option_name}={name}`"
        )
    register_path_alias(mirror, name.partition("://")[0] + ":/")
    return mirror, (mirror / NAME_FILE).read_text("utf-8")


@pause_clock()
def _download_to_cache(store: RemoteStore) -> Path:
    files = store.call_with_retries("read", store.list_files)
    sizes = {path: info.get("size") for path, info in files.items()}
    versions = {_get_mirror_path(path): get_file_version(info) for path, info in files.items()}
    key = "remote", store.redacted_url

    def build_mirror(mirror: Path) -> None:
        def download_file(path: str) -> None:
            store.call_with_retries("download", store.download_file, path, sizes[path], mirror / _get_mirror_path(path))

        reused = _copy_unchanged_files(find_latest_entry(key), mirror, versions)
        changed = [path for path in files if _get_mirror_path(path) not in reused]
        megabytes = sum(sizes[path] or 0 for path in changed) / 1e6
        summary = f"{store.redacted_url}: {format_count(len(changed), 'file')}, {megabytes:,.1f} MB"
        log_info("Download", summary + (f" ({len(reused):,} unchanged)" if reused else ""))
        with ProgressReporter("Download", len(changed)) as progress, ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            for _ in pool.map(download_file, changed):
                progress.advance()
        (mirror / NAME_FILE).write_text(_get_mirror_path(store.path), "utf-8")
        (mirror / VERSIONS_FILE).write_text(json.dumps(versions), "utf-8")

    # A file without a version may have changed, so a random version forces a download.
    version = [*versions.items()] if all(versions.values()) else secrets.token_hex()
    return get_or_build_entry(key, [], build_mirror, version)


def _copy_unchanged_files(old_mirror: Path | None, new_mirror: Path, versions: dict[str, str | None]) -> set[str]:
    """Copy the files that `old_mirror` has at the given `versions`, and return their names."""
    if not (old_mirror and (old_mirror / VERSIONS_FILE).is_file()):
        return set()
    old_versions = json.loads((old_mirror / VERSIONS_FILE).read_bytes())
    names = {name for name, value in versions.items() if value and old_versions.get(name) == value}
    for name in names:
        (new_mirror / name).parent.mkdir(parents=True, exist_ok=True)
        # Not a hard link: linking and unlinking change the ctime, which is in both manifests.
        shutil.copyfile(old_mirror / name, new_mirror / name)
    return names


def _get_mirror_path(path: str) -> str:
    """Return the relative path of a remote file in its mirror."""
    if HTTP_PATTERN.match(path):
        address = urlsplit(redact_url(path))
        path = f"{address.netloc}/{unquote(address.path).strip('/') or 'index'}"
    path = path.replace("\\", "/").replace(":", "_") if os.name == "nt" else path
    components = PurePosixPath(path.lstrip("/")).parts
    if ".." in components:
        raise ZooError(f"The remote name {path!r} resolves to a path outside its directory.")
    return "/".join(components)
