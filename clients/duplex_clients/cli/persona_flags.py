"""The flags that give the agent its voice and its role."""

import argparse
from pathlib import Path
from typing import Any

from duplex.errors import DuplexError
from duplex.system.textfile import read_text


def add_persona_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("persona").add_argument
    add("--voice", "--voice-prompt", help="one of the model's voices, a .pt file or an audio clip")
    add("--prompt", "--text-prompt", help="the agent's role")
    add("--prompt-file", type=Path, metavar="FILE", help="read the prompt from a file")


def persona_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.prompt is not None and arguments.prompt_file:
        raise DuplexError("invalid_option", "Give --prompt or --prompt-file, not both.")
    voice = arguments.voice
    in_voices = voice and arguments.voices and (Path(arguments.voices) / voice).is_file()
    if voice and not in_voices and Path(voice).is_file():
        voice = Path(voice)
    return {"prompt": read_text(arguments.prompt_file) if arguments.prompt_file else arguments.prompt, "voice": voice}
