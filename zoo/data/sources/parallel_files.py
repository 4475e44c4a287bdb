"""Reading a parallel corpus: files whose lines correspond, such as train.de and train.en."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from zoo.errors import ZooError
from zoo.readers.multi_file import TABLE_SUFFIXES, get_format_suffix
from zoo.storage.locations import DataLocation
from zoo.utils.formatting import format_path
from zoo.utils.log import discard_message, redirect_logs


@dataclass(frozen=True)
class ParallelFiles:
    """The source files and the target files of a parallel corpus."""

    source_name: str
    sources: DataLocation
    targets: DataLocation

    def read_aligned_lines(self, read_lines: Callable[[Path], Iterator[str]]) -> list[Iterator[str]]:
        """Return iterators over the source lines and the target lines. Raise if their counts differ."""
        if len(self.sources.paths) != len(self.targets.paths):
            raise ZooError(f"{self.sources!r} and {self.targets!r} have different numbers of files.")
        for pair in zip(self.sources.paths, self.targets.paths, strict=True):
            with redirect_logs(discard_message):
                line_counts = [sum(1 for _ in read_lines(path)) for path in pair]
            if line_counts[0] != line_counts[1]:
                raise ZooError(
                    f"{format_path(pair[0])} has {line_counts[0]:,} lines, but {format_path(pair[1])} has "
                    f"{line_counts[1]:,}. Parallel files must match line by line."
                )
        return [chain.from_iterable(map(read_lines, side.paths)) for side in (self.sources, self.targets)]


def find_parallel_files(location: object, suffixes: tuple[str, ...]) -> ParallelFiles | None:
    """Return the parallel files at `location`, or None if it is a table.

    `location` may be their common stem (train), one of them (train.de) or both. `suffixes` has one entry for each of
    `data.source` and `data.target` that is set.
    """
    if not isinstance(location, DataLocation) or get_format_suffix(Path(location.names[0])) in TABLE_SUFFIXES:
        return None
    if len(suffixes) == 2 and not Path((stem := location.with_suffix(suffixes, "")).names[0]).is_file():
        sources, targets = (location.with_suffix(suffixes, suffix) for suffix in suffixes)
        if sources.exists() or targets.exists():
            return ParallelFiles(repr(stem), sources, targets)
    if len(suffixes) < 2 and not location.exists():
        raise ZooError(
            f"{location!r} does not exist. For parallel files such as train.de and "
            "train.en, add `data.source=de` `data.target=en`"
        )
    return None
