"""Each kind of message at its limits, on each route."""

import base64
import functools
import io
import json
import secrets
import struct
import zipfile
from urllib.parse import quote

import numpy as np
import soundfile
from websockets.frames import Frame, Opcode

from benchmarks.flooding import Channel, Raw, Request, Socket, offer
from duplex.options import MAX_TEXT_CHARS
from duplex.options.rules import MAX_ENTRIES
from duplex.options.session import MAX_VOICE_BYTES
from duplex.streaming import twilio
from duplex.streaming.ogg import write_page
from duplex.streaming.opus import OpusEncoder
from duplex.streaming.wire import MAX_MESSAGE_BYTES, message
from duplex.tools import MAX_TOOLS
from duplex_server.reading import MAX_JSON_CHARS, MAX_JSON_VALUES

MIB = 2**20
LIVE_PATH = "/v1/live/sessions"
WORDS = ("The 3 trains cost $5.20 each, on 4 May. " * 500)[: MAX_TEXT_CHARS - 100]
DIGITS = "987654321987654321 " * 8
TABLE = {f"a b c d e f g h i j k word{i}": "x" * 70 for i in range(MAX_ENTRIES)}
SCHEMA = {"type": "object", "properties": {f"p{i}": {"type": "string", "description": "d" * 80} for i in range(110)}}
TOOLS = [{"type": "function", "name": f"t{i}", "parameters": SCHEMA} for i in range(MAX_TOOLS)]


def b64(data):
    return base64.b64encode(data).decode()


def noise(samples):
    return np.random.default_rng(0).uniform(-0.3, 0.3, samples).astype(np.float32)


def s16(size):
    return (noise(size // 2) * 32767).astype("<i2").tobytes()


def start(**options):
    return message("start", options=options, encoding="s16")


def native(messages, **options):
    return Socket("/v1/duplex", messages, lambda: [start(**{"mode": "turn", "realtime": False} | options)])


def realtime(messages, **session):
    return Socket("/v1/realtime", messages, lambda: [message("session.update", session=session)])


def live(messages, **session):
    return Socket(LIVE_PATH, messages, lambda: [message("session.start", session={"model": "duplex", **session})])


def phone(messages, **parameters):
    start = {"streamSid": "MZ1", "callSid": "CA1", "customParameters": parameters}
    return Socket(twilio.PATH, messages, lambda: [twilio.message("start", "MZ1", start=start)])


def media(size, **fields):
    return twilio.message("media", "MZ1", media={"payload": b64(secrets.token_bytes(size)), **fields})


def chat(messages):
    return Socket("/api/chat", lambda: [b"\1" + each for each in messages()])


def heavy_json(head):
    """`head` opens an object. These are the shapes that cost a parser most for their size."""

    def filled(value, size):
        return lambda: [f'{head}, "x": [{",".join([value] * (size // (len(value) + 1)))}]}}']

    return {
        "16 MB of empty lists": filled("[]", 16_000_000),
        "the most values": filled("[]", 3 * (MAX_JSON_VALUES // 2 - 10)),
        "2 MiB of long numbers": filled("9" * 4299, MAX_JSON_CHARS - 1000),
        "2 MiB of escapes": filled('"' + "\\u00e9" * 1000 + '"', MAX_JSON_CHARS - 1000),
        "21 MiB of text with an emoji": lambda: [f'{head}, "audio": "😀{"A" * (MAX_MESSAGE_BYTES - 1000)}"}}'],
    }


@functools.cache
def clip(seconds, rate, subtype="PCM_16", kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, noise(int(seconds * rate)), rate, subtype, format=kind)
    return file.getvalue()


def unheard(data):
    """The same sound in a file that no cache has."""
    return data[:-8] + secrets.token_bytes(8)


def with_rate(wav, rate):
    return wav[:24] + struct.pack("<II", rate, 2 * rate) + wav[32:]


@functools.cache
def archive(entries, size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as pt:
        pt.writestr("voice/version", "3")
        pt.writestr("voice/data.pkl", b"\x80\x02" + b"N" * size + b".")
        for index in range(entries):
            pt.writestr(f"voice/data/{index}", b"")
    return file.getvalue()


def voice(data, callers=1):
    return Socket("/v1/duplex", opening=lambda: [start(mode="turn", voice={"base64": b64(data())})], callers=callers)


def frames(opcode, payload, fin=True):
    return Raw(Frame(opcode, payload, fin).serialize(mask=True) * 10_000)


def opus(seconds):
    return OpusEncoder().push(noise(24_000 * seconds))


def http(target, headers="", body=b"", method="GET"):
    return f"{method} {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n{headers}\r\n".encode() + body


def post(target, body, kind="application/json"):
    return http(target, f"Content-Type: {kind}\r\nContent-Length: {len(body)}\r\n", body, "POST")


def append(size):
    return message("input_audio_buffer.append", audio=b64(s16(size)))


def item(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


INTERRUPT, MANUAL = message("interrupt"), {"input": {"turn_detection": None}}
NATIVE = {
    **{name: native(build) for name, build in heavy_json('{"type": "clear"').items()},
    "21 MiB of audio": native(lambda: [s16(MAX_MESSAGE_BYTES)]),
    "21 MiB of audio, live": native(lambda: [s16(MAX_MESSAGE_BYTES)], realtime=True),
    "21 MiB at 8 kHz, and commit": native(
        lambda: [s16(MAX_MESSAGE_BYTES), message("commit")], input_rate=8000, endpointing="manual"
    ),
    "a sample and clear at 191,999 Hz": native(lambda: [b"\0\1", message("clear")], input_rate=191_999),
    "a sample and commit at 191,999 Hz": native(
        lambda: [b"\0\1", message("commit")], input_rate=191_999, output_rate=191_999, realtime=True
    ),
    "long say and interrupt": native(lambda: [message("say", text=WORDS), INTERRUPT]),
    "long say and interrupt, live": native(lambda: [message("say", text=WORDS), INTERRUPT], realtime=True),
    "say of emoji, with pronounce": native(
        lambda: [message("say", text="😀 " * 9900), INTERRUPT], pronounce=TABLE, realtime=True
    ),
    "long say, offline": native(lambda: [message("say", text=WORDS), message("await_reply")]),
    "say in single letters": native(lambda: [message("say", text="a", final=False)], realtime=True),
    "say at a pause": native(lambda: [message("say", text=WORDS, when="pause")], realtime=True),
    **{
        f"digits {how}, and hang up": Socket(
            "/v1/duplex", opening=lambda options=options: [start(mode="turn", greeting=DIGITS, **options)], stay_s=0.5
        )
        for how, options in {"in English": {}, "slowly, left to the voice": {"language": "fi", "speed": 0.25}}.items()
    },
    "send_text": native(lambda: [message("send_text", text=WORDS), INTERRUPT], realtime=True),
    "respond and interrupt": native(lambda: [message("respond"), INTERRUPT], realtime=True),
    "the small commands": native(
        lambda: [
            *(message("played", turn_id=1, ms=0), message("ack", messages=0), message("await_reply")),
            message("tool_result", id="x", result=WORDS),
        ]
    ),
    "update of the prompt": native(
        lambda: [message("update", options={"prompt": f"{i} {WORDS[:900]}"}) for i in range(50)]
    ),
    "update of the tables": native(
        lambda: [message("update", options={"pronounce": TABLE, "vocabulary": list(TABLE), "prompt": WORDS})]
    ),
    "update of the tools": native(lambda: [message("update", options={"tools": TOOLS})]),
    "start and end": Socket("/v1/duplex", opening=lambda: [start(mode="turn"), message("end")]),
    "resume with a wrong token": Socket("/v1/duplex", opening=lambda: [message("resume", token="x", received=0)]),
    "a 12 MiB voice": voice(lambda: unheard(clip(39, MAX_VOICE_BYTES // 79))),
    "eight 39 s clips at once": voice(lambda: unheard(clip(39, 24_000)), callers=8),
    "a clip that claims 100,000,007 Hz": voice(lambda: with_rate(clip(1, 20_000), 100_000_007)),
    "a clip at 767,999 Hz": voice(lambda: unheard(clip(8, 767_999))),
    "a .pt of 100,000 entries": voice(lambda: archive(100_000, 1)),
    "a .pt with a 20 MiB pickle": voice(lambda: archive(0, 20 * MIB)),
    "pings": native(lambda: [frames(Opcode.PING, b"")]),
    "empty messages": native(lambda: [frames(Opcode.BINARY, b"")]),
    "empty fragments": Socket(
        "/v1/duplex",
        lambda: [frames(Opcode.CONT, b"", fin=False)],
        lambda: [start(mode="turn"), Raw(Frame(Opcode.BINARY, b"", False).serialize(mask=True))],
    ),
}
CHAT = {
    "16 MB of empty Ogg pages": chat(lambda: [write_page([], 1, 1, 0) * 590_000]),
    "16 MB of the shortest packets": chat(lambda: [write_page([b"\x80"] * 255, 1, 1, 0) * 29_000]),
    "16 MB of Opus": chat(lambda: [opus(10) * 380]),
    "16 MB of junk": chat(lambda: [b"OggS" * 4_000_000]),
    "the other kinds": Socket("/api/chat", lambda: [bytes([kind]) * MIB for kind in (0, 2, 3, 4, 6)]),
    "the longest prompt": Socket(f"/api/chat?text_prompt={quote('😀' * MAX_TEXT_CHARS)}", stay_s=0.2),
    "100,000 fields in the URL": Socket("/api/chat?" + "a&" * 100_000),
}
REALTIME = {
    **{name: realtime(build) for name, build in heavy_json('{"type": "input_audio_buffer.clear"').items()},
    "15 MiB append": realtime(lambda: [append(15 * MIB)]),
    "15 MiB append of G.711, and commit": realtime(
        lambda: [append(15 * MIB), message("input_audio_buffer.commit")],
        audio={"input": {"turn_detection": None, "format": {"type": "audio/pcmu"}}},
    ),
    "append, commit and clear": realtime(
        lambda: [append(4800), message("input_audio_buffer.commit"), message("input_audio_buffer.clear")], audio=MANUAL
    ),
    "session.update with the most tools": realtime(
        lambda: [message("session.update", session={"tools": TOOLS, "instructions": WORDS[:900]})]
    ),
    "session.update of the formats": realtime(
        lambda: [
            each
            for kind in ("audio/pcmu", "audio/pcma")
            for each in (message("session.update", session={"audio": {"input": {"format": {"type": kind}}}}), append(2))
        ]
    ),
    "response.create and cancel": realtime(
        lambda: [message("response.create", response={"input": [item("x" * 7000)] * 256}), message("response.cancel")]
    ),
    "the items' events": realtime(
        lambda: [
            message("conversation.item.create", item=item(WORDS)),
            message("conversation.item.create", item=item(WORDS) | {"id": "x"}),
            *(message(f"conversation.item.{verb}", item_id="x") for verb in ("retrieve", "truncate", "delete")),
        ]
    ),
}
LIVE = {
    **{name: live(build) for name, build in heavy_json('{"type": "session.input_audio.mute"').items()},
    "15 MiB append": live(lambda: [message("session.input_audio.append", audio=b64(s16(15 * MIB)))]),
    **{
        f"long {kind}": live(lambda kind=kind: [message(f"session.{kind}.append", content=WORDS[:4000])])
        for kind in ("instructions", "thinking", "commentary")
    },
    "the longest history": live(lambda: [message("session.close")], input=[item("x " * 7000)] * 128),
    "the other events": live(
        lambda: [
            message("session.update", session={"delegation": {"type": "responses", "responses": {"tools": TOOLS}}}),
            message("response.item.create", item=item(WORDS)),
            *map(message, ("response.create", "session.input_audio.mute", "session.input_audio.unmute")),
        ],
        delegation={"type": "responses"},
    ),
}
TWILIO = {
    **{name: phone(build) for name, build in heavy_json('{"event": "mark"').items()},
    "5 s of audio in a message": phone(lambda: [media(40_000)]),
    "single bytes, with gaps": phone(lambda: [media(1, chunk=str(50 * number)) for number in range(100)]),
    "keys and marks": phone(
        lambda: [
            twilio.message("dtmf", "MZ1", dtmf={"digit": "1"}),
            twilio.message("mark", "MZ1", mark={"name": "9" * 64}),
        ]
    ),
    "the longest greeting": phone(list, **{"option.greeting": WORDS}),
    "the largest form": Request(lambda: post(twilio.PATH, b"CallSid=CA1" + b"&a=%s" % (b"%41" * 80) * 255)),
}
WEBRTC = {
    "offers that never connect": Request(lambda: post("/v1/realtime/calls", offer(), "application/sdp")),
    "the longest offer": Request(lambda: post("/v1/realtime/calls", offer() + b"a=%s\r\n" % (b"x" * 600) * 350)),
    "secrets with the largest session": Request(
        lambda: post("/v1/realtime/client_secrets", json.dumps({"session": {"tools": TOOLS[:18]}}).encode())
    ),
    "hang-ups": Request(lambda: post("/v1/realtime/calls/x/hangup", b"")),
    "the most events": Channel(lambda: message("conversation.item.create", item=item(WORDS))),
    "the most packets": Channel(lambda: None),
}
HTTP = {
    **{path: Request(functools.partial(http, path)) for path in ("/", "/health", "/ready", "/metrics", "/v1/models")},
    "40,000 headers": Request(lambda: http("/health", "a:b\r\n" * 40_000)),
    "a body in single bytes": Request(
        lambda: http("/health", "Transfer-Encoding: chunked\r\n", b"1\r\nx\r\n" * 200_000 + b"0\r\n\r\n")
    ),
}
ROUTES = {"/v1/duplex": NATIVE, "/api/chat": CHAT, "/v1/realtime": REALTIME, LIVE_PATH: LIVE}
ROUTES |= {twilio.PATH: TWILIO, "WebRTC": WEBRTC, "HTTP": HTTP}
CASES = {f"{route}: {name}": case for route, cases in ROUTES.items() for name, case in cases.items()}
