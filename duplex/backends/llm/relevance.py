"""Tells a question for the passages from a request for a tool, which a small model does badly.

To it, "Are you open on Friday?" is a booking that lacks a time.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

from duplex.backends.embedder import Embedder, Vectors
from duplex.backends.llm.prompts import Prompt
from duplex.turns.words import is_question

CLEAR_LEAD = 0.15  # a request often names what a passage does, but is then about as close to its tool

_embedder = functools.cache(Embedder)


@functools.lru_cache(1024)
def _embed(text: str) -> Vectors:
    return _embedder().embed(text)


def passages_lead(prompt: Prompt, tools: Iterable[dict[str, Any]]) -> float:
    """How much closer the user's question is to a passage than to any tool's description, in cosines.

    Only a question counts. "Friday" may find the opening hours, and yet be the day that the agent asked for.
    """
    if not (prompt.passages and is_question(prompt.latest)):
        return -math.inf
    question, purposes = _embed(prompt.latest), [tool.get("description") or tool["name"] for tool in tools]
    to_passage, to_tool = (max(_embed(each) @ question for each in texts) for texts in (prompt.passages, purposes))
    return float(to_passage - to_tool)
