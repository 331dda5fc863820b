"""What one caller sends is taken in bounded pieces, on its own share."""

import base64
import json
import random
import threading
from urllib.parse import quote

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from duplex import DuplexSession
from duplex.options import MAX_TEXT_CHARS
from duplex.options.session import MAX_VOICE_BYTES
from duplex.streaming import wire
from duplex.streaming.codec import Codec
from duplex.streaming.ogg import OggReader, write_page
from duplex.streaming.resample import Resampler
from duplex.system import share
from duplex.system.share import pause_thread
from duplex_server import bounds
from tests.support.conversation import until
from tests.support.scripted import Persona, ScriptedModel
from tests.support.server import eventually, serving


async def next_of(socket, kind):
    async for data in socket:
        if isinstance(data, str) and (fields := json.loads(data))["type"] == kind:
            return fields


def charge_for(monkeypatch, owner, method, seconds):
    """Only this method takes any time. Returns the list of its calls' arguments."""
    calls, real, clock = [], getattr(owner, method), threading.local()

    def costly(self, *arguments):
        clock.seconds = getattr(clock, "seconds", 0) + seconds
        calls.append(arguments)
        return real(self, *arguments)

    monkeypatch.setattr(owner, method, costly)
    monkeypatch.setattr(share, "cpu_time", lambda: getattr(clock, "seconds", 0))
    return calls


@pytest.mark.parametrize(
    ("path", "owner", "method", "messages"),
    [
        ("/api/chat", OggReader, "push", [b"\1" + write_page([], 1, 1, 0) * 20_000]),
        ("/v1/realtime", Codec, "decode", [wire.message("input_audio_buffer.append", audio="A" * 3_000_000)]),
        (
            "/v1/duplex",
            Resampler,
            "flush",
            [wire.message("start", options={"input_rate": 191_999}), *[bytes(4), wire.message("clear")] * 50],
        ),
        (
            "/v1/realtime",
            bounds.BoundedWebSocket,
            "handle_ping",
            [Frame(Opcode.PING, b"").serialize(mask=True) * 9000],
        ),
    ],
    ids=["empty Ogg pages", "a long append", "a sample and clear", "pings"],
)
async def test_a_caller_who_has_spent_its_share_waits_while_another_call_goes_on(
    path, owner, method, messages, monkeypatch
):
    with serving(ScriptedModel()) as server:
        async with DuplexSession.connect(server.url, mode="turn") as other:
            pieces = charge_for(monkeypatch, owner, method, seconds=1000)
            costly = await connect(server.url + path, max_queue=None)
            for data in messages:
                costly.transport.write(data) if method == "handle_ping" else await costly.send(data)
            await eventually(lambda: pieces)
            await other.say("Still here.")
            await until(other, "agent_ended")
            assert len(pieces) <= (8192 // 6 + 1 if method == "handle_ping" else 1)
            assert all(len(argument) <= 48_000 for piece in pieces for argument in piece)
            costly.transport.abort()
            server.server.force_exit = True


async def test_a_16_mb_message_of_empty_lists_gets_an_error_and_the_call_goes_on():
    with serving(ScriptedModel()) as server:
        async with connect(f"{server.url}/v1/duplex") as socket:
            await socket.send(wire.message("start", options={"mode": "turn"}))
            await socket.send('{"type": "clear", "x": [' + "[]," * 5_300_000 + "[]]}")
            assert "at most 50000 values" in (await next_of(socket, "error"))["message"]
            await socket.send(wire.message("end"))
            assert await next_of(socket, "done")


async def test_the_largest_voice_and_the_longest_append_arrive_whole():
    voice, model, given = random.Random(0).randbytes(MAX_VOICE_BYTES), ScriptedModel(), []
    model.prepare = lambda prompt, voice: given.append(voice) or Persona(prompt, None)
    with serving(model) as server:
        async with DuplexSession.connect(server.url, voice=voice):
            assert given == [voice]
        async with connect(f"{server.url}/v1/duplex") as socket:  # a browser leaves its text unescaped
            options = {"prompt": "Olé 😀", "voice": {"base64": base64.b64encode(voice).decode()}}
            await socket.send(json.dumps({"type": "start", "options": options}, ensure_ascii=False))
            assert await next_of(socket, "ready") and model.streams[-1].persona.prompt == "Olé 😀"
        async with connect(f"{server.url}/v1/realtime") as socket:
            await socket.send(wire.message("session.update", session={"audio": {"input": {"turn_detection": None}}}))
            await socket.send(
                wire.message("input_audio_buffer.append", audio=base64.b64encode(bytes(15 * 2**20)).decode())
            )
            await socket.send(wire.message("input_audio_buffer.commit"))
            assert await next_of(socket, "input_audio_buffer.committed")
            assert server.runtime.worker.stats.input_frames == 15 * 2**20 // 3840


async def test_long_clips_keep_no_other_caller_from_joining_and_stop_when_their_callers_leave():
    making = []

    class Slow(ScriptedModel):
        def prepare(self, prompt, voice):
            if isinstance(voice, bytes):
                making.append(voice)
                try:
                    while not threading.Event().wait(0.01):
                        pause_thread()
                finally:
                    making.remove(voice)
            return super().prepare(prompt, voice)

    with serving(Slow()) as server:
        sockets = [await connect(f"{server.url}/v1/duplex") for _ in range(8)]
        for socket in sockets:
            await socket.send(wire.message("start", options={"voice": {"base64": "AAAA"}}))
        await eventually(lambda: len(making) == 8)
        async with DuplexSession.connect(server.url):
            assert len(making) == 8
        for socket in sockets:
            await socket.close()
        await eventually(lambda: not making and not server.server.gateway.connections)


async def test_a_long_prompt_fits_in_the_url_of_the_chat_route_and_a_longer_one_is_told_why():
    model, prompt = ScriptedModel(), "😀" * MAX_TEXT_CHARS
    with serving(model) as server:
        async with connect(f"{server.url}/api/chat?text_prompt={quote(prompt)}", max_queue=None) as socket:
            assert await socket.recv() == b"\0"
        assert model.streams[0].options.prompt == prompt
        async with connect(f"{server.url}/api/chat?text_prompt={'x' * 100_001}") as socket:
            assert b"at most 100000 characters" in await socket.recv()
        for query, cause in ((f"text_prompt={'x' * 2**18}", b"256 KiB"), ("a&" * 600, b"512 fields")):
            with pytest.raises(InvalidStatus) as refusal:
                await connect(f"{server.url}/api/chat?{query}")
            assert refusal.value.response.status_code in (400, 414) and cause in refusal.value.response.body


async def test_countless_headers_or_fragments_are_refused():
    with serving(ScriptedModel()) as server:
        refused = httpx.get(f"{server.http}/health", headers={f"x-{i}": "y" for i in range(300)})
        assert refused.status_code == 400 and "128 headers" in refused.text
        async with connect(f"{server.url}/v1/realtime") as socket:
            socket.transport.write(Frame(Opcode.TEXT, b"", False).serialize(mask=True))
            socket.transport.write(Frame(Opcode.CONT, b"", False).serialize(mask=True) * bounds.MAX_FRAGMENTS)
            with pytest.raises(ConnectionClosed) as closed:
                await next_of(socket, "nothing")
            assert closed.value.rcvd.code == 1009


async def test_an_item_in_many_parts_is_no_longer_than_one_in_a_single_part():
    item = {"type": "message", "role": "user", "content": [{"text": "x" * MAX_TEXT_CHARS}] * 2}
    with serving(ScriptedModel()) as server:
        async with connect(f"{server.url}/v1/realtime") as socket:
            await socket.send(wire.message("conversation.item.create", item=item))
            (part,) = (await next_of(socket, "conversation.item.done"))["item"]["content"]
            assert len(part["text"]) <= MAX_TEXT_CHARS and "left out" in part["text"]
