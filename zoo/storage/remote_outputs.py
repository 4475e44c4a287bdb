"""Outputs at an fsspec URL, with the same overwrite protection as local ones."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from zoo.errors import ZooError
from zoo.storage.outputs import FileVersions, OutputTarget, list_file_names
from zoo.storage.remote import DataNotFoundError, RemoteStore, get_file_version
from zoo.storage.urls import HTTP_PATTERN, LOCAL_PROTOCOL, is_url, redact_url
from zoo.utils.files import open_staging_directory


def create_output_target(output: Any, overwrite: bool, inputs: Collection[object]) -> OutputTarget:
    """Return the local or remote target for `output`, a path or a URL."""
    if not is_url(output) or LOCAL_PROTOCOL.match(output):
        path = Path(LOCAL_PROTOCOL.sub("", output) if is_url(output) else output).expanduser()
        # `missing/../out` cannot be opened until it is resolved.
        return OutputTarget(path.resolve() if ".." in path.parts else path, overwrite, False, inputs)
    if HTTP_PATTERN.match(output):
        raise ZooError("`output` cannot be an HTTP URL. Use a local path, or an object store URL such as s3://")
    return RemoteOutputTarget(Path(redact_url(output)), overwrite, False, inputs, output.rstrip("/"))


@dataclass(frozen=True)
class RemoteOutputTarget(OutputTarget):
    """An output that is written locally and uploaded when complete. `path` is used only for its name."""

    url: str = ""

    @property
    def location(self) -> str:
        return redact_url(self.url)

    @cached_property
    def store(self) -> RemoteStore:
        return RemoteStore(self.url)

    def _get_remote_path(self, name: str) -> str:
        return f"{self.store.path}/{name}".rstrip("/")

    def _get_file_info(self, name: str) -> dict[str, Any]:
        self.store.fs.invalidate_cache()
        with suppress(DataNotFoundError):
            return self.store.call_with_retries("write", self.store.fs.info, self._get_remote_path(name))
        return {}

    def _resolve_target(self, name: str) -> str:
        return f"{self.location}/{name}".rstrip("/")

    def _get_file_type(self, name: str) -> str | None:
        return self._get_file_info(name).get("type")

    def _get_version(self, name: str) -> str | None:
        return get_file_version(self._get_file_info(name))

    def _walk_directory(self, directory: str) -> list[str]:
        paths = self.store.call_with_retries("read", self.store.fs.find, directory)
        return [path.rpartition("/")[2] for path in paths]

    def _list_names(self) -> set[str]:
        paths = self.store.call_with_retries("write", self.store.fs.find, self.store.path)
        prefix_length = len(self.store.path) + 1
        return {path[prefix_length:].partition("/")[0] for path in paths if not path.endswith("/")}

    @contextmanager
    def stage_file(self) -> Iterator[Path]:
        self.validate_writable()
        with open_staging_directory(Path(gettempdir())) as staging:
            yield staging / "new"
            self.validate_writable()
            self._upload_file(staging / "new", "")

    @contextmanager
    def stage_directory(self, remove_obsolete: bool = False) -> Iterator[Path]:
        with open_staging_directory(Path(gettempdir())) as staging:
            (directory := staging / "new").mkdir()
            yield directory
            self.validate_writable(new_names := list_file_names(directory))
            if remove_obsolete:
                for name in self.find_obsolete_files(new_names):
                    self.store.call_with_retries("write", self.store.fs.rm_file, self._get_remote_path(name))
            versions: FileVersions = dict.fromkeys(new_names)
            try:
                for name in new_names:
                    versions[name] = self._upload_file(directory / name, name)
            finally:
                if remove_obsolete:
                    self.write_manifest(versions)

    def _upload_file(self, local: Path, name: str) -> str | None:
        """Upload `local` as `name`, then record and return its version."""
        self.store.call_with_retries("write", self.store.fs.put_file, str(local), self._get_remote_path(name))
        self.record_versions({name: (version := self._get_version(name))})
        return version
