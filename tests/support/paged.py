"""Made-up inputs for paged attention: shuffled pages, and NaN in every slot that must not be read."""

import math
from typing import NamedTuple

import torch

from duplex.cache.formats import CacheFormat
from duplex.cache.pages import PAGE, pages_for

HEADS = 2


class PagedCase(NamedTuple):
    arguments: tuple
    wanted: torch.Tensor  # worked out a query at a time, from the keys before they were paged


def paged_case(context, spans, dtype=torch.float32, bits=16):
    """Each of `spans` is a first position, a number of tokens and a number of pinned positions.

    Every second one has a shorter context than the model's.
    """
    most_context = context
    cache_format, head_dim = CacheFormat.for_bits(bits, dtype), 32 if bits == 4 else 24
    total = sum(pages_for(position + count) for position, count, _ in spans) + 1
    free = torch.randperm(total).tolist()
    cache = torch.full((2, HEADS, total * PAGE, head_dim), math.nan)
    queries = torch.randn(2, sum(count for _, count, _ in spans), HEADS, head_dim).to(dtype)
    tables, descriptions, wanted = torch.zeros(len(spans), total, dtype=torch.int64), [], []

    for index, (table, (position, count, pinned)) in enumerate(zip(tables, spans, strict=True)):
        context = max(pinned + 1, most_context - 7 * (index % 2))
        data = torch.randn(2, HEADS, position + count, head_dim).to(dtype).float()
        oldest = max(pinned, position - (context - pinned) + 1)
        skipped = max(0, oldest // PAGE - pages_for(pinned))
        kept = [page for page in range(pages_for(position + count)) if not 0 <= page - pages_for(pinned) < skipped]
        for entry, page in enumerate(kept):
            table[entry] = free.pop()
            for at in range(page * PAGE, min((page + 1) * PAGE, position + count)):
                if at < pinned or at >= oldest:
                    cache[:, :, table[entry] * PAGE + at % PAGE] = data[:, :, at]
        descriptions.append([len(wanted), count, position, pinned, skipped, context])
        for at in range(position, position + count):
            if at < context:  # the model turns both queries alike until the window is full
                queries[1, len(wanted)] = queries[0, len(wanted)]
            wanted.append(_attend(queries[:, len(wanted)].float(), data, at, pinned, context))

    stored, scales = cache_format.encode(cache)
    layer = (*stored, *((None, None) if scales is None else scales))
    longest = max(count for _, count, _ in spans)
    arguments = (*cache_format.rotate(queries), *layer, tables, torch.tensor(descriptions), most_context, longest)
    return PagedCase(arguments, torch.stack(wanted))


def _attend(queries, data, position, pinned, context):
    seen = [at for at in range(position + 1) if at < pinned or position - at < context - pinned]
    keys, values = data[:, :, seen]
    per_key = torch.stack([queries[int(at < pinned)] for at in seen], 1)  # [heads, keys, head_dim]
    return (((per_key * keys).sum(-1) / keys.shape[-1] ** 0.5).softmax(-1)[..., None] * values).sum(1)
