"""The parrot beside the `moshi` package, which trained it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from duplex.models.personaplex.checkpoint import LM_FILE, PARROT
from duplex.models.personaplex.scoring import predict
from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.columns import AGENT, CARD, CODES, USER, held_frames
from duplex.prefill.persona import build_persona, voice_from_codes
from tests.support.checkpoints import load
from tests.support.parrot import stored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def training():
    pytest.importorskip("moshi", reason="needs the moshi package, which `make test-slow` installs")
    from training import parrot

    with parrot.no_compile():
        yield parrot


def conversation():
    frames, said = held_frames(len(stored("925"))), stored("said 925")
    frames[:, USER], frames[-len(said) :, AGENT] = stored("925"), said
    return frames


@torch.inference_mode()
def assert_same_scores(training, folder, codec, sample, voice=None):
    """`sample` has the voice's codes. If a stored `voice` was made from them, Duplex reads that in their place."""
    model, frames = load(folder, mimi_weights=str(codec)), conversation()
    persona = build_persona(voice_from_codes(sample), model.tokenizer.encode("<system> backwards <system>"))
    ours = predict(Stepper(model), model.prepare("backwards", voice) if voice else persona, frames).scores

    config = json.loads((folder / "config.json").read_text())
    lm = training.LMModel(**{key: config[key] for key in training.SIZES}).eval()
    lm.load_state_dict(load_file(folder / LM_FILE))
    columns = training.to_columns(torch.from_numpy(np.concatenate([persona.frames, frames]))[None], lm)
    hidden, text = lm.forward_text(columns[..., :-1])
    logits = [text[0, 0], *lm.forward_depformer_training(columns[..., 1:], hidden)[0, :CODES]]
    true = columns[0, : 1 + CODES, -len(ours) :, None]
    theirs = [each[-len(ours) :].log_softmax(-1).gather(1, tokens) for each, tokens in zip(logits, true, strict=True)]
    np.testing.assert_allclose(ours, torch.cat(theirs, 1), rtol=1e-3, atol=1e-3)


def test_the_shipped_weights_score_a_conversation_as_in_moshi(training, tiny_folder):
    assert_same_scores(training, PARROT, tiny_folder, stored("said 41"))


def test_the_script_trains_and_saves_a_model_that_duplex_reads(training, tiny_folder, tmp_path):
    from training.sounds import VOICES, Line, Take

    rng, heard = np.random.default_rng(0), stored("7")
    takes = [Take(7, heard[3:24], 0, 8)]
    words = {voice: {word: rng.integers(CARD, size=(4, CODES)) for word in training.WORDS} for voice in VOICES}
    tokenizer = training.write_tokenizer(tmp_path / training.FILES["tokenizer_name"])
    conversations = training.Conversations([Line(takes, takes, [heard[24:]])], words, tokenizer, rng)
    torch.manual_seed(0)
    parrot, batch = training.Parrot(torch.randn(CODES, CARD, 256)), conversations.batch(4, 128)
    before = parrot.eval().losses(batch)[0]["word"]
    training.train(parrot, conversations, conversations, steps=10)
    assert parrot.eval().losses(batch)[0]["word"] < before / 2

    parrot.save(tmp_path, words)
    sample = np.concatenate([words["john"][word] for word in training.VOICE_SAMPLE])
    assert_same_scores(training, tmp_path, tiny_folder, sample, "john")
