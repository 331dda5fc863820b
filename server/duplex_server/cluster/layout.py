"""Decides whether `duplex serve` is one process or several, and runs the several."""

import asyncio
import dataclasses
import math
import os
import signal
import socket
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


def _cascade_front_ends(options: EngineOptions) -> int:
    """Models that run here serve only a few calls."""
    is_remote = options.tts_url and options.stt_url and options.llm_url
    return front_ends_for((options.max_sessions or MAX_SESSIONS) if is_remote else 1, options, cores=0)


def wants_several(model: str | None, options: EngineOptions) -> bool:
    if is_cascade(model, options):
        return _cascade_front_ends(options) > 1 or len(options.devices) > 1
    if options.frontends or len(options.devices) > 1 or options.device == "cpu":
        return options.device != "cpu" or bool(options.frontends)
    from duplex.system.devices import has_gpu

    return has_gpu()


async def serve_with_several(recipe: Recipe, listener: socket.socket, announce: Callable[[ModelInfo], None]) -> bool:
    """Returns False if the speech model cannot be had, and the cascade in its place needs only one process."""
    options, loop, task = engine_options(recipe.options), asyncio.get_running_loop(), asyncio.current_task()
    assert task
    loop.add_signal_handler(signal.SIGTERM, task.cancel)  # while loading, so that nothing is left behind
    async with Supervisor(recipe, listener) as supervisor:
        calls, notice = None, None
        if not is_cascade(recipe.model, options):
            try:
                calls = await supervisor.start_cores()
            except DuplexError as error:
                notice = fallback_notice(recipe.model, options, error)
                supervisor.recipe = recipe._replace(model=CASCADE)
        if calls is not None:
            info = await supervisor.start_front_ends(front_ends_for(calls, options, len(options.devices) or 1))
        elif (count := _cascade_front_ends(options)) > 1 or len(options.devices) > 1:
            limit = options.max_sessions or (
                MAX_SESSIONS if options.tts_url and options.stt_url and options.llm_url else None
            )
            info = await supervisor.start_front_ends(count, max_sessions=limit)
        else:
            return False
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, supervisor.stop, number == signal.SIGTERM)
        announce(dataclasses.replace(info, notice=notice or info.notice))
        await supervisor.serve()
    return True
