"""The voices that other people's clients ask for without being told to."""

from duplex.models.base import ModelInfo

PERSONAPLEX = {f"{group}{i}" for group, n in (("NATF", 4), ("NATM", 4), ("VARF", 5), ("VARM", 5)) for i in range(n)}
OPENAI = {"alloy", "ash", "ballad", "cedar", "coral", "echo", "marin", "sage", "shimmer", "verse"}
OPENAI |= {"beacon", "bossa", "cinder", "delta", "gleam", "meridian", "quartz"}  # Live's
OPENAI |= {"ripple", "shida", "stone", "tempo", "vesper", "willow"}


def voice_for(model: ModelInfo, name: str | None) -> str | None:
    """None, the model's default, for a stock voice that it lacks. Any other name is for the model to judge."""
    bare = (name or "").removesuffix(".pt")
    return None if not name or (bare in PERSONAPLEX | OPENAI and bare not in model.voices) else name
