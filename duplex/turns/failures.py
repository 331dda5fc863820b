"""What a call does when a backend fails it: it apologises, and after three such replies running, it gives up."""

from collections.abc import Callable

from duplex.errors import DuplexError
from duplex.events import ErrorEvent, ReplyCancelled
from duplex.options import SessionOptions
from duplex.turns.script import Script
from duplex.turns.values import Outcome

MAX_FAILURES = 3
ANSWER_WAIT_MS = 10_000  # for the first word of a chat model that has no shorter limit of its own


class Failures:
    def __init__(self, script: Script, emit: Callable[[Outcome], None]) -> None:
        self._script, self._emit = script, emit
        self._running = 0  # replies that have failed, since the last that was spoken
        self._in_this_reply = False

    def count(self) -> None:
        self._running += not self._in_this_reply
        self._in_this_reply = True
        if self._running >= MAX_FAILURES:
            message = f"{MAX_FAILURES} replies running have failed, so the call was ended. The log says why."
            self._emit(DuplexError("backend_failed", message))

    def answer_failed(self, options: SessionOptions) -> bool:
        """Returns whether the agent will apologise."""
        self.count()
        if apologises := options.apology is None or bool(options.apology.strip()):
            self._script.apologise()
        return apologises

    def check_wait(self, options: SessionOptions) -> bool:
        """For an answer that has made no sound yet. Returns whether to give up on it with nothing said."""
        if not self._script.utterance or self._script.utterance.waited_ms < ANSWER_WAIT_MS:
            return False
        message = f"The chat model gave nothing for {ANSWER_WAIT_MS // 1000} s."
        self._emit(ErrorEvent(code="answer_failed", message=message))
        self._emit(ReplyCancelled())
        return not self.answer_failed(options)

    def reply_began(self) -> None:
        self._in_this_reply = False

    def reply_was_spoken(self) -> None:
        if not self._in_this_reply:
            self._running = 0
        self._in_this_reply = False
