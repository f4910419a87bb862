"""What the figures share: the layout of outputs along an axis, panels, colours and labels."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.figure import Figure

BLUE = "#2b6cb0"
ORANGE = "#dd6b20"
GREY = "#718096"
_TICK_INTERVALS = 5  # at most; ticks and their labels take most of the time to draw a figure
_PANELS = 3  # slices that are drawn
_FEW_OUTPUTS = 12  # curves with fewer points get markers


class Layout(NamedTuple):
    """How to draw outputs as curves.

    Their last axis runs along `x`. The other axes, flattened, number the `slices`, which are the
    curves' titles.
    """

    x: Float[np.ndarray, " m"]
    x_label: str = "output index"
    slices: tuple[str, ...] = ("",)
    y_label: str = "output"
    log_x: bool = False
    y_factor: Any = 1.0  # multiplies the outputs in `plot_runs`

    @classmethod
    def by_index(cls, shape: tuple[int, ...]) -> "Layout":
        """Outputs of this shape against their last index."""
        places = np.ndindex(shape[:-1])
        slices = tuple(f"output[{', '.join(map(str, p))}, :]" if p else "" for p in places)
        return cls(np.arange(math.prod(shape[-1:])), slices=slices)

    @property
    def shown(self) -> list[int]:
        """The slices that get a panel: the first, the middle and the last."""
        return sorted({round(i) for i in np.linspace(0, len(self.slices) - 1, _PANELS)})

    @property
    def style(self) -> dict[str, Any]:
        """Keywords for `plot`: a few outputs need markers, and one cannot be a line."""
        return {"marker": "o", "markersize": 3} if len(self.x) < _FEW_OUTPUTS else {}

    def curves(self, values: Any) -> Float[np.ndarray, "rows slices m"]:
        """One curve for each row of `values` and each slice."""
        return np.asarray(values).reshape(-1, len(self.slices), len(self.x))

    def label_x(self, axes: Any) -> None:
        """Label and scale the x axes of a grid of panels."""
        for panel in axes[-1]:
            panel.set_xlabel(plain(self.x_label))
        for panel in axes.flat:
            if self.log_x:
                panel.set_xscale("log")
                if self.x.max() > 100 * self.x.min():
                    panel.minorticks_off()  # they would take most of the time to draw
            elif self.x.dtype.kind == "i":
                panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

    def panels(self, y_label: str, sharey: bool = True) -> tuple[Figure, dict[int, Any]]:
        """A figure with a labelled panel for each slice that is shown, by the slice's index."""
        figure, axes = grid(1, len(self.shown), sharey=sharey)
        panels = dict(zip(self.shown, axes[0], strict=True))
        for i, panel in panels.items():
            panel.set_title(plain(self.slices[i]))
        axes[0, 0].set_ylabel(y_label)
        self.label_x(axes)
        return figure, panels


def grid(rows: int, columns: int, width: float = 3.4, height: float = 2.8, **share: Any) -> Any:
    """A figure, made without pyplot's global state, and its panels as a 2-D array."""
    figure = Figure((max(6.0, width * columns), height * rows + 0.3), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **share)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
        panel.locator_params(nbins=_TICK_INTERVALS)
    return figure, axes


def shades(count: int) -> np.ndarray:
    """From light to dark."""
    return colormaps["Blues"](np.linspace(0.3, 1, count) if count > 1 else [0.8])


def plain(text: str) -> str:
    """A label that Matplotlib shows as it is written, and never as mathematics."""
    return text.replace("$", r"\$")
