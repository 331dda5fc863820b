"""Calls over WebRTC, from aiortc and the `openai` SDK. Every Realtime event is validated against the SDK's types."""

import asyncio
import json

import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import add, with_chat
from tests.server.test_agents import Greeter
from tests.server.test_realtime import EVENT
from tests.support.audio import tone
from tests.support.chat_server import call as tool_call
from tests.support.chat_server import running_app
from tests.support.chats import WEATHER
from tests.support.cli import served
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import eventually, serving
from tests.support.webrtc import Caller, calling

LONG = " ".join(f"word{i}" for i in range(200))
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"


def sdk(server, key="k"):
    return openai.AsyncOpenAI(api_key=key, base_url=f"{server.http}/v1", max_retries=0)


@pytest.mark.parametrize("codec", ["opus", *(pytest.param(law, marks=pytest.mark.slow) for law in ("PCMU", "PCMA"))])
async def test_a_caller_asks_and_hears_the_answer(codec):
    with serving(ScriptedModel(frames_per_word=1)) as server:
        async with calling(server, codec) as caller:
            caller.say(tone(0.5))
            done = await caller.until("response.done")
            stopped = await caller.until("output_audio_buffer.stopped")
            await eventually(lambda: caller.heard_s >= 0.6)  # eight words of 80 ms
        await eventually(lambda: not server.server.gateway.connections)
    assert caller.heard_s < 0.8 and all(map(EVENT.validate_python, caller.events))
    assert done["response"]["output"][0]["content"][0]["transcript"] == REPLY
    assert stopped["response_id"] == done["response"]["id"]
    assert caller.kinds("output_audio") == ["output_audio_buffer.started", "output_audio_buffer.stopped"]
    assert not caller.kinds("response.output_audio.delta")


@pytest.mark.parametrize("by", ["speaking", pytest.param("clearing", marks=pytest.mark.slow)])
async def test_an_interruption_stops_the_sound(by):
    with serving(ScriptedModel(LONG)) as server:
        async with calling(server) as caller:
            caller.send("response.create")
            await eventually(lambda: caller.heard_s)
            caller.say(tone(30)) if by == "speaking" else caller.send("output_audio_buffer.clear")
            await caller.until("output_audio_buffer.cleared")
            assert (await caller.until("response.done"))["response"]["status"] == "cancelled"
            await eventually(lambda: max(caller.levels[-10:]) < 0.01)
    assert caller.kinds("output_audio") == ["output_audio_buffer.started", "output_audio_buffer.cleared"]
    assert all(map(EVENT.validate_python, caller.events))


async def test_the_sdk_calls_with_a_secret_and_a_session_runs_a_tool_and_hangs_up():
    engine = with_chat({"weather": [tool_call("weather", city="Rome")]})
    with serving(engine, api_keys=("k",)) as server:
        async with Caller() as caller, sdk(server) as backend:
            secret = await backend.realtime.client_secrets.create(
                session={"type": "realtime", "instructions": "Sé breve.", "max_output_tokens": 5}
            )
            async with sdk(server, secret.value) as page:
                session = {"type": "realtime", "tools": [{"type": "function", **WEATHER}], "max_output_tokens": 90}
                answer = await page.realtime.calls.create(sdp=caller.offer, session=session)
                call_id = answer.response.headers["location"].removeprefix("/v1/realtime/calls/")
                await caller.accept(answer.text)
                session = (await caller.until("session.created"))["session"]
                assert (session["instructions"], session["max_output_tokens"]) == ("Sé breve.", 5)
                with pytest.raises(openai.AuthenticationError, match="only opens calls"):
                    await page.realtime.calls.hangup(call_id)

            asking = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
            caller.send("conversation.item.create", item=asking)
            caller.send("response.create")
            assert json.loads((await caller.until("response.function_call_arguments.done"))["arguments"]) == {
                "city": "Rome"
            }
            assert engine.chat.requests[0].messages[0]["content"].startswith("Sé breve.")

            await backend.realtime.calls.hangup(call_id)
            await caller.until_hung_up()
            await eventually(lambda: not server.server.gateway.connections)
            with pytest.raises(openai.NotFoundError):
                await backend.realtime.calls.hangup(call_id)


@pytest.mark.slow
async def test_an_agent_refuses_or_greets_a_late_caller_in_full_and_hangs_up_after_its_goodbye(tmp_path):
    engine = with_chat({}, agent=(greeter := Greeter()), record=tmp_path)
    with serving(engine) as server:
        async with Caller() as caller:
            refusal = await caller.post(server, query="?metadata.who=stranger")
            assert (refusal.status_code, refusal.json()["error"]["message"]) == (403, "Members only.")
            answer = await caller.post(server, query="?metadata.who=member")
            await asyncio.sleep(1)  # longer than the greeting
            await caller.accept(answer.text)
            await caller.until("output_audio_buffer.stopped")
            metrics = httpx.get(f"{server.http}/metrics").text
            assert "duplex_connections 1.0" in metrics and 'refusals_total{reason="refused"} 1.0' in metrics
            await eventually(lambda: caller.heard_s >= 0.06)
            caller.say(TWO)
            await caller.until_hung_up()
    said = [event["transcript"] for event in caller.events if event["type"].endswith("audio_transcript.done")]
    assert (said[0], said[-1]) == ("Welcome.", "Goodbye now.") and caller.heard_s >= 0.22
    assert caller.kinds()[-1] == "output_audio_buffer.stopped"
    call = greeter.calls[-1]
    assert (call.protocol, call.metadata) == ("realtime", {"who": "member"})
    assert answer.headers["location"].endswith(call.id) and list(tmp_path.rglob(f"*{call.id}*"))


@pytest.mark.slow
async def test_a_call_needs_no_channel_and_can_be_mounted_in_another_app():
    async def agent(call):
        async with call.answer(tools=[add]) as session:
            said.append((await session.reply()).text)

    said, engine = [], with_chat({"one": [tool_call("add", a=1)]})
    app = engine.asgi(agent=agent, ice_addresses=["127.0.0.2"])
    with running_app(Starlette(routes=[Mount("/voice", app)], lifespan=app.router.lifespan_context)) as port:
        async with Caller(channel=False) as caller:
            answer = await httpx.AsyncClient().post(
                f"http://127.0.0.1:{port}/voice/v1/realtime/calls", content=caller.offer
            )
            assert answer.headers["location"].startswith("/voice/v1/realtime/calls/rtc_")
            assert {line.split()[4] for line in answer.text.splitlines() if "a=candidate" in line} == {"127.0.0.2"}
            await caller.accept(answer.text)
            caller.say(ONE)
            await caller.until_hung_up()
    assert said and caller.heard_s


@pytest.mark.slow
async def test_a_stopping_server_finishes_its_calls_and_takes_no_more():
    with served("--detector=energy") as server:
        async with calling(server) as caller, Caller() as late:
            server.process.terminate()
            await eventually(lambda: not httpx.get(f"{server.http}/ready").is_success)
            refusal = await late.post(server)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "server_stopping")
            caller.send("response.create")
            await eventually(lambda: caller.heard_s)
            server.process.terminate()
            assert (await caller.until("error"))["error"]["code"] == "server_stopping"
            await caller.until_hung_up()
        await eventually(lambda: server.process.poll() is not None)
        assert server.process.returncode == 0 and "Traceback" not in "".join(server.log)


async def test_live_has_audio_on_the_track_and_events_on_the_channel():
    with serving(ScriptedModel(frames_per_word=1), api_keys=("k",)) as server:
        async with Caller() as caller, sdk(server) as backend:
            made = await backend.live.create(
                session={"model": "gpt-live-1"}, transport={"type": "webrtc", "sdp": caller.offer}
            )
            await caller.accept(made.transport.sdp)
            assert (await caller.until("session.started"))["session"]["id"] == made.session.id
            caller.say(tone(0.3))
            await caller.until("session.output_transcript.delta")
            await eventually(lambda: caller.heard_s >= 0.6)
            await backend.live.sessions.hangup(made.session.id)
            assert (await caller.until("session.closed"))["usage"]["seconds"] > 0
            await caller.until_hung_up()
    assert not caller.kinds("session.output_audio")
