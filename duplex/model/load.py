"""Chooses the model that a name stands for. Importing this does not import torch."""

from typing import Any

from duplex.config import EngineOptions
from duplex.model.base import Model

DEFAULT_MODEL = "nvidia/personaplex-7b-v1"


def load_model(name: str | None, options: EngineOptions) -> Model[Any]:
    from duplex.model.personaplex.load import load_personaplex

    return load_personaplex(name or DEFAULT_MODEL, options)
