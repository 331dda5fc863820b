"""What a chat model writes that is not for the listener: its thoughts and its tool calls."""

import secrets

THOUGHT_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
REASONING_TOKENS = 2048  # that a model may think for, beside the tokens of its answer


class Sections:
    """Takes tagged sections out of a stream of text, wherever the stream is cut."""

    def __init__(self, tags: dict[str, str], inside: bool = False) -> None:
        """`inside` is for a template that ends the prompt with the opening tag."""
        self._tags = tags
        self._closers = list(tags.values()) if inside else []  # not empty while a section is open
        self._held = ""  # the open section, or what may be the start of a tag
        self._trim = True
        self.taken: list[str] = []
        self.opened = False  # by a tag in the stream
        self.stray_closer = False

    @property
    def inside(self) -> bool:
        return bool(self._closers)

    def feed(self, text: str) -> str:
        """The text that is now known to be outside every section."""
        self._held += text
        outside = ""
        while True:
            wanted = self._closers or [*self._tags, *self._tags.values()]
            found = [(at, tag) for tag in wanted if (at := self._held.find(tag)) >= 0]
            if not found:
                break
            at, tag = min(found)
            before, self._held = self._held[:at], self._held[at + len(tag) :]
            if self.inside:
                self.taken.append(before)
                self._closers = []
                continue
            outside += self._released(before)
            if tag in self._tags:
                self._closers, self.opened = [self._tags[tag]], True
            else:
                self.stray_closer = True
        if self.inside:
            return outside
        starts = range(max(0, len(self._held) - max(map(len, wanted))), len(self._held) + 1)
        cut = next(at for at in starts if any(tag.startswith(self._held[at:]) for tag in wanted))
        before, self._held = self._held[:cut], self._held[cut:]
        return outside + self._released(before)

    def finish(self, truncated: bool) -> str:
        """What was held back and proved to be plain text, such as a whole answer that began with no thought."""
        held, self._held = self._held, ""
        return "" if truncated or (self.inside and (self.opened or self.taken)) else self._released(held)

    def _released(self, text: str) -> str:
        """Blank lines follow a thought, and would count as the start of the answer."""
        text = text.lstrip() if self._trim else text
        self._trim &= not text
        return text


def new_call_id() -> str:
    """Nine letters and digits, which is the only form that Mistral's templates accept."""
    return secrets.token_hex(5)[:9]
