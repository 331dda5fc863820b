"""Whisper and Parakeet: their arithmetic, their languages and vocabularies, and which of them a machine gets."""

import asyncio
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.hearing import doubles, errors, peer, words
from duplex import DuplexError
from duplex.backends.pool import Backends
from duplex.backends.stt import recognizer
from duplex.backends.stt.base import Hints
from duplex.backends.stt.int8 import Int8Linear, has_int8
from duplex.backends.stt.local import LocalTranscriber
from duplex.backends.stt.recognizer import PARAKEET, WHISPER, Recognizer, load
from duplex.backends.stt.whisper_network import WINDOW, Network
from duplex.options import EngineOptions, SessionOptions
from duplex.streaming.files import AudioFile
from tests.support.audio import joined, silence, tone

SHORT_WORDS = ["no", "nine", "yes", "two", "six", "wait"]
SENTENCE = "Please ask Doctor Nguyen about my Ozempic."


def recording(name):
    return AudioFile(Path(__file__).parents[1] / "data" / "hearing" / f"{name}.flac").read()


def said(text):
    """As a turn has it, with silence at both ends."""
    return joined(silence(0.24), recording(text.split()[0].lower()), silence(0.48))


@pytest.mark.skipif(not has_int8(), reason="needs an x86 CPU")
def test_8_bit_products_stay_accurate_beside_loud_rows_and_columns():
    torch.manual_seed(0)
    weight, bias, x = torch.randn(96, 128), torch.randn(96), torch.randn(5, 128)
    x[0] *= 1000
    x[:, 3] *= 50
    weight[:, 3] /= 50
    exact = x @ weight.T + bias
    error = (Int8Linear(weight, bias)(x) - exact).norm(dim=1) / exact.norm(dim=1)
    assert error.max() < 0.1  # 0.34 without the rotation


@torch.inference_mode()
def test_with_the_whole_window_the_network_is_that_of_transformers():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = WhisperForConditionalGeneration(WhisperConfig(d_model=16, init_std=0.3, **sizes)).eval()
    mel, tokens = torch.randn(80, 2 * WINDOW), [5, 6, 7, 8, 9, 10]
    expected = model(mel[None], decoder_input_ids=torch.tensor([tokens])).logits[0]
    network, past = Network(model), []
    audio = network.encode(mel, WINDOW)
    for start, end in ((0, 3), (3, 4), (4, 6)):
        torch.testing.assert_close(network.decode(tokens[start:end], audio, past), expected[end - 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("device", "free_gb", "expected"), [("cuda:0", 16, PARAKEET), ("cuda:0", 2, WHISPER), ("cpu", 64, WHISPER)]
)
def test_the_default_is_parakeet_on_a_gpu_with_room_and_otherwise_whisper(device, free_gb, expected, monkeypatch):
    monkeypatch.setattr(recognizer, "choose_device", lambda wanted: torch.device(device))
    monkeypatch.setattr(recognizer, "free_bytes", lambda device: free_gb * 10**9)
    monkeypatch.setattr(recognizer, "load", lambda *arguments: None)
    monkeypatch.setattr("duplex.backends.stt.parakeet.Parakeet", lambda *arguments: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert Recognizer(None, None)._name == expected


async def test_turns_that_wait_for_the_transcriber_go_to_it_together_and_each_gets_its_own_words():
    transcriber, batches = LocalTranscriber(None, "cpu"), []

    def submit(method, turns):
        batches.append((turns, Future()))
        return batches[-1][1]

    transcriber.process.submit, transcriber.loaded = submit, SimpleNamespace(batch=3)
    lengths = [1, 2, 3, 4, 5, 6, 50, 50, 50]
    hearing = [asyncio.create_task(transcriber.hear(silence(seconds), Hints())) for seconds in lengths]
    await asyncio.sleep(0)
    hearing.pop(2).cancel()
    await asyncio.sleep(0.01)
    for turns, result in batches:  # which grows, as each result lets the next batch go
        result.set_result([len(pcm) // 24_000 for pcm, _ in turns])
    assert await asyncio.gather(*hearing) == [1, 2, 4, 5, 6, 50, 50, 50]
    assert [len(turns) for turns, _ in batches] == [1, 3, 2, 2]
    await transcriber.aclose()


def test_the_benchmark_counts_errors_and_doubled_words():
    assert errors(words("Nine, one, okay"), words("9 1 OK.")) == 0
    assert errors(words("a b c d"), words("a x c d e")) == errors(words("a b c"), words("b")) == 2
    assert doubles(words("nine"), words("9 9")) and not doubles(words("no no"), words("No, no."))


@pytest.fixture(scope="module")
def whisper():
    return Recognizer(None, "cpu", WHISPER)


@pytest.fixture(scope="module", params=[WHISPER, PARAKEET])
def model(request, whisper):
    model = whisper if request.param == WHISPER else Recognizer(None, "cpu", PARAKEET)
    assert model._name == request.param
    return model


@pytest.mark.models
class TestRealModels:
    @pytest.mark.parametrize("word", SHORT_WORDS)
    def test_a_short_word_is_heard_once_and_in_english(self, model, word):
        text, language = model.hear(said(word), Hints())
        spellings = ["no", "now"] if word == "no" else [word]  # both models hear this voice's "no" as "now"
        assert language == "en" and words(text) in map(words, spellings)

    def test_a_short_word_is_in_the_language_of_the_turn_before(self, model):
        assert model.hear(said("nine"), Hints(likely_language="de")).language == "de"

    @pytest.mark.parametrize(("name", "code", "phrase"), [("spanish", "es", "una mesa"), ("german", "de", "kommt")])
    def test_another_language_is_written_in_its_own_words(self, model, name, code, phrase):
        for hints in (Hints(), Hints(code)):
            text, language = model.hear(recording(name), hints)
            assert language == code and phrase in text

    def test_a_call_can_return_to_english(self, model):
        assert model.hear(said(SENTENCE), Hints(likely_language="es")).language == "en"

    def test_whisper_takes_a_language_that_parakeet_lacks(self, model, whisper):
        heard = model.hear(recording("spanish"), Hints("gl"))
        assert heard.language == "gl" and heard == whisper.hear(recording("spanish"), Hints("gl"))

    def test_the_vocabulary_decides_a_spelling(self, model):
        assert "Ozempick" not in model.hear(said(SENTENCE), Hints()).text
        assert "Ozempick" in model.hear(said(SENTENCE), Hints(vocabulary=("Ozempick", "<|de|>", " "))).text

    def test_a_vocabulary_makes_no_words_out_of_noise(self, model):
        hiss = np.random.default_rng(0).normal(0, 0.003, 36_000).astype(np.float32)
        for pcm in (hiss, 100 * hiss, tone(2), silence(1), hiss[:10], hiss[:0]):
            assert model.hear(pcm, Hints(vocabulary=("Ozempic", "Nguyen"))) == ("", None)

    def test_whisper_makes_no_more_errors_than_through_transformers(self, whisper):
        sides = (lambda pcm: whisper.hear(pcm, Hints()).text), peer(WHISPER)
        texts = [*SHORT_WORDS[:3], SENTENCE]
        ours, theirs = (sum(errors(words(text), words(side(said(text)))) for text in texts) for side in sides)
        assert ours <= theirs

    def test_a_machine_that_cannot_download_parakeet_starts_with_whisper(self, monkeypatch, caplog):
        def offline(*arguments):
            raise DuplexError("download_failed", "No network.")

        monkeypatch.setattr("duplex.backends.stt.parakeet.Parakeet", offline)
        assert Recognizer(None, "cpu", PARAKEET).describe().name == WHISPER
        assert "not Parakeet. No network." in caplog.text

    def test_a_model_that_does_not_transcribe_is_refused(self):
        with pytest.raises(DuplexError, match="must be a Whisper or a Parakeet"):
            recognizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")

    async def test_a_calls_options_are_checked_and_reach_the_process(self):
        services = Backends(EngineOptions(transcriber=WHISPER))
        try:
            assert services.transcriber.name == WHISPER
            assert (await services.hear(said("nine"), SessionOptions(language="de"), "fr")).language == "de"
            assert not services.transcriber.check("auto", ("Nguyen",))
            (warning,) = services.transcriber.check(None, ("Nguyen",) * 99)
            assert warning.code == "vocabulary_too_long"
            with pytest.raises(DuplexError, match="does not know the language 'xx'"):
                services.transcriber.check("xx", ())
        finally:
            await services.aclose()


@pytest.mark.models
def test_turns_in_one_batch_are_heard_as_they_are_alone(monkeypatch):
    """Only a GPU takes batches, so the model is left unrounded, as it is there."""
    monkeypatch.setattr("duplex.backends.stt.parakeet.place", lambda model, device: model)
    model = load(PARAKEET)
    turns = [(pcm, Hints()) for pcm in (said(SENTENCE), silence(1), said("nine"))] + [
        (recording("german"), Hints("de"))
    ]
    assert model.hear_all(turns) == [model.hear(*turn) for turn in turns]
