"""Paged attention in plain PyTorch: the definition of the operator, and its CPU body."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from duplex.cache.formats import CacheFormat
from duplex.cache.pages import PAGE, pages_for
from duplex.frames import Tokens

LONG_CONTEXT = 128  # from here on, reading the cache costs more than the extra calls that read it faster


class Run(NamedTuple):
    """Keys at consecutive positions that also lie in consecutive slots."""

    position: int
    slots: slice
    pinned: bool  # scored with the pinned query


def paged_attention(
    queries: Tensor,  # [tokens, heads, head_dim], from `rope_write`: at their true positions
    pinned_queries: Tensor,  # the same, at min(position, context - 1)
    keys: Tensor,  # [heads, slots, items], in any `CacheFormat`
    values: Tensor,
    key_scales: Tensor | None,  # [heads, slots]
    value_scales: Tensor | None,
    tables: Tensor,  # [sequences, width]
    spans: Tensor,  # [sequences, 6]: first token, tokens, first position, pinned positions, skipped pages, context
    most_context: int,
    longest: int,  # the most tokens in any span
) -> Tensor:
    """In one softmax, each query sees the pinned keys and the `context - pinned` newest of the others."""
    cache_format = CacheFormat.of(keys)
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for table, span in zip(tables.cpu().numpy(), spans.tolist(), strict=True):
        start, count, position, pinned, skipped, context = span
        if not count:
            continue
        tokens, end = slice(start, start + count), position + count
        if end <= context:  # nothing has left the window, so this is ordinary causal attention
            runs = _runs(table, 0, end, 0, 0, pinned=False)
        else:
            oldest = max(pinned, position - (context - pinned) + 1)
            runs = _runs(table, 0, min(pinned, end), 0, 0, pinned=True)
            runs += _runs(table, oldest, end, pages_for(pinned), skipped, pinned=False)
        visible = _visible(runs, position, end, pinned, context, queries.device) if count > 1 else None

        query = queries[tokens].transpose(0, 1)  # [heads, count, head_dim]
        run_keys = [cache_format.read(keys, key_scales, run.slots, queries.dtype) for run in runs]
        run_values = [cache_format.read(values, value_scales, run.slots, queries.dtype) for run in runs]
        if len(runs) == 1 and not runs[0].pinned and (count > 1 or end < LONG_CONTEXT):
            mixed = F.scaled_dot_product_attention(query[None], run_keys[0][None], run_values[0][None], visible)[0]
        else:
            pinned_query = pinned_queries[tokens].transpose(0, 1)
            weights = _weights([pinned_query if run.pinned else query for run in runs], run_keys, visible)
            in_place = count == 1 and values.dtype == weights.dtype
            mixed = _mix_rows(weights, values, runs) if in_place else _mix(weights, run_values)
        output[tokens] = mixed.transpose(0, 1)
    return cache_format.rotate(output)


def gathered_attention(
    queries: Tensor,
    pinned_queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    tables: Tensor,
    spans: Tensor,
    most_context: int,
    longest: int,
) -> Tensor:
    """`paged_attention` on a copy of each sequence's pages, in order.

    Read in place, they are summed one run at a time, so the rounding depends on which pages happened to be free.
    """
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for table, (start, count, position, pinned, skipped, context) in zip(tables, spans.tolist(), strict=True):
        pages, tokens = table[: pages_for(position + count) - skipped], slice(start, start + count)
        own: list[Any] = [
            None if each is None else each.unflatten(1, (-1, PAGE)).index_select(1, pages).flatten(1, 2)
            for each in (keys, values, key_scales, value_scales)
        ]
        in_order, span = torch.arange(len(pages))[None], torch.tensor([[0, count, position, pinned, skipped, context]])
        output[tokens] = paged_attention(
            queries[tokens], pinned_queries[tokens], own[0], own[1], own[2], own[3], in_order, span, context, longest
        )
    return output


def _runs(table: Tokens, start: int, end: int, pinned_pages: int, skipped: int, *, pinned: bool) -> list[Run]:
    if start >= end:
        return []
    logical = np.arange(start // PAGE, pages_for(end))
    shifts = (table[np.where(logical < pinned_pages, logical, logical - skipped)] - logical) * PAGE  # slot - position
    firsts = [0, *(np.flatnonzero(shifts[1:] != shifts[:-1]) + 1).tolist()]
    edges = [start, *(int(logical[i]) * PAGE for i in firsts[1:]), end]
    return [
        Run(low, slice(low + shift, high + shift), pinned)
        for low, high, shift in zip(edges, edges[1:], shifts[firsts].tolist(), strict=False)
    ]


def _visible(runs: list[Run], start: int, end: int, pinned: int, context: int, device: torch.device) -> Tensor:
    """[queries, keys]"""
    key_positions = np.concatenate([np.arange(run.slots.stop - run.slots.start) + run.position for run in runs])
    distance = np.arange(start, end)[:, None] - key_positions
    return torch.as_tensor((distance >= 0) & ((key_positions < pinned) | (distance < context - pinned)), device=device)


def _weights(queries: list[Tensor], keys: list[Tensor], visible: Tensor | None) -> Tensor:
    """[heads, queries, keys]"""
    scores = torch.cat([_products(query, run) for query, run in zip(queries, keys, strict=True)], -1).float()
    scores *= keys[0].shape[-1] ** -0.5
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    return scores.softmax(-1).to(queries[0].dtype)


def _products(query: Tensor, keys: Tensor) -> Tensor:
    """MKL streams the keys at the speed of memory only if they are on the right on Intel, and on the left on AMD."""
    return torch.bmm(query, keys.mT) if _on_intel() else torch.bmm(keys, query.contiguous().mT).mT


@functools.cache
def _on_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _mix(weights: Tensor, values: list[Tensor]) -> Tensor:
    shares = weights.split([value.shape[1] for value in values], -1)
    mixed = torch.bmm(shares[0], values[0])
    for share, value in zip(shares[1:], values[1:], strict=True):
        mixed.baddbmm_(share, value)
    return mixed


def _mix_rows(weights: Tensor, values: Tensor, runs: list[Run]) -> Tensor:
    """For one query. A weighted embedding bag prefetches its rows, which a product with one row does not."""
    slots = np.concatenate([np.arange(run.slots.start, run.slots.stop) for run in runs])
    rows = torch.as_tensor(slots + np.arange(len(values))[:, None] * values.shape[1], device=values.device)
    return F.embedding_bag(rows, values.flatten(0, 1), per_sample_weights=weights[:, 0], mode="sum")[:, None]
