"""Many talking callers ring a cascade whose parts are all on servers: how many are taken, and how their replies fare.

python -m benchmarks.crowd [--against ../released]

The servers are stand-ins that wait as long as quick real ones do. They and the callers share this machine with Duplex.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from benchmarks.host import ROOT, in_checkout, stopped_after
from duplex import DuplexError, DuplexSession
from duplex.check.callers import recorded_speech
from duplex.frames import AUDIBLE, FRAME_S, SILENT_FRAME, level
from duplex.streaming.pcm import to_int16
from duplex_clients.cli.loop import run_fast
from duplex_server.serve import bind
from tests.support.audio import tone
from tests.support.speech_server import wav_header

ANSWER = "We are open from nine until six today. Is there anything else?"
HEARING_S, FIRST_WORD_S, WORD_S, VOICE_S = 0.1, 0.15, 0.02, 0.1
RING_EVERY_S, SETTLE_S = 0.05, 15
GAP_S = 0.16  # of a listener's buffer. A frame that is later than this is heard as a gap


def run_stand_ins(listener):
    voice = to_int16(tone(10))

    async def hear(request):
        await request.body()
        await asyncio.sleep(HEARING_S)
        return JSONResponse({"text": "What time do you open today?"})

    async def words():
        await asyncio.sleep(FIRST_WORD_S)
        for word in ANSWER.split():
            yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': f'{word} '}}]})}\n\n"
            await asyncio.sleep(WORD_S)
        yield 'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'

    async def chat(request):
        await request.body()
        return StreamingResponse(words(), media_type="text/event-stream")

    async def speak(request):
        text = (await request.json())["input"]
        await asyncio.sleep(VOICE_S)
        return Response(wav_header(24_000) + voice[: 14_400 * len(text.split())])

    handlers = {"audio/transcriptions": hear, "chat/completions": chat, "audio/speech": speak}
    routes = [Route(f"/v1/{path}", handle, methods=["POST"]) for path, handle in handlers.items()]
    app = Starlette(routes=[*routes, Route("/v1/models", lambda request: JSONResponse({"data": [{"id": "any"}]}))])
    uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_keep_alive=120)).run([listener])


class Crowd:
    def __init__(self, url):
        self.url, self.calls, self.replies, self.gaps = url, 0, [], 0
        speech = recorded_speech()
        self._question = speech[: 1 + max(i for i, frame in enumerate(speech) if level(frame) > AUDIBLE)]

    async def ring(self, rng):
        """Until it is taken, and then it talks for ever."""
        while True:
            try:
                async with DuplexSession.connect(self.url) as session:
                    self.calls += 1
                    return await self._talk(session, rng)
            except DuplexError as error:
                if error.code != "server_full":
                    raise
                await asyncio.sleep(error.retry_after * rng.uniform(1, 2))

    async def _talk(self, session, rng):
        asked_at, answered = None, asyncio.Event()

        def frames():
            nonlocal asked_at
            yield from [SILENT_FRAME] * rng.randint(0, 75)
            while True:
                yield from self._question[:-1]
                asked_at = time.monotonic()
                answered.clear()
                yield self._question[-1]
                while not answered.is_set():
                    yield SILENT_FRAME
                yield from [SILENT_FRAME] * rng.randint(12, 38)

        async def speak():
            due = time.monotonic()
            for frame in frames():
                await asyncio.sleep((due := due + FRAME_S) - time.monotonic())
                await session.send(frame)

        async with asyncio.TaskGroup() as group:
            group.create_task(speak())
            due = None
            async for event in session:
                if event.type == "audio" and asked_at:
                    self.replies.append((due := time.monotonic()) - asked_at - FRAME_S)
                    asked_at = None
                elif event.type == "audio" and due and time.monotonic() > (due := due + FRAME_S) + GAP_S:
                    self.gaps, due = self.gaps + 1, None
                elif event.type == "turn" and event.kind == "agent_ended":
                    answered.set()


async def measure(url, callers, seconds):
    crowd, tasks = Crowd(url), []
    for seed in range(callers):
        tasks.append(asyncio.create_task(crowd.ring(random.Random(seed))))
        await asyncio.sleep(RING_EVERY_S)
    await asyncio.sleep(SETTLE_S if callers > 10 else 5)
    calls, crowd.replies, crowd.gaps = crowd.calls, [], 0
    await asyncio.sleep(seconds)
    failed = [task.exception() for task in tasks if task.done()]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    p50, p95 = np.percentile(crowd.replies, [50, 95]) * 1000
    print(
        f"  {callers} ring, {calls} to {crowd.calls} taken, {len(failed)} failed; {len(crowd.replies)} replies: "
        f"median {p50:.0f} ms, p95 {p95:.0f} ms, {crowd.gaps} with a gap",
        flush=True,
    )
    return p95


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flags", nargs="*", help="for our server")
    parser.add_argument("--against", type=Path, metavar="DIR", help="a checkout of 1466903")
    parser.add_argument("--callers", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=20)
    given = parser.parse_intermixed_args()
    with bind("127.0.0.1", 0) as listener, contextlib.ExitStack() as stack:
        (stand_ins := multiprocessing.get_context("spawn").Process(target=run_stand_ins, args=[listener])).start()
        stack.callback(stand_ins.kill)
        urls = [f"--{kind}-url=http://127.0.0.1:{listener.getsockname()[1]}" for kind in ("stt", "llm", "tts")]
        for checkout, flags in [*([(given.against, [])] if given.against else []), (ROOT, given.flags)]:
            command = "duplex_clients", "serve", "--port=0", "--log-level=error", *urls, *flags
            with stopped_after(in_checkout(checkout, *command, stderr=subprocess.PIPE, text=True)) as server:
                url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\w.:]+", line)))
                print(checkout)
                few, many = (run_fast(measure(url, callers, given.seconds)) for callers in (10, given.callers))
                print(f"  p95 over that of ten callers: {many / few:.2f}")


if __name__ == "__main__":
    main()
