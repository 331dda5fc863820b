import re

import pytest

from duplex.backends.stt.base import Hints
from tests.support.audio import joined, silence
from tests.support.conversation import audio_of, of_type
from tests.support.parrot import NAMES


@pytest.fixture(scope="module")
def hear():
    """What Whisper makes of some audio, with digits as words."""
    from duplex.backends.stt.whisper import Whisper  # the other tests here need no extra installed

    whisper = Whisper("openai/whisper-base")

    def hear(pcm):
        text = whisper.hear(joined(silence(0.3), pcm, silence(0.3)), Hints()).text.lower()
        return " ".join(re.findall("[a-z]+", re.sub(r"\d", lambda digit: f" {NAMES[int(digit[0])]} ", text)))

    return hear


@pytest.fixture
def replies(hear):
    """Each of the agent's turns. It fails unless Whisper hears the same words."""

    def replies(events):
        assert not of_type(events, "error")
        for said in of_type(events, "transcript"):
            sound = audio_of([event for event in of_type(events, "audio") if event.turn_id == said.turn_id])
            assert hear(sound) == said.text
        return [said.text for said in of_type(events, "transcript")]

    return replies
