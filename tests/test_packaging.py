"""Installation: the declared dependencies, the wheel, and the scripts of a checkout."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import REPO_ROOT, run_cli_subprocess
from packaging.requirements import Requirement

PYPROJECT = tomllib.loads((REPO_ROOT / "pyproject.toml").read_text())
PYTHON_VERSION = (REPO_ROOT / ".python-version").read_text().strip()


def get_requirements(extra=None, python_version=PYTHON_VERSION):
    project = PYPROJECT["project"]
    requirements = map(Requirement, project["optional-dependencies"][extra] if extra else project["dependencies"])
    environment = {"python_version": python_version}
    return {item.name: item for item in requirements if not item.marker or item.marker.evaluate(environment)}


def test_dependencies_exclude_incompatible_releases():
    requirements = get_requirements()
    assert list(requirements["jsonargparse"].specifier.filter(["4.52", "5.0"])) == ["5.0"]
    assert requirements["jsonargparse"].extras == {"signatures"}
    assert "1.0.1" not in requirements["tokenizers"].specifier
    assert "0.5" not in get_requirements("onnx")["onnxscript"].specifier
    assert "torchtext" not in requirements
    assert all(version in requirements["torch"].specifier for version in ("2.11.0", "2.16.0"))


def test_only_the_onnx_extra_is_refused_on_python_3_15_and_it_states_the_cause():
    assert "1.32" in get_requirements("onnx", "3.14")["onnxruntime"].specifier
    assert "no.build.for.python.3.15" in str(get_requirements("onnx", "3.15")["onnxruntime"].specifier)
    assert all("onnxruntime" not in get_requirements(extra, "3.15") for extra in (None, "s3", "text"))


def test_setup_explains_how_to_install_a_missing_interpreter():
    shutil.copytree(REPO_ROOT / "scripts", "scripts")
    shutil.copy(REPO_ROOT / "pyproject.toml", ".")
    Path(".python-version").write_text("3.99\n")
    result = subprocess.run(["scripts/setup"], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "uv python install 3.99" in result.stderr
    assert not Path(".venv").exists()


def test_every_package_is_in_the_wheel():
    directories = {path.parent for pattern in ("*.py", "*.html") for path in (REPO_ROOT / "zoo").rglob(pattern)}
    expected = {".".join(directory.relative_to(REPO_ROOT).parts) for directory in directories}
    setuptools = PYPROJECT["tool"]["setuptools"]
    assert set(setuptools["packages"]) == expected | setuptools["package-dir"].keys()


@pytest.mark.slow
def test_a_wheel_trains_and_tests_outside_the_checkout_with_empty_stderr(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(REPO_ROOT, "source", ignore=ignored)
    install = ["install", "--no-deps", "--no-build-isolation", "--target", "site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    shutil.rmtree("source")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    fit = run_cli_subprocess("fit --config vit --trainer.max_epochs 1", env=environment)
    test = run_cli_subprocess("test --ckpt_path best.ckpt", env=environment)

    assert (fit.returncode, fit.stderr, test.returncode, test.stderr) == (0, "", 0, "")
    assert "--data.root" in fit.stdout
    assert "runs/vit/version_0/checkpoints/best.ckpt" in test.stdout and "accuracy" in test.stdout
    print_location = [sys.executable, "-c", "import zoo.config.recipes; print(zoo.config.recipes.RECIPE_DIRECTORY)"]
    assert subprocess.check_output(print_location, env=environment, text=True).startswith(str(tmp_path))


def test_builtin_datasets_total_under_three_megabytes():
    assert 0 < sum(path.stat().st_size for path in (REPO_ROOT / "zoo/data/builtin").glob("*.gz")) < 3e6


def test_the_cuda_synchronization_check_covers_only_the_third_step(monkeypatch):
    """A check by batch index would repeat in each epoch, and cover the logging at the end of a short one."""
    modes = []
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    callback = runpy.run_path(REPO_ROOT / "scripts/check_cuda.py")["ForbidSynchronization"]()
    model = SimpleNamespace(device=torch.device("cuda"))
    for step in range(6):
        callback.on_train_batch_end(SimpleNamespace(global_step=step + 1), model, None, None, step % 4)
    assert modes == ["default", "error", "default", "default", "default", "default"]
