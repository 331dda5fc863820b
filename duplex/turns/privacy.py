"""Which turns are private. One that touches a `private` block is so in whole, however late its words come."""

import math
from collections import deque
from collections.abc import Callable

from duplex.commands import BeginPrivate, EndPrivate
from duplex.events import Privacy, TurnEvent

KEPT_TURNS = 256  # more than can wait for the transcriber


class PrivateTurns:
    def __init__(self, emit: Callable[[Privacy], None]) -> None:
        self.holds_audio = False  # push-to-talk audio from a block waits for a turn
        self._emit = emit
        self._blocks = 0  # that are open
        self._ended_ms = -math.inf
        self._user_turn = self._agent_turn = 0  # while they last
        self._private: deque[int] = deque(maxlen=KEPT_TURNS)
        self._script_is_private = False  # `say` returns before its words are spoken, so they outlast their block

    @property
    def hides_user(self) -> bool:
        return bool(self._blocks or self.holds_audio or (self._user_turn and self._user_turn in self._private))

    def covers(self, turn_id: int) -> bool:
        return turn_id in self._private

    def obey(self, command: BeginPrivate | EndPrivate, now_ms: int, has_uncommitted: bool) -> None:
        if isinstance(command, BeginPrivate):
            self._blocks += 1
        elif self._blocks:
            self._blocks, self._ended_ms = self._blocks - 1, now_ms
            self.holds_audio = has_uncommitted and not self._user_turn
        self._announce(self._user_turn if self._blocks else 0)

    def script_grew(self, is_private: bool = False) -> None:
        """An agent's turn that began before the block becomes private only when it is given words inside it."""
        if self._blocks or is_private:
            self._script_is_private = True
            self._announce(self._agent_turn)

    def script_stopped(self, more_to_say: bool) -> None:
        self._script_is_private &= more_to_say

    def boundary(self, event: TurnEvent) -> None:
        """Call this before the event is sent."""
        match event.kind:
            case "user_started":
                self._user_turn = event.turn_id
                if self._blocks or self.holds_audio or event.at_ms < self._ended_ms:
                    self._announce(event.turn_id)
                self.holds_audio = False
            case "agent_started":
                self._agent_turn = event.turn_id
                if self._blocks or self._script_is_private:
                    self._announce(event.turn_id)
            case "backchannel" if self._blocks or event.at_ms < self._ended_ms:  # it has the user's words
                self._announce(event.turn_id)
            case "user_ended":
                self._user_turn = 0
            case "agent_ended":
                self._agent_turn = 0

    def _announce(self, turn_id: int) -> None:
        if turn_id and turn_id not in self._private:
            self._private.append(turn_id)
        self._emit(Privacy(bool(self._blocks), frozenset(self._private)))
