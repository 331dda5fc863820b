"""A small chat model that answers a token at a time. It runs in a `ModelProcess`."""

import copy
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from duplex.backends.llm.base import ChatRequest, Finish, ToolCall
from duplex.backends.llm.call_writer import CallWriter, NoCall
from duplex.backends.llm.context import Context, Decoder, Steps
from duplex.backends.llm.grammar import MAX_CALL_TOKENS, NO_ANSWER, Grammars
from duplex.backends.llm.local import CHAT_MODEL
from duplex.backends.llm.markup import REASONING_TOKENS, THOUGHT_TAGS, Sections
from duplex.backends.llm.narrow_decoder import NarrowDecoder, can_narrow
from duplex.backends.llm.prompts import (
    ASK_FOR,
    CALL_CLOSER,
    CALL_OPENER,
    CALL_TAGS,
    TAGS,
    Prompt,
    Prompter,
    parse_call,
    results_in_words,
)
from duplex.backends.llm.relevance import CLEAR_LEAD, passages_lead
from duplex.backends.llm.templates import REFERENCE
from duplex.backends.pretrained import cache_argument, halve, pretrained
from duplex.errors import DuplexError
from duplex.turns.words import is_question

KEPT_CACHES = 4  # a call that has tools may use two: one with them, and one without
SOFT_LIMIT_TOKENS = 40  # from here an answer stops at the end of its sentence, unless the request has its own limit
MAX_TOKENS = 120
MAX_PROMPT_TOKENS = 4096
MAX_ANSWER_TOKENS = 4000  # of every kind, whatever the request allows
TOKENS_PER_TURN = 30
TOP_K = 25
MIN_CALL_CHANCE = 0.05  # from this a call is tried first, since one that has no grounds is given up
RESTART_CHANCE = 0.2  # from this, a model whose call was given up has nothing else in mind to say

Piece = str | ToolCall | Finish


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

    def __init__(self, request: ChatRequest, in_thought: bool, input_tokens: int, cached_tokens: int) -> None:
        self.tokens: list[int] = []
        self._input_tokens, self._cached_tokens = input_tokens, cached_tokens
        self._most_spoken = request.max_tokens
        self._thoughts, self._calls = Sections(THOUGHT_TAGS, in_thought), Sections(CALL_TAGS)
        self._text = self._speech = ""
        self._spoken = self._thought = self._called = 0  # tokens

    @property
    def in_thought(self) -> bool:
        return self._thoughts.inside

    @property
    def calls(self) -> list[str]:
        return self._calls.taken

    def extend(self, text: str) -> list[Piece]:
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

    def end(self, truncated: bool) -> list[Piece]:
        rest = self._calls.feed(self._thoughts.finish(truncated)) + self._calls.finish(truncated)
        calls = [parse_call(text) for text in self._calls.taken]
        if not (self._speech or calls) and (self._calls.inside or self._thought > REASONING_TOKENS):
            raise DuplexError("answer_failed", NO_ANSWER)
        finish = Finish(truncated, self._input_tokens, len(self.tokens), self._cached_tokens)
        return [*([rest] if rest else []), *calls, finish]


@dataclass
class Generation:
    request: ChatRequest
    prompt: Prompt
    start: list[int]  # the prompt's tokens
    context: Context
    answer: AnswerParser
    ready: list[Piece]  # not yet handed over


class ChatModel:
    """Keeps the caches of its latest answers, and starts each new one from the cache that shares most with it."""

    def __init__(self, name: str, template_options: dict[str, Any]) -> None:
        self._tokenizer = pretrained(AutoTokenizer, name)
        if not self._tokenizer.chat_template:  # newer models keep it in a file of its own
            self._tokenizer = pretrained(AutoTokenizer, name, "chat_template.jinja")
        self._prompter = Prompter(name, self._tokenizer, template_options)
        model = pretrained(AutoModelForCausalLM, name, dtype="auto").eval()
        self._decoder: Decoder = NarrowDecoder(model) if can_narrow(model) else TorchDecoder(model)
        self._generations: dict[int, tuple[Generation, Iterator[None]]] = {}
        self._kept: list[Context] = []
        ends = model.generation_config.eos_token_id
        markers = [token for token in self._tokenizer.all_special_tokens if token not in TAGS]
        self._stops = {*self._tokenizer.convert_tokens_to_ids(markers), *(ends if isinstance(ends, list) else [ends])}
        self._grammars = Grammars(self._tokenizer, model.config.vocab_size) if self._prompter.supports_tools else None
        self._opener = self._encode(CALL_OPENER)
        # In its own words it often loses a result: "The account is frozen" becomes "I can't assist with that".
        self._quotes_results = name == CHAT_MODEL

    def warm_up(self, system_prompt: str) -> tuple[float, bool]:
        """The seconds that a turn takes, and whether it can use tools. Also leaves that prompt in a cache."""
        tokens = self._encode(self._prompter.prompt(ChatRequest([{"role": "system", "content": system_prompt}])).text)
        self._kept = [context := Context(self._decoder).fork(tokens)]
        list(context.read(tokens))
        started = time.perf_counter()
        for token in tokens[-2:]:
            list(context.read([*context.tokens, token]))
        return (time.perf_counter() - started) / 2 * TOKENS_PER_TURN, self._prompter.supports_tools

    def begin(self, key: int, request: ChatRequest, said: str = "") -> int:
        """Returns how many of the prompt's tokens were already cached. `said` is what a lost process had answered."""
        prompt = self._prompter.prompt(request, with_decoy=len(self._opener) == 1)
        tokens = self._encode(prompt.text)
        if len(tokens) > MAX_PROMPT_TOKENS:
            message = f"The prompt is too long for the built-in chat model, which reads {MAX_PROMPT_TOKENS} tokens."
            raise DuplexError("answer_failed", message)
        context = self._closest_context(tokens)
        closer = next((end for tag, end in THOUGHT_TAGS.items() if prompt.text.rstrip().endswith(tag)), "")
        answer = AnswerParser(request, bool(closer), len(tokens), len(context.tokens))
        for token in self._encode(closer + said) if said else ():
            self._extend(answer, token)
        generation = Generation(request, prompt, tokens, context, answer, [])
        self._generations[key] = generation, (steps := self._generate(generation))
        cached = len(context.tokens)
        next(steps)  # up to the network's first pass
        return cached

    def _closest_context(self, prompt: list[int]) -> Context:
        best = max(self._kept, key=lambda kept: kept.shared(prompt), default=Context(self._decoder))
        count = best.shared(prompt)
        if len(best.tokens) - count < MAX_TOKENS and count > len(best.tokens) // 2:  # the same call's last turn
            self._kept = [kept for kept in self._kept if kept is not best]
        return best.fork(prompt)

    def advance(self, key: int) -> list[Piece] | None:
        """One step of the model. What it gives may be nothing yet, and the last thing is a `Finish`.

        None if the answer was begun by a process that this one has replaced.
        """
        if key not in self._generations:
            return None
        generation, steps = self._generations[key]
        next(steps, None)
        pieces, generation.ready = generation.ready, []
        return pieces

    def end(self, key: int) -> None:
        if ended := self._generations.pop(key, None):
            self._keep(ended[0].context)

    def _keep(self, context: Context) -> None:
        if context.tokens:
            self._kept = [*self._kept, context][-KEPT_CACHES:]

    def _generate(self, generation: Generation) -> Steps[None]:
        request, answer, sampler = generation.request, generation.answer, torch.Generator()
        sampler.manual_seed(sampler.seed() if request.seed is None else request.seed)
        quoted = self._quotation(request)
        # A result that asks the caller something must have their answer before any more is done.
        asks = is_question(quoted) and request.tool_choice == "auto"
        while True:
            logits = yield from generation.context.read(generation.start + answer.tokens)
            if not generation.prompt.tools and len(self._opener) == 1:
                logits = logits.index_fill(0, torch.tensor(self._opener), -torch.inf)
            token = _choose(logits, request.temperature or 0, sampler)
            following = [token] if asks else (yield from self._call_in_place_of(generation, token, logits))
            if quoted and following == [token] and not answer.tokens:
                generation.ready += [quoted, *answer.end(truncated=False)]
            elif following:
                stops = following[0] in self._stops
                generation.ready += answer.end(truncated=False) if stops else self._extend(answer, *following)
            if generation.ready and isinstance(generation.ready[-1], Finish):
                return

    def _quotation(self, request: ChatRequest) -> str:
        results = results_in_words(request.messages) if self._quotes_results else ""
        return results if len(self._encode(results)) <= (request.max_tokens or MAX_TOKENS) else ""

    def _call_in_place_of(self, generation: Generation, token: int, logits: torch.Tensor) -> Steps[list[int]]:
        """The tokens to go on with: `token` as a rule, a whole call if one is due, or none if it must choose again.

        An opening tag of several tokens cannot be seen coming, so such a model gets help only with a required call.
        """
        prompt, answer = generation.prompt, generation.answer
        if not (self._grammars and prompt.tools) or answer.in_thought:
            return [token]
        chance = float(logits.softmax(-1)[self._opener[0]]) if len(self._opener) == 1 else 0.0
        chosen, required = [token] == self._opener, generation.request.tool_choice != "auto" and not answer.calls
        needs_passages = prompt.passages and not answer.tokens
        if not (required or chosen or (chance >= MIN_CALL_CHANCE and not answer.tokens)):
            return self._take_tools_away(generation, NoCall()) if needs_passages else [token]
        before, blank = generation.start + answer.tokens + self._opener, self._encode(prompt.blank) + self._opener
        lead, first = passages_lead(prompt, generation.request.tools), not answer.calls
        writer = CallWriter(self._grammars, generation.context, prompt, before, blank, not required, first, lead > 0)
        if isinstance(call := (yield from writer.write()), str) and call not in answer.calls:
            return self._opener + self._grammars.encode(call) + self._encode(CALL_CLOSER)
        if answer.calls or isinstance(call, str):  # it has run out of calls to make
            return [self._tokenizer.eos_token_id]
        if chosen or chance >= RESTART_CHANCE:
            return self._take_tools_away(generation, NoCall() if lead >= CLEAR_LEAD else call)
        return self._take_tools_away(generation, NoCall()) if needs_passages else [token]

    def _take_tools_away(self, generation: Generation, reason: NoCall) -> list[int]:
        """A small model that is shown tools and is kept from calling one recites its instructions. Gives no tokens."""
        messages = generation.request.messages
        if reason.missing:  # a task is under way, from which passages would only distract it
            messages = [each for each in messages if each["role"] != REFERENCE]
            messages.append({"role": "user", "content": ASK_FOR.format(reason.missing)})
        generation.prompt = self._prompter.prompt(ChatRequest(messages))
        generation.start = self._encode(generation.prompt.text)
        self._keep(generation.context)
        generation.context = self._closest_context(generation.start)
        return []

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _extend(self, answer: AnswerParser, *tokens: int) -> list[Piece]:
        answer.tokens += tokens
        return answer.extend(self._tokenizer.decode(answer.tokens).rstrip("\ufffd"))  # half of a character


def _choose(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    if not temperature:
        return int(logits.argmax())
    best = logits.topk(TOP_K)
    weights = ((best.values.double() - best.values[0]) / temperature).exp()
    return int(best.indices[torch.multinomial(weights, 1, generator=generator)])
