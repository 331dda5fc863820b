"""Chooses the model that a name stands for. Importing this does not import torch."""

import dataclasses
from typing import Any

from duplex.backends.tts.base import NAME as CASCADE
from duplex.backends.tts.local import PiperSpeaker
from duplex.backends.tts.remote import RemoteSpeaker
from duplex.errors import DuplexError
from duplex.models.applicable import check_named_files, warn_of_unused_options
from duplex.models.base import Model
from duplex.options import EngineOptions
from duplex.text.numbers import load_rules

PERSONAPLEX = "nvidia/personaplex-7b-v1"
UNAVAILABLE = ("no_device", "out_of_memory", "model_gated", "download_failed")


def load_model(name: str | None, options: EngineOptions, may_fall_back: bool = True) -> Model[Any]:
    check_named_files(options)
    try:
        model = _choose_model(name, options)
    except DuplexError as error:
        if not may_fall_back:
            raise
        model = _fall_back(options, fallback_notice(name, options, error), error.message)
    warn_of_unused_options(options, model, is_cascade=isinstance(model, PiperSpeaker | RemoteSpeaker))
    load_rules()
    return model


def is_cascade(name: str | None, options: EngineOptions) -> bool:
    return bool(options.tts_url) or name == CASCADE


def fallback_notice(name: str | None, options: EngineOptions, error: DuplexError) -> str:
    """Raises `error` unless the cascade may run instead. A model that was asked for never falls back."""
    if _is_named(name, options) or is_cascade(name, options) or error.code not in UNAVAILABLE:
        raise error
    return (
        f"Running the cascade, not PersonaPlex. {error.message} To insist on PersonaPlex, pass --model {PERSONAPLEX}."
    )


def _is_named(name: str | None, options: EngineOptions) -> bool:
    """By its name, or by its files."""
    return any((name, options.lora, options.lora_weight, options.lm_weights, options.mimi_weights, options.tokenizer))


def _choose_model(name: str | None, options: EngineOptions) -> Model[Any]:
    tuned = "lora" if options.lora else "lora_weight" if options.lora_weight else None
    if tuned and is_cascade(name, options):
        raise DuplexError("invalid_option", f"{tuned} is for PersonaPlex and Moshi. The cascade takes no adapter.")
    if options.tts_url:
        if name not in (None, CASCADE):
            raise DuplexError(
                "invalid_option", f"tts_url is the cascade's voice, and {name} has its own. Give only one."
            )
        return RemoteSpeaker(options)
    if name == CASCADE:
        return PiperSpeaker(options)
    from duplex.models.personaplex.load import load_personaplex, require_gpu

    if not _is_named(name, options):
        require_gpu(PERSONAPLEX, options)
    return load_personaplex(name or PERSONAPLEX, options)


def _fall_back(options: EngineOptions, notice: str, reason: str) -> PiperSpeaker:
    try:
        speaker = PiperSpeaker(options)
    except DuplexError as error:  # alone, a complaint about Piper would puzzle someone who expected PersonaPlex
        raise DuplexError(error.code, f"{reason} The cascade cannot start in its place: {error.message}") from None
    speaker.info = dataclasses.replace(speaker.info, notice=notice)
    return speaker
