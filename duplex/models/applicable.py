"""Makes sure that no engine option is silently ignored.

A named file that does not exist is refused. An option that this model has no use for gets a warning, since one
command line may be meant for machines that end up with different models.
"""

import logging
from pathlib import Path
from typing import Any

from duplex.errors import DuplexError
from duplex.models.base import Model
from duplex.options import EngineOptions
from duplex.options.rules import declared
from duplex.system.hub import is_hub_name

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".pt", ".bin")

log = logging.getLogger("duplex")


def check_named_files(options: EngineOptions) -> None:
    """Run this before any download, so that a typo costs no time."""
    for option in ("tokenizer", "lm_weights", "config_path"):
        if (path := getattr(options, option)) and not path.is_file():
            raise DuplexError("invalid_model", f"{option} names {path}, which is missing or is not a file.")
    if (codec := options.mimi_weights) is not None:
        on_hub = is_hub_name(codec) and not codec.endswith(WEIGHT_SUFFIXES)
        if not on_hub and not (codec and Path(codec).expanduser().exists()):
            raise DuplexError(
                "invalid_model",
                f"mimi_weights names {codec!r}, which is missing. Give a file, a folder or a hub name (kyutai/mimi).",
            )
    if options.voices and not options.voices.exists():
        raise DuplexError("invalid_voice", f"voices names {options.voices}, which is missing.")


def warn_of_unused_options(options: EngineOptions, model: Model[Any], is_cascade: bool) -> None:
    if is_cascade:
        defaults = EngineOptions(device="cpu" if options.device == "cpu" else None)
        names = declared(EngineOptions, "personaplex")
        if unused := [name for name in names if getattr(options, name) != getattr(defaults, name)]:
            log.warning("These options have no effect on the cascade, which runs on the CPU: %s.", ", ".join(unused))
    for name in ("llm_api_key", "stt_api_key", "tts_api_key", "tts_model"):
        if getattr(options, name) and not getattr(options, url := f"{name[:3]}_url"):
            log.warning("%s has no effect without %s.", name, url)
    if options.voices and options.tts_url:
        log.warning("voices has no effect with tts_url: the speech server has its own.")
    if options.max_sessions and model.capacity.sessions < options.max_sessions:
        log.warning(
            "max_sessions is %d, but this machine holds %d calls.", options.max_sessions, model.capacity.sessions
        )
