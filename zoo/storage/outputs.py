"""Overwrite protection and atomic writes for every command's output.

zoo replaces only files that it wrote. It records a hash of each, so a file that the user has edited is protected too.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from zoo.errors import ZooError
from zoo.readers.file_discovery import walk_file_names
from zoo.storage.input_paths import InputPaths
from zoo.utils import files
from zoo.utils.formatting import format_path

FileVersions = dict[str, str | None]  # by name relative to the output, where "" is the output itself


@dataclass(frozen=True)
class OutputTarget:
    """A local file or directory that a command writes."""

    path: Path
    overwrite: bool = False  # whether files that zoo did not write may be replaced
    is_in_run: bool = False  # at its default path in a run directory, where a file without a record counts as zoo's
    inputs: Collection[object] = ()  # the path specs of the command's inputs, which are never replaced

    @property
    def location(self) -> Path | str:
        """The path or URL to show to the user."""
        return self.path

    def validate_writable(self, names: Iterable[str] = ("",)) -> None:
        """Raise ZooError unless this file, or the files `names` in this directory, may be written.

        Every command calls this for each of its outputs.
        """
        for name in names:
            target, file_type = self._resolve_target(name), self._get_file_type(name)
            is_foreign = file_type is not None and not (file_type == "file" and self._is_written_by_zoo(name))
            if self._input_paths.contains(target, include_directories=is_foreign):
                raise ZooError(
                    f"Writing {format_path(target)} would overwrite the input or the model's own data. "
                    "Choose another `output`."
                )
            if not self.is_in_run and self._input_paths.would_include(target, self._walk_directory):
                raise ZooError(
                    f"{format_path(target)} would be read as part of the input or the model's own data. "
                    "Choose an `output` outside that directory or pattern."
                )
            if is_foreign and not (file_type == "file" and self.overwrite):
                raise ZooError(
                    f"{format_path(target)} exists, and zoo did not write it, or it has changed since.\n"
                    "Choose another `output`" + (", or add `overwrite=true`" if file_type == "file" else ".")
                )

    def has_foreign_files(self, marker: str) -> bool:
        """Return whether this directory has files that no export wrote, and lacks an export's file named `marker`."""
        exported = {name.partition("/")[0] for name in self.read_manifest()}
        return not (self._is_written_by_zoo(marker) or self._list_names() <= exported)

    @contextmanager
    def stage_file(self) -> Iterator[Path]:
        """Yield a temporary path to write to. It replaces the output if the block succeeds."""
        self.validate_writable()
        with files.atomic_write(self.path.resolve()) as temporary:
            yield temporary
            self.validate_writable()  # the block may have run for hours
            self.record_versions({"": _hash_file(temporary)})

    @contextmanager
    def stage_directory(self, remove_obsolete: bool = False) -> Iterator[Path]:
        """Yield an empty temporary directory. Its files are moved into the output if the block succeeds.

        With `remove_obsolete`, the unchanged files of the previous export are removed.
        """
        directory = self.path.resolve()
        is_new = not directory.exists()
        try:
            with files.open_staging_directory(directory) as staging:
                (staging / "new").mkdir()
                yield staging / "new"
                self._commit_staged_files(staging, directory, remove_obsolete)
        except OSError as error:
            raise ZooError(f"Could not write {format_path(self.path)}: {error.strerror or error}.") from error
        finally:
            if is_new:
                with suppress(OSError):
                    directory.rmdir()  # if it is still empty

    def _commit_staged_files(self, staging: Path, directory: Path, remove_obsolete: bool) -> None:
        new_names = list_file_names(staging / "new")
        self.validate_writable(new_names)
        for name in new_names:
            files.fsync_file(staging / "new" / name)
        versions: FileVersions = {name: _hash_file(staging / "new" / name) for name in new_names}
        obsolete = self.find_obsolete_files(new_names) if remove_obsolete else {}
        # Recorded before the moves, so that a later command can replace the files of a killed process.
        self.record_versions(versions)
        if remove_obsolete:
            self.write_manifest(obsolete | versions)
        # Move all old files out before moving any new one in, so that a killed process cannot mix the two versions.
        old_names = [name for name in (*obsolete, *new_names) if (directory / name).exists()]
        moves = [(directory / name, staging / "old" / name) for name in old_names]
        moves += [(staging / "new" / name, directory / name) for name in new_names]
        completed_moves = []
        try:
            for source, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                completed_moves.append((source.rename(destination), source))
        except BaseException:
            for moved, source in reversed(completed_moves):
                moved.rename(source)
            raise

    # Access to the file system, which `RemoteOutputTarget` overrides.

    def _resolve_target(self, name: str) -> Path | str:
        """Return the path that a write to `name` reaches, through symlinks and `..`."""
        return (self.path / name).resolve()

    def _get_file_type(self, name: str) -> str | None:
        """Return "file" for a regular file, None if `name` does not exist, or another string."""
        path = (self.path / name).resolve()
        if not path.exists():
            return None
        return "file" if path.is_file() else "other"

    def _get_version(self, name: str) -> str | None:
        """Return a string that changes with the contents of `name`, or None if it is not a file."""
        path = (self.path / name).resolve()
        return _hash_file(path) if path.is_file() else None

    def _walk_directory(self, directory: str) -> Iterable[str]:
        return walk_file_names(Path(directory))

    def _list_names(self) -> set[str]:
        """Return the names of the direct children, or {""} if the output is not a directory."""
        directory = self.path.resolve()
        if not directory.is_dir():
            return {""} if directory.exists() else set()
        return {path.name for path in directory.iterdir() if not files.is_staging_directory(path)}

    # Records in the state directory. If one cannot be written, the next write needs `overwrite`.

    @cached_property
    def _input_paths(self) -> InputPaths:
        return InputPaths(self.inputs)

    def _is_written_by_zoo(self, name: str) -> bool:
        """Return whether the file `name` is unchanged since zoo wrote it."""
        try:
            versions = files.get_state_path("outputs", self._resolve_target(name)).read_text("utf-8")
        except OSError:
            return self.is_in_run
        return self._get_version(name) in versions.splitlines()

    def record_versions(self, versions: FileVersions) -> None:
        """Record each file's new version. If zoo wrote the current one, keep it too, as the write may fail."""
        for name, version in versions.items():
            current = self._get_version(name) if self._is_written_by_zoo(name) else None
            with suppress(ZooError):
                record = files.get_state_path("outputs", self._resolve_target(name))
                files.atomic_write_text(record, "\n".join(filter(None, (current, version))))

    def read_manifest(self) -> FileVersions:
        """Return the files of the previous export to this directory."""
        with suppress(OSError):
            return json.loads(files.get_state_path("manifests", self._resolve_target("")).read_bytes())
        return {}

    def write_manifest(self, versions: FileVersions) -> None:
        with suppress(ZooError):
            files.atomic_write_text(files.get_state_path("manifests", self._resolve_target("")), json.dumps(versions))

    def find_obsolete_files(self, new_names: Collection[str]) -> FileVersions:
        """Return the previous export's files that are unchanged, and are neither inputs nor in `new_names`."""
        return {
            name: version
            for name, version in self.read_manifest().items()
            if name not in new_names
            and version
            and version == self._get_version(name)
            and not self._input_paths.contains(self._resolve_target(name), include_directories=False)
        }


def list_file_names(directory: Path) -> list[str]:
    """Return the relative POSIX paths of the files below `directory`."""
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
