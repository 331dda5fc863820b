"""Whether a seeded call gives the same bits alone and in company.

`batch_invariant` fixes every shape. That a GPU's libraries then treat all rows of a batch alike is usual, but nothing
promises it, so it is tried on the card before the server claims it.
"""

import numpy as np

from duplex.cache.pages import PAGE
from duplex.errors import DuplexError
from duplex.frames import FRAME_SAMPLES
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.stepper import SteppedCall, Stepper
from duplex.prefill.columns import CARD, CODES
from duplex.prefill.persona import Persona, voice_from_codes

FRAMES = 12
PAGES_PER_CALL = 4  # for the longest persona below, and those frames


def same_frames(model: PersonaPlex) -> int:
    """How many of FRAMES come before the first whose samples or logits differ. No real call may be running."""
    most = min(model.capacity.sessions, model.capacity.pages // PAGES_PER_CALL)
    same = [a == b for a, b in zip(_frames(model, 0), _frames(model, most - 1), strict=True)]
    return [*same, False].index(False)


def require_invariance(model: PersonaPlex) -> None:
    if (same := same_frames(model)) < FRAMES:
        raise DuplexError(
            "invalid_option",
            f"batch_invariant does not hold on this device with {model.capacity.sessions} calls: a call in company "
            f"differed from frame {same}. Try a lower max_sessions, and report it with the output of `duplex check`.",
        )


def _frames(model: PersonaPlex, others: int) -> list[bytes]:
    """The call's bits in each frame. Others join and leave ahead of it, so it moves between the first and last rows."""
    stepper, noise, frames = Stepper(model), np.random.default_rng(0), []

    def opened(seed: int, length: int) -> SteppedCall:
        codes = np.random.default_rng(seed).integers(0, CARD, (length, CODES))
        return stepper.open(Persona(voice_from_codes(codes).frames), mode="turn", seed=seed)

    company = [opened(1 + i, 2 + i % PAGE) for i in range(others)]
    call = opened(0, 2 * PAGE + 5)
    for start in range(0, others, PAGE):  # few enough at a time for one pass's workspace
        stepper.prefill([*company[start : start + PAGE], call], most=PAGE)
    stepper.prefill([call])

    for index, pcm in enumerate(noise.normal(0, 0.05, (FRAMES, FRAME_SAMPLES)).astype(np.float32)):
        present = company[: others - others * (index % 4) // 3]
        *_, output = stepper.step([*present, call], [*[pcm[::-1]] * len(present), pcm])
        row = len(present) % (model.fixed_batch or 1 + len(present))
        logits = (each[row].float().cpu().numpy() for each in model.runner.logits)
        frames.append(b"".join(each.tobytes() for each in (output.pcm, *logits)))
    return frames
