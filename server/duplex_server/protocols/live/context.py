"""Text that the client gives the model: instructions, history, thinking, and commentary to be said.

A chat model reads it in its history. A speech model can read nothing but its prompt, so there it goes in that.
"""

import itertools
import re
from collections.abc import Generator
from typing import Any

from duplex.backends.llm.base import DEFAULT_PROMPT
from duplex.commands import AddMessage, Update
from duplex.errors import DuplexError
from duplex.options.session import MAX_PROMPT_CHARS
from duplex_server.protocols.base import Actions
from duplex_server.protocols.live.messages import Config, Message, text_of

MAX_NOTE_CHARS = 2000  # the latest, in a speech model's prompt, where each token takes a frame of the window
SPEAKERS = {"user": "The caller said: ", "assistant": "You said: "}
ROLES = {"user": "user", "assistant": "assistant"}  # the rest are notes

# Frameworks ask for a greeting with commentary such as "Introduce yourself to the user", which must not be read out.
_DIRECTION = re.compile(
    r"\b(the (user|caller)(?! (name|id|account|manual|guide)\b)|introduce yourself)\b|^\s*[{\[]", re.IGNORECASE
)
# An order may be for the agent, as in "Say hello", or for the caller, as in "Please say your date of birth".
_ORDER = re.compile(
    r"\W*(please,? |now,? |briefly |immediately )*(greet|say|ask|tell|(start|begin|open) (by|with|the conv\w+))\b",
    re.IGNORECASE,
)
_FOR_THE_CALLER = re.compile(
    r"\W*(please,? |now,? )*("
    r"(ask|tell) (me|us|your|away)\b"
    r"|(start|begin) (by (telling|giving) (me|us)|with your)\b"
    r"|say (your|yes|no|(that|it) again|the (name|number|word|last|first|day|date)s?|or (press|enter|type))\b"
    r"|say (?!that\b|:)(\S+ ){1,3}(to (confirm|continue|cancel|speak|talk|hear)|or press|at any time|(if|when) you)\b"
    r")",
    re.IGNORECASE,
)


def is_direction(commentary: str) -> bool:
    """Whether it tells the agent what to say, or is raw data, as opposed to being words for the caller."""
    return bool(_DIRECTION.search(commentary) or (_ORDER.match(commentary) and not _FOR_THE_CALLER.match(commentary)))


def prompt_is_locked() -> DuplexError:
    return DuplexError(
        "option_overruled", "The prompt and the agent's side of the history are not this caller's to add to."
    )


class Context:
    def __init__(self, config: Config, takes_turns: bool) -> None:
        self._history = config.input or []
        self._instructions = (config.instructions or "").strip()
        said = [SPEAKERS.get(each.role or "", "") + text_of(each.content) for each in self._history]
        self._notes = "" if takes_turns else _latest("\n".join(said))
        self._keys = (f"live {number}" for number in itertools.count())

    @property
    def prompt(self) -> str | None:
        """None leaves it to the model."""
        return _prompt(self._instructions, self._notes)

    def begin(self) -> Generator[AddMessage, Any, bool]:
        """Returns whether all of the history was taken."""
        taken = True
        for message in self._history:
            taken &= bool((yield self._as_command(message)))
        return taken

    def remember(self, message: Message) -> Actions:
        if not (yield self._as_command(message)):
            raise prompt_is_locked()

    def instruct(self, text: str) -> Actions:
        """In the prompt, since a chat model's history forgets its start."""
        yield from self._set_prompt(f"{self._instructions or DEFAULT_PROMPT}\n{text}", self._notes)

    def think(self, text: str, chat_model_answers: bool) -> Actions:
        if not chat_model_answers:
            yield from self._set_prompt(self._instructions, _latest(f"{self._notes}\n{text}"))
        yield from self.remember(Message(role="system", content=text))

    def _as_command(self, message: Message) -> AddMessage:
        return AddMessage(next(self._keys), ROLES.get(message.role or "", "note"), text_of(message.content))

    def _set_prompt(self, instructions: str, notes: str) -> Actions:
        prompt = _prompt(instructions, notes)
        if len(prompt or "") > MAX_PROMPT_CHARS:
            raise DuplexError("prompt_too_long", f"The instructions may have {MAX_PROMPT_CHARS} characters in all.")
        if "prompt" not in (yield Update({"prompt": prompt})).options:
            raise prompt_is_locked()
        self._instructions, self._notes = instructions, notes


def _prompt(instructions: str, notes: str) -> str | None:
    return f"{instructions or DEFAULT_PROMPT}\n{notes}" if notes else instructions or None


def _latest(notes: str) -> str:
    """Without a word that the limit cuts in half."""
    return (notes if len(notes) <= MAX_NOTE_CHARS else notes[-MAX_NOTE_CHARS:].split(" ", 1)[-1]).strip()
