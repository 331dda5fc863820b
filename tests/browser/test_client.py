"""The JavaScript client in Chromium, and as a package. Firefox takes the same tour in its own file."""

import json
import re
import subprocess
import tarfile

import pytest
from playwright.async_api import expect

import duplex
from tests.support.audio import require_program, silence, speech
from tests.support.chromium import browsing
from tests.support.cli import ROOT
from tests.support.demo import wav
from tests.support.website import check_tour, example, tour, website

pytestmark = pytest.mark.browser
CLIENT = ROOT / "clients/js"


async def test_the_manuals_page_talks_to_an_agent_from_another_site_and_the_client_takes_its_tour(tmp_path):
    assert len(example("html").splitlines()) <= 15
    microphone = wav(tmp_path / "microphone.wav", *[silence(2.5), speech("Is Friday free?")] * 10)
    with website(tmp_path) as site:
        async with browsing(microphone, servers=3) as page:
            await page.goto(site.url)
            await page.click("button")
            await expect(page.locator("pre")).to_contain_text(
                re.compile(r"user: Is Friday free.*agent: Anything else\?", re.DOTALL)
            )
            await page.click("button")
            await expect(page.locator("pre")).to_contain_text("The call is over.")
            check_tour(site, await page.evaluate(tour(site)))

            await page.goto(site.url.replace("app.", "other."))
            module = f"{site.server.http}/v1/js/duplex.js"
            assert await page.evaluate("url => import(url).then(() => 'loaded', () => 'refused')", module) == "refused"


def test_npm_packs_the_whole_client_and_its_types_name_all_that_it_has(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    packed = run(require_program("npm"), "pack", "--offline", "--silent", f"--cache={tmp_path}/cache", CLIENT).strip()
    assert packed == f"duplex-client-{duplex.__version__}.tgz"
    with tarfile.open(tmp_path / packed) as package:
        package.extractall(tmp_path / "node_modules", filter="data")
    installed = (tmp_path / "node_modules/package").rename(tmp_path / "node_modules/duplex-client")
    assert {path.name for path in installed.iterdir()} == {path.name for path in CLIENT.iterdir()} - {packed}

    script = """import * as all from "duplex-client";
        console.log(JSON.stringify([...Object.keys(all), ...Object.getOwnPropertyNames(all.Call.prototype)]));"""
    names, types = json.loads(run("node", "--input-type=module", "-e", script)), (CLIENT / "duplex.d.ts").read_text()
    declared = re.findall(r"^export class (\w+)|^  (?:readonly )?(\w+)[(<:]", types, re.MULTILINE)
    assert "sendText" in names and set(names) <= {"".join(each) for each in declared}
