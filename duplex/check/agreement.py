"""Whether the engine's two ways through a conversation, stepping and prefill, compute the same thing."""

import numpy as np

from duplex.frames import SILENT_FRAME
from duplex.models.personaplex.scoring import predict
from duplex.models.personaplex.stepper import Stepper

STEPS = 10


def prefill_error(stepper: Stepper) -> float:
    """Steps a call, then scores what it said: both must give each token the same log-probability."""
    persona = stepper.model.prepare(None, None)
    call, stepped = stepper.open(persona, mode="turn", seed=0), []
    stepper.prefill([call])
    for _ in range(STEPS):
        stepper.step([call], [SILENT_FRAME])
        streams = zip(stepper.model.runner.logits, call.stream.tape.column(), strict=False)  # all but the user's
        stepped.append([float(logits[0].float().log_softmax(-1)[token]) for logits, token in streams])
    recorded = call.stream.tape.recent
    stepper.close(call)
    scored = predict(stepper, persona, recorded).scores
    wanted = np.array(stepped[: len(scored)])
    return float(np.linalg.norm(scored - wanted) / np.linalg.norm(wanted))
