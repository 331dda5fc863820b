"""Which terms a transducer's scores allow. The real model's are in test_hearing.py."""

import numpy as np
import pytest

from duplex.backends.stt.vocabulary import Reading, Vocabulary

PIECES = [".", "▁and", "▁An", "▁O", "▁os", "▁Elm", "▁Dental", "▁Bakery", "▁Street", "a", "n", "na", "z", "ic", "ick"]
IDS = {piece: index for index, piece in enumerate(PIECES)}


def spelt(terms, *steps):
    """Each step has the log probabilities of the next piece, whichever came before."""

    def reading(tokens):
        if len(tokens) == len(steps):
            return Reading(tokens)
        return Reading(tokens, np.array([steps[len(tokens)].get(piece, -20) for piece in PIECES], np.float32))

    found = Vocabulary(terms, PIECES, IDS).spell(reading(()), lambda before, token: reading((*before.tokens, token)))
    return found and "".join(PIECES[token] for token in found.tokens)


def test_a_term_that_begins_badly_wins_by_its_later_letters():
    assert spelt(("Ozick",), {"▁os": 0, "▁O": -5}, {"z": 0}, {"ic": 0, "ick": -5}) == "▁Ozick"


@pytest.mark.parametrize("ending", [{"ic": 0}, {"ic": 0, "ick": -9}])
def test_a_term_that_ends_badly_leaves_no_letter_behind(ending):
    assert spelt(("Ozick",), {"▁os": 0, "▁O": -3}, {"z": 0}, ending) is None


def test_a_term_may_split_any_way():
    assert spelt(("Anna",), {"▁An": 0}, {"na": 0}) == spelt(("Anna",), {"▁An": 0}, {"n": 0}, {"a": 0}) == "▁Anna"


def test_a_term_is_not_the_start_of_a_longer_word():
    steps = {"▁and": 0, "▁An": -1}, {"n": 0}
    assert spelt(("Ann",), *steps, {".": 0}) == "▁Ann"
    assert spelt(("Ann",), *steps, {"a": 0}) is None


def test_a_term_does_not_take_the_place_of_a_doubtful_full_stop():
    assert spelt(("Elm",), {"▁and": -1, "▁Elm": -2}) == "▁Elm"
    assert spelt(("Elm",), {".": -1, "▁Elm": -2}) is None


def test_a_long_term_that_began_well_does_not_end_over_other_words():
    terms, start = ("Elm Street", "Elm  Street Dental", " "), ({"▁Elm": 0}, {"▁Street": 0})
    assert spelt(terms, *start, {"▁Bakery": 0, "▁Dental": -4}) == "▁Elm▁Street▁Dental"
    assert spelt(terms[1:], *start, {"▁Bakery": 0, "▁Dental": -25}) is None
