"""People's digits for the parrot, as audio and as stored codes. The codes need no codec, and no library but numpy."""

from pathlib import Path

import numpy as np

from duplex.frames import FRAME_SAMPLES, SILENT_FRAME
from duplex.models.base import Directive
from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.columns import AGENT, SILENCE, USER
from duplex.streaming.files import AudioFile
from tests.support.audio import joined, silence
from tests.support.checkpoints import load

DATA = Path(__file__).parents[1] / "data" / "parrot"
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
STRINGS = ("7", "41", "925", "3856")
STORED_FRAMES = 96


def spoken(digits, then=0.0):
    """A short pause, the digits, and `then` seconds of silence."""
    takes = [AudioFile(next(DATA.glob(f"{digit}_*.wav"))).read() for digit in digits]
    return joined(silence(0.24), *(part for take in takes for part in (take, silence(0.12))), silence(then))


def asked(digits):
    """With time for the answer."""
    return spoken(digits, then=2 + 0.8 * len(digits))


def words(digits):
    return " ".join(NAMES[int(digit)] for digit in digits)


def stored(name):
    with np.load(DATA / "codes.npz") as file:
        return file[name].astype(np.int64)


def answers(model, heard):
    """Step one `duplex` call for each caller's codes, together. Returns the text and the sounded codes of each."""
    stepper = Stepper(model)
    calls = [stepper.open(model.prepare(None, None), greedy=True) for _ in heard]
    stepper.prefill(calls)
    steps = [stepper.step(calls, [None] * len(calls))]
    for frame in np.stack(heard, 1):
        for call, codes in zip(calls, frame, strict=True):
            call.stream.tape.pending[USER] = codes  # they take the place of the encoder's
        steps.append(stepper.step(calls, [SILENT_FRAME] * len(calls), Directive.FREE))
    stepper.close(*calls)
    texts = ["".join(output.text for output in outputs).strip() for outputs in zip(*steps, strict=True)]
    said = [call.stream.tape.recent[:, AGENT] for call in calls]
    return texts, [codes[(codes != SILENCE).any(1)] for codes in said]


def encoded(model, digits):
    return model.encode_clip(spoken(digits, then=8)[: STORED_FRAMES * FRAME_SAMPLES])


if __name__ == "__main__":
    parrot = load("parrot")
    heard = {digits: encoded(parrot, digits) for digits in STRINGS}
    said = dict(zip([f"said {digits}" for digits in STRINGS], answers(parrot, [*heard.values()])[1], strict=True))
    np.savez_compressed(DATA / "codes.npz", **{name: each.astype(np.int16) for name, each in (heard | said).items()})
