"""One call's state on the host, and its row in a step."""

import array
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from duplex.cache.pages import PAGE, context_within
from duplex.events import Codes, ErrorEvent
from duplex.frames import SILENT_FRAME, Pcm, Tokens
from duplex.models.base import Directive, Output, Row, Stream
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.network import ANY_WORD
from duplex.models.personaplex.runner import HostInputs
from duplex.models.personaplex.text import ForcedText, PieceJoiner, SoundCheck, Tokenizer
from duplex.options import SessionOptions
from duplex.prefill.columns import AGENT, CARD, CODES, DELAYED, EPAD, PAD, SILENCE, TEXT, UNKNOWN, USER, initial_frame
from duplex.prefill.persona import Persona, keys_for_adapter
from duplex.prefill.tape import Tape


def uniforms(seeds: Sequence[int], frames: Sequence[int]) -> NDArray[np.float32]:
    """[9, rows] draws in [0, 1) that depend only on seed, frame and stream (the SplitMix64 hash, twice)."""

    def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        x = x + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    counters = np.array(frames, np.uint64) * np.uint64(16) + np.arange(1 + CODES, dtype=np.uint64)[:, None]
    bits = mix(mix(np.array(seeds, np.uint64)) ^ counters) >> np.uint64(41)
    return (bits / 2**23).astype(np.float32)


def _speech_failure(unsayable: str, unvoiced: str) -> ErrorEvent | None:
    if not (unsayable or unvoiced):
        return None
    faults = {"has no tokens for": unsayable, "made no sound for": unvoiced}
    told = " and ".join(f"{fault} {text.strip()[:200]!r}" for fault, text in faults.items() if text)
    return ErrorEvent(code="speech_failed", message=f"The model {told}, so the caller did not hear that.")


def fill_rows(inputs: HostInputs, rows: Sequence["Row[PersonaPlexStream]"]) -> None:
    """A field at a time for all rows, since each assignment to an array costs as much as a dozen numbers do."""
    if not rows:
        return
    used, streams = slice(len(rows)), [row.stream for row in rows]
    numbers = np.array([row.stream.describe(row) for row in rows])
    inputs.spans[used, 2:], inputs.codec[:, used], inputs.forced[used, :2] = (
        numbers[:, :4],
        numbers[:, 4:8].T,
        numbers[:, 8:10],
    )
    inputs.word[used], inputs.slots[used], inputs.adapter[used] = numbers[:, 10:13].T
    inputs.top_k[:, used], inputs.temperature[:, used] = numbers[:, 13:15].T, numbers[:, 15:].T
    inputs.uniform[:, used] = uniforms([stream.seed for stream in streams], [stream.tape.elapsed for stream in streams])

    frames = np.array([(stream.tape.previous, stream.tape.pending) for stream in streams])
    inputs.column[used] = np.where(DELAYED, frames[:, 0], frames[:, 1])  # the step encodes the user's first code
    # The delayed codes belong to the pending frame, and the directive to the one after it.
    inputs.forced[used, 2:] = frames[:, 1, 2 : 1 + CODES]
    for i, row in enumerate(rows):
        inputs.tables[i, : len(row.table.pages)] = array.array("q", row.table.pages)
        if row.pcm is not None:
            inputs.pcm[i] = row.pcm


class PersonaPlexStream(Stream):
    def __init__(
        self,
        persona: Persona,
        options: SessionOptions,
        slot: int,
        geometry: Geometry,
        tokenizer: Tokenizer,
        pin: bool,
        adapter: int,
    ) -> None:
        self.slot, self.adapter = slot, adapter
        self.encoded = self.decoded = 0  # frames that each direction of the codec has been through
        self.seed = secrets.randbits(64) if options.seed is None else options.seed
        hold = options.mode == "turn"
        self._takes_turns = hold
        self._most_context, self._window_s, self._pin = geometry.temporal.context, options.window_s, pin
        self._adopt(persona)
        self.tape = Tape(persona, initial_frame(geometry.text_card), self.context, self._most_context, hold)

        self._tokenizer, self._joiner, self._script = tokenizer, PieceJoiner(), ForcedText(tokenizer, options)
        self._options = options
        self._written: str | None = None  # what the pending frame's token stands for, if it is the script's
        self._started = False  # that token is a forced start's EPAD
        self._forced = False  # it is the script's, or follows a forced start
        self._sound = SoundCheck()
        self._temperature = (0, 0) if options.greedy else (options.text_temperature, options.audio_temperature)
        self._top_k = (
            min(options.text_top_k or geometry.text_card, geometry.text_card),
            min(options.audio_top_k or CARD, CARD),
        )

    def _adopt(self, persona: Persona) -> None:
        self.persona, self.context = persona, context_within(self._most_context, len(persona.frames), self._window_s)
        self.pinned = len(persona.frames) if self._pin else 0
        # Later pages may slide away in the middle of a prefill.
        self.prefix_keys: Sequence[bytes] = keys_for_adapter(
            persona.prefix_keys[: self.context // PAGE - 1], self.adapter
        )

    @property
    def to_prefill(self) -> int:
        return self.tape.to_prefill

    @property
    def to_say(self) -> int:
        # The pending frame's word is yet to be output, so the turn must not end before the next step.
        return len(self._script) + (self._written is not None and self.tape.pending[TEXT].item() not in (EPAD, PAD))

    @property
    def needs_text(self) -> bool:
        return self._script.is_dry

    def skip(self, count: int) -> None:
        self.tape.read(count)

    def configure(self, options: SessionOptions) -> None:
        self._options = options
        self._script.reader.configure(options)

    def say(self, text: str, final: bool) -> None:
        self._script.add(text, final)

    def stop(self) -> None:
        self._script, self._written = ForcedText(self._tokenizer, self._options), None
        self._started, self._forced, self._sound = False, False, SoundCheck()
        self.tape.hold_pending()
        if self._takes_turns:  # the next reply must not open with the end of this one
            self.decoded = 0

    def restart(self, persona: Persona, forget: int) -> None:
        promised = self.context
        self._adopt(persona)
        if not self._takes_turns:  # its window was admitted, so a longer persona takes from the conversation's part
            self.context = min(self.context, max(promised, len(persona.frames) * 4 // 3 + 1))
        self.tape.restart(persona, self.context, forget)
        if forget:  # the encoder cannot be wound back, and would carry those frames into the next codes
            self.encoded = 0

    def rewind(self) -> None:
        self.tape.restart(self.persona, self.context)

    def describe(self, row: "Row[PersonaPlexStream]") -> tuple[float, ...]:
        """The numbers of its row in a step, in the order that `fill_rows` takes them."""
        table, first, word = row.table, (UNKNOWN, UNKNOWN), UNKNOWN
        if row.directive is Directive.HOLD:
            first = PAD, SILENCE[0]
        elif row.directive is Directive.START:
            first = EPAD, UNKNOWN
        elif row.directive is Directive.SAY:
            text, word = self._script.controls()
            first = text, UNKNOWN
        elif self._started:  # PAD feeds on itself, and a model that has long been held may go straight back to it
            word = ANY_WORD
        slot = table.pages[table.length // PAGE - table.skipped] * PAGE + table.length % PAGE
        encoder = (0, 0) if row.pcm is None else (self.slot, self.encoded)
        decoder = (0, 0) if self.tape.at_first_frame else (self.slot, self.decoded)
        span = table.length, table.pinned, table.skipped, table.context
        return *span, *encoder, *decoder, *first, word, slot, self.adapter, *self._top_k, *self._temperature

    def finish(self, row: "Row[PersonaPlexStream]", pcm: Pcm, loudness: float, tokens: Tokens) -> Output:
        """`tokens` are those predicted, and then the user's codes."""
        audible = not self.tape.at_first_frame
        frame = self.tape.complete(tokens, row.directive is Directive.HOLD)
        written, forced = self._written, self._forced
        self._forced, self._started = self._started or row.directive is Directive.SAY, row.directive is Directive.START
        self._written = self._script.advance(int(tokens[TEXT])) if row.directive is Directive.SAY else None
        row.table.length += 1
        self.encoded += row.pcm is not None
        self.decoded += audible
        if not audible:  # the frame holds start-of-sequence tokens, so its codes are those of the silence in its place
            return Output(SILENT_FRAME.copy(), codes=self._codes(np.array([PAD, *SILENCE, *tokens[1 + CODES :]])))
        piece = self._tokenizer.piece(int(frame[TEXT]))
        text = self._joiner.text(piece) if written is None else written
        if row.directive is Directive.HOLD:
            self._sound = SoundCheck()
        unvoiced = self._sound.unvoiced(text, forced, loudness)
        error = _speech_failure(self._script.left_out(), "".join(unvoiced))
        return Output(pcm.copy(), text, piece, error=error, withdrawn=len(unvoiced), codes=self._codes(frame))

    def _codes(self, frame: Tokens) -> Codes | None:
        if not self._options.codes:
            return None
        tokens = tuple(frame.tolist())
        return Codes(tokens[TEXT], tokens[AGENT], tokens[USER])
