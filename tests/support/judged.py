"""A call on the virtual clock whose turn detector gives planted verdicts, after a planted delay."""

from duplex.commands import EndingVerdict, OverlapVerdict
from duplex.events import ClassifyOverlap, ClassifyPause
from duplex.turns.values import Capabilities, Setup
from duplex.turns.words import wants_the_floor


class PlantedDetector:
    """`words` is a text, None for a transcriber that fails, or a function of the question."""

    full = False

    def __init__(self, caller, words="", silences_ms=(480,), delay_s=0.1, capabilities=Capabilities(True, True, True)):  # noqa: B008
        self.caller, self.asked = caller, []
        self._words, self._silences_ms, self._delay_s = words, list(silences_ms), delay_s
        caller.mailbox.agent_events, caller.setup = self, Setup(capabilities)

    def put(self, event):
        if isinstance(event, ClassifyPause):
            silence_ms = self._silences_ms.pop(0) if len(self._silences_ms) > 1 else self._silences_ms[0]
            verdict = EndingVerdict(event.number, silence_ms)
        elif isinstance(event, ClassifyOverlap):
            text = self._words(event) if callable(self._words) else self._words
            verdict = OverlapVerdict(event.number, text, wants_the_floor(text or "", event.whole))
        else:
            return
        self.asked.append(event)
        self.caller.command(verdict, at=self.caller.rig.now + self._delay_s)

    def close(self):
        self.caller.mailbox.agent_events = None
        self.caller.mailbox.close()
