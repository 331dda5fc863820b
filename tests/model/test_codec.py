"""The codec's own arithmetic, on seeded weights."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from duplex.frames import FRAME_SAMPLES
from duplex.kernels import cpu_codec
from duplex.kernels.ops import PLAIN
from duplex.models.personaplex.conv import Carry, Conv
from duplex.models.personaplex.mimi import Cursor
from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.columns import USER as USER_CODES
from tests.support.checkpoints import TINY, USER


def encode_in_turns(model, turns):
    """Each turn gives every stream some more frames of one recording. Returns the frames in each codec pass."""
    stepper, mimi, frames = Stepper(model), model.network.mimi, USER.reshape(-1, FRAME_SAMPLES)
    streams = [stepper.open(model.prepare("", None), mode="turn").stream for _ in turns[0]]
    with mock.patch.object(mimi, "encode", wraps=mimi.encode) as encode:
        for counts in turns:
            model.encode([(s, frames[s.encoded :][:n].ravel()) for s, n in zip(streams, counts, strict=True)])
    for stream, total in zip(streams, np.sum(turns, 0), strict=True):
        np.testing.assert_array_equal(stream.tape.recent[:, USER_CODES], TINY["user_codes"][:total])
    return [call.args[1].numel() // FRAME_SAMPLES for call in encode.call_args_list]


@pytest.mark.parametrize("turns", [[(48, 1, 17), (0, 33, 2)], [(3, 16, 5), (40, 7, 1), (1, 1, 1)]])
def test_streams_of_any_lengths_are_encoded_in_one_pass_with_no_padding(tiny, turns):
    assert encode_in_turns(tiny, turns) == [sum(counts) for counts in turns]


def test_a_pass_takes_no_more_frames_than_the_budget_has_room_for(tiny):
    assert encode_in_turns(tiny, [(48, 40, 30)]) == [6 * 16, 22]


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "stride", "steps"),
    [
        (8, 8, 8, 4, 16),
        (256, 256, 4, 2, 2),
        (8, 4, 3, 1, 96),
        (8, 16, 8, 4, 480),
        (64, 32, 10, 5, 480),
        (64, 8, 1, 1, 480),
    ],
    ids=["windows", "packed_windows", "taps", "strided_taps", "conv2d", "pointwise"],
)
def test_each_way_to_convolve_streams_what_pytorch_gives_whole(inputs, outputs, kernel, stride, steps):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs, kernel) / (inputs * kernel) ** 0.5, torch.randn(outputs)
    x = torch.randn(3, 3 * steps, inputs)
    conv, chunks = Conv(weight, bias, steps, stride), []
    kept = torch.full((3, conv.carried), torch.nan)  # what an earlier call may have left in the slots
    for index, chunk in enumerate(x.split(steps, 1)):
        carry = Carry(kept, fresh=torch.full((3,), index == 0))
        chunks.append(conv(chunk, carry, elu=True))
        kept = carry.kept() if conv.carried else kept
    wanted = F.conv1d(F.pad(F.elu(x).mT, (kernel - stride, 0)), weight, bias, stride).mT
    torch.testing.assert_close(torch.cat(chunks, 1), wanted)


def test_the_cpus_elu_is_within_a_rounding_of_pytorchs():
    magnitudes = torch.logspace(-12, 30, 100_000)
    x = torch.stack([magnitudes, -magnitudes, magnitudes * 0])
    cpu_codec.elu_into(got := torch.empty_like(x), x)
    torch.testing.assert_close(got, F.elu(x), rtol=0, atol=2**-23)


@torch.inference_mode()
def test_steps_at_different_ages_ignore_what_earlier_calls_left_in_their_slots(tiny):
    """Each stream joins 20 frames after the last, and runs well past the end of its ring."""
    mimi, frames = tiny.network.mimi, torch.from_numpy(USER).view(-1, FRAME_SAMPLES)
    state, slots, latents = mimi.state(mimi.encoder, 3, 1), torch.tensor([2, 0, 1]), torch.zeros(3, 48, 64)
    for layer in state.store.layers:
        layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)
    for now in range(88):
        ages = now - torch.tensor([0, 20, 40])
        live = (ages >= 0) & (ages < 48)
        latents[live, ages[live]] = mimi.encoder(PLAIN, frames[ages[live]], Cursor(state, slots[live], ages[live]))[
            :, 0
        ]
    np.testing.assert_allclose(latents, np.tile(TINY["user_latents"], (3, 1, 1)), rtol=0, atol=1e-4)
