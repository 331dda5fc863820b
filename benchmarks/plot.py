"""Small plots for the manual. The path's suffix picks the format. They have a white ground, so any page shows them."""

from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure

STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text, which keeps an SVG small
    "svg.hashsalt": "duplex",  # the same figures give the same file
}


@contextmanager
def _axes(path, title):
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.set_title(title)
        yield axes
        axes.legend()
        figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)


def lines(path, series: dict[str, list[tuple[float, float]]], xlabel, ylabel, title):
    """A line for each label, through its (x, y) points in the order given."""
    with _axes(path, title) as axes:
        for label, points in series.items():
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.grid()


def bars(path, series: dict[str, dict[str, float]], xlabel, title):
    """A group of horizontal bars for each name, with a bar for each label. Every label has the same names."""
    names, height = list(next(iter(series.values()))), 0.8 / len(series)
    with _axes(path, title) as axes:
        for at, (label, values) in enumerate(series.items()):
            places = [row - 0.4 + (at + 0.5) * height for row in range(len(names))]
            axes.bar_label(axes.barh(places, [values[name] for name in names], height, label=label), padding=3)
        axes.set_yticks(range(len(names)), names)
        axes.set_xlabel(xlabel)
        axes.invert_yaxis()
