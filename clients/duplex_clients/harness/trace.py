"""What one call did and saw. Times are seconds on the event loop's clock."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from duplex.events import TurnEvent
from duplex.frames import SAMPLE_RATE, Pcm

REPLY_WAIT_S = 10.0
AUDIBLE = 0.005  # about -46 dBFS
BLOCK = SAMPLE_RATE // 200  # sound is located to 5 ms
_MEAN = np.full(BLOCK, 1 / BLOCK, np.float32)

Purpose = Literal["question", "fragment", "interruption", "backchannel"]


class CallerSpeech(NamedTuple):
    """Something that the caller said. A fragment is the part of a question before a pause."""

    purpose: Purpose
    start: float
    end: float


class Output(NamedTuple):
    arrived: float
    seconds: float
    sound: tuple[float, float] | None  # from its first audible moment to its last, in seconds from its start
    turn_id: int | None = None
    number: int | None = None  # the rest is for /v1/duplex
    input_index: int | None = None
    queue_ms: float | None = None
    compute_ms: float | None = None


class Boundary(NamedTuple):
    arrived: float
    event: TurnEvent
    outputs_before: int


@dataclass
class Trace:
    dialled: float
    ready: float | None = None  # the caller's audio starts here
    ended: float | None = None
    continuous: bool = False  # a frame comes out for each that goes in
    server: dict[str, str] = field(default_factory=dict)
    sent: list[float] = field(default_factory=list)  # when each input frame was due to leave
    lateness: list[float] = field(default_factory=list)  # and how long after that the harness got to it
    marks: list[CallerSpeech] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    boundaries: list[Boundary] = field(default_factory=list)
    stages: dict[int, dict[str, float]] = field(default_factory=dict)  # up to each turn's first sound, in ms
    warnings: set[str] = field(default_factory=set)
    failure: str | None = None
    last_sound: float = -np.inf  # when the latest audible output arrived

    def add_output(self, output: Output) -> None:
        self.outputs.append(output)
        if output.sound:
            self.last_sound = output.arrived

    def awaits_reply(self, now: float) -> bool:
        """Whether the latest whole question has had no answer, and could still get one in time."""
        asked = max((mark.end for mark in self.marks if mark.purpose == "question" and mark.end <= now), default=None)
        return asked is not None and self.last_sound < asked and now < asked + REPLY_WAIT_S

    def add_boundary(self, arrived: float, event: TurnEvent) -> None:
        self.boundaries.append(Boundary(arrived, event, len(self.outputs)))


def sound_in(pcm: Pcm) -> tuple[float, float] | None:
    blocks = pcm[: len(pcm) - len(pcm) % BLOCK].reshape(-1, BLOCK)
    loud = (np.square(blocks).dot(_MEAN) > AUDIBLE**2).nonzero()[0]
    return (int(loud[0]) * BLOCK / SAMPLE_RATE, int(loud[-1] + 1) * BLOCK / SAMPLE_RATE) if len(loud) else None
