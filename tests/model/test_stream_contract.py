"""What the engine relies on in every kind of stream: PersonaPlex's, the synthesiser's, and the scripted fake's."""

import asyncio
import contextlib
import time

import numpy as np
import pytest

from duplex.backends.tts.local import PiperSpeaker
from duplex.cache.pages import PageTable
from duplex.frames import SILENT_FRAME
from duplex.models.base import Directive, PagedModel, Row
from duplex.models.personaplex.stepper import Stepper
from duplex.models.personaplex.text import PieceJoiner
from duplex.options import EngineOptions, SessionOptions
from tests.support.audio import tone
from tests.support.conversation import loaded
from tests.support.scripted import ScriptedModel


@pytest.fixture(scope="module")
def speaker():
    with contextlib.closing(PiperSpeaker(EngineOptions())) as model:
        yield model


@pytest.fixture(params=["scripted", "tiny", "speaker"])
def model(request):
    return ScriptedModel() if request.param == "scripted" else request.getfixturevalue(request.param)


class Driven:
    """One stream, stepped as an offline call steps it."""

    def __init__(self, model):
        persona, options = model.prepare("", None), {"mode": "turn", "realtime": False, "seed": 0}
        self.model, self.stepper = model, Stepper(model) if isinstance(model, PagedModel) else None
        if self.stepper:
            self.call = self.stepper.open(persona, **options)
            self.stream = self.call.stream
            self.stepper.prefill([self.call])
        else:
            self.stream = model.open(persona, SessionOptions(**options), 1)

    def step(self, directive=Directive.SAY):
        while self.stream.synthesising:
            time.sleep(0.005)
        if self.stepper:
            return self.stepper.step([self.call], [SILENT_FRAME], directive)[0]
        return self.model.step([Row(self.stream, PageTable(0), SILENT_FRAME, directive)])[0]

    def speak(self):
        """Until it needs text, and for the step that its output lags by."""
        text = ""
        for _ in range(400):
            if self.stream.needs_text:
                return text + self.step().text
            text += self.step().text
        raise AssertionError("it never ran out of text")


def test_a_new_stream_has_nothing_to_say(model):
    stream = Driven(model).stream
    assert (stream.to_say, stream.needs_text, stream.synthesising) == (0, True, False)


@pytest.mark.parametrize(
    "pieces", [("Hello ", "world."), ("Hel", "lo wor", "ld."), ("Hello", " ", "", "world. ", ""), ("Hello world.",)]
)
def test_pieces_are_said_as_one_text_and_it_asks_for_more_between_them(model, pieces):
    driven, said = Driven(model), ""
    for count, piece in enumerate(pieces, 1):
        driven.stream.say(piece, final=count == len(pieces))
        said += driven.speak()
    assert (said.split(), driven.stream.to_say) == (["Hello", "world."], 0)


def test_it_has_something_to_say_until_its_last_word_has_been_output(model):
    driven, said = Driven(model), ""
    driven.stream.say("Hello world", final=True)
    while driven.stream.to_say:
        said += driven.step().text
    assert said.split() == ["Hello", "world"]


WRITTEN = "- Pay **$2.50** 👍 [here](https://example.com), Dr. Ng 😊"


@pytest.mark.parametrize("name", ["tiny", "speaker"])
def test_text_stays_in_its_written_form(name, request):
    driven, said = Driven(request.getfixturevalue(name)), ""
    for start in range(0, len(WRITTEN), 3):
        driven.stream.say(WRITTEN[start : start + 3], final=start + 3 >= len(WRITTEN))
        said += driven.speak()
    assert (said, driven.stream.to_say) == (f" {WRITTEN}", 0)


def test_personaplex_is_given_the_spoken_words_and_shows_no_half_said_number(tiny):
    driven, outputs = Driven(tiny), []
    driven.stream.configure(SessionOptions(pronounce={"Ng": "ing"}))
    driven.stream.say(WRITTEN, final=True)
    while driven.stream.to_say:
        outputs.append(driven.step())
    outputs = [output for output in (*outputs, driven.step()) if output.has_word]
    pieces = [PieceJoiner().text(output.piece) for output in outputs]
    assert "".join(pieces) == " Pay two dollars and fifty cents here, Doctor ing"
    shown = next(index for index, output in enumerate(outputs) if "$" in output.text)
    assert "".join(pieces[:shown]) == " Pay two dollars and fifty"


def test_a_model_warns_of_what_it_cannot_obey(tiny):
    options = SessionOptions(speed=1.2, language="es", pronounce={" ": "nothing"})
    codes = {warning.code for warning in tiny.prepare_speech(options)}
    assert codes == {"speed_ignored", "no_voice_for_language", "pronounce_ignored"}
    assert not tiny.prepare_speech(SessionOptions(language="en", pronounce={"a": "b"}))


def test_two_whole_texts_do_not_run_together(model):
    driven = Driven(model)
    driven.stream.say("One", final=True)
    driven.stream.say("two", final=True)
    assert driven.stream.to_say > 0
    assert driven.speak().split() == ["One", "two"]


def test_stop_drops_the_script_and_what_was_already_chosen(model):
    driven = Driven(model)
    driven.stream.say("Alpha beta gamma delta.", final=True)
    driven.step(), driven.step()
    driven.stream.stop()
    assert (driven.stream.to_say, driven.stream.needs_text) == (0, True)
    driven.stream.say("Next.", final=True)
    assert driven.speak().split() == ["Next."]


def test_a_held_stream_says_no_word(model):
    driven = Driven(model)
    assert not any(driven.step(Directive.HOLD).has_word for _ in range(6))


@pytest.mark.parametrize("endpointing", ["manual", "vad"])
async def test_an_offline_call_waits_for_the_rest_of_a_streamed_say(model, endpointing, monkeypatch):
    async def slowly():
        yield "Hello "
        await asyncio.sleep(0.5)
        yield "world."

    async def unused(messages):
        yield ""

    monkeypatch.setattr(model, "close", lambda: None)
    monkeypatch.setattr(model, "info", model.info)
    monkeypatch.setattr("duplex.backends.pool.Backends.load_transcriber", lambda self: None)
    options = {"mode": "turn", "prompt": "", "endpointing": endpointing, "realtime": False, "max_turn_ms": 8000}
    async with loaded(model, answerer=unused) as engine, engine.session(**options) as session:
        await session.say(slowly())
        await session.end()
        events = [event async for event in session if event.type in ("transcript", "warning")]
    assert [event.text for event in events] == ["Hello world."]


def test_restart_forgets_the_last_frames_and_only_those(tiny):
    def reply_after(kept, forgotten):
        driven = Driven(tiny)
        for pcm in (kept, forgotten):
            tiny.encode([(driven.stream, pcm)])
            driven.stepper.prefill([driven.call])
        driven.stream.restart(driven.stream.persona, len(forgotten) // 1920)
        driven.stepper.residency.release(driven.call.job)
        driven.stepper.prefill([driven.call])
        history = driven.stream.tape.recent
        driven.step(Directive.START)
        return history, driven.call.job.table.length, tiny.runner.logits[0].clone()

    history, length, logits = reply_after(tone(0.8), tone(0.48, hertz=900))
    other, kept_other = reply_after(tone(0.8), tone(0.16, hertz=500)), reply_after(tone(0.8, hertz=500), tone(0.16))
    assert np.array_equal(history, other[0]) and (len(history), length) == (10, other[1])
    np.testing.assert_allclose(logits, other[2], atol=1e-4)
    assert not np.allclose(logits, kept_other[2], atol=1e-2)
