"""What each narrow format does to the model's predictions, measured on the user's own weights."""

import dataclasses
import gc
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch.nn.functional as F

from duplex.cache.formats import CacheFormat
from duplex.frames import Tokens
from duplex.models.personaplex.load import load_plain
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.scoring import Prediction, predict
from duplex.models.personaplex.stepper import Stepper
from duplex.options import EngineOptions
from duplex.options.engine import Bits

NARROW: tuple[Bits, ...] = (8, 4)


class Change(NamedTuple):
    """From full precision, over the text and the agent's codes of one conversation."""

    # How much higher perplexity is on the full model's own predictions: exp(KL divergence) - 1. Unlike the perplexity
    # of one sample, this does not favour whichever format produced the sample.
    perplexity: float
    mean: float  # of the change in each true token's log-probability
    max: float


def format_changes(name: str, options: EngineOptions, conversation: Tokens) -> Iterator[tuple[str, Change]]:
    """Each format's name, such as "int4_cache", and its change. Only one model is in memory at a time."""
    one_call = dataclasses.replace(options, max_sessions=1, cache_gb=None, host_cache_gb=0, cache_bits=16)
    model, formats, *_ = load_plain(name, dataclasses.replace(one_call, weight_bits=16))
    exact = _predict(model, conversation)
    for bits in NARROW:
        cache_format = CacheFormat.for_bits(bits, formats.dtype)
        if cache_format.supports(model.network.geometry.temporal.head_dim):
            model.memory = model.network.allocate(1, model.capacity.pages, 0, cache_format)
            yield f"int{bits}_cache", _change(_predict(model, conversation), exact)

    same_dtype = dataclasses.replace(one_call, dtype=cast(Any, str(formats.dtype).removeprefix("torch.")))
    for bits in NARROW:
        del model
        gc.collect()
        model = load_plain(name, dataclasses.replace(same_dtype, weight_bits=bits)).model
        yield f"int{bits}_weights", _change(_predict(model, conversation), exact)


def _predict(model: PersonaPlex, conversation: Tokens) -> Prediction:
    room = model.capacity.context // 4  # what any persona leaves free
    return predict(Stepper(model), model.prepare(None, None), conversation[:room])


def _change(narrow: Prediction, exact: Prediction) -> Change:
    pairs = zip(narrow.log_probabilities, exact.log_probabilities, strict=True)
    divergence = np.mean([float(F.kl_div(*pair, reduction="batchmean", log_target=True)) for pair in pairs])
    moved = np.abs(narrow.scores - exact.scores)
    return Change(math.expm1(divergence), float(moved.mean()), float(moved.max()))
