"""The scores of the pages that recordings begin with, so that a recording can share another's opening."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from duplex.cache.pages import PAGE
from duplex.prefill.columns import CODES
from duplex.prefill.prefix import MAX_PREFIX_PAGES

PREDICTED = 1 + CODES  # the text and the agent's codes

Floats = NDArray[np.float32]


@dataclass
class ScoredPage:
    """Sharing a page skips the pass that scores it, so a page is shared only under a key that comes with its scores."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    scores: Floats = field(default_factory=lambda: np.zeros((PAGE, PREDICTED), np.float32))


class Openings:
    """The pages that recordings have begun with, by a hash of all that their scores depend on."""

    def __init__(self) -> None:
        self._pages: OrderedDict[bytes, ScoredPage] = OrderedDict()

    def page(self, digest: bytes) -> ScoredPage:
        page = self._pages.setdefault(digest, ScoredPage())
        self._pages.move_to_end(digest)
        if len(self._pages) > MAX_PREFIX_PAGES:
            self._pages.popitem(last=False)
        return page
