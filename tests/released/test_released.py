"""A program written against a release keeps working, and what it stored still opens."""

import json
import re
from operator import itemgetter
from pathlib import Path

import pytest

from duplex.options import EngineOptions, SessionOptions
from duplex.options.rules import declared
from duplex_clients.harness.results import read_results, regressions
from duplex_server.metrics import HISTOGRAMS
from duplex_server.settings import Settings
from tests.agent.test_tools import with_chat
from tests.released import surface
from tests.released.exchanges import EXCHANGES, steady
from tests.released.pin import record_call, stored_files
from tests.support.server import serving

DATA = Path(__file__).parents[1] / "data" / "released"


def each_release(*files):
    found = sorted(path for file in files for path in DATA.glob(f"*/{file}"))
    return pytest.mark.parametrize("path", found, ids=lambda path: f"{path.parent.name}/{path.stem}")


def pinned(path, part):
    """That part of a release's surface, less the names that the changelog's "Removed" table gives up."""
    tables = re.findall(r"^\| Removed \|.*?\n\n", (surface.SOURCE / "CHANGELOG.md").read_text("utf-8"), re.M | re.S)
    removed = re.findall(r"^\| (.*?) \|", "".join(tables), re.MULTILINE)
    names, given_up = json.loads(path.read_text())[part], set(re.findall("`(.*?)`", " ".join(removed)))
    kept = [name for name in names if re.split("[ .]", name)[-1] not in given_up]
    return {name: names[name] for name in kept} if isinstance(names, dict) else set(kept)


def as_seen_by(old, new):
    """`new` without the fields that `old` lacks. Clients are told to ignore those, so they may be added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_seen_by(value, new.get(key, "gone")) for key, value in old.items()}
    if isinstance(old, list) and isinstance(new, list):
        return [*map(as_seen_by, old, new), *new[len(old) :]]
    return new


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_repeats(old, new):
    """Messages of a type that the release did not have may be added too."""
    known = {each["type"] for each in old}
    assert as_seen_by(old, [each for each in new if each["type"] in known]) == old


@each_release("surface.json")
def test_names_keep_their_parameters_and_new_ones_are_optional(path):
    now = surface.python_names()
    assert pinned(path, "python").keys() <= now.keys()
    for name, parameters in pinned(path, "python").items():
        if parameters:
            assert now[name][: len(parameters)] == parameters, name
            assert all("_empty" not in default for _, _, default in now[name][len(parameters) :]), name


@each_release("surface.json")
def test_options_flags_variables_and_codes_remain(path):
    assert not pinned(path, "options") - set(surface.option_names())
    flags, now = pinned(path, "flags"), surface.flags()
    for name in (name for name in flags if name.endswith(("--llm-url", "--stt-url", "--tts-url"))):
        flags[name][-1] = "_AppendAction"  # each still takes one value, and may now be repeated
    assert as_seen_by(flags, now) == flags
    assert not pinned(path, "variables") - set(surface.variables())
    declared_names = {name for kind in (SessionOptions, EngineOptions, Settings) for name in declared(kind)}
    histograms = {f"duplex_{name}" for name in HISTOGRAMS}
    assert not pinned(path, "codes") - surface.source_strings() - declared_names - histograms


@each_release("surface.json")
def test_routes_and_metrics_remain(path):
    with serving(with_chat({})) as server:
        assert not pinned(path, "routes") - set(surface.routes(server))


@each_release(*(f"{name}.jsonl" for name in EXCHANGES))
async def test_a_recorded_exchange_repeats(path):
    assert_repeats(lines(path), await EXCHANGES[path.stem]())


@each_release("read.json")
def test_a_recording_and_a_file_of_tests_are_read_as_they_were(path):
    read = json.loads(path.read_text())
    assert as_seen_by(read, stored_files(path.parent)) == read


@each_release("call.jsonl")
async def test_a_new_recording_has_the_lines_that_users_programs_read(path, tmp_path):
    await record_call(tmp_path)
    varying = "id", "started", "at_ms", "total_ms", "stages"
    old, new = (steady(sorted(lines(each), key=itemgetter("type")), *varying) for each in (path, tmp_path / path.name))
    assert_repeats(old, new)


@each_release("results.json")
def test_a_results_file_opens_whole_and_serves_as_a_baseline(path):
    stored, results = json.loads(path.read_text()), read_results(path)
    assert stored.items() <= results.items()
    assert regressions({**results, "failed_calls": 1}, results) == ["failed_calls rose from 0 to 1"]
