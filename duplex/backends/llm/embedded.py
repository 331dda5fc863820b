"""A small chat model that answers a token at a time. It runs in a `ModelProcess`."""

import copy
import re
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from duplex.backends.llm.base import ChatRequest, Finish, ToolCall
from duplex.backends.llm.markup import REASONING_TOKENS, THOUGHT_TAGS, Sections
from duplex.backends.llm.narrow_decoder import NarrowDecoder, can_narrow
from duplex.backends.llm.prompts import CALL_TAGS, TAGS, Prompter, parse_call
from duplex.backends.pretrained import cache_argument, halve, pretrained
from duplex.errors import DuplexError

KEPT_CACHES = 3
SOFT_LIMIT_TOKENS = 40  # from here an answer stops at the end of its sentence, unless the request has its own limit
MAX_TOKENS = 120
MAX_CALL_TOKENS = 300
MAX_PROMPT_TOKENS = 4096
MAX_ANSWER_TOKENS = 4000  # of every kind, whatever the request allows
CHUNK_TOKENS = 64  # of a prompt at a time, so that other calls' answers go on between
TOKENS_PER_TURN = 30
TOP_K = 25


@dataclass
class Prefix:
    cache: Any
    tokens: list[int]


class TorchDecoder:
    """Any network that `transformers` has, with 16-bit weights. `NarrowDecoder` is quicker, for those that it knows."""

    def __init__(self, model: Any) -> None:
        table = model.get_input_embeddings()
        stored = table.weight.dtype
        halve(model)
        table.to(stored).register_forward_hook(lambda module, inputs, rows: rows.float())  # widen only what is read
        self._model = model

    def fork(self, cache: Any, length: int) -> Any:
        if not length:
            return DynamicCache()
        cache = copy.deepcopy(cache)
        if surplus := cache.get_seq_length() - length:
            cache.crop(-surplus)
        return cache

    @torch.inference_mode()
    def forward(self, cache: Any, tokens: list[int]) -> torch.Tensor:
        past = {cache_argument(self._model): cache}
        step = self._model(torch.tensor([tokens]), use_cache=True, logits_to_keep=1, **past)
        logits: torch.Tensor = step.logits[0, -1]
        return logits


class AnswerParser:
    """The tokens that the model has chosen, sorted into speech, thoughts and tool calls."""

    def __init__(
        self, request: ChatRequest, opening: str, in_thought: bool, input_tokens: int, cached_tokens: int
    ) -> None:
        self.tokens: list[int] = []
        self._input_tokens, self._cached_tokens = input_tokens, cached_tokens
        self._most_spoken = request.max_tokens
        self._thoughts, self._calls = Sections(THOUGHT_TAGS, in_thought), Sections(CALL_TAGS)
        self._calls.feed(opening)
        self._text = self._speech = ""
        self._spoken = self._thought = self._called = 0  # tokens

    def extend(self, text: str) -> list[str | ToolCall | Finish]:
        """`text` is that of all its tokens, since a token's own text depends on its neighbours."""
        new, self._text = text[len(self._text) :], text
        piece = self._calls.feed(self._thoughts.feed(new))
        self._thought += self._thoughts.inside
        self._called += self._calls.inside
        self._spoken += not (self._thoughts.inside or self._calls.inside)
        sentence_over = re.search(r"[^\d][.!?]$", self._speech) and piece[:1].isspace()
        if sentence_over and self._most_spoken is None and self._spoken > SOFT_LIMIT_TOKENS:
            return self.end(truncated=False)
        over_limit = self._spoken > (self._most_spoken or MAX_TOKENS) or len(self.tokens) > MAX_ANSWER_TOKENS
        if over_limit or self._thought > REASONING_TOKENS or self._called > MAX_CALL_TOKENS:
            return self.end(truncated=True)
        self._speech += piece
        return [piece] if piece else []

    def end(self, truncated: bool) -> list[str | ToolCall | Finish]:
        rest = self._calls.feed(self._thoughts.finish(truncated)) + self._calls.finish(truncated)
        calls = [parse_call(text) for text in self._calls.taken]
        if not (self._speech or calls) and (self._calls.inside or self._thought > REASONING_TOKENS):
            raise DuplexError("answer_failed", "The chat model stopped before it had an answer.")
        finish = Finish(truncated, self._input_tokens, len(self.tokens), self._cached_tokens)
        return [*([rest] if rest else []), *calls, finish]


@dataclass
class Generation:
    prefix: Prefix
    pending: list[int]  # tokens that are not in the cache yet
    answer: AnswerParser
    temperature: float
    generator: torch.Generator


class ChatModel:
    """Keeps the caches of its latest answers, and starts each new one from the cache that shares most with it."""

    def __init__(self, name: str, template_options: dict[str, Any]) -> None:
        self._tokenizer = pretrained(AutoTokenizer, name)
        if not self._tokenizer.chat_template:  # newer models keep it in a file of its own
            self._tokenizer = pretrained(AutoTokenizer, name, "chat_template.jinja")
        self._prompter = Prompter(name, self._tokenizer, template_options)
        model = pretrained(AutoModelForCausalLM, name, dtype="auto").eval()
        self._decoder = NarrowDecoder(model) if can_narrow(model) else TorchDecoder(model)
        self._generations: dict[int, Generation] = {}
        self._kept: list[Prefix] = []
        ends = model.generation_config.eos_token_id
        markers = [token for token in self._tokenizer.all_special_tokens if token not in TAGS]
        self._stops = {*self._tokenizer.convert_tokens_to_ids(markers), *(ends if isinstance(ends, list) else [ends])}

    def warm_up(self, system_prompt: str) -> tuple[float, bool]:
        """The seconds that a turn takes, and whether it can use tools. Also leaves that prompt in a cache."""
        self.begin(0, ChatRequest([{"role": "system", "content": system_prompt}]))
        generation = self._generations[0]
        self._forward(generation.prefix, generation.pending)
        started = time.perf_counter()
        for token in generation.pending[-2:]:
            self._forward(generation.prefix, [token])
        self.end(0)
        return (time.perf_counter() - started) / 2 * TOKENS_PER_TURN, self._prompter.supports_tools

    def begin(self, key: int, request: ChatRequest, said: str = "") -> int:
        """Returns how many of the prompt's tokens were already cached. `said` is what a lost process had answered."""
        text, opening = self._prompter.prompt(request)
        prompt = self._tokenizer.encode(text + opening, add_special_tokens=False)
        if len(prompt) > MAX_PROMPT_TOKENS:
            raise DuplexError("answer_failed", f"The prompt is over the embedded model's {MAX_PROMPT_TOKENS} tokens.")
        prefix, generator = self._longest_prefix(prompt), torch.Generator()
        generator.manual_seed(generator.seed() if request.seed is None else request.seed)
        cached, in_thought = len(prefix.tokens), (text + opening).rstrip().endswith(tuple(THOUGHT_TAGS))
        answer = AnswerParser(request, opening, in_thought, len(prompt), cached)
        if said:
            closer = next((end for tag, end in THOUGHT_TAGS.items() if (text + opening).rstrip().endswith(tag)), "")
            for token in self._tokenizer.encode(closer + said, add_special_tokens=False):
                self._extend(answer, token)
        pending = prompt[cached:] + answer.tokens
        self._generations[key] = Generation(prefix, pending, answer, request.temperature or 0, generator)
        return cached

    def _longest_prefix(self, prompt: list[int]) -> Prefix:
        def shared(kept: Prefix) -> int:
            pairs = enumerate(zip(kept.tokens, prompt[:-1], strict=False))
            return next((i for i, (a, b) in pairs if a != b), min(len(kept.tokens), len(prompt) - 1))

        best = max(self._kept, key=shared, default=None)
        if best is None:
            return Prefix(self._decoder.fork(None, 0), [])
        count = shared(best)
        if len(best.tokens) - count < MAX_TOKENS and count > len(best.tokens) // 2:  # the same call's last turn
            self._kept = [kept for kept in self._kept if kept is not best]
        return Prefix(self._decoder.fork(best.cache, count), prompt[:count])

    def advance(self, key: int) -> list[str | ToolCall | Finish] | None:
        """One step of the model. What it gives may be nothing yet, and the last thing is a `Finish`.

        None if the answer was begun by a process that this one has replaced.
        """
        if (generation := self._generations.get(key)) is None:
            return None
        chunk, generation.pending = generation.pending[:CHUNK_TOKENS], generation.pending[CHUNK_TOKENS:]
        logits = self._forward(generation.prefix, chunk)
        if generation.pending:
            return []
        answer, token = generation.answer, _choose(logits, generation.temperature, generation.generator)
        generation.pending = [token]
        if token in self._stops:
            return answer.end(truncated=False)
        return self._extend(answer, token)

    def _extend(self, answer: AnswerParser, token: int) -> list[str | ToolCall | Finish]:
        answer.tokens.append(token)
        return answer.extend(self._tokenizer.decode(answer.tokens).rstrip("\ufffd"))  # half of a character

    def _forward(self, prefix: Prefix, tokens: list[int]) -> torch.Tensor:
        logits = self._decoder.forward(prefix.cache, tokens)
        prefix.tokens += tokens
        return logits

    def end(self, key: int) -> None:
        if (generation := self._generations.pop(key, None)) and generation.prefix.tokens:
            self._kept = [*self._kept, generation.prefix][-KEPT_CACHES:]


def _choose(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    if not temperature:
        return int(logits.argmax())
    best = logits.topk(TOP_K)
    weights = ((best.values.double() - best.values[0]) / temperature).exp()
    return int(best.indices[torch.multinomial(weights, 1, generator=generator)])
