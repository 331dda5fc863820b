"""How many callers the whole engine carries in real time: sessions, speech detection, scheduler and model."""

import asyncio
import itertools
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duplex.engine import Engine, runtime_of
from duplex.errors import DuplexError
from duplex.frames import FRAME_S, FRAME_SAMPLES, SAMPLE_RATE, Pcm
from duplex.models.personaplex.model import PersonaPlex
from duplex.session import DuplexSession

# Synthetic speech, from Piper's `en_US-ljspeech-medium` voice. Its data set, LJ Speech, is in the public domain.
SPEECH = Path(__file__).with_name("question.wav")
PAUSE_S = 2
LATE_SHARE = 0.001  # of frames, below which callers count as served in real time
OVERLOADED_SHARE = 0.25  # fewer late frames than this may be one stall, so the next round still runs


class Round(NamedTuple):
    """A few seconds with one number of callers."""

    callers: int
    frames: int
    late_frames: int
    errors: list[str]  # why callers were refused or cut off

    @property
    def in_real_time(self) -> bool:
        return not self.errors and self.late_frames < LATE_SHARE * self.frames


def recorded_speech() -> Pcm:
    """[frames, 1920]: a question and a pause."""
    with wave.open(str(SPEECH)) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    pcm = np.pad(pcm, (0, PAUSE_S * SAMPLE_RATE))
    return pcm[: len(pcm) - len(pcm) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)


def rising_counts(most: int) -> list[int]:
    return sorted({1, *(max(1, most * quarters // 4) for quarters in (1, 2, 3, 4))})


async def run_callers(
    model: PersonaPlex, detector: str | None, most: int, seconds: float, report: Callable[[Round], None]
) -> list[Round]:
    """Add `duplex` callers up to `most`, or until the engine is plainly overloaded."""
    rounds: list[Round] = []
    errors: list[str] = []
    callers: list[asyncio.Task[None]] = []
    speech = recorded_speech()
    async with Engine(model, detector=detector) as engine, asyncio.TaskGroup() as group:
        worker = runtime_of(engine).worker
        for count in rising_counts(most):
            frames, late_frames = worker.core.stats.frames, worker.stats.late_frames
            while len(callers) < count and not errors:
                settled, words = asyncio.Event(), np.roll(speech, 7 * len(callers), 0)  # not all in unison
                callers.append(group.create_task(_call(engine.session(mode="duplex"), words, settled, errors)))
                await settled.wait()
            await asyncio.sleep(seconds)
            frames, late_frames = worker.core.stats.frames - frames, worker.stats.late_frames - late_frames
            rounds.append(Round(len(callers), frames, late_frames, errors.copy()))
            report(rounds[-1])
            if errors or rounds[-1].late_frames > OVERLOADED_SHARE * rounds[-1].frames:
                break
        for caller in callers:
            caller.cancel()
    return rounds


async def _call(session: DuplexSession, speech: Pcm, settled: asyncio.Event, errors: list[str]) -> None:
    """One caller, until it is cancelled. `settled` is set once it has been admitted or refused."""
    try:
        async with session, asyncio.TaskGroup() as group:
            settled.set()
            group.create_task(_speak(session, speech))
            async for _ in session:
                pass
    except* DuplexError as failures:
        errors.append(str(failures.exceptions[0]))
    finally:
        settled.set()


async def _speak(session: DuplexSession, speech: Pcm) -> None:
    started = time.monotonic()
    for index, frame in enumerate(itertools.cycle(speech), 1):
        await asyncio.sleep(started + index * FRAME_S - time.monotonic())
        await session.send(frame)
