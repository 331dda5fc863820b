"""Stand-ins for a transcriber, and a way to ask an engine's own."""

import numpy as np

from duplex.backends.stt.base import Transcriber, Transcription
from duplex.options import SessionOptions
from tests.support.audio import tone

WORDS = {300: "one", 500: "two", 700: "three"}
ONE, TWO, THREE = (tone(0.64, hertz=hertz) for hertz in WORDS)
NOISE = tone(0.64, hertz=2000)


class ToneTranscriber(Transcriber):
    """Names the pitch of each tone. A test may replace `words`."""

    name = "tones"

    def __init__(self):
        self.heard_seconds = []

    async def words(self, pcm):
        pitches = np.abs(np.fft.rfft(pcm.reshape(-1, 1920))).argmax(1) * 12.5
        return " ".join(dict.fromkeys(WORDS[pitch] for pitch in pitches if pitch in WORDS))

    async def hear(self, pcm, hints):
        self.heard_seconds.append(len(pcm) / 24_000)
        return Transcription(await self.words(pcm), hints.language)

    def check(self, language, vocabulary):
        return []


async def words_in(backends, pcm):
    return (await backends.hear(pcm, SessionOptions())).text
