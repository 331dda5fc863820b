"""How long a pause must last to end the user's turn: a logistic model of whether they will go on."""

import itertools
import math
from collections.abc import Mapping, Sequence

from duplex.frames import FRAME_MS
from duplex.turns.verdicts import LONGEST_SILENCE_MS
from duplex.turns.words import Ending, asks_for_dictation

# What each piece of evidence adds to the log odds that more is coming. `python -m training.endpointing` fits them.
WEIGHTS = {
    "base": -0.41,
    "sound": 0.29,
    "question": -1.05,
    "unfinished": 0.59,
    "doubtful": 0.63,
    "opener": 1.11,
    "closer": -1.55,
    "dictation_asked": 1.33,
    "earlier_pause": 0.16,
}
USUALLY_FINISHED = 0.7  # for a call with no turn model
SUREST = 0.99  # the turn model is wrong more often than its extremes say
# Pauses inside a turn get rarer by a constant factor with each moment that passes, so the wait for a given risk of
# cutting in grows with the log odds.
EVEN_ODDS_MS, PER_LOG_ODDS_MS = 1050, 350
# Half of a number is a wrong number, which costs more than other cuts do. So these wait, however they sounded.
AT_LEAST_MS = {"dictated": 1280, "unfinished": 1280, "part_dictated": LONGEST_SILENCE_MS}


def evidence(finished: float | None, words: Ending, agent_said: str, speech_ms: Sequence[int]) -> dict[str, float]:
    """`finished` is the turn model's probability, and `speech_ms` has the speech in each frame of the turn."""
    finished = min(max(USUALLY_FINISHED if finished is None else finished, 1 - SUREST), SUREST)
    spoken = [at for at, ms in enumerate(speech_ms) if ms]
    longest_gap = max((after - before - 1 for before, after in itertools.pairwise(spoken)), default=0)
    return {
        "base": 1,
        "sound": math.log((1 - finished) / finished),
        words.name.lower(): 1,
        "dictation_asked": asks_for_dictation(agent_said),
        "earlier_pause": min(longest_gap * FRAME_MS, LONGEST_SILENCE_MS) / 1000,
    }


def silence_needed_ms(
    found: Mapping[str, float], weights: Mapping[str, float] = WEIGHTS, even_odds_ms: int = EVEN_ODDS_MS
) -> int:
    log_odds = sum(weights.get(name, 0) * value for name, value in found.items())
    least_ms = max(AT_LEAST_MS.get(name, 0) for name in found)
    return min(LONGEST_SILENCE_MS, max(least_ms, round(even_odds_ms + PER_LOG_ODDS_MS * log_odds)))
