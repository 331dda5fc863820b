"""An engine's turn model, and what its calls can tell about the user's speech."""

import logging
from pathlib import Path
from typing import Literal

from duplex.errors import DuplexError
from duplex.frames import SILENT_FRAME, Pcm
from duplex.options import EngineOptions
from duplex.system.hub import hub_file, is_hub_name
from duplex.system.process import ModelProcess
from duplex.turns.verdicts import Capabilities

REPOSITORY, FILE = "pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx"

log = logging.getLogger("duplex")


class TurnModel:
    def __init__(self, options: EngineOptions) -> None:
        self._name, self._hears_voices = options.turn_model, options.detector != "energy"
        self._process: ModelProcess | None = None
        self.processes: tuple[ModelProcess, ...] = ()

    def load(self) -> None:
        """An engine does without the default model if it cannot be had, but not without one that was named."""
        if not self._hears_voices:
            if self._name:
                raise DuplexError("invalid_option", "turn_model needs Silero: to the energy detector, noise is speech.")
            return
        try:
            path = _find(self._name or REPOSITORY)
            self._process = ModelProcess(
                "duplex.backends.smart_turn.SmartTurn", path, role="turn model", essential=False
            )
            self._process.prepare("finished", SILENT_FRAME).result()
            self.processes = (self._process,)
        except DuplexError as error:
            self.close()
            if self._name:
                raise
            log.warning("There is no turn model, so turns end by their words or by silence. %s", error.message)

    def ends_turns_by(self, transcribes: bool) -> Literal["model", "words", "silence"]:
        return "model" if self._process else "words" if transcribes and self._hears_voices else "silence"

    def capabilities(self, transcribes: bool) -> Capabilities:
        return Capabilities(self._hears_voices, self._process is not None, transcribes and self._hears_voices)

    async def finished(self, pcm: Pcm) -> float:
        """The probability that the turn which ends with `pcm` is complete."""
        if not self._process:
            raise DuplexError("engine_stopped", "The engine has stopped.")
        return float(await self._process.call("finished", pcm))

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    found = path / FILE if path.is_dir() else hub_file(name, FILE) if _is_on_hub(name, path) else path
    if found is None or not found.is_file():
        raise DuplexError("unknown_model", f"{name} is not an ONNX file, nor a folder or repository with {FILE}.")
    return found


def _is_on_hub(name: str, path: Path) -> bool:
    return is_hub_name(name) and not path.exists() and path.suffix != ".onnx"
