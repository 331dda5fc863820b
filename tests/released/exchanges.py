"""One call on each protocol, from a client that never changes. Each gives what the server said."""

import asyncio
import base64
import hashlib
import json
import re

from websockets.asyncio.client import connect

from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import with_chat
from tests.support.audio import joined, silence, tone
from tests.support.carrier import SIGNED, Carrier
from tests.support.chat_server import call
from tests.support.chats import WEATHER
from tests.support.scripted import ScriptedModel
from tests.support.server import serving

RULES = {"one": ["Good morning."], "two": [call("weather", city="Paris")]}
RANDOM_ID = re.compile('(?<=._|CA|MZ|"c)[0-9a-f]{8,}')
FUNCTION = {"type": "function", **WEATHER}


def s16(*parts):
    return (joined(*parts) * 32767).astype("<i2").tobytes()


def spoken(pcm):
    return base64.b64encode(s16(pcm, silence(0.64))).decode()


def digest(data):
    return hashlib.sha1(data).hexdigest()[:12]


def steady(messages, *varying):
    """`messages` without the values of the `varying` keys, and with random ids numbered as they appear."""
    ids = {}

    def blanked(pairs):
        return {key: None if key in varying else value for key, value in pairs}

    text = json.dumps(json.loads(json.dumps(messages), object_pairs_hook=blanked))
    return json.loads(RANDOM_ID.sub(lambda id: f"#{ids.setdefault(id[0], len(ids))}", text))


class Peer:
    def __init__(self, socket):
        self.socket, self.heard = socket, []

    async def ask(self, until, **message):
        """Send `message`, if there is one, and return the first answer that has `until` in it."""
        if message:
            await self.socket.send(json.dumps(message))
        async with asyncio.timeout(60):
            while True:
                self.heard.append(json.loads(text := await self.socket.recv()))
                if until in text:
                    return self.heard[-1]


async def duplex():
    """Uses every command. Audio is given as its header and a hash."""
    script = [
        s16(silence(0.4), tone(0.8), silence(1.6)),
        {"type": "interrupt"},
        {"type": "played", "turn_id": 2, "ms": 300},
        {"type": "update", "options": {"auto_respond": False, "prompt": "New."}},
        s16(tone(0.4)),
        {"type": "clear"},
        s16(tone(0.4)),
        {"type": "commit"},
        {"type": "say", "text": "One mo", "final": False},
        {"type": "say", "text": "ment."},
        s16(silence(2)),
        {"type": "played", "turn_id": 99, "ms": 0},
        {"type": "respond"},
        s16(silence(0.8), tone(0.24, hertz=900), silence(0.4), tone(0.8, hertz=900)),
        {"type": "end"},
    ]
    said = []
    with serving(ScriptedModel()) as server:
        async with connect(f"{server.url}/v1/duplex", max_queue=None) as socket:
            start = {"type": "start", "options": {"mode": "turn", "realtime": False}, "encoding": "s16"}
            for each in (start, *script):
                await socket.send(each if isinstance(each, bytes) else json.dumps(each))
            async for data in socket:
                if isinstance(data, bytes):
                    end = 4 + int.from_bytes(data[:4], "little")
                    said.append({**json.loads(data[4:end]), "sha1": digest(data[end:])})
                else:
                    said.append(json.loads(data))
    varying = ("session_id", "worker", "queue_ms", "compute_ms", "total_ms", "stages")
    return [{k: None if k in varying else v for k, v in each.items()} for each in said if each["type"] != "ack"]


async def realtime():
    """A spoken turn, a typed one that calls a function, its output, a truncation, and a mistake."""
    with serving(with_chat(RULES)) as server:
        async with connect(f"{server.url}/v1/realtime?model=duplex", max_queue=None) as socket:
            peer, audio = Peer(socket), {"input": {"transcription": {"model": "any"}}}
            await peer.ask("session.created")
            session = {"type": "realtime", "instructions": "Be brief.", "tools": [FUNCTION], "audio": audio}
            await peer.ask("session.updated", type="session.update", session=session)
            done = await peer.ask("response.done", type="input_audio_buffer.append", audio=spoken(ONE))
            cut = {"item_id": done["response"]["output"][0]["id"], "content_index": 0, "audio_end_ms": 80}
            await peer.ask("item.truncated", type="conversation.item.truncate", **cut)

            item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "two"}]}
            await peer.ask("item.done", type="conversation.item.create", item=item)
            made = (await peer.ask("response.done", type="response.create"))["response"]["output"][0]
            item = {"type": "function_call_output", "call_id": made["call_id"], "output": "sunny"}
            await peer.ask("item.done", type="conversation.item.create", item=item)
            await peer.ask("response.done", type="response.create")
            await peer.ask('"error"', type="conversation.item.delete", item_id="none", event_id="mine")
    for each in peer.heard:
        if each["type"] == "response.output_audio.delta":
            each["delta"] = len(each["delta"])
    return steady(peer.heard, "event_id", "expires_at", "message")


async def live():
    """A spoken turn, one that calls a function, commentary, a mistake, and the close."""
    with serving(with_chat(RULES, ScriptedModel(modes=("turn",), frames_per_word=1))) as server:
        async with connect(f"{server.url}/v1/live/sessions", max_queue=None) as socket:
            peer, backend = Peer(socket), {"type": "responses", "responses": {"model": "any", "tools": [FUNCTION]}}
            session = {"model": "duplex", "instructions": "Be brief.", "delegation": backend}
            await peer.ask("session.started", type="session.start", session=session, event_id="start")
            await peer.ask("morning.", type="session.input_audio.append", audio=spoken(ONE))
            await peer.ask("output_item.done", type="session.input_audio.append", audio=spoken(joined(silence(1), TWO)))
            item = {"type": "function_call_output", "call_id": peer.heard[-1]["event"]["item"]["call_id"]}
            await peer.ask("response.completed")
            await socket.send(json.dumps({"type": "response.item.create", "item": item | {"output": "sunny"}}))
            await peer.ask(' sunny"', type="response.create")
            await peer.ask('Goodbye."', type="session.commentary.append", content="Goodbye.", delegation_id=None)
            await peer.ask('"error"', type="no.such.event", event_id="mine")
            await peer.ask("session.closed", type="session.close")

    # Sound runs by the clock, so there is no fixed amount of it, and each kind of event has only its own order.
    sound = next(each for each in peer.heard if each["type"] == "session.output_audio.delta") | {"delta": None}
    by_the_clock = {sound["type"], "session.usage.updated", "silence_skipped", "speech_dropped"}
    events = [each for each in peer.heard if not {each["type"], each.get("code")} & by_the_clock]
    times = "start_ms", "end_ms", "offset_ms", "seconds", "expires_at", "created_at", "completed_at"
    return steady(sorted([sound, *events], key=lambda each: each["type"]), "event_id", "message", *times)


async def twilio():
    """The webhook, a greeting, a key, and a transfer."""
    told = {}

    async def agent(call):
        told.update(type="call", protocol=call.protocol, metadata=call.metadata, options=call.options, id=call.id)
        async with call.answer(greeting="Press zero.", auto_respond=False) as session:
            async for event in session:
                if event.type == "dtmf":
                    await session.say(f"You pressed {event.digit}.")
                    await call.transfer("+1 202 555 0142")

    def verbs(document):
        found = [element for verb in document for element in verb.iter()]
        return [
            {"type": " ".join([each.tag, each.get("name", "")]), "text": each.text, **each.attrib} for each in found
        ]

    with serving(with_chat({}, agent=agent), **SIGNED) as server:
        carrier, messages = Carrier(server.http, "?branch=elm&option.prompt=Be+brief."), []
        [verb] = await carrier.twiml()
        await carrier.start(verb[0].get("url"), {each.get("name"): each.get("value") for each in verb[0]})
        async for text in carrier.socket:
            messages.append({"type": (message := json.loads(text))["event"], **message})
            if message["event"] == "media":
                message["media"]["payload"] = len(message["media"]["payload"])
            elif message["event"] == "mark":
                await carrier.send("mark", **message["mark"])
                await carrier.press("0" if len(messages) == 5 else "")
        after = await carrier.twiml(verb.get("action"))
    # How many frames follow the key depends on when it came.
    return steady([*verbs([verb]), told, *messages[:5], *verbs(after)], "id", "name")


EXCHANGES = {exchange.__name__: exchange for exchange in (duplex, realtime, live, twilio)}
