"""A repository gets new commits, and what was downloaded from it must still start offline."""

import huggingface_hub
import pytest

from duplex.system.hub import hub_file
from tests.model.test_checkpoints import hub  # noqa: F401

REPO = "maker/voices"


@pytest.fixture(autouse=True)
def downloaded_before_a_commit(hub):  # noqa: F811
    hub.repositories[REPO] = {"first": b"1", "second": b"2"}
    hub_file(REPO, "first")
    hub.push(REPO, {"second": b"changed", "new": b"3"})


def contents(*names):
    return [(path := hub_file(REPO, name)) and path.read_bytes() for name in names]


def test_later_files_match_the_first_where_they_can_and_all_are_there_offline(monkeypatch):
    assert contents("second", "new", "absent") == [b"2", b"3", None]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert contents("first", "second", "new", "absent") == [b"1", b"2", b"3", None]
    assert huggingface_hub.try_to_load_from_cache(REPO, "first")  # where transformers looks


def test_a_file_is_found_offline_after_another_program_has_moved_the_cache_on(monkeypatch):
    huggingface_hub.hf_hub_download(REPO, "second")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert contents("first", "second") == [b"1", b"changed"]
