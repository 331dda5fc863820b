"""Text into the model (a script to say) and out of it (pieces for people)."""

import codecs
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor

from duplex.errors import DuplexError
from duplex.frames import AUDIBLE, FRAME_S, Said, Tokens
from duplex.options import SessionOptions
from duplex.prefill.columns import EPAD, PAD, UNKNOWN
from duplex.system.hub import damaged_file
from duplex.text.reader import Reader

MAX_PADS = 12  # about a second between words, after which the next one is forced
LATEST_SOUND = 9  # frames after its word: just before the silence would end the agent's turn
MAX_UNSPOKEN = 128  # characters of emoji and the like that one step reads past


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self._model = SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(path.read_bytes())
        except (OSError, RuntimeError):
            raise damaged_file(path, "is not a SentencePiece model") from None
        self.size: int = self._model.get_piece_size()

    def encode(self, text: str) -> list[int]:
        return list(self._model.encode(text))

    def can_spell(self, text: str) -> bool:
        """Whether it has pieces for every letter and digit."""
        pieces = zip(self.encode(text), self._model.encode(text, out_type=str), strict=True)
        return not any(self._model.is_unknown(token) and re.search(r"\w", piece) for token, piece in pieces)

    def token(self, piece: str) -> int | None:
        """The reverse of `piece`, or None if the vocabulary has no such piece."""
        if piece in ("PAD", "EPAD"):
            return PAD if piece == "PAD" else EPAD
        token: int = self._model.piece_to_id(piece.replace(" ", "▁"))
        return None if self._model.is_unknown(token) else token

    def piece(self, token: int) -> str:
        if token in (EPAD, PAD):
            return "PAD" if token == PAD else "EPAD"
        # `seeded:7b` has more tokens than its tokenizer has pieces.
        return str(self._model.id_to_piece(token % self.size)).replace("▁", " ")


class PieceJoiner:
    """Joins byte pieces such as <0xC3> into whole characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def text(self, piece: str) -> str:
        if piece in ("PAD", "EPAD"):
            return ""
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
        return self._decoder.decode(bytes.fromhex(byte[1]) if byte else piece.encode())


class ForcedText:
    """Text for the agent to say at its own pace: it chooses when a word comes, and we choose which."""

    def __init__(self, tokenizer: Tokenizer, options: SessionOptions) -> None:
        self.reader = Reader(options)
        self._tokenizer = tokenizer
        self._tokens: deque[tuple[int, str]] = deque()  # of the next word, each with the written text that it shows
        self._unspoken = ""  # written text before that word with no sound of its own, such as an emoji
        self._unsayable = ""  # written text that the model has no tokens for, since `left_out`
        self._spoilt = False  # so is part of the written word that is being read
        self._pads = MAX_PADS  # so that the first word comes at once
        self._announced = False

    def __len__(self) -> int:
        return len(self.reader) + len(self._tokens) + bool(self._unspoken or self._unsayable)

    @property
    def is_dry(self) -> bool:
        """Whether no whole word is waiting."""
        return not (self._tokens or self._unspoken or self._unsayable)

    def add(self, text: str, final: bool) -> None:
        self.reader.add(text, final)
        self._read()

    def _read(self) -> None:
        while not self._tokens and len(self._unspoken + self._unsayable) < MAX_UNSPOKEN:
            if not (word := self.reader.next_word()):
                return
            self._spoilt |= word.is_audible and not self._tokenizer.can_spell(word.spoken)
            if self._spoilt:
                self._unsayable, self._spoilt = self._unsayable + word.written, not word.written
                continue
            tokens = self._tokenizer.encode(word.spoken) if word.is_audible else []
            tokens = [token for token in tokens if token not in (EPAD, PAD)]  # an unknown character is id 0
            joiner = PieceJoiner()
            shown = [joiner.text(self._tokenizer.piece(token)) for token in tokens]
            if not tokens:
                self._unspoken += word.written
            elif "".join(shown) == word.written:
                self._tokens += zip(tokens, shown, strict=True)
            else:
                self._tokens += zip(tokens, [word.written, *[""] * len(tokens)], strict=False)

    def left_out(self) -> str:
        """The text that has been passed over since this was last asked."""
        text, self._unsayable = self._unsayable, ""
        self._read()
        return text

    def controls(self) -> tuple[int, int]:
        """The text token to force, and the one that replaces any word that the model picks."""
        if not self._tokens:
            return UNKNOWN, PAD
        if self._pads < MAX_PADS:
            return UNKNOWN, self._tokens[0][0]
        return (self._tokens[0][0] if self._announced else EPAD), UNKNOWN

    def advance(self, token: int) -> str:
        """The model has chosen `token`. Returns the written text to show when that is heard."""
        self._announced, shown = token == EPAD, ""
        is_word = token not in (EPAD, PAD)
        self._pads = 0 if is_word else self._pads + 1
        if is_word or not self._tokens:  # a bullet waits for its word: before that, the turn may not have begun
            shown, self._unspoken = self._unspoken + (self._tokens.popleft()[1] if is_word else ""), ""
        self._read()
        return shown


class SoundCheck:
    """Notices forced words that the model never voices. Nothing makes its audio follow its text."""

    def __init__(self) -> None:
        self._texts: list[str] = []  # output since the first forced word that has had no sound yet
        self._frames = 0  # since that word

    def unvoiced(self, text: str, forced: bool, loudness: float) -> list[str]:
        """Takes each frame. Once words have waited too long for a sound, returns their texts."""
        if text and (self._texts or (forced and re.match(r" .*\w", text))):  # a word's later pieces may trail its sound
            self._texts.append(text)
        if loudness > AUDIBLE:
            self._texts = []
        self._frames = self._frames + 1 if self._texts else 0
        if self._frames < LATEST_SOUND:
            return []
        texts, self._texts, self._frames = self._texts, [], 0
        return texts


def text_stream(tokenizer: Tokenizer, said: Sequence[Said], frames: int, text_card: int) -> Tokens:
    """One token for each frame. A word's tokens follow each other from its start, and may push later ones back."""
    stream, free = np.full(frames, PAD), 0
    for frame, text, is_word in sorted(said, key=lambda each: each.frame):
        if text in ("PAD", PAD) and not is_word:
            continue
        token = text if isinstance(text, int) else None if is_word else tokenizer.token(text)
        if frame >= frames:
            message = f"The agent's text goes on at {frame * FRAME_S:.2f} s, after its audio has ended."
            raise DuplexError("invalid_argument", message)
        if token is not None and not 0 <= token < text_card:
            raise DuplexError("invalid_argument", f"Text tokens are from 0 to {text_card - 1}, and one is {token}.")
        start = max(frame, free)
        tokens = (tokenizer.encode(str(text)) if token is None else [token])[: frames - start]
        if tokens and start > free and token is None:
            stream[start - 1] = EPAD
        stream[start : start + len(tokens)] = tokens
        free = start + len(tokens) if tokens else free
    return stream
