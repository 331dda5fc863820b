"""Every array that NVIDIA's code produced, reproduced."""

import asyncio
import random

import numpy as np
import pytest
import torch

from duplex import DuplexSession, Engine
from duplex.frames import FRAME_SAMPLES, SILENT_FRAME
from duplex.kernels.ops import PLAIN
from duplex.models.base import Directive
from duplex.models.personaplex.geometry import MimiGeometry
from duplex.models.personaplex.mimi import Cursor, Mimi
from duplex.models.personaplex.seeded import SeededSource
from duplex.models.personaplex.shapes import mimi_layout
from duplex.models.personaplex.stepper import Stepper
from duplex.models.personaplex.voices import loudness_gain, read_clip
from duplex.models.personaplex.weights import Weights
from duplex.prefill.persona import wrap_prompt
from duplex.streaming.files import AudioFile
from tests.support.checkpoints import CONFORMING, DATA, PROMPT, TINY, USER, USER_FRAMES, load
from tests.support.conversation import audio_of, converse, free_run, of_type, opened, step_through
from tests.support.server import serving

CLIP = DATA / "tiny" / "voices" / "alto.wav"
HELD = range(10, 25)  # live frames


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)


def assert_conforms(run, case):
    np.testing.assert_array_equal(run.tokens[:48], TINY[f"{case}_tokens"])
    assert_close([logits[0] for logits in run.logits[:48:4]], TINY[f"{case}_text_logits"])


def in_chunks(work, mimi, side, data, per_frame, frames):
    """Run one direction of the codec over a stream, `frames` at a time."""
    state, results = mimi.state(side, 1, frames), []
    for index, chunk in enumerate(torch.as_tensor(data)[None].split(frames * per_frame, 1)):
        results.append(work(PLAIN, chunk, Cursor(state, torch.tensor([0]), torch.tensor([index * frames])))[0])
    return torch.cat(results).numpy()


def test_the_prompt_is_wrapped_and_tokenized(tiny):
    assert tiny.tokenizer.encode(wrap_prompt(f"  {PROMPT}\n")) == TINY["prompt_ids"].tolist()
    assert wrap_prompt(wrap_prompt(PROMPT)) == wrap_prompt(PROMPT)


def test_a_voice_clip_is_normalised_and_encoded_in_one_pass(tiny):
    assert_close(loudness_gain(AudioFile(CLIP).read()), TINY["voice_gain"])
    np.testing.assert_array_equal(tiny.encode_clip(read_clip(CLIP.read_bytes())), TINY["voice_codes"])


@pytest.mark.parametrize("frames", [1, 5, 48])
@torch.inference_mode()
def test_the_encoder_in_any_chunking(tiny, frames):
    mimi = tiny.network.mimi
    assert_close(in_chunks(mimi.encoder, mimi, mimi.encoder, USER, FRAME_SAMPLES, frames), TINY["user_latents"])
    codes = in_chunks(mimi.encode, mimi, mimi.encoder, USER, FRAME_SAMPLES, frames)
    np.testing.assert_array_equal(codes, TINY["user_codes"])


@torch.inference_mode()
def test_the_full_size_codec():
    wanted, geometry = np.load(DATA / "mimi.npz"), MimiGeometry()
    mimi = Mimi(geometry, Weights(SeededSource(), mimi_layout(geometry), torch.float32, torch.device("cpu")))
    pcm = USER[: 12 * FRAME_SAMPLES]
    for frames in (1, 12):
        assert_close(in_chunks(mimi.encoder, mimi, mimi.encoder, pcm, FRAME_SAMPLES, frames), wanted["latents"])
        codes = in_chunks(mimi.encode, mimi, mimi.encoder, pcm, FRAME_SAMPLES, frames)
        assert (codes == wanted["codes"]).mean() >= 0.98
        decoded = in_chunks(mimi.decode, mimi, mimi.decoder, wanted["codes"].astype(np.int64), 1, frames)
        assert_close(decoded, wanted["pcm"])


@pytest.mark.parametrize("chunk", [1, 3, 16, 17, 512])
def test_the_free_run_with_prefill_in_any_chunking(tiny, chunk):
    run = free_run(tiny, chunk)
    assert_conforms(run, "free")
    assert_close(run.pcm[: len(USER)], TINY["free_pcm"])
    assert_close([run.logits[1][1:], run.logits[47][1:]], TINY["free_audio_logits"])


def test_prefill_equals_stepping_every_frame_of_the_persona(tiny):
    """The clip stands in for alto.pt, whose stored embeddings only prefill can read."""
    stepper = Stepper(tiny)
    call = opened(stepper, voice=CLIP.read_bytes())
    tape, frames = call.stream.tape, call.stream.persona.frames.copy()
    frames[0] = tape._initial
    tape._to_prefill = frames[:0]
    for frame in frames[:-1]:
        tape.pending = frame
        stepper.step([call], [SILENT_FRAME])  # the frame's own user codes take the place of these
    tape.pending, call.stream.encoded, call.stream.decoded = frames[-1], 0, 0
    run = step_through(stepper, call, [None, *USER_FRAMES])
    assert_conforms(run, "free")
    assert_close(run.pcm[: len(USER)], TINY["free_pcm"])


class Dictation:
    """Stands in for a script, and forces one given token."""

    def __init__(self, token):
        self.controls = lambda: (token, -1)
        self.advance, self.left_out = lambda token: None, lambda: ""


def steering(call, first_output=0):
    """The `steered` case. The step that makes output t begins live frame t."""
    said = dict(TINY["steered_say"].tolist())

    def steer(index):
        frame = first_output + index
        if frame in said:
            call.stream._script = Dictation(said[frame])
            return Directive.SAY
        return Directive.HOLD if frame in HELD else Directive.FREE

    return steer


def test_the_steered_run(tiny):
    stepper = Stepper(tiny)
    call = opened(stepper)
    stepper.prefill([call])
    assert_conforms(step_through(stepper, call, [None, *USER_FRAMES], steering(call)), "steered")


@pytest.mark.parametrize("span", [1, 4, 14])
def test_a_users_turn_as_prefill_spans_equals_stepping_with_the_agent_held(tiny, span):
    stepper = Stepper(tiny)
    call = opened(stepper)
    stepper.prefill([call])
    step_through(stepper, call, [None, *USER_FRAMES[:10]], steering(call))
    for start in range(10, 24, span):
        tiny.encode([(call.stream, np.concatenate(USER_FRAMES[start : min(start + span, 24)]))])
        stepper.prefill([call])
    run = step_through(stepper, call, USER_FRAMES[24:47], steering(call, first_output=25))
    np.testing.assert_array_equal(run.tokens, TINY["steered_tokens"][25:])
    assert_close([logits[0] for logits in run.logits[3::4]], TINY["steered_text_logits"][7:])


@pytest.mark.parametrize("chunk", [1, 7, 512])
def test_a_sliding_window_shorter_than_the_prompt(window_folder, chunk):
    assert_conforms(free_run(load(window_folder(40), window="sliding"), chunk), "window40")


@pytest.mark.parametrize("case", ["free", "steered", "window40"])
def test_in_a_batch_with_strangers_joining_and_leaving(tiny, window_folder, case):
    model = load(window_folder(40), window="sliding") if case == "window40" else tiny
    stepper, rng, strangers = Stepper(model), random.Random(1), []
    call, step = opened(stepper), stepper.step
    stepper.prefill([call])

    def crowded_step(calls, frames, directive):
        if len(strangers) < 4 and rng.random() < 0.4:
            strangers.append(opened(stepper, "word " * rng.randint(0, 9), greedy=False, mode="turn"))
            stepper.prefill(strangers)
        if strangers and rng.random() < 0.25:
            stepper.close(strangers.pop(rng.randrange(len(strangers))))
        return step([*calls, *strangers], [*frames, *rng.choices(USER_FRAMES, k=len(strangers))], directive)[:1]

    stepper.step = crowded_step
    steer = steering(call) if case == "steered" else lambda index: Directive.FREE
    assert_conforms(step_through(stepper, call, [None, *USER_FRAMES], steer), case)


def assert_free_events(events, tiny):
    audio = of_type(events, "audio")
    assert [(event.index, event.input_index) for event in audio] == [(j, j - 1) for j in range(49)]
    assert_close(audio_of(events)[: len(USER)], TINY["free_pcm"])
    pieces = [tiny.tokenizer.piece(token) for token in TINY["free_tokens"][:, 0].tolist()]
    assert [event._trace.piece for event in audio[:48]] == pieces


async def test_through_the_engine(tiny_folder, tiny):
    async with Engine(tiny_folder, device="cpu", max_sessions=2) as engine:
        for chunk in (None, 161):  # the second call finds its persona in the prefix cache
            assert_free_events(await converse(engine.session(**CONFORMING), USER, chunk), tiny)


async def test_over_the_websocket_alone_and_among_strangers(tiny):
    async def stranger(seed):
        await asyncio.sleep(0.05 * seed)
        session = DuplexSession.connect(server.url, prompt=f"Caller {seed}.", seed=seed, realtime=False)
        return audio_of(await converse(session, np.tile(USER[::-1], 2)[: (10 + 15 * seed) * FRAME_SAMPLES]))

    with serving(tiny) as server:
        assert_free_events(await converse(DuplexSession.connect(server.url, **CONFORMING), USER), tiny)
        alone = [await stranger(seed) for seed in range(3)]
        events, *together = await asyncio.gather(
            converse(DuplexSession.connect(server.url, **CONFORMING), USER, 1000), *map(stranger, range(3))
        )
        assert max(rows for rows, _ in server.runtime.worker.core.stats.recent_steps) > 1
    assert_free_events(events, tiny)
    for got, wanted in zip(together, alone, strict=True):  # each has its own persona and its own random stream
        assert_close(got, wanted)


async def test_a_sliding_window_over_the_websocket(window_folder, tiny):
    with serving(model := load(window_folder(40), window="sliding")) as server:
        events = await converse(DuplexSession.connect(server.url, **CONFORMING), USER)
    pieces = [tiny.tokenizer.piece(token) for token in TINY["window40_tokens"][:, 0].tolist()]
    assert [event._trace.piece for event in of_type(events, "audio")[:48]] == pieces
    assert_close(audio_of(events), free_run(model).pcm)


async def test_output_leaves_as_soon_as_the_input_before_it_arrives(tiny):
    with serving(tiny) as server:
        async with DuplexSession.connect(server.url, **CONFORMING) as session:
            audio = (event async for event in session if event.type == "audio")
            assert (await anext(audio)).index == 0
            for index, frame in enumerate(USER_FRAMES[:3]):
                await session.send(frame)
                assert (await anext(audio)).index == index + 1
