"""Decides whether `duplex serve` is one process or several, and runs the several."""

import asyncio
import math
import os
import signal
import socket
import sys
from collections.abc import Callable

from duplex import DuplexError
from duplex.backends.tts.base import NAME as CASCADE
from duplex.backends.tts.remote import MAX_SESSIONS
from duplex.models.base import ModelInfo
from duplex.options import EngineOptions, engine_options
from duplex.runtime.load import fallback_notice, is_cascade
from duplex_server.cluster.children import Recipe
from duplex_server.cluster.supervisor import Supervisor

CALLS_PER_FRONT_END = 48  # which keeps a slow core about half busy


def front_ends_for(calls: int, options: EngineOptions, cores: int) -> int:
    """Each core's process keeps a processor to itself."""
    processors = len(os.sched_getaffinity(0)) - cores
    count = options.frontends or max(1, min(math.ceil(calls / CALLS_PER_FRONT_END), processors))
    return min(count, options.max_sessions or count)


def _cascade_calls(options: EngineOptions) -> int | None:
    """None with a model that runs here, which serves only a few."""
    is_remote = options.tts_url and options.stt_url and options.llm_url
    return (options.max_sessions or MAX_SESSIONS) if is_remote else None


def _cascade_front_ends(options: EngineOptions) -> int:
    return front_ends_for(_cascade_calls(options) or 1, options, cores=0)


def wants_several(model: str | None, options: EngineOptions) -> bool:
    if sys.platform != "linux":  # the supervisor hands over connections through a kind of socket that others lack
        if options.frontends or len(options.devices) > 1:
            raise DuplexError("invalid_option", "--frontends, and more than one --device, need Linux.")
        return False
    if is_cascade(model, options):
        return _cascade_front_ends(options) > 1 or len(options.devices) > 1
    if options.frontends or len(options.devices) > 1:
        return True
    from duplex.system.devices import has_gpu

    return options.device != "cpu" and has_gpu()


async def serve_with_several(recipe: Recipe, listener: socket.socket, announce: Callable[[ModelInfo], None]) -> bool:
    """Returns False if the speech model cannot be had, and the cascade in its place needs only one process."""
    options, loop, task = engine_options(recipe.options), asyncio.get_running_loop(), asyncio.current_task()
    assert task
    loop.add_signal_handler(signal.SIGTERM, task.cancel)  # while loading, so that nothing is left behind
    async with Supervisor(recipe, listener) as supervisor:
        calls = None
        if not is_cascade(recipe.model, options):
            try:
                calls = await supervisor.start_cores()
            except DuplexError as error:
                notice = fallback_notice(recipe.model, options, error)
                supervisor.recipe = recipe._replace(model=CASCADE, notice=notice)
        if calls is not None:
            info = await supervisor.start_front_ends(front_ends_for(calls, options, len(options.devices) or 1))
        elif (count := _cascade_front_ends(options)) > 1 or len(options.devices) > 1:
            info = await supervisor.start_front_ends(
                count, max_sessions=options.max_sessions or _cascade_calls(options)
            )
        else:
            return False
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, supervisor.stop, number == signal.SIGTERM)
        announce(info)
        await supervisor.serve()
    return True
