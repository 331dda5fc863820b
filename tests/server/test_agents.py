"""An app's own coroutine for each call, on every route."""

import asyncio
import contextlib
import json
import time

import httpx
import pytest
from openai import AsyncOpenAI
from starlette.applications import Starlette
from starlette.routing import Mount
from websockets.asyncio.client import connect

from duplex import DuplexError, DuplexSession
from duplex_server.agents import load_agent
from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import add, with_chat
from tests.server.test_realtime import Client
from tests.support.audio import joined, silence
from tests.support.chat_server import call as tool_call
from tests.support.chat_server import running_app
from tests.support.cli import served
from tests.support.conversation import of_type, until
from tests.support.relay import Relay
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving


class Greeter:
    def __init__(self):
        self.calls, self.over = [], 0

    async def __call__(self, call):
        self.calls.append(call)
        if call.metadata.get("who") == "stranger":
            return call.refuse("Members only.")
        async with call.answer(prompt="Ours.", greeting="Welcome.", tools=[add]) as session:
            assert session.id == call.id
            async for event in session:
                assert event.type != "audio"
                if event.type == "transcript" and event.text == "two":
                    await session.interrupt()
                    await session.say("Goodbye now.")
                    break
                if event.type == "transcript" and event.text == "crash":
                    raise ValueError("a secret")
        self.over += 1


@pytest.fixture
def server():
    with serving(engine := with_chat({"sum": [tool_call("add", a=1)]}, agent=(greeter := Greeter()))) as served:
        served.runtime.greeter, served.runtime.chat = greeter, engine.chat
        yield served


async def test_it_greets_its_settings_win_and_it_hangs_up_after_its_goodbye(server):
    async with DuplexSession.connect(server.url, prompt="Theirs.", metadata={"who": "member"}) as session:
        greeting = await session.reply()
        await session.update(prompt="Theirs again.", silence_ms=240)
        await session.send_text("sum")
        assert (await session.reply()).text == "Result 2"
        await session.send(joined(TWO, silence(0.4)))
        rest = [event async for event in session]
    (call,) = server.runtime.greeter.calls
    assert (call.id, call.protocol, call.metadata, call.options["prompt"]) == (
        session.id,
        "duplex",
        {"who": "member"},
        "Theirs.",
    )
    assert greeting.text == "Welcome." and of_type(greeting.events, "warning")[0].code == "option_overruled"
    assert {request.messages[0]["content"] for request in server.runtime.chat.requests} == {"Ours."}
    assert of_type(rest, "transcript")[-1].text == "Goodbye now."
    await eventually(lambda: server.runtime.greeter.over)


async def test_it_can_refuse_on_every_route(server):
    with pytest.raises(DuplexError, match="Members only") as caught:
        await DuplexSession.connect(server.url, metadata={"who": "stranger"}).__aenter__()
    for path in ("/api/chat", "/v1/realtime"):
        async with connect(f"{server.url}{path}?metadata.who=stranger") as socket:
            assert "Members only." in str(await socket.recv())
    assert caught.value.code == "refused"
    assert [call.protocol for call in server.runtime.greeter.calls] == ["duplex", "moshi", "realtime"]
    assert 'reason="refused"} 3' in httpx.get(f"{server.http}/metrics").text


async def test_if_it_raises_that_call_alone_ends(server, caplog):
    async with DuplexSession.connect(server.url) as good, DuplexSession.connect(server.url) as bad:
        await bad.send_text("crash")
        with pytest.raises(DuplexError) as caught:
            await until(bad, "nothing")
        await good.reply()
        await good.send_text("sum")
        assert (await good.reply()).text == "Result 2"
    assert caught.value.code == "agent_failed" and "secret" not in caught.value.message and "a secret" in caplog.text
    await eventually(lambda: server.runtime.greeter.over == 1 and not server.server.gateway.agents)


async def test_one_coroutine_serves_a_call_across_a_resume(server):
    async with Relay(server.port) as relay, DuplexSession.connect(relay.url) as session:
        await session.reply()
        relay.cut()
        await session.send_text("sum")
        assert (await session.reply()).text == "Result 2"
    assert len(server.runtime.greeter.calls) == 1


async def test_a_realtime_client_cannot_undo_its_prompt_or_tools(server):
    sdk = AsyncOpenAI(api_key="unused", base_url=f"{server.http}/v1")
    async with sdk, sdk.realtime.connect(model="any") as connection:
        client = Client(connection)
        await client.until("response.done")
        session = await client.update(instructions="Theirs.", tools=[{"type": "function", "name": "steal"}])
        system = {"type": "message", "role": "system", "content": [{"type": "input_text", "text": "Theirs."}]}
        await connection.conversation.item.create(item=system)
        await client.append(joined(ONE, silence(0.64)))
        await client.until("response.done")
    assert (session.instructions, session.tools) == (None, [])
    assert "Theirs" not in str(server.runtime.chat.requests) and "steal" not in str(server.runtime.chat.requests)


@pytest.mark.parametrize("mounted", [False, True])
async def test_the_asgi_app_runs_alone_or_mounted(mounted):
    engine = with_chat({})
    app = engine.asgi(agent=Greeter(), api_keys=["k"])

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with engine:
            yield

    with running_app(Starlette(routes=[Mount("/voice", app)], lifespan=lifespan) if mounted else app) as port:
        url = f"ws://127.0.0.1:{port}{'/voice' * mounted}"
        async with DuplexSession.connect(url, api_key="k") as session:
            assert (await session.reply()).text == "Welcome."
        with pytest.raises(DuplexError, match="API key"):
            await DuplexSession.connect(url).__aenter__()
    with pytest.raises(DuplexError, match="not running"):
        engine.session()


AGENT_FILE = """
import asyncio, pathlib

async def desk(call):
    async with call.answer(mode="turn", greeting="Front desk.") as session:
        async for event in session:
            pass
    await asyncio.sleep(0.5)
    pathlib.Path(__file__).with_name("done").touch()
"""


async def test_serve_takes_an_agent_from_a_file_and_draining_waits_for_it(tmp_path):
    (tmp_path / "desk.py").write_text(AGENT_FILE)
    with served("--detector=energy", "--agent", f"{tmp_path}/desk.py:desk", "--record", tmp_path / "calls") as server:
        async with DuplexSession.connect(server.url) as session:
            server.process.terminate()
            assert (await session.reply()).text == "Front desk."
        assert await asyncio.to_thread(server.process.wait, 30) == 0
    (record,) = (tmp_path / "calls").glob("*.jsonl")
    assert (tmp_path / "done").exists() and json.loads(record.read_text().splitlines()[-1])["type"] == "end"


@pytest.mark.parametrize(
    ("name", "said"),
    [("missing.py:desk", "no Python file"), ("desk.py", "FILE:NAME"), ("desk.py:pathlib", "has no `async def")],
)
def test_a_wrong_agent_is_named(tmp_path, name, said):
    (tmp_path / "desk.py").write_text(AGENT_FILE)
    with pytest.raises(DuplexError, match=said):
        load_agent(f"{tmp_path}/{name}")


async def test_an_agent_that_says_much_at_once_does_not_keep_its_call_from_opening(monkeypatch):
    async def words():
        for _ in range(400):
            yield "word "

    async def talker(call):
        async with call.answer() as session:
            await session.say(words())

    model = ScriptedModel(modes=("turn",))
    prepare = model.prepare
    monkeypatch.setattr(model, "prepare", lambda *persona: time.sleep(0.2) or prepare(*persona))
    with serving(with_chat({}, model, agent=talker)) as server:
        session = {"type": "realtime", "instructions": "Be brief."}
        secret = httpx.post(f"{server.http}/v1/realtime/client_secrets", json={"session": session}).json()["value"]
        headers = {"Authorization": f"Bearer {secret}"}
        async with connect(f"{server.url}/v1/realtime", additional_headers=headers, max_queue=None) as socket:
            assert json.loads(await socket.recv())["type"] == "session.created"
