"""The parrot's words from stored codes, with a seeded codec. `make gpu-check` begins with these."""

import numpy as np
import pytest
import torch

from duplex.frames import SILENT_FRAME
from duplex.kernels.ops import triton_kernels
from duplex.models.base import Directive
from duplex.models.personaplex.checkpoint import PARROT
from duplex.models.personaplex.runner import Runner
from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.columns import PAD, USER
from tests.support.checkpoints import load
from tests.support.parrot import STRINGS, answers, stored, words

FORMATS = [
    {},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    *({part: bits} for part in ("cache_bits", "weight_bits") for bits in (8, 4)),
]
PAUSED = 28  # frames of "41" and of the pause after it


@pytest.fixture
def parrot(tiny_folder):
    return load("parrot", mimi_weights=str(tiny_folder))


def reply_to_41(model, steps):
    """As in `turn` mode: the caller is prefilled, and the agent is started."""
    stepper = Stepper(model)
    call = stepper.open(model.prepare(None, None), mode="turn", greedy=True)
    call.stream.tape.add_user_codes(stored("41")[:PAUSED])
    stepper.prefill([call])
    text = ""
    for directive, codes in zip([Directive.START, *[Directive.FREE] * steps], stored("41")[PAUSED:], strict=False):
        call.stream.tape.pending[USER] = codes
        text += stepper.step([call], [SILENT_FRAME], directive)[0].text
    return text.strip()


@pytest.mark.parametrize("formats", FORMATS, ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_says_the_right_words_with_the_right_codes(tiny_folder, device, formats):
    model = load("parrot", mimi_weights=str(tiny_folder), device=device, **formats)
    assert device == "cpu" or model.info.path == "triton+graphs", model.info.notice
    with model.on_device():
        texts, codes = answers(model, [stored(digits) for digits in STRINGS])
    assert texts == [words(digits) for digits in STRINGS]
    for digits, said in zip(STRINGS, codes, strict=True):
        np.testing.assert_array_equal(said, stored(f"said {digits}"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the kernels themselves")
def test_the_interpreted_kernels_say_the_right_word(parrot):
    pytest.importorskip("triton", reason="Triton is not installed")
    parrot.runner = Runner(parrot.network, parrot.memory, triton_kernels())
    assert reply_to_41(parrot, steps=2) == "four"


def test_a_model_that_only_wants_pad_is_made_to_say_its_likeliest_word(parrot):
    assert reply_to_41(parrot, steps=20) == "four one"
    logits, bias = parrot.network.temporal.text_logits, 1000 * torch.eye(parrot.tokenizer.size)[PAD]
    parrot.network.temporal.text_logits = lambda *arguments: logits(*arguments) + bias
    assert reply_to_41(parrot, steps=20) == "four"


def test_it_is_small_enough_for_the_package():
    assert sum(file.stat().st_size for file in PARROT.rglob("*") if file.is_file()) <= 12e6
