"""What a user is told when CUDA does not start. PyTorch's answers are played back, as it gives them."""

import pytest
import torch

from duplex.errors import DuplexError
from duplex.system.devices import choose_device, configure_cuda

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver"
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed a driver"


@pytest.fixture
def broken_cuda(monkeypatch):
    def pretend(built_for, complaint, cards):
        def init():
            raise RuntimeError(complaint)

        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)  # NVML sees a card that CUDA cannot use
        monkeypatch.setattr(torch.cuda, "init", init)

    return pretend


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ((None, "", 0), "Install a CUDA build"),
        (("13.0", OLD_DRIVER, 1), "driver is too old .* CUDA 13.0. Update the driver"),
        (("13.0", NO_DRIVER, 0), "Found no NVIDIA driver"),
    ],
)
def test_a_gpu_that_was_asked_for_and_cannot_start_says_why(broken_cuda, machine, advice):
    broken_cuda(*machine)
    with pytest.raises(DuplexError, match=advice) as refusal:
        choose_device("cuda")
    assert refusal.value.code == "no_device"
    assert ("Install a CUDA build" in refusal.value.message) == (machine[0] is None)


@pytest.mark.parametrize(("complaint", "cards"), [(OLD_DRIVER, 1), (NO_DRIVER, 0)])
def test_falling_back_to_the_cpu_warns_only_if_there_is_a_card(broken_cuda, caplog, complaint, cards):
    broken_cuda("13.0", complaint, cards)
    assert choose_device(None).type == "cpu"
    assert ["driver is too old" in message for message in caplog.messages] == [True] * cards


def test_cudnn_attention_is_excluded():
    torch.backends.cuda.enable_cudnn_sdp(True)
    configure_cuda()
    assert not torch.backends.cuda.cudnn_sdp_enabled()
