"""PersonaPlex behind the model interface: moves calls' data to the device and back."""

import contextlib
import dataclasses
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from duplex.cache.pages import PAGE
from duplex.errors import DuplexError
from duplex.frames import FRAME_SAMPLES, SILENT_FRAME, Pcm, Said, Tokens
from duplex.kernels.ops import layout_invariant
from duplex.models.base import ModelInfo, Output, PagedModel, Row, Scorer, Span
from duplex.models.personaplex.attention import Placement
from duplex.models.personaplex.lora import Routing
from duplex.models.personaplex.mimi import CodecState, Cursor
from duplex.models.personaplex.network import ENCODE_PASS_FRAMES, MAX_ENCODE_FRAMES, Memory, Network
from duplex.models.personaplex.packed import PackedCursor, Segment
from duplex.models.personaplex.piggyback import fill_heard, fill_spans
from duplex.models.personaplex.runner import HostPiggyback, Runner
from duplex.models.personaplex.stream import PersonaPlexStream, fill_rows
from duplex.models.personaplex.text import Tokenizer
from duplex.models.personaplex.voices import Loader, Voices
from duplex.options import SessionOptions
from duplex.prefill.columns import CODES
from duplex.prefill.openings import Openings
from duplex.prefill.packing import in_batches, lay_out
from duplex.prefill.persona import DEFAULT_PROMPT, NO_PERSONA, NO_VOICE, Persona, build_persona, wrap_prompt
from duplex.scheduler.costs import Piggyback
from duplex.scheduler.job import Capacity, Move
from duplex.system.share import pause_thread

DEFAULT_VOICE = "NATF2"
CUDA_FAILURES = ("CUDA error", "Triton Error [CUDA]")  # cuBLAS and Triton raise a plain RuntimeError
# A decoder with no history opens with a tick (-38 dBFS in the published one), even when its first frame is silence.
# A first frame whose level is below this holds nothing else.
TICK_LEVEL = 0.002
CHUNK = PAGE  # with `batch_invariant`, the frames that are encoded or prefilled at a time


class PersonaPlex(PagedModel[PersonaPlexStream]):
    step_bytes: int  # the size of the weights that one step reads
    page_bytes: int
    fixed_batch: int | None = None  # with `batch_invariant`, the rows in every launch of a step

    def __init__(
        self,
        name: str,
        network: Network,
        memory: Memory,
        runner: Runner,
        capacity: Capacity,
        tokenizer: Tokenizer,
        voices: dict[str, Loader],
        pin: bool,
    ) -> None:
        self.network, self.memory, self.runner, self.capacity = network, memory, runner, capacity
        self.tokenizer, self._pin = tokenizer, pin
        self._voices = Voices(voices, network.geometry, self.encode_clip)
        self._encoding_clip = threading.Lock()
        self.openings = Openings()
        on_gpu = network.device.type == "cuda"
        self._clip_stream = torch.cuda.Stream(network.device) if on_gpu else None
        self._copy_stream = torch.cuda.Stream(network.device) if on_gpu else None
        takes_persona = network.geometry.takes_persona
        self.info = ModelInfo(
            name,
            str(network.device),
            voices=self._voices.names,
            takes_prompt=takes_persona,
            takes_clips=takes_persona,
            adapters=network.adapters.names,
            has_codes=True,
            silence_ms=network.geometry.silence_ms,
        )

    def make_invariant(self) -> None:
        """From here on, no shape that a call's numbers pass through depends on other calls. Measure costs after this.

        A GPU pads every step to its largest batch, which costs little. A CPU steps each call by itself: it would pay
        in full for padding, and its threads split a batch in places that change the rounding of a row.
        """
        self.fixed_batch = self.capacity.sessions if self.network.device.type == "cuda" else 1
        self.runner.ops = layout_invariant(self.runner.ops)
        self.info = dataclasses.replace(self.info, batch_invariant=True, chunk_frames=CHUNK)

    def prepare(self, prompt: str | None, voice: str | bytes | None) -> Persona:
        geometry, names = self.network.geometry, self._voices.names
        if not geometry.takes_persona:
            if voice:
                raise DuplexError("unknown_voice", f"{self.info.name} has one fixed voice. Leave the voice out.")
            return NO_PERSONA
        if not voice and names:
            voice = DEFAULT_VOICE if DEFAULT_VOICE in names else names[0]
        ids = self.tokenizer.encode(wrap_prompt(DEFAULT_PROMPT if prompt is None else prompt))
        persona = build_persona(self._voices.get(voice) if voice else NO_VOICE, ids)

        context = geometry.temporal.context
        most = context - context // 4  # a pinned persona must leave room for the conversation
        if self._pin and len(persona.frames) > most:
            words = -(-(len(persona.frames) - most) * len((prompt or DEFAULT_PROMPT).split()) // max(1, len(ids)))
            raise DuplexError(
                "prompt_too_long",
                f"The prompt and the voice are too long for this model. Shorten the prompt by about {words} words, "
                "or use a shorter voice clip.",
            )
        return persona

    def scorer(
        self, persona: Persona, lora: str | None, sides: Sequence[Pcm | Tokens], text: list[Said] | None
    ) -> Scorer:
        from duplex.models.personaplex.scoring import RecordingScorer  # which stands on this class

        return RecordingScorer(self, persona, lora, sides, text)

    def warm_up(self) -> None:
        if self.info.takes_clips:
            importlib.import_module("pyloudnorm")  # and SciPy with it, which takes a second

    def persona_frames(self, persona: Persona) -> int:
        return len(persona.frames)

    def open(self, persona: Persona, options: SessionOptions, slot: int) -> PersonaPlexStream:
        self.info.require_adapter(options.lora)
        adapter = 1 + self.info.adapters.index(options.lora) if options.lora else 0
        return PersonaPlexStream(persona, options, slot, self.network.geometry, self.tokenizer, self._pin, adapter)

    def step(self, rows: Sequence[Row[PersonaPlexStream]]) -> list[Output | Exception]:
        return self.start_step(rows)()

    @torch.inference_mode()
    def start_step(self, rows: Sequence[Row[PersonaPlexStream]]) -> Callable[[], list[Output | Exception]]:
        live = _with_frames(rows)
        size = self.fixed_batch or max(1, len(live))
        with self.on_device():
            waits = [self._launch(live[start : start + size], size) for start in range(0, len(live), size)]

        def finish() -> list[Output | Exception]:
            parts = [wait()[:size] for wait in waits] or [SILENT_FRAME[None]]
            return _outputs(rows, live, parts[0] if len(parts) == 1 else np.concatenate(parts))

        return finish

    @torch.inference_mode()
    def start_piggybacked_step(
        self,
        rows: Sequence[Row[PersonaPlexStream]],
        room: Piggyback,
        heard: Sequence[tuple[PersonaPlexStream, Pcm]],
        spans: Sequence[Span[PersonaPlexStream]],
    ) -> Callable[[], list[Output | Exception]]:
        def fill(inputs: HostPiggyback) -> None:
            fill_heard(inputs, _segments(heard), [pcm for _, pcm in heard])
            fill_spans(inputs, [(span.table, span.count) for span in spans], self.capacity.context)
            for start, embeddings in self._embedded(spans):
                inputs.embedded[start : start + len(embeddings)] = embeddings
                inputs.tokens[4, start : start + len(embeddings)] = True
            start = 0
            for span in spans:
                own = slice(start, start := start + span.count)
                inputs.columns[own], inputs.tokens[3, own] = span.stream.tape.read(span.count), span.stream.adapter
                span.table.length += span.count

        live = _with_frames(rows)
        with self.on_device():
            self.runner.stage(room, fill)
            wait = self._launch(live, max(1, len(live)), room)

        def finish() -> list[Output | Exception]:
            results = wait()
            _add_codes(heard, results[-1, : room.heard * CODES].reshape(-1, CODES).astype(np.int64))
            return _outputs(rows, live, results)

        return finish

    def _launch(
        self, rows: Sequence[Row[PersonaPlexStream]], size: int, room: Piggyback | None = None
    ) -> Callable[[], Pcm]:
        return self.runner.launch(size, lambda inputs: fill_rows(inputs, rows), room)

    @torch.inference_mode()
    def encode(self, heard: Sequence[tuple[PersonaPlexStream, Pcm]]) -> None:
        """One pass, unless there are more frames than the memory budget has activations for."""
        for together in [[each] for each in heard] if self.fixed_batch else [heard]:
            for batch in in_batches(together, self.most_to_encode):
                self._encode(batch)

    @property
    def most_to_encode(self) -> int:
        """Frames in one pass."""
        return CHUNK if self.fixed_batch else min(self.capacity.sessions * MAX_ENCODE_FRAMES, ENCODE_PASS_FRAMES)

    def encode_segments(self, state: CodecState, segments: Sequence[Segment], pcm: Pcm) -> Tokens:
        """The segments' audio, end to end -> [frames, 8]"""
        with self.on_device():
            cursor = PackedCursor(state, segments)
            frames = self._upload(pcm.reshape(-1, FRAME_SAMPLES)[cursor.order])
            codes: Tokens = self.network.mimi.encode(self.runner.ops, frames, cursor)[:, 0].cpu().numpy()[cursor.rows]
            return codes

    def _encode(self, heard: Sequence[tuple[PersonaPlexStream, Pcm]]) -> None:
        pcm = np.concatenate([pcm for _, pcm in heard])
        _add_codes(heard, self.encode_segments(self.memory.encoder, _segments(heard), pcm))

    @torch.inference_mode()
    def prefill(self, spans: Sequence[Span[PersonaPlexStream]]) -> None:
        for together in self.passes(spans):
            self._prefill(together)

    def passes(self, spans: Sequence[Span[PersonaPlexStream]]) -> Iterator[Sequence[Span[PersonaPlexStream]]]:
        """The spans in one pass, or with `batch_invariant` a pass for each page of each. Run each before the next.

        A shared page then has the same bits whichever call wrote it.
        """
        if not self.fixed_batch:
            yield spans
            return
        for span in spans:
            table, end = span.table, span.table.length + span.count
            while table.length < end:
                yield [Span(span.stream, table, min(CHUNK - table.length % CHUNK, end - table.length))]

    def _prefill(self, spans: Sequence[Span[PersonaPlexStream]]) -> None:
        with self.on_device():
            self.network.prefill(self.runner.ops, self.memory, *self._read(spans))
            self._wait()

    @torch.inference_mode()
    def teacher_force(self, span: Span[PersonaPlexStream], following: Tokens) -> list[Tensor]:
        """Prefill one span, and return what `Network.teacher_force` does."""
        with self.on_device():
            return self.network.teacher_force(
                self.runner.ops, self.memory, *self._read([span]), self._upload(following)
            )

    def _read(
        self, spans: Sequence[Span[PersonaPlexStream]]
    ) -> tuple[Tensor, Placement, list[tuple[int, Tensor]], Routing]:
        """Take the spans' frames off their tapes and onto their tables, as the inputs of one pass."""
        embedded = list(self._embedded(spans))
        columns = self._upload(np.concatenate([span.stream.tape.read(span.count) for span in spans]))
        place = self.place(spans)
        for span in spans:
            span.table.length += span.count
        return columns, place, embedded, self.route(spans)

    def _embedded(self, spans: Sequence[Span[PersonaPlexStream]]) -> Iterator[tuple[int, Tensor]]:
        """The columns that voices store already embedded, each run with its first token in the pass."""
        start = 0
        for span in spans:
            embeddings, position = span.stream.persona.embeddings, span.table.length
            if embeddings is not None and position < len(embeddings):
                yield start, embeddings[position : position + span.count].to(self.network.device)
            start += span.count

    def place(self, spans: Sequence[Span[PersonaPlexStream]]) -> Placement:
        """Where packed spans go in the cache."""
        arrays = map(self._upload, lay_out([(span.table, span.count) for span in spans]))
        # Even the shortest span takes the prefill kernel: any other would be compiled in the middle of a call.
        longest = max(PAGE, *(span.count for span in spans))
        return Placement(next(arrays), next(arrays), next(arrays), next(arrays), longest, next(arrays))

    def route(self, spans: Sequence[Span[PersonaPlexStream]]) -> Routing:
        """Which adapter each token of packed spans takes."""
        adapters = np.repeat([span.stream.adapter for span in spans], [span.count for span in spans])
        return self.network.adapters.route(self._upload(adapters))

    def pinned_pages(self, used: int) -> int:
        return self.memory.cache.host.ready(used)

    def start_moves(self, moves: Sequence[Move]) -> None:
        # All that wrote these pages has been waited for, and the running step touches none of them.
        if self._copy_stream:
            with self.on_device(), torch.cuda.stream(self._copy_stream):
                self._copy(moves)
        else:
            self._copy(moves)

    def finish_moves(self) -> None:
        if self._copy_stream:
            self._copy_stream.synchronize()

    @torch.inference_mode()
    def _copy(self, moves: Sequence[Move]) -> None:
        for move in moves:
            copy = self.memory.cache.park if move.to_host else self.memory.cache.restore
            copy(self.runner.ops, move.page, move.host_page)

    @torch.inference_mode()
    def encode_clip(self, pcm: Pcm) -> Tokens:
        """Whole frames of audio to codes, on a state and a CUDA stream that no call uses.

        A clip goes a few frames at a time, since all 40 s at once would take 1.5 GB of activations. Clips take turns.
        """
        mimi, codes = self.network.mimi, []
        with self.on_device(), torch.cuda.stream(self._clip_stream) if self._clip_stream else contextlib.nullcontext():
            state = mimi.state(mimi.encoder, slots=1, max_frames=MAX_ENCODE_FRAMES)
            for index, chunk in enumerate(self._upload(pcm[None]).split(MAX_ENCODE_FRAMES * FRAME_SAMPLES, 1)):
                cursor = Cursor(state, self._upload([0]), self._upload([index * MAX_ENCODE_FRAMES]))
                pause_thread()
                with self._encoding_clip:
                    codes.append(mimi.encode(self.runner.ops, chunk, cursor)[0])
            return torch.cat(codes).cpu().numpy()

    def is_fatal(self, error: Exception) -> bool:
        """Whether the CUDA context is dead, so that every later launch in this process would fail too."""
        if isinstance(error, torch.OutOfMemoryError):
            return False
        from_cuda = isinstance(error, RuntimeError) and any(sign in str(error) for sign in CUDA_FAILURES)
        return from_cuda or isinstance(error, torch.AcceleratorError)

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Triton and graphs launch on the thread's current GPU, which need not be ours."""
        device = self.network.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def _upload(self, data: object) -> Tensor:
        return torch.as_tensor(data, device=self.network.device)

    def _wait(self) -> None:
        """The scheduler times what it runs, so queued work must not spill into the next step's time."""
        if self.network.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def _with_frames(rows: Sequence[Row[PersonaPlexStream]]) -> list[Row[PersonaPlexStream]]:
    """With no persona there is no frame before the first input, so such a call opens with silence and needs no row."""
    return [row for row in rows if row.pcm is not None or not row.stream.tape.at_first_frame]


def _outputs(
    rows: Sequence[Row[PersonaPlexStream]], stepped: Sequence[Row[PersonaPlexStream]], results: Pcm
) -> list[Output | Exception]:
    packed = results[: len(stepped)]  # the rest are padding
    pcm, outputs = packed[:, :FRAME_SAMPLES], dict[PersonaPlexStream, Output | Exception]()
    with np.errstate(all="ignore"):
        levels, tokens = (
            np.sqrt(np.einsum("ij,ij->i", pcm, pcm) / FRAME_SAMPLES),
            packed[:, FRAME_SAMPLES:].astype(np.int64),
        )
        are_finite = np.isfinite(levels + packed[:, FRAME_SAMPLES:].sum(1))
    for row, own, loudness, predicted, is_finite in zip(stepped, pcm, levels.tolist(), tokens, are_finite, strict=True):
        if not is_finite:
            outputs[row.stream] = FloatingPointError("the model produced numbers that are not finite")
        elif row.stream.decoded == 0 and loudness < TICK_LEVEL:
            outputs[row.stream] = row.stream.finish(row, SILENT_FRAME, 0, predicted)
        else:
            outputs[row.stream] = row.stream.finish(row, own, loudness, predicted)
    return [outputs.get(row.stream) or Output(SILENT_FRAME.copy()) for row in rows]


def _segments(heard: Sequence[tuple[PersonaPlexStream, Pcm]]) -> list[Segment]:
    return [Segment(stream.slot, stream.encoded, len(pcm) // FRAME_SAMPLES) for stream, pcm in heard]


def _add_codes(heard: Sequence[tuple[PersonaPlexStream, Pcm]], codes: Tokens) -> None:
    for stream, pcm in heard:
        count = len(pcm) // FRAME_SAMPLES
        stream.tape.add_user_codes(codes[:count])
        stream.encoded, codes = stream.encoded + count, codes[count:]
        stream.decoded = 0  # start the decoder afresh, or the next reply would open with the end of the last one
