"""These import only what a bare GPU machine has."""

import pytest

from duplex.models.personaplex.invariance import FRAMES, same_frames
from duplex.models.personaplex.load import load_personaplex
from duplex.options import EngineOptions


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [{}, {"weight_bits": 8, "cache_bits": 4}])
def test_it_holds_on_this_gpu(formats):
    model = load_personaplex("seeded:small", EngineOptions(max_sessions=40, batch_invariant=True, **formats))
    assert same_frames(model) == FRAMES
