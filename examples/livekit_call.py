"""LiveKit's OpenAI realtime model, pointed at Duplex. In an agent, pass it as `AgentSession(llm=model)`.

python examples/livekit_call.py ws://localhost:8998 question.wav
"""

import asyncio
import contextlib
import sys

import aiohttp
import soundfile
from livekit import rtc
from livekit.plugins.openai.realtime import RealtimeModel


@contextlib.asynccontextmanager
async def livekit_call(url):
    """Yields the session, and a queue of its replies."""
    async with aiohttp.ClientSession() as http:
        model = RealtimeModel(base_url=f"{url}/v1", api_key="unused", http_session=http)
        session, replies = model.session(), asyncio.Queue()
        session.on("generation_created", replies.put_nowait)
        try:
            await session.update_instructions("You are a helpful assistant.")
            yield session, replies
        finally:
            await session.aclose()


def push(session, audio):
    """`audio` is 16-bit, mono, at 24 kHz."""
    session.push_audio(rtc.AudioFrame(audio, 24_000, 1, len(audio) // 2))


async def main(url, recording):
    question, rate = soundfile.read(recording, dtype="int16")
    assert rate == 24_000 and question.ndim == 1, "the recording must be mono, at 24 kHz"
    async with livekit_call(url) as (session, replies):
        push(session, question.tobytes())
        async for message in (await replies.get()).message_stream:
            async for text in message.text_stream:
                print(text, end="", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
