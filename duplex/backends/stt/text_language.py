"""The language of a transcript, for the transcribers that do not name it."""

import functools
from typing import Any

from duplex.errors import DuplexError

# Names and borrowed words come out at up to 0.76 ("Is Dr. van der Berg in?"), and a sentence of three words at 0.9.
SURE = 0.85
RULED_OUT = 0.001  # close languages, such as Russian and Bulgarian, can share the rest with neither being sure


class TextLanguage:
    """Takes a second to load, and a tenth of a millisecond for a sentence. `languages` are codes between spaces."""

    def __init__(self, languages: str) -> None:
        self._identifier = _identifier(languages)

    def of(self, text: str, likely: str) -> str:
        """`likely` stands when there are too few words to tell."""
        probabilities = dict(self._identifier.rank(text))
        best: str = max(probabilities, key=probabilities.__getitem__)
        return best if probabilities[best] >= SURE or probabilities.get(likely, 1) < RULED_OUT else likely


@functools.cache
def _identifier(languages: str) -> Any:
    try:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier  # type: ignore[import-untyped]
    except ImportError:
        raise DuplexError("missing_dependency", "Transcribing needs py3langid, from the cascade extra.") from None
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(languages.split())
    return identifier
