"""One streamed chat completion, put together from its chunks. No I/O."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from duplex.backends.llm.base import Finish, SignedCall, ToolCall
from duplex.backends.llm.markup import THOUGHT_TAGS, Sections, new_call_id
from duplex.backends.llm.templates import arguments_of
from duplex.backends.llm.written_calls import WrittenCalls

USUAL_FIELDS = ("index", "id", "type", "function")  # of a tool call


class Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallFragment(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: Any = None  # vLLM and Ollama
    reasoning_content: Any = None  # llama.cpp
    tool_calls: list[dict[str, Any]] | None = None


class Choice(msgspec.Struct):
    delta: Delta | None = None
    finish_reason: str | None = None


class TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    @property
    def unlisted_tokens(self) -> int:
        """Gemini counts its thoughts in the total, and nowhere else."""
        listed = self.prompt_tokens and self.prompt_tokens + (self.completion_tokens or 0)
        return max(0, self.total_tokens - listed) if self.total_tokens and listed else 0


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    system_fingerprint: str | None = None
    timings: Any = None  # only llama.cpp sends these


@dataclass
class PartialCall:
    index: int | None
    id: str
    name: str = ""
    arguments: str = ""
    attached: dict[str, Any] = field(default_factory=dict)

    def is_followed_by(self, fragment: CallFragment) -> bool:
        """Whether a fragment that has no id or index of its own begins another call."""
        function = fragment.function or Function()
        if not (self.name and function.name):
            return False
        only_repeats_name = not function.arguments and (fragment.id or fragment.index is not None)
        return function.name != self.name or (_is_whole(self.arguments) and not only_repeats_name)


class Completion:
    """A server's limit covers thought and speech together, so speech is counted here, a token for each chunk."""

    def __init__(self, most_spoken: int, starts_in_thought: bool, names: dict[str, str]) -> None:
        """`names` has the tools' own names, by those that the server knows them by."""
        self.thoughts = Sections(THOUGHT_TAGS, starts_in_thought)
        self._names, self._written = names, WrittenCalls({*names, *names.values()})
        self.tokens = 0
        self.spoken = 0
        self.finish_reason: str | None = None
        self.over_limit = self.wrote_nameless_call = False
        self.from_ollama = self.from_llama_cpp = False
        self._most_spoken = most_spoken
        self._reasoned = False
        self._calls: list[PartialCall] = []
        self._usage = Usage()

    def take(self, data: object) -> str:
        """The text to speak from one chunk. Raises `ValueError` if it is not one."""
        chunk = msgspec.convert(data, Chunk)
        self._usage = chunk.usage or self._usage
        self.from_ollama |= chunk.system_fingerprint == "fp_ollama"
        self.from_llama_cpp |= chunk.timings is not None
        if not chunk.choices:
            return ""
        delta = chunk.choices[0].delta or Delta()
        self.finish_reason = chunk.choices[0].finish_reason or self.finish_reason
        content, reasoning = delta.content or delta.refusal or "", delta.reasoning or delta.reasoning_content
        self.tokens += bool(content or reasoning or delta.tool_calls)
        self._reasoned |= bool(reasoning)
        for fragment in delta.tool_calls or ():
            self._add(fragment)
        text = self._written.feed(self.thoughts.feed(content))
        self.spoken += bool(text)
        self.over_limit = self.spoken > self._most_spoken
        return "" if self.over_limit else text

    def end(self) -> str:
        """The last of the text to speak. A call that came both parsed and as text is made once."""
        text = self._written.feed(self.thoughts.finish(self.truncated))
        rest, written = self._written.finish()
        self.spoken += bool(text + rest)
        self.wrote_nameless_call = not self._calls and not self.truncated and any(not name for name, _ in written)
        self._calls = self._calls or [PartialCall(None, "", name, arguments) for name, arguments in written]
        return text + rest

    def _add(self, fields: dict[str, Any]) -> None:
        """Some servers give no ids, some no indexes, and some the index 0 to every call."""
        fragment = msgspec.convert(fields, CallFragment)
        function = fragment.function or Function()
        same_index = [call for call in self._calls if fragment.index in (None, call.index)]
        call = next((call for call in reversed(same_index) if fragment.id in (None, "", call.id)), None)
        if call is None and not function.name and same_index:  # a new id on every fragment
            call = same_index[-1]
        if call is None or call.is_followed_by(fragment):
            call = PartialCall(fragment.index, fragment.id or "")
            self._calls.append(call)
        call.name = function.name or call.name
        call.attached |= {name: value for name, value in fields.items() if value and name not in USUAL_FIELDS}
        arguments = function.arguments
        call.arguments += json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""

    @property
    def truncated(self) -> bool:
        return self.over_limit or self.finish_reason == "length"

    @property
    def reasoned(self) -> bool:
        hidden = (self._usage.completion_tokens_details or TokenDetails()).reasoning_tokens
        hidden = hidden or self._usage.unlisted_tokens
        return bool(self._reasoned or hidden or self.thoughts.opened or self.thoughts.stray_closer)

    @property
    def began_in_thought(self) -> bool:
        """A template that opens the thought itself shows only the closing tag."""
        return not self.thoughts.opened and bool(self.thoughts.stray_closer or self.thoughts.taken)

    def calls(self, used_ids: set[str], url: str) -> list[ToolCall]:
        """Each has an id that is not in `used_ids`. A call that the token limit cut short is not made."""
        calls, used = list[ToolCall](), used_ids | {""}
        answer_id = new_call_id() if any(call.attached for call in self._calls) else None
        for call in self._calls:
            if call.name and (_is_whole(call.arguments) or not self.truncated):
                name = self._names.get(call.name, call.name)
                made = new_call_id() if call.id in used else call.id, name, call.arguments or "{}"
                calls.append(SignedCall(*made, {url: call.attached}, answer_id) if answer_id else ToolCall(*made))
                used.add(call.id)
        return calls

    def finish(self) -> Finish:
        usage = self._usage
        cached = (usage.prompt_tokens_details or TokenDetails()).cached_tokens
        written = (usage.completion_tokens or self.tokens) + usage.unlisted_tokens
        return Finish(self.truncated, usage.prompt_tokens or 0, written, cached or 0)


def _is_whole(arguments: str) -> bool:
    return bool(arguments_of(arguments)) or "".join(arguments.split()) == "{}"
