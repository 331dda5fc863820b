"""/v1/realtime through the `openai` SDK. Every event that arrives is validated against its types."""

import base64
import contextlib
import json

import numpy as np
import pydantic
import pytest
from openai import AsyncOpenAI
from openai.types.realtime import RealtimeServerEvent

from duplex.streaming import g711
from duplex.streaming.pcm import to_int16
from tests.agent.test_answering import ONE, Echo, answering, contents, raises
from tests.support.audio import joined, silence, tone
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import eventually, serving

EVENT = pydantic.TypeAdapter(RealtimeServerEvent)
TURN = joined(tone(0.8), silence(0.64))


class Client:
    def __init__(self, connection):
        self.sdk, self.events = connection, []

    async def until(self, kind):
        while True:
            self.events.append(event := EVENT.validate_json(await self.sdk.recv_bytes()))
            if event.type == kind:
                return event
            assert event.type != "error", event

    async def append(self, pcm):
        await self.sdk.input_audio_buffer.append(audio=base64.b64encode(to_int16(pcm)).decode())

    async def update(self, **session):
        await self.sdk.session.update(session={"type": "realtime", **session})
        return (await self.until("session.updated")).session

    def joined(self, kind):
        return [event.delta for event in self.events if event.type == f"response.{kind}.delta"]


@contextlib.asynccontextmanager
async def calling(model=None, answerer=None):
    model = model or ScriptedModel(frames_per_word=1)
    with serving(answering(answerer, model), api_keys=("k",)) as server:
        sdk = AsyncOpenAI(api_key="k", base_url=f"{server.http}/v1")
        async with sdk, sdk.realtime.connect(model="gpt-realtime") as connection:
            client = Client(connection)
            await client.until("session.created")
            yield client


async def test_a_turn_has_the_conventional_events_in_order():
    async with calling() as client:
        await client.append(TURN)
        done = await client.until("response.done")
    kinds = [event.type for event in client.events if not event.type.endswith(".delta")]
    assert [kind.partition(".")[2] for kind in kinds[1:]] == [
        *("speech_started", "speech_stopped", "committed", "item.added", "item.done"),
        *("created", "output_item.added", "item.added", "content_part.added"),
        *(
            "output_audio.done",
            "output_audio_transcript.done",
            "content_part.done",
            "item.done",
            "output_item.done",
            "done",
        ),
    ]
    assert (done.response.status, done.response.output[0].content[0].transcript) == ("completed", REPLY)
    assert "".join(client.joined("output_audio_transcript")) == REPLY
    assert (client.events[1].audio_start_ms, client.events[2].audio_end_ms) == (0, 800)


@pytest.mark.parametrize("law", ["pcmu", "pcma"])
async def test_g711_both_ways_with_manual_turns(law):
    async with calling() as client:
        audio_format = {"format": {"type": f"audio/{law}"}}
        await client.update(audio={"input": {**audio_format, "turn_detection": None}, "output": audio_format})
        await client.sdk.input_audio_buffer.append(audio=base64.b64encode(g711.encode(tone(1, 8000), law)).decode())
        await client.sdk.input_audio_buffer.commit()
        await client.sdk.response.create(response={"metadata": {"client_event_id": "mine"}})
        assert (await client.until("response.created")).response.metadata == {"client_event_id": "mine"}
        await client.until("response.done")
    kinds = [event.type for event in client.events]
    assert "input_audio_buffer.committed" in kinds and "input_audio_buffer.speech_started" not in kinds
    assert kinds.count("response.created") == 1
    pcm = g711.decode(b"".join(map(base64.b64decode, client.joined("output_audio"))), law)
    assert np.abs(np.fft.rfft(pcm[:4000])).argmax() * 2 == pytest.approx(225, abs=2)


async def test_late_instructions_and_a_stock_voice_are_taken_and_tools_are_tolerated():
    async with calling(model := ScriptedModel()) as client:
        vad = {"turn_detection": {"type": "semantic_vad"}, "transcription": {"model": "gpt-4o-mini-transcribe"}}
        await client.update(audio={"input": vad, "output": {"voice": "marin", "speed": 1.0}}, tool_choice="auto")
        session = await client.update(instructions="Be brief.", tools=[{"type": "function", "name": "f"}])
        await eventually(lambda: model.streams[0].persona.prompt == "Be brief.")
    assert (session.tools, session.audio.input.turn_detection.type) == ([], "semantic_vad")


async def test_a_backchannel_is_withheld_and_a_barge_in_cancels():
    async with calling(ScriptedModel("word " * 300)) as client:
        await client.sdk.response.create()
        await client.until("response.output_audio.delta")
        await client.append(joined(tone(0.24, hertz=900), silence(0.8), tone(0.8, hertz=900)))
        done = await client.until("response.done")
    assert (done.response.status, done.response.status_details.reason) == ("cancelled", "turn_detected")
    assert [event.type for event in client.events].count("input_audio_buffer.speech_started") == 1


async def test_cancel_and_truncate_decide_what_the_answerer_remembers():
    async with calling(ScriptedModel(), echo := Echo(endless=True)) as client:
        await client.update(instructions="Hi.", audio={"input": {"transcription": {"model": "whisper-1"}}})
        await client.append(joined(ONE, silence(0.64)))
        assert (await client.until("conversation.item.input_audio_transcription.completed")).transcript == "one"
        for _ in range(4):
            item_id = (await client.until("response.output_audio_transcript.delta")).item_id
        await client.sdk.response.cancel()
        assert (await client.until("response.done")).response.status_details.reason == "client_cancelled"
        await client.sdk.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=60_000)
        assert "audio_end_ms" in (await client.until("error")).error.message
        await client.sdk.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=400)
        await client.until("conversation.item.truncated")

        typed = {"id": "mine", "type": "message", "role": "user", "content": [{"type": "input_text", "text": "typed"}]}
        await client.sdk.conversation.item.create(item=typed)
        assert (await client.until("conversation.item.done")).item.id == "mine"
        await client.sdk.conversation.item.retrieve(item_id=item_id)
        await client.until("conversation.item.retrieved")
        await client.sdk.response.create()
        await client.until("response.output_audio.delta")
        await client.sdk.conversation.item.delete(item_id="mine")
        await client.until("conversation.item.deleted")
    assert contents(echo.asked[-1]) == ["Hi.", "one", "You said", "typed"]


async def test_an_answerers_failure_is_a_failed_response():
    async with calling(answerer=raises) as client:
        await client.append(joined(ONE, silence(0.64)))
        assert (await client.until("response.done")).response.status_details.error.code == "answer_failed"


@pytest.mark.parametrize(
    ("event", "code"),
    [
        ({"type": "input_audio_buffer.append", "audio": "not base64!"}, "invalid_value"),
        ({"type": "input_audio_buffer.commit"}, "input_audio_buffer_commit_empty"),
        ({"type": "response.cancel"}, "response_cancel_not_active"),
        ({"type": "response.create", "response": {"output_modalities": ["text"]}}, "invalid_value"),
        ({"type": "conversation.item.retrieve", "item_id": "x"}, "item_retrieve_invalid_item_id"),
        ({"type": "conversation.item.create", "item": {"type": "function_call_output"}}, "invalid_value"),
        ({"type": "session.update", "session": {"audio": {"output": {"voice": "nobody"}}}}, "unknown_voice"),
        ({"type": "session.update", "session": {"audio": {"input": {"format": {"rate": 16000}}}}}, "invalid_value"),
        ({"type": "fly"}, "invalid_event"),
        ([], "invalid_message"),
    ],
)
async def test_a_bad_event_gets_an_error_and_the_call_goes_on(event, code):
    async with calling() as client:
        await client.sdk._connection.send(json.dumps(event and {**event, "event_id": "mine"}))
        error = (await client.until("error")).error
        assert error.code == code and error.event_id == (None if code.endswith(("empty", "message")) else "mine")
        await client.sdk.response.create()
        await client.sdk.response.create()
        assert (await client.until("error")).error.code == "conversation_already_has_active_response"
        await client.until("response.output_audio.delta")


async def test_a_cancelled_responses_instructions_do_not_reach_the_next():
    async with calling(answerer=(echo := Echo())) as client:
        await client.sdk.response.create(response={"instructions": "Only this once."})
        await client.sdk.response.cancel()
        await client.until("response.done")
        await client.append(joined(ONE, silence(0.64)))
        await eventually(lambda: echo.asked and echo.asked[-1][-1]["content"] == "one")
    assert "Only this once." not in "".join(contents(echo.asked[-1]))


async def test_text_that_follows_a_commit_follows_its_words():
    async with calling(answerer=(echo := Echo())) as client:
        await client.update(instructions="Hi.", audio={"input": {"turn_detection": None}})
        await client.append(ONE)
        await client.sdk.input_audio_buffer.commit()
        typed = {"id": "mine", "type": "message", "role": "user", "content": [{"type": "input_text", "text": "typed"}]}
        await client.sdk.conversation.item.create(item=typed)
        await client.sdk.response.create()
        await client.until("response.done")
    assert contents(echo.asked[-1]) == ["Hi.", "one typed"]
    spoken, written, _ = (event for event in client.events if event.type == "conversation.item.added")
    assert (written.item.id, written.previous_item_id) == ("mine", spoken.item.id)


async def test_g711_holds_back_no_audio_either_way():
    """A frame's bytes make a whole frame at once, as they do on Twilio."""
    async with calling() as client:
        audio_format = {"format": {"type": "audio/pcmu"}}
        await client.update(audio={"input": audio_format, "output": audio_format})
        turn = g711.encode(joined(tone(0.64, 8000), np.zeros(8 * 480, np.float32)), "pcmu")  # just enough to end it
        await client.sdk.input_audio_buffer.append(audio=base64.b64encode(turn).decode())
        await client.until("response.done")
    assert {len(base64.b64decode(delta)) for delta in client.joined("output_audio")} == {8 * 80}
