"""`duplex bench` against the real server. Speed is the machine's, so only what does not depend on it is asserted."""

import json
import re
from pathlib import Path

import pytest
from playwright.async_api import expect

from duplex import DuplexError
from duplex.events import STAGES
from duplex.models.base import Output
from duplex_clients.cli.main import main
from duplex_clients.harness.load import Load
from duplex_clients.harness.report import render
from duplex_clients.harness.results import judge, read_results, regressions, summary
from duplex_clients.harness.text import for_terminal
from duplex_clients.harness.validation import determinism
from tests.support.chromium import browsing
from tests.support.scripted import ScriptedModel
from tests.support.server import serving

STORED = Path(__file__).parents[1] / "data" / "results-v1.json"


@pytest.mark.parametrize("route", ["", "/api/chat", "/v1/realtime"])
def test_it_writes_json_and_a_report_and_exits_by_its_verdict(route, tmp_path, capsys):
    files = ["--json", str(tmp_path / "r.json"), "--report", str(tmp_path / "r.html"), "--baseline", str(STORED)]
    with serving(ScriptedModel(), api_keys=("hush",)) as server:
        flags = ["--api-key=hush", "--sessions=2", "--duration=1", "--max-ready-p99-ms=0", "--no-determinism"]
        status = main(["bench", f"{server.url}{route}?note=hush", *flags, *files])
    results = read_results(tmp_path / "r.json")
    assert status == {"fail": 1, "invalid": 3}[results["verdict"]]
    assert results["ready_ms"]["samples"] == 2 and "Time to ready at worst is" in capsys.readouterr().out
    assert set(json.loads(STORED.read_text())) <= set(results)
    assert "hush" not in (tmp_path / "r.json").read_text() + (tmp_path / "r.html").read_text()


def test_a_server_that_is_not_there_is_a_failed_run(capsys):
    with serving(ScriptedModel()) as server:
        pass
    assert main(["bench", server.url, "--duration=1"]) == 1
    assert "Cannot connect" in capsys.readouterr().out


@pytest.mark.slow
async def test_a_greedy_call_repeats_under_load(tiny, monkeypatch):
    monkeypatch.setattr("duplex.scheduler.admission.FRAME_LIMIT_S", 60)  # or a slow machine would refuse the probe
    with serving(tiny) as server:
        repeat = await determinism(Load(server.url), {"precision": "float32"})
    assert repeat["required"] and repeat["agreeing_frames"] == repeat["frames"] > 40


async def test_a_model_that_depends_on_its_company_fails_in_float32_only():
    model = ScriptedModel()
    step = model.step
    model.step = lambda rows: [Output(out.pcm + 0.002 * len(model.streams)) for out in step(rows)]
    with serving(model) as server:
        repeat = await determinism(Load(server.url), {"precision": "float32"})
    assert judge({**read_results(STORED), "determinism": repeat}, {})["verdict"] == "fail"
    assert judge({**read_results(STORED), "determinism": {**repeat, "required": False}}, {})["verdict"] == "pass"


def test_results_of_version_1_open_and_compare(tmp_path):
    old = read_results(STORED)
    assert "End of speech to reply" in for_terminal(old) and not regressions(old, old)
    slower = {**old, "reply_ms": {**old["reply_ms"], "p50": old["reply_ms"]["p50"] * 2}, "underruns": 9}
    assert [line.split()[0] for line in regressions(slower, old)] == ["reply_ms.p50", "underruns"]
    for content, said in (('{"schema_version": 2}', "later version"), ("[1", "not a file that")):
        (tmp_path / "other.json").write_text(content)
        with pytest.raises(DuplexError, match=said):
            read_results(tmp_path / "other.json")


def test_a_pass_shows_its_limits_and_what_it_leaves_open():
    old = read_results(STORED)
    lax = for_terminal(
        {**judge(old, {}), "same_settings_as_baseline": True, "regressions": ["underruns rose from 1 to 2"] * 2}
    )
    assert "PASS, with 2 regressions and no limit set on delay" in lax
    assert re.search(r"Frame latency( +[\d.]+){4} +none", lax) and "nderruns" not in lax.split("Counts")[0]
    strict = for_terminal(judge(old, {"reply_ms.p95": 1.5, "underruns": 3}))
    assert re.search(r"End of speech to reply .* p95 1.5\n", strict) and re.search(r"Underruns +\d+ +3\n", strict)
    assert re.search(r"End of speech to reply at worst is [\d,.]+ ms, over the limit of 1.5 ms", strict)


def test_the_report_marks_the_rows_that_failed_and_gives_no_p99_from_two_replies():
    run = {**read_results(STORED), "reply_ms": summary([700.0, 900.0]), "missed_replies": 1}
    run = judge(run, {"reply_ms.p95": 800, "missed_replies": 0, "stop_ms.p50": 5000, "underruns": 99})
    page = render(run)
    assert re.findall(r'<tr class="fail"><td class="">(.*?): failed', page) == [
        "End of speech to reply",
        "Missed replies",
    ]
    assert "<td>900.0</td><td>-</td><td>-</td><td>900.0</td><td>p95 800</td>" in page
    assert "End of speech to reply at worst is 900 ms, over the limit of 800 ms" in page and "too few samples" in page
    assert re.search(r"End of speech to reply +900.0 +- +- +900.0", for_terminal(run))
    assert '<tr class="fail">' not in render(judge(read_results(STORED), {}))


@pytest.mark.parametrize(("width", "scheme"), [(700, "light"), (390, "dark")])
@pytest.mark.slow
async def test_the_report_stands_alone_in_a_browser(tmp_path, width, scheme):
    stages = {stage: summary([12_345.6]) for stage in STAGES}
    (tmp_path / "report.html").write_text(render({**read_results(STORED), "reply_stages_ms": stages}), "utf-8")
    async with browsing(viewport={"width": width, "height": 900}, color_scheme=scheme) as page:
        await page.goto((tmp_path / "report.html").as_uri())
        assert await page.locator("svg").count() == 7
        assert await page.evaluate("document.documentElement.scrollWidth") == width
        heights = await page.locator("svg text").evaluate_all("all => all.map(t => t.getBoundingClientRect().height)")
        colour = await page.locator("h1 span").evaluate("span => getComputedStyle(span).color")
        await expect(page.locator("table").first).to_contain_text("in the chat model")
    assert min(heights) >= 11 and (max(map(int, re.findall(r"\d+", colour))) > 200) == (scheme == "dark")
