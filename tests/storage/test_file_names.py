"""Names with brackets or in code page 437, job artifacts, and the reuse of downloads."""

import shutil
import zipfile
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import TINY_TABLE_COMMAND, get_scores, load_latest_checkpoint, make_churn_rows, run_cli, write_csv

from zoo.readers.multi_file import list_table_files
from zoo.storage.locations import DataLocation

ARTIFACTS = (
    "_temporary/0/_temporary/attempt_1/part-1.csv",
    "year=2024/_temporary/0/part-1.csv",
    ".spark-staging-1/part-1.csv",
    "_spark_metadata/0.json",
    "__magic/job-1/part-1.csv",
    "_task_tmp.-ext-10000/part-1.csv",
)


@pytest.fixture
def memory_filesystem():
    yield (filesystem := fsspec.filesystem("memory"))
    filesystem.store.clear()
    filesystem.pseudo_dirs[:] = [""]


def read_table_files(name):
    return [path.read_text() for path in list_table_files(DataLocation.from_value(name, "data.train").local_source)]


def write_files(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_zip_names_without_the_utf8_flag(encoding):
    placeholder = b"#" * len(encoded := "Äpfel".encode(encoding))
    with zipfile.ZipFile("fruit.zip", "w") as archive:
        for name in (placeholder.decode(), "Birnen", "Süßes"):
            archive.writestr(f"{name}/0.txt", "text")
    Path("fruit.zip").write_bytes(Path("fruit.zip").read_bytes().replace(placeholder, encoded))
    directory = DataLocation.from_value("fruit.zip", "data.train").path
    assert {path.name for path in directory.iterdir()} == {"Äpfel", "Birnen", "Süßes"}


@pytest.mark.parametrize("directory", ["project [2]", "project {1..2}", "project ?", "project.zip"])
def test_the_working_directory_is_not_a_pattern(directory, monkeypatch):
    write_files({f"{directory}/parts/{n}.csv": str(n) for n in range(3)})
    write_files({"project 2/parts/0.csv": "another project"})
    monkeypatch.chdir(directory)
    shutil.make_archive("archive", "zip", "parts")
    for name in ("parts/[01].csv", "part*/{0..1}.csv", "archive.zip/[01].csv"):
        assert read_table_files(name) == read_table_files(DataLocation.from_value(name, "").serialized) == ["0", "1"]


def test_a_checkpoints_pattern_under_brackets_matches_from_any_directory(monkeypatch):
    Path("project [2024]").mkdir()
    monkeypatch.chdir("project [2024]")
    write_csv("p0.csv", make_churn_rows(50))
    write_csv("p1.csv", make_churn_rows(50, seed=1))
    run_cli(f"{TINY_TABLE_COMMAND} --data.target status --trainer.max_epochs 1 --data.train p*.csv")
    assert load_latest_checkpoint()["datamodule_hyper_parameters"]["train"] == str(Path.cwd() / "p*.csv")
    monkeypatch.chdir("..")
    assert get_scores(checkpoint="'project [2024]/runs/*/*/checkpoints/best.ckpt'")["samples"] == 10


def test_remote_names_with_brackets(memory_filesystem):
    memory_filesystem.pipe({"/sales [1]/a [2].csv": b"a", "/sales [1]/b.csv": b"b", "/sales 1/c.csv": b"c"})
    assert read_table_files("memory://sales [1]/a [2].csv") == ["a"]
    assert read_table_files("memory://sales [1]") == read_table_files("memory://sales [1]/*.csv") == ["a", "b"]
    assert read_table_files("memory://sales [1]/[bc].csv") == ["b"]
    assert read_table_files("memory://sales [0-9]/*.csv") == ["c"]


def test_job_artifacts_are_skipped_locally_in_archives_and_remotely(memory_filesystem):
    contents = {f"out/{name}": "partial" for name in ARTIFACTS} | {"out/part-0.csv": "committed"}
    write_files(contents)
    memory_filesystem.pipe({name: text.encode() for name, text in contents.items()})
    shutil.make_archive("out", "gztar", "out")
    for root in ("out", "out.tar.gz", "memory://out"):
        for pattern in ("", "/*", "/**/*.csv"):
            assert read_table_files(root + pattern) == ["committed"], root + pattern
    assert not list(Path("cache").rglob("part-1.csv"))
    assert read_table_files(f"out/{ARTIFACTS[0]}") == ["partial"]


@pytest.mark.parametrize("version_key", ["blob_id", "ETag"])  # as hf:// and s3:// name it
def test_only_changed_remote_files_are_downloaded(memory_filesystem, monkeypatch, version_key):
    def get_info(self, path, **options):
        info = original_info(self, path, **options)
        if info.pop("created", None):
            info[version_key] = self.cat_file(path).hex()
        return info

    def find_files(self, path, **options):
        return {name: get_info(self, name) for name in self.store if name.startswith(path)}

    def get_file(self, path, destination):
        downloads.append(Path(path).name)
        Path(destination).write_bytes(self.cat_file(path))

    downloads, original_info = [], MemoryFileSystem.info
    for name, method in (("info", get_info), ("find", find_files), ("get_file", get_file)):
        monkeypatch.setattr(MemoryFileSystem, name, method)
    memory_filesystem.pipe({f"/data/{name}.csv": name.encode() for name in "abc"})
    assert read_table_files("memory://data") == read_table_files("memory://data") == ["a", "b", "c"]
    memory_filesystem.pipe({"/data/b.csv": b"B", "/data/d.csv": b"d"})
    memory_filesystem.rm_file("/data/c.csv")
    assert read_table_files("memory://data") == read_table_files("memory://data") == ["a", "B", "d"]
    assert sorted(downloads) == ["a.csv", "b.csv", "b.csv", "c.csv", "d.csv"]
