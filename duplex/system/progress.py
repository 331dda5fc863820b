"""A progress bar for slow work, shown only on a terminal."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, total: float | None, unit: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that adds to the work done."""
    try:
        from tqdm import tqdm
    except ImportError:
        yield lambda amount: None
        return
    with tqdm(desc=title, total=total, unit=unit, unit_scale=True, disable=None, delay=0.5, leave=False) as bar:
        yield bar.update
