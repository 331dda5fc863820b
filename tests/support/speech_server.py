"""A speech server on a loopback port. It hums each word for a fixed time, and misbehaves on request."""

import contextlib
import json
import select
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from duplex.engine import runtime_of
from duplex.streaming.pcm import to_int16
from duplex.text.apologies import APOLOGIES
from tests.support.audio import joined, silence, tone
from tests.support.server import eventually

MADE_AHEAD = ("Ready.", *APOLOGIES.values())
WORD_S = 0.32
HERTZ = 440
KOKORO = {
    "/v1/models": {"data": [{"id": "tts-1"}, {"id": "kokoro"}]},
    "/v1/audio/voices": {"voices": [{"id": name, "name": name} for name in ("af_heart", "bm_george", "ef_dora")]},
}


def wav_header(rate, size=0xFFFFFFFF, kind=1, bits=16, channels=1):
    """As FFmpeg writes one to a pipe: no true sizes, and a LIST chunk before the data."""
    width = channels * bits // 8
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, kind, channels, rate, rate * width, width, bits)
    return b"RIFF\xff\xff\xff\xffWAVE" + form + b"LIST\x05\0\0\0INFOx\0data" + struct.pack("<I", size)


def hum(text, rate, speed=1):
    return joined(silence(0.2, rate), tone(WORD_S * len(text.split()) / speed, rate, HERTZ), silence(0.3, rate))


def pitch(pcm, rate=24_000):
    return np.abs(np.fft.rfft(pcm)).argmax() * rate / len(pcm)


async def apologies_made(engine):
    await eventually(lambda: all(job.is_whole for job in list(runtime_of(engine).model._apologies.values())))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.reply(200 if self.path in self.server.lists else 404, self.server.lists.get(self.path, {}))

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["input"]
        server.requests.append(request | {"key": self.headers["Authorization"], "port": self.client_address[1]})
        server.heads.append(str(self.headers))
        if unknown := request.keys() & server.unknown_fields:
            return self.reply(400, {"error": {"message": f"unknown field `{unknown.pop()}` in request body"}})
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.reply(401, {"error": {"message": f"Wrong key {self.headers['Authorization']}"}})
        if self.path != "/v1/audio/speech" or request["voice"] == "nobody" or "refuse" in text:
            return self.reply(400, {"detail": "no"})
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        samples = to_int16(hum(text, server.rate, request.get("speed", 1)))
        samples = bytes(len(samples)) if "mute" in text else samples
        body = b"" if "empty" in text else samples if "headless" in text else wav_header(server.rate) + samples
        with contextlib.suppress(ConnectionError):
            self.stream(body, text)
        server.ended.append(text)

    def stream(self, body, text):
        is_cut_short = "stall" in text or "drop" in text
        self.send(body[: len(body) * 2 // 3] if is_cut_short else body)
        while "endless" in text:
            self.send(body[-48_000:])
        while "stall" in text and not select.select([self.connection], [], [], 0.02)[0]:
            self.send(b"\0")  # it looks alive
        if is_cut_short:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def send(self, data):
        for start in range(0, len(data), 4001):  # odd, so that chunks split samples
            chunk = data[start : start + 4001]
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))


class SpeechServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, rate=24_000, lists=KOKORO, key=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.rate, self.lists, self.key = rate, lists, key
        self.requests, self.ended, self.heads, self.unknown_fields = [], [], [], set()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @property
    def texts(self):
        return [request["input"] for request in self.requests if request["input"] not in MADE_AHEAD]
