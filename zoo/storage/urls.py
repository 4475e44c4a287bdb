"""Recognizing, normalizing and redacting URLs. zoo never stores or prints their credentials."""

import posixpath
import re

from zoo.utils.files import compute_digest

URL_PATTERN = re.compile(r"([a-zA-Z][\w+.-]+::)*[a-zA-Z][\w+.-]+://")
HTTP_PATTERN = re.compile(r"(?i)\bhttps?://")
LOCAL_PROTOCOL = re.compile(r"^(\w+::)*(file|local)://")
CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^/]*@|(?<=://)[^/:]+:[^@]*@")
# Marks a URL that comes from a checkpoint. Such a URL resolves to its cached copy, and is never opened.
CACHE_ONLY_PREFIX = "fetched::"
PROTOCOL_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}


def is_url(name: object) -> bool:
    return isinstance(name, str) and URL_PATTERN.match(name) is not None


def redact_url(url: str) -> str:
    """Return `url` without a user and password, and with its query, which may be a signature, replaced by a hash."""
    url = url.removeprefix(CACHE_ONLY_PREFIX)
    base, _, query = url.partition("?")
    if query and (HTTP_PATTERN.search(base) or "=" in query):  # otherwise "?" is a wildcard
        return f"{CREDENTIALS_PATTERN.sub('', base)}#{compute_digest(query)[:8]}"
    return CREDENTIALS_PATTERN.sub("", url)


def normalize_url(url: str) -> str:
    """Return a form of `url` for comparison: no credentials, chain prefix or redundant slashes."""
    protocol, _, path = redact_url(url).partition("://")
    protocol = protocol.rpartition("::")[2].lower()
    return f"{PROTOCOL_ALIASES.get(protocol, protocol)}://{posixpath.normpath(path.lstrip('/'))}"


def mark_cache_only(value: object) -> object:
    """Return a checkpoint's option `value` with CACHE_ONLY_PREFIX before each string that contains a URL."""
    if isinstance(value, list | tuple):
        return list(map(mark_cache_only, value))
    has_url = isinstance(value, str) and "://" in value
    return CACHE_ONLY_PREFIX + str(value).removeprefix(CACHE_ONLY_PREFIX) if has_url else value


def unmark_cache_only(value: object) -> object:
    """Return the option `value` as it was before `mark_cache_only`."""
    if isinstance(value, list | tuple):
        return list(map(unmark_cache_only, value))
    return value.removeprefix(CACHE_ONLY_PREFIX) if isinstance(value, str) else value
