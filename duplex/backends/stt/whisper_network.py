"""Whisper's network, at a cost that follows the length of the speech.

Whisper was trained on 30 s windows, padded with silence. Encoding all of that for a few words takes five times too
long, and a window cut to fit is one it has never seen: it then says short words twice. So only one frame in 11 of
the padding is computed, and attention counts each of those 11 times.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW = 1500  # frames of 20 ms, each from two columns of the spectrogram
STRIDE = 11  # 7 halves the small difference from the whole window, and takes a fifth longer
# One frame from each stride. Evenly spaced ones would beat against the sines that encode position, and lose words.
_place = random.Random(0)
SAMPLED = [start + _place.randrange(STRIDE) for start in range(WINDOW % STRIDE, WINDOW, STRIDE)]


class Keys(NamedTuple):
    """One layer's keys and values, [1, heads, positions, head size] each."""

    keys: Tensor
    values: Tensor


class Audio(NamedTuple):
    layers: list[Keys]  # the decoder's
    log_counts: Tensor  # [1, positions]: of the frames that each stands for. Attention adds it to its scores


@contextmanager
def _half_the_threads() -> Iterator[None]:
    """A token's products are so small that waking every thread for each costs more than it saves."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Network:
    """`model` is a `WhisperForConditionalGeneration`. Projections that share an input are joined into one."""

    def __init__(self, model: Any) -> None:
        self._model, self._encoder, self._decoder = model, model.model.encoder, model.model.decoder
        for layer in (*self._encoder.layers, *self._decoder.layers):
            _join(layer.self_attn, "q_proj", "k_proj", "v_proj")
        for layer in self._decoder.layers:
            _join(layer.encoder_attn, "k_proj", "v_proj")

    def encode(self, mel: Tensor, frames: int) -> Audio:
        """mel: [bins, columns], of at least `frames`. Short of the whole window, the last of them must be padding."""
        encoder = self._encoder
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).T[:frames]
        sampled = [frame for frame in SAMPLED if frame >= frames]
        x = torch.cat([x, x[-1].expand(len(sampled), -1)]) + encoder.embed_positions.weight[[*range(frames), *sampled]]
        log_counts = x.new_zeros(1, len(x))
        if sampled:
            log_counts[:, frames:] = math.log((WINDOW - frames) / len(sampled))
        for layer in encoder.layers:
            queries, *keys = _project(layer.self_attn, layer.self_attn_layer_norm(x))
            x = x + _attend(layer.self_attn, queries, Keys(*keys), log_counts)
            x = x + _feed_forward(layer, x)
        x, layers = encoder.layer_norm(x), self._decoder.layers
        return Audio([Keys(*map(Tensor.contiguous, _project(each.encoder_attn, x))) for each in layers], log_counts)

    @_half_the_threads()
    def decode(self, tokens: list[int], audio: Audio, past: list[Keys]) -> Tensor:
        """The scores of what follows `tokens`, which follow those in `past`. They are added to it."""
        decoder, start = self._decoder, past[0].keys.shape[2] if past else 0
        x = decoder.embed_tokens.weight[tokens] + decoder.embed_positions.weight[start : start + len(tokens)]
        causal = torch.ones(len(tokens), start + len(tokens), dtype=torch.bool, device=x.device).tril(start)
        present = []
        for index, (layer, heard) in enumerate(zip(decoder.layers, audio.layers, strict=True)):
            queries, *keys = _project(layer.self_attn, layer.self_attn_layer_norm(x))
            if past:
                keys = [torch.cat(pair, 2) for pair in zip(past[index], keys, strict=True)]
            present.append(Keys(*keys))
            x = x + _attend(layer.self_attn, queries, present[-1], causal)
            queries = _heads(layer.encoder_attn, layer.encoder_attn.q_proj(layer.encoder_attn_layer_norm(x)))
            x = x + _attend(layer.encoder_attn, queries, heard, audio.log_counts)
            x = x + _feed_forward(layer, x)
        past[:] = present
        scores: Tensor = self._model.proj_out(decoder.layer_norm(x[-1:]))[0]
        return scores.float()


def _heads(attention: Any, x: Tensor) -> Tensor:
    return x.view(1, len(x), attention.num_heads, -1).transpose(1, 2)


def _join(attention: Any, *names: str) -> None:
    parts = [attention._modules.pop(name) for name in names]
    biases = [part.weight.new_zeros(part.out_features) if part.bias is None else part.bias for part in parts]
    attention.joined = torch.nn.Linear(parts[0].in_features, len(parts) * parts[0].out_features, device="meta")
    attention.joined.weight = torch.nn.Parameter(torch.cat([part.weight for part in parts]))
    attention.joined.bias = torch.nn.Parameter(torch.cat(biases))


def _project(attention: Any, x: Tensor) -> list[Tensor]:
    return [_heads(attention, part) for part in attention.joined(x).split(x.shape[1], 1)]


def _attend(attention: Any, queries: Tensor, over: Keys, mask: Tensor) -> Any:
    mixed = F.scaled_dot_product_attention(queries, *over, mask)
    return attention.out_proj(mixed[0].transpose(0, 1).flatten(1))


def _feed_forward(layer: Any, x: Tensor) -> Any:
    return layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
