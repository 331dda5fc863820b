"""Mimi, the audio codec: streaming, batched, and float32 throughout."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from duplex.cache.formats import Float
from duplex.cache.pages import PAGE, pages_for
from duplex.cache.store import LayerCache, PageStore
from duplex.frames import FRAME_SAMPLES
from duplex.kernels.cpu_codec import ring_attention, ring_mask
from duplex.kernels.ops import Kernels
from duplex.models.personaplex.attention import Placement, RotaryAttention
from duplex.models.personaplex.conv import Carry, Conv, Residual, TransposedConv, load_conv, product
from duplex.models.personaplex.geometry import MimiGeometry, Stack
from duplex.models.personaplex.shapes import DECODER_BLOCKS, ENCODER_BLOCKS
from duplex.models.personaplex.weights import Weights
from duplex.prefill.columns import CARD, CODES

STEPS = 2  # transformer steps in a frame

Attend = Callable[[Tensor, LayerCache], Tensor]  # one layer's [tokens, 3 * dim] -> [tokens, dim]


def ring_pages(stack: Stack, max_frames: int) -> int:
    """The size of a stream's ring buffer of keys: the window, the new frames, and a page for misalignment."""
    return pages_for(stack.context + STEPS * max_frames) + 1


class CodecState:
    """The encoder's or the decoder's state for `slots` streams that each advance at most `max_frames` at a time.

    A slot needs no reset: a stream that is at frame 0 ignores what it finds there.
    """

    def __init__(self, stack: Stack, carried: int, slots: int, max_frames: int, device: torch.device) -> None:
        self.max_frames = max_frames
        self._ring, self._context = ring_pages(stack, max_frames), stack.context
        self.ring_size = self._ring * PAGE
        self.kept = torch.zeros(slots, carried, device=device)  # each convolution's last inputs
        pages = slots * self._ring
        self.store = PageStore(stack.layers, stack.heads, stack.head_dim, pages, Float(torch.float32), device)

    def locate(self, slots: Tensor, frames: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The positions of `steps` tokens from each of `frames` on, and where in the cache they go."""
        positions = frames[:, None] * STEPS + torch.arange(steps, device=slots.device)
        return positions.flatten(), (slots[:, None] * self.ring_size + positions % self.ring_size).flatten()

    def describe(self, slots: Tensor, frames: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Page tables and spans for attention. Each slot owns a ring of pages, so both follow from its position."""
        first = frames * STEPS
        skipped = (first - self._context + 1).clamp(min=0) // PAGE
        pages = (skipped[:, None] + torch.arange(self._ring, device=slots.device)) % self._ring
        pinned, context = torch.zeros_like(first), torch.full_like(first, self._context)
        spans = torch.stack([steps.cumsum(0) - steps, steps, first, pinned, skipped, context], 1)
        return slots[:, None] * self._ring + pages, spans


class Cursor:
    """Which stream each row of a batch continues."""

    def __init__(self, state: CodecState, slots: Tensor, frames: Tensor) -> None:
        self.state = state
        self.slots = slots  # [batch]
        self.frames = frames  # [batch], how many frames each stream has been through

    def carry(self) -> Carry:
        return Carry(self.state.kept[self.slots], self.frames == 0)

    def keep(self, carry: Carry) -> None:
        self.state.kept[self.slots] = carry.kept()

    def places(self, steps: int) -> list[Placement]:
        """Where `steps` tokens of each row go: one placement for each slice of the batch that attends at once."""
        positions, cache_slots = self.state.locate(self.slots, self.frames, steps)
        tables, spans = self.state.describe(self.slots, self.frames, torch.full_like(self.frames, steps))
        return [Placement(positions, cache_slots, tables, spans, steps)]


class CodecLayer:
    def __init__(self, weights: Weights, name: str) -> None:
        self.norm1 = weights[f"{name}.norm1.weight"], weights[f"{name}.norm1.bias"]
        self.norm2 = weights[f"{name}.norm2.weight"], weights[f"{name}.norm2.bias"]
        self.qkv = product(weights[f"{name}.self_attn.in_proj_weight"])
        self.widen = product(weights[f"{name}.linear1.weight"], gelu=True)
        # The layer scales are folded into the products that they follow.
        self.out = product(
            weights[f"{name}.self_attn.out_proj.weight"] * weights[f"{name}.layer_scale_1.scale"][:, None]
        )
        self.narrow = product(weights[f"{name}.linear2.weight"] * weights[f"{name}.layer_scale_2.scale"][:, None])


class CodecTransformer:
    def __init__(self, stack: Stack, weights: Weights, side: str) -> None:
        self._context = stack.context
        self._attention = RotaryAttention(stack, weights.device)
        self._layers = [CodecLayer(weights, f"{side}_transformer.transformer.layers.{i}") for i in range(stack.layers)]

    def __call__(self, ops: Kernels, x: Tensor, cursor: Cursor) -> Tensor:
        batch, steps, dim = x.shape
        places = cursor.places(steps)
        is_cpu_step = x.is_cpu and places[0].longest == STEPS
        attend = self._ring_attention(ops, cursor, places[0]) if is_cpu_step else self._paged_attention(ops, places)
        x = x.reshape(-1, dim)
        for layer, cache in zip(self._layers, cursor.state.store.layers, strict=True):
            x = layer.out(attend(layer.qkv(F.layer_norm(x, (dim,), *layer.norm1)), cache)).add_(x)
            x = layer.narrow(layer.widen(F.layer_norm(x, (dim,), *layer.norm2))).add_(x)
        return x.view(batch, steps, dim)

    def _paged_attention(self, ops: Kernels, places: list[Placement]) -> Attend:
        turns, sizes = [self._attention.turns(p.positions) for p in places], [len(p.positions) for p in places]

        def attend(qkv: Tensor, cache: LayerCache) -> Tensor:
            mixed = [
                self._attention.read(ops, self._attention.write(ops, part, turn, place, cache), place, cache)
                for part, turn, place in zip(qkv.split(sizes), turns, places, strict=True)
            ]
            return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

        return attend

    def _ring_attention(self, ops: Kernels, cursor: Cursor, place: Placement) -> Attend:
        """The same result for one frame of each stream, in half of a CPU's time."""
        turns, positions = self._attention.turns(place.positions), place.positions.view(-1, STEPS)
        mask = ring_mask(positions, cursor.state.ring_size, self._context)

        def attend(qkv: Tensor, cache: LayerCache) -> Tensor:
            queries = self._attention.write(ops, qkv, turns, place, cache)[0].unflatten(0, positions.shape)
            return ring_attention(queries, cache.keys, cache.values, cursor.slots, positions, mask).view(len(qkv), -1)

        return attend


class Quantizer:
    """Code 0 has its own projection of the latent. Codes 1-7 share another, each taking the last one's residual."""

    def __init__(self, weights: Weights) -> None:
        groups = ("quantizer.rvq_first", "quantizer.rvq_rest")
        books = [
            f"{groups[0]}.vq.layers.0._codebook",
            *(f"{groups[1]}.vq.layers.{i}._codebook" for i in range(CODES - 1)),
        ]
        self._books = torch.stack(
            [
                weights[f"{book}.embedding_sum"] / weights[f"{book}.cluster_usage"].clamp(min=1e-5)[:, None]
                for book in books
            ]
        )  # [codes, card, code_dim]
        # The nearest entry e to x is the one with the largest x·e - |e|²/2.
        self._scores = [product(book, -book.square().sum(-1) / 2) for book in self._books]
        self._offsets = torch.arange(CODES, device=weights.device) * CARD
        self._project_in = product(torch.cat([weights[f"{group}.input_proj.weight"][..., 0] for group in groups]))
        self._project_out = product(torch.cat([weights[f"{group}.output_proj.weight"][..., 0] for group in groups], 1))

    def encode(self, latents: Tensor) -> Tensor:
        """[batch, frames, dim] -> [batch, frames, codes]"""
        first, residual = self._project_in(latents.flatten(0, 1)).chunk(2, -1)
        codes = [self._nearest(0, first), self._nearest(1, residual)]
        for index in range(2, CODES):
            residual = residual - F.embedding(codes[-1], self._books[index - 1])
            codes.append(self._nearest(index, residual))
        return torch.stack(codes, -1).view(*latents.shape[:2], CODES)

    def _nearest(self, index: int, x: Tensor) -> Tensor:
        return self._scores[index](x.contiguous()).argmax(-1)

    def decode(self, codes: Tensor) -> Tensor:
        entries = F.embedding(codes + self._offsets, self._books.flatten(0, 1))  # [batch, frames, codes, code_dim]
        both = torch.cat([entries[:, :, 0], entries[:, :, 1:].sum(2)], -1)
        return self._project_out(both.flatten(0, 1)).view(*codes.shape[:2], -1)


class Encoder:
    def __init__(self, stack: Stack, weights: Weights) -> None:
        steps = FRAME_SAMPLES
        self._first = load_conv(weights, "encoder.model.0", steps)
        self._blocks: list[tuple[Residual, Conv]] = []
        for i, stride in ENCODER_BLOCKS:
            residual = Residual(weights, f"encoder.model.{i}", steps)
            self._blocks.append((residual, load_conv(weights, f"encoder.model.{i + 2}", steps, stride)))
            steps //= stride
        self._last = load_conv(weights, "encoder.model.14", steps)
        self._transformer = CodecTransformer(stack, weights, "encoder")
        self._downsample = Conv(weights["downsample.conv.conv.conv.weight"], None, steps, stride=STEPS)
        self.carried = self._first.carried + self._last.carried + self._downsample.carried
        self.carried += sum(residual.carried + down.carried for residual, down in self._blocks)

    def __call__(self, ops: Kernels, pcm: Tensor, cursor: Cursor) -> Tensor:
        """[batch, frames * 1920] -> [batch, frames, dim]"""
        carry = cursor.carry()
        x = self._first(pcm[..., None], carry)
        for residual, down in self._blocks:
            x = down(residual(x, carry), carry, elu=True)
        x = self._transformer(ops, self._last(x, carry, elu=True), cursor)
        latents = self._downsample(x, carry, repeat_first=True)
        cursor.keep(carry)
        return latents


class Decoder:
    def __init__(self, stack: Stack, weights: Weights) -> None:
        taps = weights["upsample.convtr.convtr.convtr.weight"][:, 0].T.contiguous()  # depthwise: [2 * STEPS, dim]
        self._now, self._before = taps.chunk(2)
        self._transformer = CodecTransformer(stack, weights, "decoder")
        steps = STEPS
        self._first = load_conv(weights, "decoder.model.0", steps)
        self._blocks: list[tuple[TransposedConv, Residual]] = []
        for i, stride in DECODER_BLOCKS:
            up = TransposedConv(weights, f"decoder.model.{i}", steps, stride)
            steps *= stride
            self._blocks.append((up, Residual(weights, f"decoder.model.{i + 1}", steps)))
        self._last = load_conv(weights, "decoder.model.14", steps)
        self.carried = stack.dim + self._first.carried + self._last.carried
        self.carried += sum(up.carried + residual.carried for up, residual in self._blocks)

    def __call__(self, ops: Kernels, latents: Tensor, cursor: Cursor) -> Tensor:
        """[batch, frames, dim] -> [batch, frames * 1920]"""
        carry = cursor.carry()
        x = carry.extend(latents, 1)[:, :, None]
        x = (x[:, 1:] * self._now + x[:, :-1] * self._before).flatten(1, 2)
        x = self._first(self._transformer(ops, x, cursor), carry)
        for up, residual in self._blocks:
            x = residual(up(x, carry, elu=True), carry)
        pcm = self._last(x, carry, elu=True).flatten(1)
        cursor.keep(carry)
        return pcm


class Mimi:
    def __init__(self, geometry: MimiGeometry, weights: Weights) -> None:
        self._stack, self._device = geometry.transformer, weights.device
        self.encoder = Encoder(self._stack, weights)
        self.decoder = Decoder(self._stack, weights)
        self.quantizer = Quantizer(weights)

    def state(self, side: Encoder | Decoder, slots: int, max_frames: int) -> CodecState:
        return CodecState(self._stack, side.carried, slots, max_frames, self._device)

    def encode(self, ops: Kernels, pcm: Tensor, cursor: Cursor) -> Tensor:
        """[batch, frames * 1920] -> [batch, frames, codes]"""
        return self.quantizer.encode(self.encoder(ops, pcm, cursor))

    def decode(self, ops: Kernels, codes: Tensor, cursor: Cursor) -> Tensor:
        """[batch, frames, codes] -> [batch, frames * 1920]"""
        return self.decoder(ops, self.quantizer.decode(codes), cursor)
