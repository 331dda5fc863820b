"""The tokens that the embedded model has read, and its cache of them."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

CHUNK_TOKENS = 64  # of a prompt at a time, so that other calls' answers go on between

T = TypeVar("T")
Steps = Generator[None, None, T]  # work that pauses before each pass of the network


class Decoder(Protocol):
    def fork(self, cache: Any, length: int) -> Any: ...

    def forward(self, cache: Any, tokens: list[int]) -> Tensor: ...


@dataclass(eq=False)
class Context:
    decoder: Decoder
    cache: Any = None
    tokens: list[int] = field(default_factory=list)

    def shared(self, tokens: list[int]) -> int:
        """How many of them need not be read again. The last always is, for its logits."""
        pairs = enumerate(zip(self.tokens, tokens[:-1], strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(tokens) - 1))

    def fork(self, tokens: list[int]) -> "Context":
        """A copy of as much as it shares with them."""
        count = self.shared(tokens)
        return Context(self.decoder, self.decoder.fork(self.cache, count), tokens[:count])

    def read(self, tokens: list[int]) -> Steps[Tensor]:
        """The logits after `tokens`, which are the whole text. It forgets what it had read that differs."""
        if (count := self.shared(tokens)) < len(self.tokens):
            self.cache, self.tokens = self.decoder.fork(self.cache, count), tokens[:count]
        for start in range(count, len(tokens), CHUNK_TOKENS):
            yield
            logits = self.decoder.forward(self.cache, chunk := tokens[start : start + CHUNK_TOKENS])
            self.tokens += chunk
        return logits
