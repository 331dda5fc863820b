"""Every parser of ours, on damaged input: it gives a result or a DuplexError, and never anything else.

For a longer run: FUZZ_ROUNDS=100000 pytest tests/parsers --timeout 0
"""

import asyncio
import io
import json
import os
import random

import numpy as np
import pytest
import soundfile

from duplex import DuplexError
from duplex.backends.tts.clauses import MAX_CHARACTERS, next_clause
from duplex.models.personaplex.geometry import ConfigFile, read_geometry
from duplex.models.personaplex.voices import read_pt_voice
from duplex.streaming import wire
from duplex.streaming.files import AudioFile
from duplex.streaming.ogg import OggReader, Packet, write_page
from duplex.streaming.opus import OpusDecoder, OpusEncoder
from duplex.system.textfile import read_text
from duplex_clients.harness.results import read_results, regressions
from duplex_server.driver import run_call
from duplex_server.gateway import Caller, Gateway, HungUp
from duplex_server.protocols import chat
from duplex_server.protocols.realtime.protocol import RealtimeProtocol
from duplex_server.settings import Settings
from duplex_server.transports.base import Transport
from tests.harness.test_command import STORED
from tests.support.audio import tone
from tests.support.checkpoints import DATA
from tests.support.conversation import running
from tests.support.scripted import ScriptedModel

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    10**400,
    1e308,
    float("nan"),
    "",
    "x",
    "\ud800",
    "\0",
    "é" * 600,
    [],
    [[]],
    [{}],
    {},
    {"a": 1},
]


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(min(len(data), rng.choice([64, 10**9])) + 1)  # headers matter most
        data[at : at + rng.choice([0, 1, 1, 4, 500])] = rng.choice(
            [b"", b"\xff" * 4, b"\0", rng.randbytes(rng.randint(1, 4))]
        )
    return bytes(data)


def damaged_json(rng, value):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(rng, value[key])
    return value


def fuzz(parse, samples, damage, share=1):
    rng, refused, rounds = random.Random(0), 0, max(50, int(ROUNDS * share))
    for _ in range(rounds):
        try:
            parse(damage(rng, rng.choice(samples)))
        except DuplexError as error:
            assert error.message.isprintable()
            refused += 1
    assert 0 < refused < rounds, "the damage should be neither harmless nor always fatal"


@pytest.fixture
def written(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return tmp_path / "file"

    return write


def test_ogg_gives_back_every_intact_page_however_it_is_split():
    rng = random.Random(0)
    for _ in range(ROUNDS):
        packets = [rng.randbytes(rng.choice([1, 254, 255, 256, 600])) for _ in range(5)]
        pages = [write_page([packet], 7, i + 1, 0) for i, packet in enumerate(packets)]
        pages[1] = damaged_bytes(rng, pages[1])
        stream, reader, got = b"".join(pages), OggReader(), []
        cuts = sorted(rng.sample(range(len(stream)), 6))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            got += [item.data for item in reader.push(stream[start:end]) if isinstance(item, Packet)]
        assert got in (packets, [packets[0], *packets[2:]])


def test_opus_goes_on_after_any_packet():
    rng, encoder, decoder = random.Random(0), OpusEncoder(), OpusDecoder()
    list(decoder.push(encoder.push(tone(0.08))))
    for i in range(ROUNDS):
        junk = list(decoder.push(write_page([rng.randbytes(rng.randint(1, 80))], 7, i + 1, 0)))
        assert all(isinstance(item, DuplexError) or np.isfinite(item).all() for item in junk)
        assert sum(map(len, decoder.push(encoder.push(tone(0.08))))) == pytest.approx(1920, abs=48)


def test_our_own_messages():
    options = {
        "prompt": "x",
        "voice": {"base64": "AAAA"},
        "seed": 1,
        "text_temperature": 1,
        "mode": "turn",
        "greeting": "x",
    }
    fuzz(
        lambda m: wire.decode_opening(wire.parse(json.dumps(m))),
        [{"type": "start", "options": options, "encoding": "s16"}],
        damaged_json,
    )
    commands = [{"type": "say", "text": "x", "final": True}, {"type": "played", "turn_id": 1, "ms": 2}]
    commands.append({"type": "update", "options": {"prompt": "x", "silence_ms": 100}})
    fuzz(lambda m: wire.decode_command(wire.parse(json.dumps(m))), commands, damaged_json)
    fuzz(lambda m: wire.decode_command(wire.parse(m)), [json.dumps(each).encode() for each in commands], damaged_bytes)


def test_the_chat_query():
    query = {
        "text_topk": "5",
        "audio_temperature": "0.5",
        "text_seed": "1",
        "seed": "2",
        "voice_prompt": "a",
        "text_prompt": "b",
    }

    def damage(rng, query):
        return {**query, rng.choice(list(query)): str(rng.choice(ODD))}

    fuzz(lambda given: chat.session_options(given, ScriptedModel().info), [query], damage)


async def test_realtime_events():
    detection = {"type": "server_vad", "silence_duration_ms": 300, "create_response": True, "eagerness": "low"}
    audio = {"input": {"format": {"type": "audio/pcmu"}, "turn_detection": detection, "transcription": {}}}
    audio["output"] = {"format": {"type": "audio/pcm", "rate": 24000}, "voice": {"id": "marin"}}
    events = [
        {"type": "session.update", "session": {"type": "realtime", "instructions": "x", "audio": audio}},
        {
            "type": "session.update",
            "session": {"audio": {"input": {"turn_detection": {**detection, "type": "semantic_vad"}}}},
        },
        {"type": "input_audio_buffer.append", "audio": "AAAA"},
        {
            "type": "response.create",
            "response": {"metadata": {"a": "b"}, "instructions": "x", "output_modalities": ["audio"]},
        },
        {"type": "response.cancel", "response_id": None},
        {
            "type": "conversation.item.create",
            "previous_item_id": "root",
            "item": {"id": "a", "type": "message", "role": "user", "content": [{"text": "x"}]},
        },
        *(
            {"type": f"conversation.item.{verb}", "item_id": "a", "audio_end_ms": 0}
            for verb in ("truncate", "delete", "retrieve")
        ),
    ]
    rng, refused = random.Random(0), 0

    class Fuzzer(Transport):
        """Hangs up after its last event."""

        def __init__(self, gateway):
            super().__init__(gateway)
            self.unsent = [
                damaged_json(rng, each) if rng.random() < 0.7 else each for each in rng.choices(events, k=30)
            ]

        async def receive(self):
            if not self.unsent:
                raise HungUp
            return json.dumps(self.unsent.pop())

        async def send(self, data):
            nonlocal refused
            refused += json.loads(data)["type"] == "error"

        async def watch(self, hear):
            await asyncio.Future()

        async def close(self, last, error):
            assert not (error or self.unsent)

    async with running(ScriptedModel(sessions=64)) as engine:
        gateway = Gateway(engine, Settings())
        for _ in range(ROUNDS // 10):
            await run_call(
                Fuzzer(gateway), RealtimeProtocol(gateway, Caller(trusted=rng.random() < 0.5), {}, {}, {}, {})
            )
        assert refused and not engine.runtime.runner.failure


def test_clauses_always_make_progress():
    rng = random.Random(0)
    for _ in range(ROUNDS):
        text = "".join(
            rng.choices(["a", "word", " ", ".", ",", "\n", "Dr.", "3", "”", "世" * 90], k=rng.randint(1, 60))
        )
        while text:
            count = next_clause(text, final=True, hurry=rng.random() < 0.5)
            assert count > 0 and len(text[:count].strip()) <= MAX_CHARACTERS
            text = text[count:]


def test_text_configuration_and_results_files(written):
    fuzz(
        lambda data: read_text(written(data)), ["Café\r\n".encode(each) for each in ("utf-8", "utf-16")], damaged_bytes
    )
    lm, mimi = (json.loads((DATA / "tiny" / name).read_text()) for name in ("config.json", "mimi_config.json"))
    fuzz(lambda keys: read_geometry(ConfigFile(written(keys)), ConfigFile(None), False), [lm], damaged_json)
    fuzz(lambda keys: read_geometry(ConfigFile(None), ConfigFile(written(keys)), False), [mimi], damaged_json)
    results = {**read_results(STORED), "charts": None}
    fuzz(lambda keys: regressions(results, read_results(written(keys))), [results], damaged_json)


def test_voice_and_audio_files(tiny):
    voice = (DATA / "tiny" / "voices" / "alto.pt").read_bytes()
    fuzz(lambda data: read_pt_voice(data, tiny.network.geometry), [voice], damaged_bytes, share=0.25)
    clips = [io.BytesIO() for _ in range(3)]
    for clip, kind in zip(clips, ("WAV", "FLAC", "OGG"), strict=True):
        soundfile.write(clip, np.stack([tone(0.3)] * 2, 1), 24_000, format=kind)
    fuzz(lambda data: AudioFile(data, "it").read(40), [clip.getvalue() for clip in clips], damaged_bytes, share=0.25)
