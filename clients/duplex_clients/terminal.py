"""Text on its way to a terminal."""


def printable(text: str) -> str:
    """A model's or a server's words must not arrive as control codes."""
    return "".join(c if c.isprintable() else " " for c in text)
