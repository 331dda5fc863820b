"""Whether the model obeys the directives that `turn` mode rests on. Only real weights can answer that."""

from typing import NamedTuple

from duplex.frames import FRAME_MS, SILENT_FRAME, Tokens, frames_in, level
from duplex.model.base import Directive, Output
from duplex.model.personaplex.direct import Direct, DirectCall
from duplex.serving.call import AUDIBLE
from duplex.turns.machine import RESTART_MS

SENTENCE = "Your order will arrive on Friday."


class Trial(NamedTuple):
    obeyed: bool
    detail: str


def _run(direct: Direct, call: DirectCall, directive: Directive, frames: int) -> list[Output]:
    return [direct.step([call], [SILENT_FRAME], directive)[0] for _ in range(frames)]


def _words(outputs: list[Output]) -> str:
    return "".join(output.text for output in outputs).strip()


def _start(direct: Direct, call: DirectCall) -> Trial:
    outputs = _run(direct, call, Directive.START, 1) + _run(direct, call, Directive.FREE, frames_in(RESTART_MS))
    first = next((i for i, output in enumerate(outputs) if output.has_word), None)
    if first is None or max(level(output.pcm) for output in outputs) <= AUDIBLE:
        return Trial(False, f"no audible word within {RESTART_MS} ms")
    return Trial(True, f"first word after {first * FRAME_MS} ms: {_words(outputs)[:60]!r}")


def _hold(direct: Direct, call: DirectCall) -> Trial:
    loudest = max(level(output.pcm) for output in _run(direct, call, Directive.HOLD, 12)[6:])
    return Trial(loudest <= AUDIBLE, f"level {loudest:.4f} after half a second, before the engine mutes it")


def _say(direct: Direct, call: DirectCall) -> Trial:
    call.stream.say(SENTENCE, final=True)
    outputs: list[Output] = []
    while call.stream.unsaid and len(outputs) < frames_in(10_000):
        outputs += _run(direct, call, Directive.SAY, 1)
    outputs += _run(direct, call, Directive.SAY, 6)
    audible = sum(level(output.pcm) > AUDIBLE for output in outputs)
    detail = f"{_words(outputs)!r} took {len(outputs) * FRAME_MS} ms, {audible * FRAME_MS} of them audible"
    return Trial(_words(outputs) == SENTENCE and 3 * audible > len(outputs), detail)


def try_steering(direct: Direct) -> tuple[dict[str, Trial], Tokens]:
    """Each trial's result, and the conversation that the first three made."""
    call = direct.open(direct.model.prepare(None, None), mode="turn", seed=0)
    direct.prefill([call])
    _run(direct, call, Directive.HOLD, 6)
    trials = {"start": _start(direct, call), "hold": _hold(direct, call), "say": _say(direct, call)}
    recorded = call.stream.tape.recent

    while call.job.table.length + call.stream.unread <= direct.model.capacity.context:
        call.stream.tape.append(recorded)
    direct.prefill([call])
    trials["start past the window"] = _start(direct, call)
    direct.close(call)
    return trials, recorded
