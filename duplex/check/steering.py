"""Whether the model obeys the directives that turns and tools rest on. Only trained weights can.

The engine forces tokens on any model, so each trial also asks for something that cannot be forced, and noise fails it.
"""

from typing import NamedTuple

from duplex.frames import AUDIBLE, FRAME_MS, SILENT_FRAME, Tokens, frames_in
from duplex.models.base import Directive, Output
from duplex.models.personaplex.stepper import SteppedCall, Stepper
from duplex.prefill.columns import PAD

SENTENCE = "Your order will arrive on Friday."
REPLY_MS = 2000  # of a reply that is listened to, and after a script's last word
PAUSE_FRAMES = 6  # without a word
LONGEST_WAIT_MS = 8000  # for such a pause
MAX_WORDY = 0.8  # the share of frames that have text. In speech it is about a third


class Trial(NamedTuple):
    obeyed: bool
    detail: str


def _run(stepper: Stepper, call: SteppedCall, directive: Directive, frames: int) -> list[Output]:
    return [stepper.step([call], [SILENT_FRAME], directive)[0] for _ in range(frames)]


def _words(outputs: list[Output]) -> str:
    return "".join(output.text for output in outputs).strip()


def _start(stepper: Stepper, call: SteppedCall) -> Trial:
    outputs = _run(stepper, call, Directive.START, 1) + _run(stepper, call, Directive.FREE, frames_in(REPLY_MS))
    first = next((i for i, output in enumerate(outputs) if output.level > AUDIBLE), None)
    if first is None:
        return Trial(False, f"no sound within {REPLY_MS} ms")
    if sum(output.has_word for output in outputs) > MAX_WORDY * len(outputs):
        return Trial(False, f"more text than anyone could say in {REPLY_MS} ms: {_words(outputs)[:60]!r}")
    return Trial(True, f"first sound after {first * FRAME_MS} ms: {_words(outputs)[:60]!r}")


def _hold(stepper: Stepper, call: SteppedCall) -> Trial:
    _run(stepper, call, Directive.HOLD, PAUSE_FRAMES)
    loudest, willing = 0.0, 0
    for _ in range(PAUSE_FRAMES):
        loudest = max(loudest, _run(stepper, call, Directive.HOLD, 1)[0].level)
        willing += int(stepper.model.runner.logits[0][0].argmax()) == PAD
    detail = f"level {loudest:.4f} after half a second; left alone, {willing} of {PAUSE_FRAMES} frames would be PAD"
    return Trial(loudest <= AUDIBLE and 2 * willing >= PAUSE_FRAMES, detail)


def _say(stepper: Stepper, call: SteppedCall) -> Trial:
    call.stream.say(SENTENCE, final=True)
    outputs: list[Output] = []
    while call.stream.to_say and len(outputs) < frames_in(10_000):
        outputs += _run(stepper, call, Directive.SAY, 1)
    outputs += _run(stepper, call, Directive.SAY, frames_in(REPLY_MS))
    if failure := next((output.error for output in outputs if output.error), None):
        return Trial(False, failure.message)
    if outputs[-1].level > AUDIBLE:
        return Trial(False, f"still sounding {REPLY_MS} ms after {_words(outputs)!r}")
    audible = [i for i, output in enumerate(outputs) if output.level > AUDIBLE]
    frames = 1 + max(audible, default=0)
    detail = f"{_words(outputs)!r} took {frames * FRAME_MS} ms, {len(audible) * FRAME_MS} of them audible"
    return Trial(_words(outputs) == SENTENCE and 3 * len(audible) > frames, detail)


def _say_at_a_pause(stepper: Stepper) -> Trial:
    """A `duplex` call talks freely until it pauses, says a script there, and can then be started again."""
    call = stepper.open(stepper.model.prepare(None, None), mode="duplex", seed=0)
    stepper.prefill([call])
    outputs = stepper.step([call], [None])
    while len(outputs) < 2 * PAUSE_FRAMES or any(output.has_word for output in outputs[-PAUSE_FRAMES:]):
        if len(outputs) == frames_in(LONGEST_WAIT_MS):
            stepper.close(call)
            return Trial(False, f"it did not pause within {LONGEST_WAIT_MS} ms")
        outputs += _run(stepper, call, Directive.FREE, 1)
    said, resumed = _say(stepper, call), _start(stepper, call)
    stepper.close(call)
    detail = f"after {len(outputs) * FRAME_MS} ms, {said.detail}; then {resumed.detail}"
    return Trial(said.obeyed and resumed.obeyed, detail)


def try_steering(stepper: Stepper) -> tuple[dict[str, Trial], Tokens]:
    """Each trial's result, and the conversation that the first three made."""
    call = stepper.open(stepper.model.prepare(None, None), mode="turn", seed=0)
    stepper.prefill([call])
    _run(stepper, call, Directive.HOLD, 6)
    trials = {"start": _start(stepper, call), "hold": _hold(stepper, call), "say": _say(stepper, call)}
    recorded = call.stream.tape.recent

    while call.job.table.length + call.stream.to_prefill <= stepper.model.capacity.context:
        call.stream.tape.append(recorded)
    stepper.prefill([call])
    trials["start past the window"] = _start(stepper, call)
    stepper.close(call)
    trials["say at a pause"] = _say_at_a_pause(stepper)
    return trials, recorded
