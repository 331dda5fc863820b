"""A front end's transcriber, where the server has several: they share one, which its supervisor runs."""

import asyncio
from pathlib import Path

from duplex.backends.stt.base import Hints, Transcription
from duplex.backends.stt.local import OwnTranscriber
from duplex.frames import Pcm
from duplex.system.channel import ask


class SharedTranscriber(OwnTranscriber):
    def __init__(self, supervisor: Path) -> None:
        self._supervisor = supervisor

    def load(self) -> None:
        self.loaded, front_ends = asyncio.run(ask(self._supervisor, "transcriber"))
        self.seconds_per_turn = self.loaded.seconds_per_turn * front_ends  # so that each takes its part of the calls

    async def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        heard: Transcription = await ask(self._supervisor, "hear", pcm, hints)
        return heard
