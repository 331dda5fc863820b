"""The `moshi` package on our seeded weights. Install it with `pip install --no-deps moshi==0.2.13 einops aiohttp`.

`python -m benchmarks.moshi_peer MODEL PORT` runs its own server on them.
"""

import contextlib
import copy
import importlib.util
import statistics
import sys
import time
from unittest import mock

import torch

from duplex.models.personaplex.checkpoint import find_checkpoint
from duplex.models.personaplex.seeded import GEOMETRIES, TOKENIZER, seeded_tensor
from duplex.models.personaplex.shapes import lm_layout, mimi_layout
from duplex.options import EngineOptions

WARM_UP_ROUNDS = 2


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turn(rounds, *sides):
    """The seconds that each side takes in each round. Taking turns spreads the machine's noise over all of them."""
    return [tuple(map(seconds, sides)) for _ in range(WARM_UP_ROUNDS + rounds)][WARM_UP_ROUNDS:]


def against_peer(rounds, theirs, ours):
    """The peer runs with its default `torch.compile` and without, and whichever is quicker counts."""
    from moshi.utils.compile import no_compile

    compiled, eager, own = zip(*in_turn(rounds, theirs, no_compile()(theirs), ours), strict=True)
    return list(zip(min(compiled, eager, key=statistics.median), own, strict=True))


def moshi_lm(name, dtype=torch.float32):
    from moshi.models import LMModel, loaders

    checkpoint = find_checkpoint(name, EngineOptions())
    geometry, cpu = checkpoint.geometry, torch.device("cpu")
    temporal, depth = geometry.temporal, geometry.depth
    sizes = {"dim": temporal.dim, "num_heads": temporal.heads, "num_layers": temporal.layers}
    sizes |= {"depformer_dim": depth.dim, "depformer_num_heads": depth.heads, "depformer_num_layers": depth.layers}
    sizes |= {"depformer_dim_feedforward": int(4.125 * depth.dim), "text_card": geometry.text_card}
    model = LMModel(device="meta", dtype=dtype, **loaders._lm_kwargs | sizes).eval()
    # It gets the eight depth steps that we run, not the sixteen that PersonaPlex stores.
    used = {name: stored for name, stored in lm_layout(geometry).items() if stored.rows}
    state = {name: checkpoint.lm.read(name, stored, dtype, cpu) for name, stored in used.items()}
    model.load_state_dict(state, assign=True)
    return model


def moshi_mimi(geometry):
    from moshi.models import loaders

    stack, config = geometry.transformer, copy.deepcopy(loaders._mimi_config)
    config["seanet"] |= {"dimension": stack.dim, "n_filters": geometry.filters}
    config["quantizer"] |= {"dimension": geometry.code_dim, "n_q": geometry.codebooks}
    config["quantizer"] |= {"input_dimension": stack.dim, "output_dimension": stack.dim}
    config["transformer"] |= {"d_model": stack.dim, "num_heads": stack.heads, "num_layers": stack.layers}
    config["transformer"] |= {"dim_feedforward": stack.hidden, "context": stack.context}
    config["transformer"] |= {"input_dimension": stack.dim, "output_dimensions": [stack.dim]}
    model = loaders.get_mimi(None, config)
    model.load_state_dict({name: seeded_tensor(name, stored.shape) for name, stored in mimi_layout(geometry).items()})
    return model


def age(transformer, frames):
    """Put `frames` of noise in a streaming transformer's caches."""
    for layer in transformer.layers:
        state = layer.self_attn._streaming_state
        state.kv_cache.cache.uniform_(0, 0.01)
        state.kv_cache.end_offset.fill_(frames)
        state.offset.fill_(frames)
        state.offset_cpu = frames


@torch.no_grad()
def serve(name, port):
    import sentencepiece
    from aiohttp import web

    # Importing moshi.server also runs its command line, which would download weights. Stop it there.
    server = importlib.util.module_from_spec(spec := importlib.util.find_spec("moshi.server"))
    sys.modules[spec.name] = server
    with mock.patch("argparse.ArgumentParser", side_effect=SystemExit), contextlib.suppress(SystemExit):
        spec.loader.exec_module(server)

    torch.cuda.synchronize = lambda: None  # its warm-up calls this even on a CPU
    tokenizer = sentencepiece.SentencePieceProcessor(str(TOKENIZER))
    mimi = moshi_mimi(GEOMETRIES[name].mimi)
    state = server.ServerState("moshi", mimi, tokenizer, moshi_lm(name), 1.0, "cpu")
    state.warmup()
    app = web.Application()
    app.router.add_get("/api/chat", state.handle_chat)
    web.run_app(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
