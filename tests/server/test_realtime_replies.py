"""/v1/realtime's tools, text, limits and failures, through the `openai` SDK."""

import asyncio
import base64
import contextlib

import pytest
from openai import AsyncOpenAI

from duplex import DuplexError
from duplex_server.protocols.realtime.protocol import AFTER_SILENCE
from tests.agent.test_answering import ONE, contents
from tests.agent.test_tools import with_chat
from tests.server.test_realtime import Client, calling
from tests.support.audio import joined, silence
from tests.support.chat_server import call, results
from tests.support.server import serving

WEATHER = {"type": "function", "name": "weather", "description": "", "parameters": {"type": "object"}}
TURN = joined(ONE, silence(0.64))


@contextlib.asynccontextmanager
async def chatting(rules, **connecting):
    with serving(engine := with_chat(rules)) as server:
        sdk = AsyncOpenAI(api_key="unused", base_url=f"{server.http}/v1")
        async with sdk, sdk.realtime.connect(model="any", **connecting) as connection:
            client = Client(connection)
            client.chat, client.backends = engine.chat, engine.backends
            await client.until("session.created")
            yield client


def typed(text, **fields):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}], **fields}


def kinds_since(client, kind):
    kinds = [event.type for event in client.events]
    return [each.partition(".")[2] for each in kinds[kinds.index(kind) :]]


@pytest.mark.parametrize("preamble", [[], ["Let me look."]])
async def test_a_function_call_ends_the_response_and_its_output_feeds_the_next(preamble):
    async with chatting({"one": [*preamble, call("weather", city="Oslo")]}) as client:
        assert (await client.update(tools=[WEATHER])).tools[0].name == "weather"
        await client.append(TURN)
        *spoken, made = (first := (await client.until("response.done")).response).output
        assert kinds_since(client, "response.function_call_arguments.delta") == [
            *("function_call_arguments.delta", "function_call_arguments.done", "item.done", "output_item.done", "done")
        ]
        assert client.events[-6].item.status == "in_progress"
        output = {"type": "function_call_output", "call_id": made.call_id, "output": "rain"}
        await client.sdk.conversation.item.create(item=output)
        await client.sdk.response.create()
        second = (await client.until("response.done")).response
    assert (first.status, len(spoken), made.name, made.arguments) == (
        "completed",
        len(preamble),
        "weather",
        '{"city": "Oslo"}',
    )
    assert second.output[0].content[0].transcript == "Result rain" and results(client.chat.requests[-1]) == ["rain"]
    usage = second.usage
    assert (usage.total_tokens, usage.input_tokens, usage.input_token_details.cached_tokens) == (18, 11, 3)


async def test_text_only_output_has_its_own_events_and_enters_the_history():
    async with chatting({"hi": ["Hello ", "there."]}) as client:
        await client.update(output_modalities=["text"], instructions="Be brief.")
        await client.sdk.conversation.item.create(item=typed("Hi"))
        await client.sdk.response.create()
        (item,) = (await client.until("response.done")).response.output
        assert list(dict.fromkeys(kinds_since(client, "response.created"))) == [
            *("created", "output_item.added", "item.added", "content_part.added", "output_text.delta"),
            *("output_text.done", "content_part.done", "item.done", "output_item.done", "done"),
        ]
        await client.append(TURN)
        assert (await client.until("response.done")).response.output[0].content[0].text == "Anything else?"
    assert (item.content[0].type, item.content[0].text) == ("output_text", "Hello there.")
    assert contents(client.chat.requests[-1].messages) == ["Be brief.", "Hi", "Hello there.", "one"]
    assert not client.joined("output_audio")


async def test_a_responses_own_input_format_tools_and_limit_apply_once():
    async with chatting({}) as client:
        await client.update(instructions="")
        await client.sdk.conversation.item.create(item=typed("Kept", id="kept"))
        await client.sdk.conversation.item.create(item=typed("Left out"))
        own = {"input": [{"type": "item_reference", "id": "kept"}, typed("Own")], "max_output_tokens": 1}
        own |= {"audio": {"output": {"format": {"type": "audio/pcmu"}}}, "tools": [WEATHER], "tool_choice": "none"}
        sizes, responses = [], []
        for settings in (own, {}):
            await client.sdk.response.create(response=settings)
            responses.append((await client.until("response.done")).response)
            sizes.append(len(base64.b64decode(client.joined("output_audio")[-1])))
    first, second = client.chat.requests
    assert (contents(first.messages), first.max_tokens, first.tool_choice, len(first.tools)) == (
        ["Kept Own"],
        1,
        "none",
        1,
    )
    assert (contents(second.messages)[0], second.max_tokens, second.tools) == ("Kept Left out", None, [])
    assert sizes == [640, 3840] and [each.status for each in responses] == ["incomplete", "completed"]
    assert responses[0].status_details.reason == "max_output_tokens"


@pytest.mark.parametrize("create", [None, "at once", "late"])
async def test_a_commit_with_detection_on_is_answered_and_a_create_after_it_is_not_refused(create):
    async with chatting({"one": ["word " * 20]}) as client:
        await client.append(ONE)
        await client.sdk.input_audio_buffer.commit()
        if create == "late":
            await client.until("response.created")
        if create:
            await client.sdk.response.create(response={"metadata": {"mine": "yes"}})
        while (response := (await client.until("response.done")).response).status != "completed":
            assert create == "late"
    assert response.metadata == (create and {"mine": "yes"})


async def test_previous_item_id_is_obeyed_or_refused():
    async with chatting({}) as client:
        for item_id, previous, before in (("b", None, None), ("a", "root", None), ("c", None, "b"), ("d", "a", "a")):
            await client.sdk.conversation.item.create(
                item=typed("x", id=item_id), **{"previous_item_id": previous} if previous else {}
            )
            assert (await client.until("conversation.item.done")).previous_item_id == before
        await client.sdk.conversation.item.create(item=typed("x", id="e"), previous_item_id="nowhere")
        assert "previous_item_id" in (await client.until("error")).error.message
        await client.sdk.conversation.item.retrieve(item_id="e")
        await client.until("error")


async def test_audio_times_count_only_what_the_client_sent():
    async with chatting({}) as client:
        await client.append(ONE)  # then nothing, so the engine makes up the silence that ends it, and the reply's
        await client.until("response.done")
        await client.append(joined(silence(0.16), TURN))
        started = await client.until("input_audio_buffer.speech_started")
        stopped = await client.until("input_audio_buffer.speech_stopped")
    assert (started.audio_start_ms, stopped.audio_end_ms) == (800, 1440)


async def test_transcription_settings_reach_the_transcriber_and_its_failure_is_told():
    async with chatting({}) as client:

        async def hear(pcm, options, previous):
            raise DuplexError("helper_failed", f"{options.language} {options.vocabulary}")

        client.backends.hear = hear
        wanted = {"model": "whisper-1", "language": "es", "prompt": "Elm Street, Okafor"}
        session = await client.update(audio={"input": {"transcription": wanted}})
        await client.append(TURN)
        failed = await client.until("conversation.item.input_audio_transcription.failed")
    assert (session.audio.input.transcription.model, failed.error.message) == ("tones", "es ('Elm Street', 'Okafor')")


@pytest.mark.parametrize(("languages", "used"), [(["es"], "es"), (["es", "en"], "auto")])
async def test_one_of_languages_is_used_and_several_are_detected(languages, used):
    async with chatting({}) as client:

        async def hear(pcm, options, *arguments, **keywords):
            raise DuplexError("helper_failed", options.language)

        client.backends.hear = hear
        session = await client.update(audio={"input": {"transcription": {"languages": languages}}})
        await client.append(TURN)
        assert (await client.until("conversation.item.input_audio_transcription.failed")).error.message == used
    assert session.audio.input.transcription.languages == (None if used == "auto" else languages)


async def test_a_silence_as_long_as_the_idle_timeout_gets_a_response():
    async def set_timeout(ms):
        detection = {"type": "server_vad", "idle_timeout_ms": ms}
        return (await client.update(audio={"input": {"turn_detection": detection}})).audio.input.turn_detection

    async with chatting({}) as client:
        await client.append(silence(1))
        assert (await set_timeout(400)).idle_timeout_ms == 400
        timeout = await client.until("input_audio_buffer.timeout_triggered")
        assert (timeout.audio_start_ms, timeout.audio_end_ms) == (600, 1000)
        assert (await client.until("input_audio_buffer.committed")).item_id == timeout.item_id
        assert (await client.until("response.done")).response.status == "completed"
        assert client.joined("output_audio") and AFTER_SILENCE in contents(client.chat.requests[0].messages)[-1]
        assert (await set_timeout(None)).idle_timeout_ms is None


async def test_long_instructions_messages_and_outputs_get_no_error():
    prompt, page = "Be kind. " * 10_000, f"The top. {'More. ' * 100_000}The end."
    async with chatting({"one": [call("weather", city="Oslo")]}) as client:
        assert (await client.update(instructions=prompt, tools=[WEATHER])).instructions == prompt
        await client.sdk.conversation.item.create(item=typed(page))
        await client.append(TURN)
        (made,) = (await client.until("response.done")).response.output
        output = {"type": "function_call_output", "call_id": made.call_id, "output": page}
        await client.sdk.conversation.item.create(item=output)
        kept = (await client.until("conversation.item.done")).item.output
        await client.sdk.response.create(response={"output_modalities": ["text"]})
        assert (await client.until("response.done")).response.status == "completed"
    assert kept.startswith("The top.") and "left out" in kept and len(kept) <= 20_000
    last = client.chat.requests[-1]
    assert contents(last.messages)[0] == prompt and results(last)[0].endswith("The end.")


async def test_a_repeated_item_id_has_the_code_that_livekit_forgives():
    async with chatting({}) as client:
        for _ in range(2):
            await client.sdk.conversation.item.create(item=typed("Hello.", id="mine"))
        assert (await client.until("error")).error.code == "item_create_duplicate_item_id"


async def test_with_no_transcriber_none_is_claimed():
    async with calling() as client:
        session = await client.update(audio={"input": {"transcription": {"model": "whisper-1"}}})
        await client.append(TURN)
        failed = await client.until("conversation.item.input_audio_transcription.failed")
    assert session.audio.input.transcription is None and "no transcriber" in failed.error.message


async def test_a_chat_error_after_speech_has_begun_fails_the_response():
    async with chatting({"one": ["It is ", DuplexError("answer_failed", "The chat server hung up.")]}) as client:
        await client.append(TURN)
        response = (await client.until("response.done")).response
    assert (response.status, response.output[0].status) == ("failed", "incomplete")
    assert response.status_details.error.message == "The chat server hung up."


@pytest.mark.parametrize("sign", ["header", "fields"])
async def test_a_beta_client_is_told(sign):
    async with chatting({}, extra_headers={"OpenAI-Beta": "realtime=v1"} if sign == "header" else {}) as client:
        if sign == "fields":
            await client.sdk.session.update(session={"modalities": ["text", "audio"]})
        assert (await asyncio.wait_for(client.until("error"), 10)).error.code == "beta_api_unsupported"
