"""An engine's turn model, and what its calls can tell about the user's speech."""

import logging
from pathlib import Path

from duplex.backends.base import Backend
from duplex.errors import DuplexError
from duplex.frames import SILENT_FRAME, Pcm
from duplex.options import EngineOptions
from duplex.system.hub import hub_file, is_hub_name
from duplex.system.process import ModelProcess
from duplex.turns.values import Capabilities

REPOSITORY, FILE = "pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx"

log = logging.getLogger("duplex")


class TurnModel(Backend):
    def __init__(self, options: EngineOptions, hears_voices: bool) -> None:
        """`hears_voices` is the speech detector's."""
        self._name, self._hears_voices = options.turn_model, hears_voices
        # With every other part on a server the default stays out too, or every call would queue for its one process.
        self._all_remote = bool(options.stt_url and options.tts_url and (options.llm_url or not options.llm_model))

    def load(self) -> None:
        """An engine does without the default model if it cannot be had, but not without one that was named."""
        if self._name and not self._hears_voices:
            raise DuplexError("invalid_option", "turn_model needs Silero: to the energy detector, noise is speech.")
        if not self._hears_voices or (self._all_remote and not self._name):
            return
        try:
            target, path = "duplex.backends.smart_turn.SmartTurn", _find(self._name or REPOSITORY)
            self.processes = (ModelProcess(target, path, role="turn model", essential=False),)
            self.processes[0].prepare("finished", SILENT_FRAME).result()
        except DuplexError as error:
            if self._name:
                raise
            self.close()
            self.processes = ()
            log.warning("There is no turn model, so turns end by their words or by silence. %s", error.message)

    def capabilities(self, transcribed: bool) -> Capabilities:
        return Capabilities(self._hears_voices, bool(self.processes), transcribed and self._hears_voices)

    async def finished(self, pcm: Pcm) -> float:
        """The probability that the turn which ends with `pcm` is complete."""
        return float(await self.processes[0].call("finished", pcm))


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    found = path / FILE if path.is_dir() else hub_file(name, FILE) if _is_on_hub(name, path) else path
    if found is None or not found.is_file():
        raise DuplexError("unknown_model", f"{name} is not an ONNX file, nor a folder or repository with {FILE}.")
    return found


def _is_on_hub(name: str, path: Path) -> bool:
    return is_hub_name(name) and not path.exists() and path.suffix != ".onnx"
