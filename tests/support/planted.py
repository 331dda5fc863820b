"""An engine with Silero, whose transcriber and turn model give what a test has planted."""

import pytest

from duplex import DuplexError
from duplex.backends import turn_model
from duplex.system.process import Health
from tests.support.conversation import loaded, of_type
from tests.support.hearing import ToneTranscriber
from tests.support.scripted import ScriptedModel

STORY = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"


class PlantedModel:
    health = Health("turn model", False, False, False, 0)

    def __init__(self, probabilities):
        self._probabilities = list(probabilities)

    async def call(self, method, pcm):
        return planted(self._probabilities)

    def close(self):
        pass


def planted(values):
    value = values.pop(0) if len(values) > 1 else values[0]
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(repo, name):
        raise DuplexError("download_failed", "There is no network.")

    monkeypatch.setattr(turn_model, "hub_file", refuse)


def engine_with(texts=("",), probabilities=None, **options):
    texts, heard = list(texts), []

    class Planted(ToneTranscriber):
        async def words(self, pcm):
            heard.append(pcm)
            return planted(texts)

    engine = loaded(ScriptedModel(STORY, modes=("turn", "duplex")), Planted, "silero", **options)
    engine.backends.transcriber = Planted()
    engine.backends.turn_model.processes = (PlantedModel(probabilities),) if probabilities else ()
    engine.heard = heard
    return engine


def kinds(events):
    return [event.kind for event in of_type(events, "turn")]


def user_said(events):
    return [event.text for event in of_type(events, "transcript") if event.role == "user"]
