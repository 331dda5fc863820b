"""The embedded model's prompts, from its own chat template, and its tool calls."""

import itertools
import json
import re
from typing import Any, NamedTuple

from jinja2 import TemplateError

from duplex.backends.llm.base import ChatRequest, Message, ToolCall
from duplex.backends.llm.markup import THOUGHT_TAGS, Sections, new_call_id
from duplex.backends.llm.schemas import Schema, plain
from duplex.backends.llm.templates import CONTINUING, OPENING, REFERENCE, arguments_of, for_template, offered_tools
from duplex.errors import DuplexError

CALL_OPENER, CALL_CLOSER = "<tool_call>", "</tool_call>"
CALL_TAGS = {CALL_OPENER: CALL_CLOSER}  # around JSON, as Qwen and Hermes write calls
TAGS = [tag for pair in (THOUGHT_TAGS | CALL_TAGS).items() for tag in pair]
GUIDANCE = (
    "When the user asks for something that a tool does, call the tool at once. "
    "Leave out optional arguments that the user did not give."
)
ASK_FOR = "First ask me for the {}, in one short question."  # as the user's words: it would read a note aloud
AFTER_PASSAGES = "Question: {}\nAnswer:"  # or it may chat, or read a passage's heading aloud
# A small model that has tools calls one whatever it is asked, but it chooses well among them. This one is never run:
# choosing it means answering in words.
DECOY = {
    "name": "answer",
    "description": "Answer a question, greet the user or chat. Use it when no other tool does what the user asks.",
    "parameters": {"type": "object", "properties": {}},
}
SENTENCES = re.compile(r"\w[^<\[{\n]{0,200}[.!?]")
FOR_THE_MODEL = re.compile(r"^(error|they)\b|\b(say|tell|ask|caller|user|customer|internal|note)\b", re.IGNORECASE)


class Prompt(NamedTuple):
    text: str
    blank: str  # the same instructions and tools, with no conversation
    tools: dict[str, Schema]  # the parameters of those that it may call
    decoy: str | None
    instructions: str
    said: str  # by the user, by tools, and in notes along the way
    asked: str  # the agent's last turn
    latest: str  # the user's last turn
    passages: list[str]  # that may answer that turn, and are not shown beside the tools


class Prompter:
    def __init__(self, name: str, tokenizer: Any, template_options: dict[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise DuplexError("invalid_model", f"{name} has no chat template. Name an instruction-tuned model.")
        self._tokenizer = tokenizer
        self._options = {"enable_thinking": False} | template_options  # a CPU thinks for longer than a caller waits
        added = [token for token in tokenizer.get_added_vocab() if token.startswith(("<", "["))]
        self._markers = re.compile("|".join(map(re.escape, {*tokenizer.all_special_tokens, *added, *TAGS})))
        self.supports_tools = self._writes_calls_that_we_parse()

    def prompt(self, request: ChatRequest, with_decoy: bool = False) -> Prompt:
        offered = [each["function"] for each in offered_tools(request, self.supports_tools)]
        tools = [tool | {"parameters": plain(tool.get("parameters") or {})} for tool in offered]
        schemas = {tool["name"]: tool["parameters"] for tool in tools}
        # The decoy is known by its first token, so no real tool may begin as it does.
        is_free = not any(name.startswith("answer") for name in schemas)
        decoys = [DECOY] if with_decoy and tools and request.tool_choice == "auto" and is_free else []
        shown = self._without_markers([{"type": "function", "function": tool} for tool in tools + decoys])

        # A small model that is shown both tools and passages ignores the passages, or takes them for a request.
        history = [each for each in request.messages if not (tools and each["role"] == REFERENCE)]
        withholds = len(history) < len(request.messages) and history[-1]["role"] == "user"
        references = [each["content"] for each in request.messages if withholds and each["role"] == REFERENCE]
        passages = [line for each in references for line in each.splitlines()[1:]]  # the first only leads in
        if [each["role"] for each in history[-2:]] == [REFERENCE, "user"]:
            history[-1] = history[-1] | {"content": AFTER_PASSAGES.format(history[-1]["content"])}
        messages = [_with_parsed_arguments(each) for each in for_template(history, self.supports_tools)]
        messages = self._without_markers(messages)
        instructions = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        guided = " ".join(filter(None, [instructions, GUIDANCE if tools else ""]))
        system = [{"role": "system", "content": guided}] if guided else []
        text = self._render(system + messages, shown)
        blank = self._render([*system, {"role": "user", "content": OPENING}], shown) if tools else ""
        given = [each["content"] for each in messages if each["role"] != "assistant"]
        said = " ".join(each for each in given if each not in (OPENING, CONTINUING))  # those two are ours
        asked, latest = (_last_words(request.messages, role) for role in ("assistant", "user"))
        return Prompt(text, blank, schemas, "answer" if decoys else None, instructions, said, asked, latest, passages)

    def _render(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        options = self._options | {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def _without_markers(self, value: Any) -> Any:
        """A caller's words, or a tool's, must not pose as the template's own markers."""
        if isinstance(value, dict):
            return {self._without_markers(key): self._without_markers(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._without_markers(item) for item in value]
        return self._markers.sub(" ", value) if isinstance(value, str) else value

    def _writes_calls_that_we_parse(self) -> bool:
        """The template must show a tool and its result, and write a call in a form that `parse_call` reads back."""
        call = {"name": "look_up", "arguments": {"day": "Monday"}}
        tool = {
            "name": "look_up",
            "description": "A described tool.",
            "parameters": {"type": "object", "properties": {}},
        }
        messages: list[Message] = [
            {"role": "user", "content": "Hello."},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "123456789", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "123456789", "content": "Its result."},
        ]
        try:
            text = self._render(messages, [{"type": "function", "function": tool}])
        except (TemplateError, TypeError, ValueError):
            return False
        sections = Sections(CALL_TAGS)
        sections.feed(text)
        return "A described tool." in text and "Its result." in text and call in map(arguments_of, sections.taken)


def _last_words(messages: list[Message], role: str) -> str:
    return next((each.get("content") or "" for each in reversed(messages) if each["role"] == role), "")


def results_in_words(messages: list[Message]) -> str:
    """The tools' results that end the conversation, if each is a sentence or two for the caller to hear."""
    results = [each["content"] for each in itertools.takewhile(lambda each: each["role"] == "tool", messages[::-1])]
    are_speech = all(SENTENCES.fullmatch(each) and not FOR_THE_MODEL.search(each) for each in results)
    return " ".join(results[::-1]) if are_speech else ""


def parse_call(text: str) -> ToolCall:
    """Arguments that are not JSON are passed on as they are, so that the model can be told what was wrong."""
    call = arguments_of(text)
    if isinstance(name := call.get("name"), str):
        arguments = call.get("arguments", {})
        return ToolCall(new_call_id(), name, arguments if isinstance(arguments, str) else json.dumps(arguments))
    if named := re.search(r'"name"\s*:\s*"([^"]+)"', text):
        return ToolCall(new_call_id(), named[1], text[named.end() :].strip() or "{")
    raise DuplexError("answer_failed", "The chat model wrote a tool call that names no tool.")


def _with_parsed_arguments(message: Message) -> Message:
    """Templates take arguments as a dict, where the chat API has them as text."""
    calls = [
        call | {"function": call["function"] | {"arguments": arguments_of(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
