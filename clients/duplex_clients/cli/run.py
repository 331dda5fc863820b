"""`duplex run`."""

import argparse
import asyncio
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from duplex import DuplexError, DuplexSession, Engine
from duplex.engine import runtime_of
from duplex.options import SessionOptions, check_session_options
from duplex.system.progress import progress_bar
from duplex_clients.cli.flags import add_engine_arguments, add_options, engine_settings, given_options
from duplex_clients.cli.persona_flags import add_persona_arguments, persona_options
from duplex_clients.cli.recordings import AudioJob, converse, plan_recordings

REMOTE_CALLS = 16
FULL_SERVER_WAIT_S = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        type=Path,
        metavar="IN",
        help="audio files or folders of them, run as one batch; or, with no -o, a Full-Duplex-Bench folder",
    )
    add("--input-wav", type=Path, action="append", default=[], metavar="IN", help="the same as IN")
    add("-o", "--output", "--output-wav", metavar="OUT", help="a WAV file, or a folder for several inputs")
    add("--output-text", metavar="OUT", help="a JSON file of one text token a frame, or a folder for several inputs")
    add("--url", help="use a running server instead of loading a model")
    add("--api-key", metavar="KEY", default=os.environ.get("DUPLEX_API_KEY"), help="that server's key")

    add_persona_arguments(parser)
    conversation = parser.add_argument_group("conversation")
    conversation.add_argument("--seed", type=int, default=-1, help="default: -1, for a random one")
    add_options(conversation, SessionOptions)
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    recordings = plan_recordings(arguments.inputs + arguments.input_wav, arguments.output, arguments.output_text)
    options = _session_options(arguments)
    if arguments.url:
        arguments.lora = [flag for flag in arguments.lora or () if "=" in flag]  # a bare name is the server's adapter
    settings = engine_settings(arguments)
    if arguments.url:
        if arguments.model or settings:
            raise DuplexError("invalid_option", "With --url the server has the model. Leave out the model's flags.")
        connect = partial(DuplexSession.connect, arguments.url, api_key=arguments.api_key, **options)
        return asyncio.run(_run_all(recordings, connect, REMOTE_CALLS))

    if arguments.api_key != os.environ.get("DUPLEX_API_KEY"):
        print("duplex: --api-key has no effect without --url.", file=sys.stderr)
    settings.setdefault("max_sessions", min(len(recordings), 64))
    engine = Engine(arguments.model, **settings)
    if notice := runtime_of(engine).load().notice:
        print(notice, file=sys.stderr)

    async def run_here() -> int:
        async with engine:
            return await _run_all(recordings, partial(engine.session, **options), settings["max_sessions"])

    return asyncio.run(run_here())


def _session_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if len(arguments.lora or ()) > 1:
        raise DuplexError("invalid_option", "A run uses one adapter. Give --lora once.")
    return check_session_options(
        {
            **persona_options(arguments),
            "seed": None if arguments.seed == -1 else arguments.seed,
            "realtime": False,
            "lora": arguments.lora[0].partition("=")[0].strip() if arguments.lora else None,
            **given_options(arguments, SessionOptions),
        }
    )


async def _run_all(recordings: list[AudioJob], connect: Callable[[], DuplexSession], at_once: int) -> int:
    """A recording that fails is reported, and the others go on."""
    room = asyncio.Semaphore(at_once)
    failures: list[str] = []
    last_progress = asyncio.get_running_loop().time()

    def progressed(seconds: float) -> None:
        nonlocal last_progress
        last_progress = asyncio.get_running_loop().time()
        advance(seconds)

    async def run_one(recording: AudioJob) -> None:
        async with room:
            while True:
                try:
                    return await converse(connect(), recording, progressed)
                except DuplexError as error:
                    # A full engine is waited for, for as long as our own calls are what fills it.
                    if (
                        error.retry_after is None
                        or asyncio.get_running_loop().time() - last_progress > FULL_SERVER_WAIT_S
                    ):
                        return failures.append(error.message)
                    await asyncio.sleep(min(error.retry_after, 0.5))

    with progress_bar("Running", sum(recording.seconds for recording in recordings), " s") as advance:
        await asyncio.gather(*map(run_one, recordings))
    for message in dict.fromkeys(failures):
        print(f"duplex: {message}", file=sys.stderr)
    if len(recordings) > 1 or not failures:
        where = (
            recordings[0].audio_out
            if len(recordings) == 1
            else f"{len(recordings) - len(failures)} of {len(recordings)} answers"
        )
        print(f"Wrote {where}", file=sys.stderr)
    return 1 if failures else 0
