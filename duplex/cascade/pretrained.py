"""Loading for the models that come through `transformers`."""

import inspect
from pathlib import Path
from typing import Any

from duplex.errors import DuplexError
from duplex.model.hub import hub_file


def cache_argument(module: Any) -> str:
    """Its name differs between releases of `transformers`. The cache is updated in place in all of them."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


def pretrained(loader: Any, name: str, **options: Any) -> Any:
    """From a folder, from the cache without asking the network, or else from the hub."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if not Path(name).is_dir():
        if hub_file(name, "config.json") is None:  # this explains a refusal or a wrong name
            raise DuplexError("unknown_model", f"{name} has no config.json, so it is not a transformers model.")
        for file in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):  # with progress
            hub_file(name, file)
    try:
        return loader.from_pretrained(name, local_files_only=True, **options)
    except OSError:
        return loader.from_pretrained(name, **options)
