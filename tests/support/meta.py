"""The full-size model on the `meta` device, where a tensor has a shape and no data to read."""

import dataclasses
from types import SimpleNamespace

import torch

from duplex.frames import FRAME_SAMPLES
from duplex.models.personaplex.attention import Placement
from duplex.models.personaplex.geometry import ConfigFile, Geometry
from duplex.models.personaplex.lora_files import Adapter
from duplex.models.personaplex.mimi import Cursor
from duplex.models.personaplex.network import Network
from duplex.models.personaplex.runner import Buffers, PiggybackBuffers
from duplex.models.personaplex.shapes import lm_layout, mimi_layout
from duplex.models.personaplex.weights import Weights, check_shapes
from tests.support.adapters import factor_shapes

META = torch.device("meta")


class ShapesOnly:
    """A weight file with these names and shapes, or with whatever is asked for."""

    def __init__(self, shapes=None):
        self.shapes, self.names_read = shapes, set()

    def check(self, layout):
        if self.shapes:
            check_shapes(self.shapes, layout, "the file")

    def read(self, name, stored, dtype, device):
        self.names_read.add(name)
        return torch.empty(stored.rows, *stored.shape[1:], dtype=dtype, device=device)


def meta_adapter(geometry, rank):
    """One that tunes the embeddings too."""
    shapes = {name: stored.shape for name, stored in lm_layout(geometry).items() if "emb." in name}
    shapes |= factor_shapes(geometry, rank)
    config = ConfigFile(None)
    config.keys["lora_scaling"] = 2
    adapter = Adapter(SimpleNamespace(path="", config=config, file=ShapesOnly(shapes)), geometry)
    adapter.read = lambda name, dtype, device: ShapesOnly().read(name, adapter.layout[name], dtype, device)
    return adapter


def meta_network(weight_bits=16, layers=32, lm=None, mimi=None, ranks=(), dtype=torch.bfloat16):
    geometry = Geometry(dataclasses.replace(Geometry().temporal, layers=layers))
    lm = Weights(lm or ShapesOnly(), lm_layout(geometry), dtype, META)
    mimi = Weights(mimi or ShapesOnly(), mimi_layout(geometry.mimi), torch.float32, META)
    return Network(geometry, lm, mimi, weight_bits, {str(rank): meta_adapter(geometry, rank) for rank in ranks})


def integers(*shape):
    return torch.empty(shape, dtype=torch.int64, device=META)


def meta_step(network, memory, ops, batch, piggyback=None):
    others = PiggybackBuffers(piggyback, network).device if piggyback else None
    return network.step(ops, memory, Buffers(batch, network.geometry.temporal.context, META).device, others)


def meta_prefill(network, memory, ops, frames):
    """Encode a span of audio, and put as many columns in the cache."""
    pcm = torch.empty(1, 8 * FRAME_SAMPLES, device=META)
    codes = network.mimi.encode(ops, pcm, Cursor(memory.encoder, integers(1), integers(1)))
    place = Placement(integers(frames), integers(frames), integers(1, 20), integers(1, 6), frames)
    network.prefill(ops, memory, integers(frames, 17), place, [], network.adapters.route(integers(frames)))
    return codes
