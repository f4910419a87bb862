"""What the figures share: panels, colours and labels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from jaxemu.report.layout import Curve, Layout

BLUE = "#2b6cb0"
ORANGE = "#dd6b20"
GREY = "#718096"
_TICK_INTERVALS = 5  # at most; ticks and their labels take most of the time to draw a figure
_COLUMNS = 3
_LONGEST_LABEL = 28  # characters


def grid(rows: int, columns: int, width: float = 3.4, height: float = 2.8, **share: Any) -> Any:
    """A figure, made without pyplot's global state, and its panels as a 2-D array."""
    figure = Figure((max(5.5, width * columns), height * rows + 0.3), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **share)
    for panel in axes.flat:
        tidy(panel)
    return figure, axes


def tidy(panel: Any) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(labelsize=8)
    panel.locator_params(nbins=_TICK_INTERVALS)


def wrapped(count: int, height: float = 2.8, **share: Any) -> tuple[Figure, list[Any]]:
    """A figure with so many panels, in rows."""
    columns = 2 if count == _COLUMNS + 1 else min(_COLUMNS, count)
    figure, axes = grid(math.ceil(count / columns), columns, height=height, **share)
    for panel in axes.flat[count:]:
        panel.remove()
    return figure, list(axes.flat[:count])


def curve_panels(
    layout: Layout, y_label: str, sharey: bool = True
) -> tuple[Figure, list[tuple[Curve, Any]]]:
    """A figure with a labelled panel for each of the layout's curves."""
    curves = layout.curves
    figure, panels = wrapped(len(curves), sharey=sharey)
    for curve, panel in zip(curves, panels, strict=True):
        panel.set_title(plain(curve.title))
        label_x(layout, panel)
        if panel.get_subplotspec().is_first_col():
            panel.set_ylabel(y_label)
    return figure, list(zip(curves, panels, strict=True))


def label_x(layout: Layout, panel: Any, named: bool = True) -> None:
    """Scale the x axis of a panel of curves, and give its label if it is `named`."""
    panel.set_xlabel(plain(layout.x_label) if named else "")
    if layout.log_x:
        panel.set_xscale("log")
        if layout.x.max() > 100 * layout.x.min():
            panel.minorticks_off()  # they would take most of the time to draw
    elif layout.x.dtype.kind == "i":
        panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def output_rows(curves: Sequence[Curve], columns: int = 1) -> tuple[Figure, Any]:
    """Panels with one named row for each output, for numbers that have no units."""
    figure, ((*panels,),) = grid(1, columns, 3.6, 1.0 + 0.28 * len(curves), sharey=True)
    panels[0].set_yticks(range(len(curves)), [plain(curve.title) for curve in curves])
    panels[0].set_ylim(len(curves) - 0.5, -0.5)
    return figure, panels


def shades(count: int) -> np.ndarray:
    """From light to dark."""
    return colormaps["Blues"](np.linspace(0.3, 1, count) if count > 1 else [0.8])


def plain(text: str, longest: int = _LONGEST_LABEL) -> str:
    """A label on one line that Matplotlib shows as it is written, and never as mathematics.

    A long one loses its middle, since names often differ only at their ends.
    """
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-(longest // 2 - 1) :]}"
    return text.replace("$", r"\$")
