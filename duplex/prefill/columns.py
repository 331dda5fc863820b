"""The token layout.

A frame is 80 ms of conversation as 17 tokens: the agent's text, its 8 audio codes, and the user's 8. The transformer
reads one column at each position. Column n has the text and each speaker's first code from frame n, and the other
codes, which are delayed, from frame n - 1.
"""

import numpy as np

from duplex.frames import Tokens

CODES = 8  # audio codes in a frame, for each speaker
CARD = 2048  # entries in a codebook
STREAMS = 1 + 2 * CODES
TEXT, AGENT, USER = 0, slice(1, 1 + CODES), slice(1 + CODES, STREAMS)
DELAYS = np.array([0, *[0, 1, 1, 1, 1, 1, 1, 1] * 2])
DELAYED = DELAYS.astype(bool)

EPAD, PAD = 0, 3  # text tokens: a word comes next; no word
FIRST_WORD = 4  # the text tokens before it are those two, BOS and EOS
UNKNOWN = -1  # a token that is still to be sampled or encoded
SILENCE = (948, 243, 1178, 546, 1736, 1030, 1978, 2008)  # the codes that keep the agent quiet
SINE = (430, 1268, 381, 1611, 1095, 1495, 56, 472)  # a tone, which fills the user's stream during the persona


def initial_frame(text_card: int) -> Tokens:
    """The start-of-sequence tokens. They replace frames -1 and 0, which the first two columns would read."""
    return np.array([text_card, *[CARD] * (2 * CODES)])


def held_frames(count: int) -> Tokens:
    """Frames in which the agent is silent and the user's codes are yet to be filled in."""
    return np.array([[PAD, *SILENCE, *[UNKNOWN] * CODES]]).repeat(count, 0)


def to_columns(frames: Tokens) -> Tokens:
    """[1 + n, 17] -> [n, 17]: the columns of all frames but the first."""
    return np.where(DELAYED, frames[:-1], frames[1:])
