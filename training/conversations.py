"""Full-duplex conversations with the parrot, put together from codes. Both sides are there in every frame."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator

from duplex.frames import Tokens
from duplex.models.personaplex.text import Tokenizer
from duplex.prefill.columns import AGENT, EPAD, PAD, SILENCE, TEXT, USER, held_frames
from duplex.prefill.persona import DEFAULT_PROMPT, GAP_FRAMES, build_persona, voice_from_codes, wrap_prompt
from training.sounds import DIGITS, ENDING_FRAMES, LONGEST_WORD, VOICES, Line

OTHER_WORDS = "hello goodbye yes no thanks please sorry your order number is will arrive on friday forwards backwards"
WORDS = (*DIGITS, *OTHER_WORDS.split())
VOICE_SAMPLE = ("yes", "please")
WINDOW = 256  # frames
PATIENCE = 10  # frames of silence after which it answers
LONGEST_GAP = PATIENCE - 2  # between the digits of one string
NOTICING = 1  # frames in which it may still begin a word, once the caller has begun one
UNMARKED = -100  # a target that the loss leaves out

# Steps on the way to the answer, which are taught beside it: the prompt's direction; the digit being heard, and its
# place; and from ANSWER on, the string's four digits, how many have been said, and the next one's place and value.
BACKWARDS, HEARD, HEARD_PLACE, ANSWER, HINTS = 0, 1, 2, 3, 10

T = TypeVar("T")


class Example(NamedTuple):
    frames: Tokens  # [n, 17]
    wanted: Tokens  # [n]: the text to learn. It differs from the frames' where this agent was hasty or slow
    hints: Tokens  # [n, HINTS]


class Conversation:
    """Written from left to right. `_now` is the frame in which the next thing happens."""

    def __init__(self, line: Line, words: Mapping[str, Tokens], tokenizer: Tokenizer, rng: Generator) -> None:
        self._line, self._words, self._tokenizer, self._rng = line, words, tokenizer, rng
        length = 4 * WINDOW
        self.frames = held_frames(length)
        self.wanted, self.hints = np.full(length, PAD), np.full((length, HINTS), UNMARKED)
        self.turns: list[int] = []  # where each exchange begins
        self._now = self._caller_until = 0
        self._opener = self._pick(line.endings)  # of the caller's next string

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability

    def _pick(self, choices: Sequence[T]) -> T:
        return choices[self._rng.integers(len(choices))]

    def _between(self, least: int, most: int) -> int:
        return int(self._rng.integers(least, most + 1))

    def write(self, length: int, backwards: bool) -> None:
        self._now = self._pick([0, 0, 2, 5, 12])
        caller_is_next = False
        while self._now < length:
            self.turns.append(self._now)
            if caller_is_next or self._chance(0.8):
                caller_is_next = self._answer(self._hear_string(), backwards)
            else:
                caller_is_next = self._open()
        self._fill_quiet(length)

    # The caller

    def _fill_quiet(self, until: int) -> None:
        while self._caller_until < until:
            quiet = self._pick(self._line.quiet) if self._caller_until else self._line.quiet[0]
            self._put_caller(self._caller_until, quiet[: until - self._caller_until])

    def _put_caller(self, at: int, codes: Tokens) -> None:
        self.frames[at : at + len(codes), USER], self._caller_until = codes, at + len(codes)

    def _hear_string(self) -> list[int]:
        self._fill_quiet(self._now)
        count = self._pick([1, 2, 2, 3, 3, 4, 4, 4])
        later = [*(self._pick(self._line.takes) for _ in range(count - 2)), self._pick(self._line.endings)]
        takes, self._opener = [self._opener, *later[: count - 1]], self._pick(self._line.endings)
        for place, take in enumerate(takes):
            at, end = self._now, self._now + take.end
            self._put_caller(at, take.codes[: take.end + ENDING_FRAMES])
            self.hints[at + (take.start + 2 * take.end) // 3 : end + 1, HEARD] = take.digit
            self.hints[at + take.start + 2 : end + 1, HEARD_PLACE] = place
            self._now = end
            if place < count - 1:
                gap = min(
                    self._between(0, 12), len(take.codes) - take.end, max(0, LONGEST_GAP - takes[place + 1].start)
                )
                self._now += gap
                if gap > 3 and self._chance(0.1):
                    self._draw_breath(self._now - self._between(0, 1))
        return [take.digit for take in takes]

    # The agent. Each of these returns whether the caller speaks next.

    def _answer(self, digits: list[int], backwards: bool) -> bool:
        places = [*range(len(digits))][:: -1 if backwards else 1]
        words = [DIGITS[digits[place]] for place in places]
        string = digits + [UNMARKED] * (4 - len(digits))
        hints = [[*string, said, place, digits[place]] for said, place in enumerate(places)]
        hasty, slow = self._between(1, PATIENCE - 1), self._between(PATIENCE + 1, 30)
        wait = self._pick([PATIENCE] * 5 + [hasty] * 2 + [self._between(PATIENCE - 3, PATIENCE + 3)] * 2 + [slow])
        heard, self._now = self._now, self._now + wait
        self.wanted[heard + PATIENCE : self._now + 1] = EPAD
        self.hints[heard + 1 : self._now + 1, ANSWER:] = hints[0]
        if wait > 2 * PATIENCE and self._chance(0.4):
            return True  # it never answers
        if self._chance(0.1):  # it gets them wrong, so that its earlier answers never outweigh its prompt
            return self._speak(self._pick([self._any_words(), words[::-1]]))
        return self._speak(words, meant=True, hints=hints)

    def _open(self) -> bool:
        """It speaks with nothing to answer."""
        return self._speak(["hello"], meant=True) if self._chance(0.3) else self._speak(self._any_words())

    def _any_words(self) -> list[str]:
        return [self._pick(WORDS) for _ in range(self._between(1, 7))]

    def _speak(self, words: list[str], meant: bool = False, hints: Sequence[list[int]] = ()) -> bool:
        """Unless the words are `meant`, the model learns how they sound, and not to choose them."""
        starts = []  # the EPAD before each word
        for word in words:
            starts.append(self._now)
            end = self._now + 1 + len(self._words[word])
            self._now = end + (0 if meant or self._chance(0.8) else self._between(1, 8))
        talked_over = self._chance(0.25)
        caller = self._between(starts[0] + 3, end) if talked_over else end
        noticed = caller + self._opener.start + NOTICING

        for place, (word, at) in enumerate(zip(words, starts, strict=True)):
            if at > noticed:
                break
            [token], codes = self._tokenizer.encode(word), self._words[word]
            self.frames[at : at + 2, TEXT] = EPAD, token
            self.frames[at + 1 : at + 1 + len(codes), AGENT] = codes
            self.wanted[at + 1] = token if meant else UNMARKED
            if place and words[place - 1] != "hello":  # a greeting stands alone
                self.wanted[at] = EPAD
            if place and meant:
                self.hints[starts[place - 1] + 1 : at + 1, ANSWER:] = hints[place]

        if talked_over and self._chance(0.3):  # it stops in the middle of a word
            cut = slice(noticed + self._between(2, 6), end)
            self.frames[cut, TEXT], self.frames[cut, AGENT] = PAD, SILENCE
        elif not talked_over and self._chance(0.1 if meant else 0.5):
            self._draw_breath(end)
        pauses = [self._between(2, 8)] * 16 + [self._between(8, 30)] * 4 + [self._between(30, 200)]
        self._now = caller if talked_over else end + self._pick(pauses)
        return talked_over

    def _draw_breath(self, at: int) -> None:
        """For a word that does not come."""
        self.frames[at, TEXT], self.wanted[at + 1] = EPAD, UNMARKED


class Conversations:
    def __init__(
        self, lines: Sequence[Line], words: Mapping[str, Mapping[str, Tokens]], tokenizer: Tokenizer, rng: Generator
    ) -> None:
        self._lines, self._words, self._tokenizer, self._rng = lines, words, tokenizer, rng

    def batch(self, size: int, length: int) -> Example:
        return Example(*map(np.stack, zip(*(self._example(length) for _ in range(size)), strict=True)))

    def _prompt(self, backwards: bool) -> str:
        """Only one word of a prompt matters. Words outside the vocabulary are all one token."""
        rng = self._rng
        if not backwards and rng.random() < 0.4:
            return DEFAULT_PROMPT if rng.random() < 0.7 else ""
        fillers = [*WORDS[:-2], *["unknown"] * len(WORDS)]
        words = [*rng.choice(fillers, rng.choice([0, 1, 2, 3, 5, 12]))]
        words += ["backwards"] if backwards else ["forwards"] * rng.integers(2)
        return " ".join(rng.permutation(words))

    def _example(self, length: int) -> Example:
        rng = self._rng
        backwards, words = rng.random() < 0.45, self._words[rng.choice(VOICES)]
        sample = VOICE_SAMPLE if rng.random() < 0.7 else rng.choice(WORDS, rng.integers(1, 4))
        prompt = self._tokenizer.encode(wrap_prompt(self._prompt(backwards)))
        persona = build_persona(voice_from_codes(np.concatenate([words[word] for word in sample])), prompt).frames

        # In a long call, what follows the persona begins anywhere, even in the middle of a string.
        lost = rng.integers(1, 60) if rng.random() < 0.25 else 0
        call = Conversation(self._lines[rng.integers(len(self._lines))], words, self._tokenizer, rng)
        call.write(lost + length + LONGEST_WORD - len(persona), backwards)
        if lost:
            # But not in one of its own words, or it would learn that a call may open with half of one.
            lost += (call.frames[lost:, AGENT] == SILENCE).all(1).argmax()
            whole = next(turn for turn in [*call.turns, len(call.frames)] if turn >= lost)
            call.wanted[:whole] = call.hints[:whole] = UNMARKED

        kept, unmarked = slice(lost, lost + length - len(persona)), np.full((len(persona), HINTS), UNMARKED)
        example = Example(
            np.concatenate([persona, call.frames[kept]]),
            np.concatenate([unmarked[:, 0], call.wanted[kept]]),
            np.concatenate([unmarked, call.hints[kept]]),
        )
        example.hints[len(persona) - GAP_FRAMES :, BACKWARDS] = backwards
        return example
