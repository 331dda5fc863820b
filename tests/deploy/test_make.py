"""What `make run` does before it installs anything."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import ROOT

CUDA_12 = "--index-url https://download.pytorch.org/whl/cu126"


@pytest.fixture
def checkout(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    return tmp_path


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def old_python(path):
    """It runs `-c` as Python 3.10 would."""
    return program(path, f'exec {sys.executable} -c "import sys; sys.version_info = (3, 10, 13); $2"')


def make(checkout, *arguments):
    environment = {"PATH": f"{checkout}/bin:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}
    return subprocess.run(["make", *arguments], cwd=checkout, env=environment, capture_output=True, text=True)


def test_an_old_python_is_named_and_leaves_nothing(checkout):
    old_python(checkout / "bin/python3")
    result = make(checkout, "run")
    assert result.returncode and "Python 3.11 or later" in result.stderr and "make run PYTHON=" in result.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.slow
def test_an_environment_that_an_old_python_left_is_made_afresh_once(checkout):
    old_python(checkout / ".venv/bin/python")
    (checkout / ".venv/.torch").touch()
    arguments = ".venv/.torch", f"PYTHON={sys.executable}", "TORCH=pip"  # which it has already
    assert not (result := make(checkout, *arguments)).returncode, result.stderr
    assert (checkout / ".venv/bin/python").is_symlink() and "up to date" in make(checkout, *arguments).stdout


@pytest.mark.parametrize(
    ("cards", "index", "warns"),
    [
        ("580.65.06, 9.0", "", False),
        ("570.133.20, 8.9", CUDA_12, False),
        ("580.65.06, 8.0\n580.65.06, 7.0", CUDA_12, False),
        ("570.133.20, 12.0", "", True),
        ("515.105.01, 8.0", "", True),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", "", False),
    ],
)
def test_torch_comes_from_the_index_that_suits_the_driver(checkout, cards, index, warns):
    program(checkout / "bin/nvidia-smi", f'echo "{cards}"')
    result = make(checkout, "--dry-run", "run")
    assert f".venv/bin/pip install {index} 'torch==" in result.stdout and ("to 580" in result.stderr) == warns
