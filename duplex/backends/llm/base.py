"""What the agent asks of a chat model, wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

from duplex.backends.base import Backend
from duplex.events import ToolCall as ToolCall

DEFAULT_PROMPT = "You are a friendly voice assistant. Answer in one or two short sentences."
LOCAL_HISTORY_TOKENS = 1500  # a model on this machine is small, and slow to read more

Message = dict[str, Any]  # as in OpenAI's chat API: "role" and "content", and for tools "tool_calls" or "tool_call_id"


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: Sequence[dict[str, Any]] = ()  # each has "name", "description" and "parameters"
    tool_choice: str | dict[str, str] = "auto"  # "none", "required", or {"name": ...}
    max_tokens: int | None = None  # None: the model's own limit
    seed: int | None = None
    temperature: float | None = None  # 0 is greedy
    call_id: str = ""
    may_be_empty: bool = field(default=False, compare=False)  # otherwise, no words and no call is a failure


@dataclass(frozen=True)
class SignedCall(ToolCall):
    """One of an answer's calls, to which its server attached fields that it wants back, as Gemini does signatures."""

    attached: dict[str, dict[str, Any]]  # by the server's URL, since no other may be sent them
    answer_id: str  # calls that were made together go back in one message


@dataclass(frozen=True)
class Finish:
    truncated: bool = False  # by the token limit
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


class Chat(Backend, ABC):
    supports_tools = False
    history_tokens = LOCAL_HISTORY_TOKENS  # of the conversation, that it is given unless a call says otherwise

    async def prepare(self) -> None:
        """Load or warm up, once. `supports_tools` and `seconds_per_turn` are known after it. `stream` calls it too."""

    @abstractmethod
    def stream(self, request: ChatRequest) -> AsyncGenerator[str | ToolCall | Finish, None]:
        """Text to be spoken, then whole tool calls, and last perhaps a `Finish`. Closing it cancels the request."""
