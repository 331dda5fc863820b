"""The caller's packets, as whole frames of µ-law."""

from duplex.frames import AUDIBLE, FRAME_MS, level
from duplex.streaming import g711
from duplex.streaming.twilio import BYTES_PER_MS

FRAME_BYTES = FRAME_MS * BYTES_PER_MS
KEPT_FRAMES = 64  # about 5 s, of what is said before the call has been answered
NEAR_PACKETS = 50  # a second. A number further off than this is a new count, and not a loss or a repeat
QUIET = b"\xff"


class Packets:
    """Silence stands in for a lost packet. One that comes late or twice is dropped, since its time has passed."""

    def __init__(self) -> None:
        self._audio = bytearray()
        self._number: int | None = None

    def put(self, payload: bytes, number: int | None) -> None:
        step = 1 if number is None or self._number is None else number - self._number
        if -NEAR_PACKETS <= step <= 0:
            return
        if 1 < step <= NEAR_PACKETS:
            self._audio += QUIET * ((step - 1) * min(len(payload), FRAME_BYTES))
        self._number = number
        self._audio += payload
        del self._audio[: max(0, len(self._audio) // FRAME_BYTES - KEPT_FRAMES) * FRAME_BYTES]

    def skip_silence(self) -> None:
        """Of what has gathered. It would put a `duplex` call that far behind."""
        while (
            len(self._audio) >= FRAME_BYTES and level(g711.decode(bytes(self._audio[:FRAME_BYTES]), "pcmu")) < AUDIBLE
        ):
            del self._audio[:FRAME_BYTES]

    def take_frames(self) -> bytes:
        """The engine could do nothing with less than a frame, and one conversion costs less than four."""
        frames = bytes(self._audio[: len(self._audio) - len(self._audio) % FRAME_BYTES])
        del self._audio[: len(frames)]
        return frames
