"""Made-up inputs for paged attention: shuffled pages, and NaN in every slot that must not be read."""

import math
from typing import NamedTuple

import torch

from duplex.cache.pages import PAGE, pages_for

HEADS, HEAD_DIM = 2, 24


class PagedCase(NamedTuple):
    arguments: tuple
    wanted: torch.Tensor  # worked out a query at a time, from the keys before they were paged


def paged_case(context, spans, dtype=torch.float32, int8=False):
    """Each of `spans` is a first position, a number of tokens and a number of pinned positions."""
    total = sum(pages_for(position + count) for position, count, _ in spans) + 1
    free = torch.randperm(total).tolist()
    cache = torch.full((2, HEADS, total * PAGE, HEAD_DIM), math.nan)
    queries = torch.randn(2, sum(count for _, count, _ in spans), HEADS, HEAD_DIM).to(dtype)
    tables, descriptions, wanted = torch.zeros(len(spans), total, dtype=torch.int64), [], []

    for table, (position, count, pinned) in zip(tables, spans, strict=True):
        data = torch.randn(2, HEADS, position + count, HEAD_DIM).to(dtype).float()
        oldest = max(pinned, position - (context - pinned) + 1)
        skipped = max(0, oldest // PAGE - pages_for(pinned))
        kept = [page for page in range(pages_for(position + count)) if not 0 <= page - pages_for(pinned) < skipped]
        for entry, page in enumerate(kept):
            table[entry] = free.pop()
            for at in range(page * PAGE, min((page + 1) * PAGE, position + count)):
                if at < pinned or at >= oldest:
                    cache[:, :, table[entry] * PAGE + at % PAGE] = data[:, :, at]
        descriptions.append([len(wanted), count, position, pinned, skipped])
        for at in range(position, position + count):
            if at < context:  # the model turns both queries alike until the window is full
                queries[1, len(wanted)] = queries[0, len(wanted)]
            wanted.append(_attend(queries[:, len(wanted)].float(), data, at, pinned, context))

    scales = cache.abs().amax(-1) / 127 if int8 else (None, None)
    stored = (cache / scales[..., None]).nan_to_num().round().to(torch.int8) if int8 else cache.to(dtype)
    longest = max(count for _, count, _ in spans)
    return PagedCase(
        (*queries, *stored, *scales, tables, torch.tensor(descriptions), context, longest), torch.stack(wanted)
    )


def _attend(queries, data, position, pinned, context):
    seen = [at for at in range(position + 1) if at < pinned or position - at < context - pinned]
    keys, values = data[:, :, seen]
    per_key = torch.stack([queries[int(at < pinned)] for at in seen], 1)  # [heads, keys, head_dim]
    return (((per_key * keys).sum(-1) / HEAD_DIM**0.5).softmax(-1)[..., None] * values).sum(1)
