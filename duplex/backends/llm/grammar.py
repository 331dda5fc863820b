"""Has the embedded model write a piece of text that a grammar allows. The grammars are llguidance's form of Lark."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import llguidance.hf
import torch
from llguidance import LLMatcher

from duplex.backends.llm.context import Context, Steps
from duplex.errors import DuplexError

MAX_CALL_TOKENS = 300
NO_ANSWER = "The chat model stopped before it had an answer."
# As `json.dumps` writes it. A keyword that llguidance lacks is left to the tool's own check.
JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "lenient": True}


class Written(NamedTuple):
    text: str
    tokens: list[int]
    chances: dict[int, float]  # by its place, the probability of each token that was the model's to choose


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)})"


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, n_vocab=vocabulary_size)

    def encode(self, text: str) -> list[int]:
        """As plain text, even where it spells one of the template's markers."""
        return self._tokenizer.tokenize_str(text)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode_str(tokens)

    def json(self, schema: Any, otherwise: dict[str, Any]) -> str:
        """The rule for a value of `schema`, or of `otherwise` if that cannot be compiled."""
        own = schema if isinstance(schema, dict) else otherwise
        rule, fallback = (f"%json {json.dumps(each | {'x-guidance': JSON_STYLE})}" for each in (own, otherwise))
        return fallback if LLMatcher.validate_grammar(f"start: {rule}", self._tokenizer) else rule

    def write(self, context: Context, before: list[int], rule: str) -> Steps[Written]:
        """The likeliest tokens that fit. Those that the rule leaves no choice about cost no pass of their own."""
        matcher = LLMatcher(self._tokenizer, f"start: {rule}", log_level=0)
        tokens, chances = list[int](), dict[int, float]()
        while not matcher.is_stopped() and len(tokens) < MAX_CALL_TOKENS:
            if not (following := matcher.compute_ff_tokens()):
                logits = yield from context.read(before + tokens)
                allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
                following = [int(logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf).argmax())]
                chances[len(tokens)] = float(logits.softmax(-1)[following[0]])
            matcher.consume_tokens(following)
            tokens += following
        if matcher.is_error() or not matcher.is_stopped():
            raise DuplexError("answer_failed", NO_ANSWER)
        return Written(self.decode(tokens), tokens, chances)
