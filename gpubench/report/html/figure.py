"""Draw charts with matplotlib, as SVG to embed in a page."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from gpubench.report.style import printable

BLUE, ORANGE, GREEN, RED, GREY = "#2563eb", "#d97706", "#059669", "#dc2626", "#64748b"
HALF, WIDE = (5.4, 2.9), (11.2, 2.9)  # inches: one column of the page, and both
THOUSANDS = "{x:,.10g}"
LONGEST_LABEL = 28
MOST_MARKERS = 40
MOST_POINTS = 300  # of a line: about one for every two pixels

_TAB20 = [colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2))]
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text: smaller, searchable, and in any script the browser has
    "svg.hashsalt": "gpubench",  # the same results give the same file
    "text.parse_math": False,  # a class may be named "$5"
    "font.size": 9,
    "text.color": "#334155",
    "axes.labelcolor": GREY,
    "axes.edgecolor": "#cbd5e1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=_TAB20),
    "grid.color": "#eef2f6",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.borderaxespad": 0.1,
    "date.converter": "concise",
}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    caption: str = ""
    wide: bool = False


def chart(title: str, draw: Callable[[Axes], None], caption: str = "", inches: tuple[float, float] = HALF) -> Chart:
    """Call `draw` on fresh axes in the report's style, whatever the user's matplotlibrc says. Add a legend."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure = Figure(figsize=inches, layout="constrained")
        draw(axes := figure.add_subplot())
        if axes.get_legend_handles_labels()[0] and not axes.get_legend():
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4 if inches[0] == HALF[0] else 8)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", transparent=True)
    return Chart(title, _inline(buffer.getvalue()), caption, wide=inches[0] > HALF[0])


def line_chart(
    title: str,
    lines: Mapping[str, Sequence[tuple[float, float | None]]],
    x_name: str,
    y_name: str = "",
    caption: str = "",
    levels: Mapping[str, float] | None = None,
    moments: Mapping[str, float] | None = None,
) -> Chart | None:
    """Draw named lines of (x, y) points, or return None if no y was measured. A y of None leaves a gap.

    `levels` and `moments` are horizontal and vertical marks. A named y axis starts at zero, unless a y is negative.
    """
    arrays = {name: np.array(points, dtype=float).reshape(-1, 2) for name, points in lines.items()}
    measured = {name: points for name, points in arrays.items() if np.isfinite(points[:, 1]).any()}
    if not measured:
        return None

    def draw(axes: Axes) -> None:
        if len(measured) <= 3:
            axes.set_prop_cycle(color=[BLUE, ORANGE, GREEN])
        for name, points in measured.items():
            axes.plot(*map(_thinned, points.T), marker="o" if len(points) <= MOST_MARKERS else "", label=label(name))
        for name, y in (levels or {}).items():
            axes.axhline(y, color=GREY, linestyle="--", linewidth=1, label=name)
        for name, x in (moments or {}).items():
            axes.axvline(x, color=GREY, linestyle=":", linewidth=1, label=name)
        axes.set(xlabel=x_name, ylabel=y_name)
        axes.xaxis.set_major_formatter(THOUSANDS)
        axes.locator_params(axis="x", integer=True)
        if y_name and axes.dataLim.ymin >= 0:
            from_zero(axes, y_name)

    if (longest := max(map(len, measured.values()))) > MOST_POINTS:
        caption = f"{caption} {longest:,} samples, averaged to {MOST_POINTS} points.".lstrip()
    return chart(title, draw, caption)


def _thinned(values: np.ndarray) -> np.ndarray:
    stretches = [part[np.isfinite(part)] for part in np.array_split(values, min(len(values), MOST_POINTS))]
    return np.array([part.mean() if part.size else np.nan for part in stretches])


def _inline(document: str) -> str:
    """Strip the SVG's file header, and the ids that would repeat from chart to chart."""
    box = re.findall(r'viewBox="[^"]*"', document)[0]
    body = document.split("</metadata>", 1)[1]
    return f"<svg {box}>" + re.sub(r'<g id="[^"]*"', "<g", body)


def label(text: str, longest: int = LONGEST_LABEL) -> str:
    """Shorten a user's text to one line that leaves room for the plot."""
    text = " ".join(printable(text).split())
    return text if len(text) <= longest else text[: longest - 1] + "…"


def from_zero(axes: Axes, name: str) -> None:
    """Start the vertical axis at zero, so that noise does not look like a large change."""
    axes.set_ylim(0, max(axes.dataLim.ymax, 1e-9) * 1.12)
    axes.set_ylabel(name)
    axes.yaxis.set_major_formatter(THOUSANDS)
