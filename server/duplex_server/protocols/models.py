"""OpenAI's `model`: a client names one of the server's adapters with it, and `/v1/models` lists them."""

from typing import Any

from duplex.models.base import ModelInfo

STOCK_PREFIXES = ("gpt-", "duplex")  # what clients send when nobody has chosen


def lora_for(info: ModelInfo, model: str | None) -> str | None:
    """The `lora` option that a client's `model` stands for. None is the base model.

    A server with no adapters answers to any name. One that has some refuses a name that it does not know, or a
    misspelt adapter would quietly be served by the base model.
    """
    if model in info.adapters:
        return model
    if info.adapters and model and model != info.name and not model.startswith(STOCK_PREFIXES):
        info.require_adapter(model)
    return None


def model_list(info: ModelInfo, transcribes: bool, has_agent: bool) -> dict[str, Any]:
    """The base model comes first. An adapter has `parent`, as in vLLM's list."""
    base = {"id": info.name, "object": "model", "created": 0, "owned_by": "duplex", "voices": info.voices}
    entry = {**base, "modes": info.modes, "takes_clips": info.takes_clips}
    entry |= {"transcribes": transcribes, "has_agent": has_agent}
    return {"object": "list", "data": [entry, *({**entry, "id": name, "parent": info.name} for name in info.adapters)]}
