"""What only the published codec can show."""

import re

import numpy as np
import pytest
import torch
from transformers import MimiModel

from duplex.backends.stt.base import Hints
from duplex.backends.stt.whisper import Whisper
from duplex.frames import FRAME_SAMPLES
from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.columns import CODES, SILENCE, USER
from tests.support.audio import joined, silence
from tests.support.conversation import audio_of, converse, step_through
from tests.support.real_codec import MIMI, decoded, encoded, engine_saying, real_codec_model, recording

pytestmark = pytest.mark.models

QUIET = 0.001  # -60 dBFS
NAMES = ("question-1", "question-2", "question-3", "interruption", "first-half", "second-half")


@pytest.fixture(scope="module")
def model():
    return real_codec_model()


@pytest.fixture(scope="module")
def reference():
    """Two streams of 10.9 s, past the codec's 10 s window, with transformers' codes and audio for them."""
    pcm = np.stack([joined(*map(recording, names))[: 136 * FRAME_SAMPLES] for names in (NAMES, NAMES[::-1])])
    peer = MimiModel.from_pretrained(MIMI).eval()
    with torch.inference_mode():
        codes = peer.encode(torch.from_numpy(pcm)[:, None], num_quantizers=CODES).audio_codes
        return pcm, codes.transpose(1, 2).numpy(), peer.decode(codes).audio_values[:, 0].numpy()


@pytest.mark.parametrize("at_once", [1, 136], ids=["streamed", "whole"])
def test_a_batch_gets_the_codes_and_audio_that_transformers_gives(model, reference, at_once):
    pcm, codes, audio = reference
    np.testing.assert_array_equal(encoded(model.network.mimi, pcm, at_once), codes)
    np.testing.assert_allclose(decoded(model.network.mimi, codes, at_once), audio, rtol=0, atol=1e-5)


def test_turns_encoded_in_one_pass_get_the_codes_that_steps_give(model):
    turns, stepper = [recording(name) for name in ("first-half", "backchannel", "question-1")], Stepper(model)
    calls = [stepper.open(model.prepare("", None), mode="turn") for _ in turns]
    model.encode([(call.stream, turn) for call, turn in zip(calls, turns, strict=True)])
    in_one_pass = [call.stream.tape.recent[:, USER] for call in calls]
    stepper.close(*calls)
    for turn, codes in zip(turns, in_one_pass, strict=True):
        call = stepper.open(model.prepare("", None), mode="turn")
        stepper.prefill([call])
        step_through(stepper, call, turn.reshape(-1, FRAME_SAMPLES))
        np.testing.assert_array_equal(call.stream.tape.recent[:, USER], codes)
        stepper.close(call)


def test_the_codes_for_hold_decode_to_silence_one_frame_after_speech(model):
    speech = model.encode_clip(recording("question-1"))[:10]
    codes = np.concatenate([speech, np.tile(SILENCE, (150, 1))])
    peaks = np.abs(decoded(model.network.mimi, codes[None], 16)).reshape(-1, FRAME_SAMPLES).max(1)
    assert peaks[9] > 0.1
    assert peaks[11:].max() < QUIET


async def test_whisper_understands_a_reply_that_went_through_the_codec(monkeypatch):
    def words(pcm):
        return re.findall(r"\w+", whisper.hear(pcm, Hints()).text.lower())

    whisper = Whisper("openai/whisper-base")
    async with engine_saying("question-2", monkeypatch) as engine:
        question = joined(recording("backchannel"), silence(1))
        events = await converse(engine.session(mode="turn", realtime=False), question)
    assert len(said := words(recording("question-2"))) >= 5
    assert words(audio_of(events)) == said
