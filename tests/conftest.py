import os
import shutil

import pytest
import torch

from duplex.scheduler.admission import Load
from tests.support.adapters import write_adapters
from tests.support.checkpoints import load, reconfigured, write_checkpoint

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


@pytest.fixture(scope="session", autouse=True)
def calibrations(tmp_path_factory):
    """Calibrated weights are kept out of the user's own cache."""
    os.environ["DUPLEX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", metavar="I/N", help="run every Nth test, starting from the Ith")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index::count]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def any_load(monkeypatch):
    """Admission counts only seats and `duplex` calls' windows, so that a test can show what happens under overload."""
    monkeypatch.setattr(Load, "_shortage", _seats_only)


def _seats_only(load, wanted, count):
    promised = load.census.duplex.pages + wanted.always_speaking * count * wanted.window(load.capacity)
    if (
        promised + (load.census.turn.calls > 0 or not wanted.always_speaking) * load.capacity.window
        > load.capacity.pages
    ):
        return "its cache memory is taken by other calls"
    full = load.census.duplex.calls + load.census.turn.calls + count > load.capacity.sessions
    return f"it takes {load.capacity.sessions} calls at once" if full else None


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def window_folder(tiny_folder):
    """Makes the tiny checkpoint with another context."""

    def make(context):
        folder = tiny_folder.with_name(f"context-{context}")
        return folder if folder.exists() else reconfigured(shutil.copytree(tiny_folder, folder), context=context)

    return make


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """The conformance model. A test may drive it, or serve it, as long as it leaves no call running."""
    return load(tiny_folder)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    return write_adapters(tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def tuned(tiny_folder, adapters):
    """The conformance model with three LoRA adapters. Like `tiny`, it is shared."""
    return load(tiny_folder, lora=adapters)
