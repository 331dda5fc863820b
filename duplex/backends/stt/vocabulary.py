"""Finds a call's terms in what a transducer hears.

A term is taken whole or not at all. Favouring one token at a time leaves half-spelt words, and loses a term at its
first unlikely letter however well the rest fits.
"""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

WORD_START = "▁"
# A spelling has a credit, in nats. Each letter adds to it, and each token adds its log probability, which is negative.
# It may owe on the way, but not at its end. With no ceiling, a long term that began well could end over any words.
FIRST_CREDIT, LETTER_CREDIT = 1.0, 2.0
MIN_CREDIT, MAX_CREDIT = -5.0, 9.0
BEAM = 4

State = list[tuple[Tensor, Tensor]]  # of each layer of the LSTM


class Reading(NamedTuple):
    """One way to write the speech so far."""

    tokens: tuple[int, ...] = ()
    scores: NDArray[np.float32] | None = None  # log probabilities of the next token; None if nothing more is said
    log_probability: float = 0.0  # the sum over the model's own first choices
    at: int = 0  # the frame after the next token
    state: State | None = None


class Spelling(NamedTuple):
    credit: float
    text: str
    reading: Reading


class Vocabulary:
    """It follows letters, since a word splits into tokens many ways."""

    def __init__(self, terms: tuple[str, ...], pieces: list[str], ids: dict[str, int]) -> None:
        self._pieces, self._ids, self._longest = pieces, ids, max(map(len, ids)) if terms else 0
        self._terms = {WORD_START + WORD_START.join(term.split()) for term in terms if term.strip()}
        self._following: dict[str, list[int]] = {}

    def spell(self, reading: Reading, extend: Callable[[Reading, int], Reading]) -> Reading | None:
        """The reading with a term added, if one fits the speech that comes next."""
        if not self._next_piece(reading).lstrip(WORD_START)[:1].isalnum():  # a term replaces words, not punctuation
            return None
        beam, whole = [Spelling(FIRST_CREDIT, "", reading)], []
        while beam:
            options = [(credit, token, each) for each in beam for credit, token in self._affordable(each)]
            beam = [
                Spelling(min(credit, MAX_CREDIT), each.text + self._pieces[token], extend(each.reading, token))
                for credit, token, each in heapq.nlargest(BEAM, options, key=lambda option: option[0])
            ]
            whole += [each for each in beam if each.credit >= 0 and self._is_term(each)]
        return max(whole, key=lambda each: (each.credit, len(each.text))).reading if whole else None

    def _affordable(self, spelling: Spelling) -> list[tuple[float, int]]:
        """The tokens that can go on with a term, each with the credit that it would leave."""
        if (scores := spelling.reading.scores) is None:
            return []
        options = []
        for token in self._tokens_after(spelling.text):
            letters = len(self._pieces[token].lstrip(WORD_START))
            if (credit := spelling.credit + LETTER_CREDIT * letters + float(scores[token])) >= MIN_CREDIT:
                options.append((credit, token))
        return options

    def _tokens_after(self, text: str) -> list[int]:
        if text not in self._following:
            rests = [term.removeprefix(text) for term in self._terms if term.startswith(text)]
            starts = {rest[:end] for rest in rests for end in range(1, self._longest + 1)}
            self._following[text] = sorted(self._ids[start] for start in starts if start in self._ids)
        return self._following[text]

    def _is_term(self, spelling: Spelling) -> bool:
        """And not just the start of a longer word."""
        return spelling.text in self._terms and not self._next_piece(spelling.reading)[:1].isalnum()

    def _next_piece(self, reading: Reading) -> str:
        """The model's own choice."""
        return "" if reading.scores is None else self._pieces[reading.scores.argmax()]
