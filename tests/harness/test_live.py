"""`duplex bench` on OpenAI's Live protocol, against the real server."""

import pytest

from duplex_clients.cli.main import main
from duplex_clients.harness.results import read_results
from tests.support.scripted import ScriptedModel
from tests.support.server import serving


@pytest.mark.slow
def test_a_protocol_with_no_turn_events_is_not_blamed_for_their_absence(tmp_path):
    with serving(ScriptedModel()) as server:
        main(["bench", f"{server.url}/v1/live/sessions", f"--json={tmp_path}/r.json", "--duration=7"])
    results = read_results(tmp_path / "r.json")
    assert results["ready_ms"] and not results["faults"]
