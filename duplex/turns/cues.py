"""Follows a cue: words or a sound that the app gives a turn of its own, and may wait for."""

from collections.abc import Callable

from duplex.commands import Announce, Cue
from duplex.events import Finished, TurnEvent


class CurrentCue:
    """Each cue gets exactly one `Finished`, after its turn's transcript."""

    def __init__(self, emit: Callable[[Finished], None]) -> None:
        self.cue: Cue | None = None
        self._emit = emit
        self._turn_id = 0  # until it makes a sound
        self._whole = True

    @property
    def loops(self) -> bool:
        return self.cue is not None and self.cue.loop

    @property
    def is_protected(self) -> bool:
        return self.cue is not None and not self.cue.interruptible

    def begin(self, cue: Cue) -> None:
        self.cue, self._turn_id, self._whole = cue, 0, True

    def spoil(self) -> None:
        """Some of it will not be heard."""
        self._whole = False

    def boundary(self, event: TurnEvent, heard: Callable[[], str]) -> None:
        if event.kind == "agent_started":
            self._turn_id = event.turn_id
        elif event.kind == "agent_ended" and self.cue:
            self._whole &= event.reason in ("finished", "quiet")
            self._finish(heard() if isinstance(self.cue, Announce) else "")

    def script_stopped(self) -> None:
        """If it has a turn, that goes on until it has been heard."""
        if self.cue and not self._turn_id:
            self.spoil()
            self._finish("")

    def _finish(self, text: str) -> None:
        assert self.cue
        self._emit(Finished(self.cue.id, text, not self._whole, self._turn_id))
        self.cue = None
