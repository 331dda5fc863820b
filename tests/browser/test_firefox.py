"""The demo and the client in Firefox. Playwright drives only its own build, so Selenium drives the usual one."""

import contextlib
import os
import subprocess
import time

import numpy as np
import pytest
import soundfile
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from duplex_clients.browser import DEMO
from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import with_chat
from tests.support.audio import require_program, silence
from tests.support.demo import wav
from tests.support.scripted import ScriptedModel
from tests.support.server import free_port, serving
from tests.support.website import check_tour, tour, website

pytestmark = pytest.mark.browser


@pytest.fixture
def speakers(tmp_path):
    """Firefox runs no audio without a device to play it on."""
    socket = tmp_path / "pulse"
    modules = "-Lmodule-null-sink norewinds=1", f"-Lmodule-native-protocol-unix socket={socket} auth-anonymous=1"
    command = [require_program("pulseaudio"), "-n", "--exit-idle-time=-1", "--use-pid-file=no", *modules]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"HOME": str(tmp_path)}) as server:
        while not socket.exists() and server.poll() is None:
            time.sleep(0.05)
        yield f"unix:{socket}"
        server.terminate()


class Page:
    def __init__(self, driver):
        self.driver = driver

    def __getitem__(self, name):
        return self.driver.find_element("id", name)

    def choose(self, **values):
        self.shows("model", "on cpu")
        for name, value in values.items():
            Select(self[name]).select_by_value(value)

    def wait(self, condition):
        WebDriverWait(self.driver, 30, 0.05).until(lambda _: condition(), f"The problem shown: {self['problem'].text}")

    def shows(self, name, words):
        self.wait(lambda: words in self[name].text)


@contextlib.contextmanager
def firefox(url, speakers, downloads):
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = require_program("firefox-esr")
    preferences = {"media.navigator.streams.fake": True, "media.navigator.permission.disabled": True}
    preferences |= {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
    # Its own updates and reports go to a proxy that is not there. Loopback is never proxied.
    preferences |= {
        "network.proxy.type": 1,
        "network.proxy.socks": "127.0.0.1",
        "network.proxy.socks_port": free_port(),
    }
    for name, value in (
        preferences | {"network.proxy.failover_direct": False, "network.proxy.allow_bypass": False}
    ).items():
        options.set_preference(name, value)
    service = webdriver.FirefoxService(require_program("geckodriver"), env=os.environ | {"PULSE_SERVER": speakers})
    with webdriver.Firefox(options, service) as driver:
        driver.get(url)
        yield Page(driver)


def test_a_call_with_recordings_keys_and_text_is_saved_and_its_settings_are_kept(speakers, tmp_path):
    engine = with_chat({"one": ["First."], "two": ["Second."]})
    with serving(engine, page=DEMO) as server, firefox(server.http, speakers, tmp_path) as page:
        page.choose(preset="My own", mode="push", source="file")
        page["prompt"].send_keys("You are a pirate.")
        page["file"].send_keys(str(wav(tmp_path / "one.wav", silence(0.3), ONE)))
        time.sleep(0.3)
        page.driver.refresh()
        page.shows("model", "on cpu")
        page.wait(lambda: page["file"].get_attribute("value"))
        page["call"].click()
        page.shows("transcript", "First.")
        page.shows("state", "Listening")
        ActionChains(page.driver).key_down(Keys.SPACE).perform()
        page.shows("state", "You are speaking")
        page["another"].send_keys(str(wav(tmp_path / "two.wav", TWO)))
        ActionChains(page.driver).pause(0.5).key_up(Keys.SPACE).perform()
        page.shows("transcript", "Second.")
        page["message"].send_keys("Typed words", Keys.ENTER)
        page.shows("transcript", "Anything else?")
        page["call"].click()
        page["save-audio"].click()
        saved = tmp_path / "duplex-call.wav"
        page.wait(lambda: saved.exists() and saved.stat().st_size and not list(tmp_path.glob("*.part")))
    assert engine.chat.requests[0].messages[0]["content"] == "You are a pirate."
    assert np.abs(soundfile.read(saved)[0]).max(0).min() > 0.1


def test_the_microphone_is_heard_and_muting_it_ends_the_turn(speakers, tmp_path):
    with serving(ScriptedModel(), page=DEMO) as server, firefox(server.http, speakers, tmp_path) as page:
        page.choose(mode="turn")
        page["call"].click()
        page.shows("state", "You are speaking")  # the fake one gives a steady tone
        page["mute"].click()
        page.shows("transcript", "Tuesday")


def test_the_manuals_page_calls_an_agent_from_another_site_and_the_client_takes_its_tour(speakers, tmp_path):
    with website(tmp_path) as site, firefox(site.url, speakers, tmp_path) as page:
        button, lines = (page.driver.find_element("tag name", tag) for tag in ("button", "pre"))
        wait = WebDriverWait(page.driver, 30, 0.05).until
        button.click()
        wait(lambda _: any(event.type == "turn" and event.kind == "user_started" for event in site.events))
        button.click()
        wait(lambda _: "The call is over." in lines.text)
        page.driver.set_script_timeout(120)
        check_tour(site, page.driver.execute_script(f"return {tour(site)}"))


def test_a_machine_with_no_speakers_is_told_so(tmp_path):
    with serving(ScriptedModel(), page=DEMO) as server, firefox(server.http, "unix:/dev/null", tmp_path) as page:
        page.choose(mode="turn")
        page["call"].click()
        page.shows("problem", "Connect speakers")
