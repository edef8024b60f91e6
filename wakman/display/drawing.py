"""The look of every figure."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from wakman.display.plain_text import printable

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
"""The colours of Okabe and Ito (2008), which colour-blind readers can tell apart."""
MARKERS = "osD^vP*X<>hp"
DIVERGING = "PuOr"
"""The diverging colour map: orange below 0, and purple above."""

_STYLE: Any = {
    "text.parse_math": False,  # Names are the user's, and may hold a dollar sign.
    "svg.hashsalt": "wakman",  # The same figure gives the same bytes.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.5",
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "font.size": 10,
}
_MAX_LABEL_LENGTH = 40


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure, to be saved within the block. A width of 6 inches still reads on a phone."""
    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(width, height), layout="constrained")


def room_for(names: Iterable[str]) -> float:
    """Return the inches by which the longest of these labels exceeds a short one."""
    return 0.075 * max(max(len(label_of(name)) for name in names) - 12, 0)


def svg_of(figure: Figure) -> bytes:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def line_style(index: int) -> dict[str, Any]:
    """Return a line's colour and marker, so that none is told by its colour alone."""
    colour, marker = PALETTE[index % len(PALETTE)], MARKERS[index % len(MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.4}


def label_of(name: str) -> str:
    """Shorten a name for an axis, and spell out the control characters that SVG cannot hold."""
    text = printable(name).removesuffix(".safetensors")
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[:10]}…{text[11 - _MAX_LABEL_LENGTH :]}"
    return f" {text}" if text.startswith("_") else text  # A legend would skip a leading "_".
