"""`duplex score`."""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from duplex import DuplexError, Engine
from duplex.engine import runtime_of
from duplex.options import check_session_options
from duplex.runtime.load import PERSONAPLEX
from duplex.streaming.files import AudioFile
from duplex.system.progress import progress_bar
from duplex_clients.cli.flags import add_model_arguments, engine_settings
from duplex_clients.cli.persona_flags import add_persona_arguments, persona_options
from duplex_clients.cli.recordings import replacing
from duplex_clients.terminal import aligned, printable

SCHEMA_VERSION = 1

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="stereo conversations, or calls that --record wrote")
    add("--user", type=Path, metavar="FILE", help="the user's side. Each FILE is then an agent's side to go with it")
    add("--agent-channel", choices=["left", "right"], help="in a stereo file (default: left, as in moshi-finetune)")
    add("--json", type=Path, metavar="FILE", help="write the log-probabilities of every frame")
    add_persona_arguments(parser)
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    options = check_session_options(persona_options(arguments)) | {"agent_channel": arguments.agent_channel}
    files = _one_for_each_call(arguments.files)
    inputs = [*files, *filter(None, [arguments.user])]
    if arguments.json and arguments.json.resolve().with_suffix("") in [
        path.resolve().with_suffix("") for path in inputs
    ]:
        raise DuplexError("invalid_option", f"{arguments.json} is where an input's own text belongs. Choose another.")
    for path in inputs:  # before a model is loaded
        next(AudioFile(path.with_suffix(".wav") if path.suffix == ".jsonl" else path).chunks())

    with contextlib.ExitStack() as stack:
        as_json = arguments.json and stack.enter_context(replacing(arguments.json))
        engine = Engine(arguments.model or PERSONAPLEX, **{"max_sessions": 1, **engine_settings(arguments)})
        info = runtime_of(engine).load()
        work = [(path, lora) for lora in (None, *info.adapters) for path in files]
        with progress_bar("Scoring", len(work), " files") as advance:
            results = asyncio.run(_score_all(engine, work, arguments.user, options, advance))
        print(_table(results))
        if as_json:
            document = {"schema_version": SCHEMA_VERSION, "model": info.name, "results": results}
            as_json.write(json.dumps(document, default=lambda array: array.astype(float).round(5).tolist()).encode())
    return 0 if len(results) == len(work) else 1


def _one_for_each_call(paths: list[Path]) -> list[Path]:
    """`calls/*` names both of a recorded call's files, and `data/*` the words beside each recording."""
    audio = {path.with_suffix("") for path in paths if path.suffix not in (".json", ".jsonl")}
    return [path for path in paths if path.suffix not in (".json", ".jsonl") or path.with_suffix("") not in audio]


async def _score_all(
    engine: Engine,
    work: list[tuple[Path, str | None]],
    user: Path | None,
    options: dict[str, Any],
    advance: Callable[[float], None],
) -> list[Result]:
    """A recording that fails is reported, and the others go on."""
    results, failures, shown = [], set(), 0.0

    def progress(done: float) -> None:
        nonlocal shown
        advance(done - shown)
        shown = done

    async with engine:
        for path, lora in work:
            shown = 0
            try:
                scores = await engine.score(*filter(None, (user, path)), lora=lora, progress=progress, **options)
            except DuplexError as error:
                if (message := f"duplex: {path}: {error.message}") not in failures:
                    print(printable(message), file=sys.stderr)
                failures.add(message)
            else:
                results.append({"file": str(path), "lora": lora, "text": scores.text, "audio": scores.audio})
            progress(1)
    return results


def _table(results: list[Result]) -> str:
    """Means over frames, so a long recording counts for more in the last rows."""
    groups = [(each["file"], each["lora"], [each]) for each in sorted(results, key=lambda each: each["file"])]
    if len({each["file"] for each in results}) > 1:
        for lora in dict.fromkeys(each["lora"] for each in results):
            groups.append(("All", lora, [each for each in results if each["lora"] == lora]))
    rows = [["Mean log-probability", "adapter", "frames", "text", "semantic", "acoustic"]]
    for name, lora, group in groups:
        audio = np.concatenate([each["audio"] for each in group])
        texts = [each["text"] for each in group if each["text"] is not None]
        text = f"{np.concatenate(texts).mean():.3f}" if texts else "unknown"
        means = f"{audio[:, 0].mean():.3f}", f"{audio[:, 1:].mean():.3f}"
        rows.append([printable(name), lora or "none", str(len(audio)), text, *means])
    return "\n".join(aligned(rows))
