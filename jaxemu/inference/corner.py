"""Corner plots."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxemu.core.checks import unknown_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELLS = 64
_LEVELS = (0.95, 0.68)


def corner(
    chains: Mapping[str, Mapping[str, np.ndarray]],
    names: Sequence[str] | None = None,
    truth: Mapping[str, float] | None = None,
) -> "Figure":
    """Marginal densities, and regions of 68% and 95%, for one or more labelled sets of samples.

    Args:
        chains: A `Chain`, or any mapping from names to draws, under each label of the legend.
        names: The parameters to show; by default those that all the chains have.
        truth: Values to mark.
    """
    from matplotlib.figure import Figure

    if not chains or not all(hasattr(chain, "keys") for chain in chains.values()):
        raise ValueError('Give each chain under a label: corner({"label": chain}).')
    shared = [
        name for name in next(iter(chains.values())) if all(name in c for c in chains.values())
    ]
    names, truth = list(shared if names is None else names), truth or {}
    for name in names:
        if name not in shared:
            raise ValueError(unknown_name(name, shared))
    if not names:
        raise ValueError("There is no parameter to plot.")
    side = 1.5 + 1.6 * len(names)
    figure = Figure(figsize=(side, side))
    figure.subplots_adjust(0.9 / side, 0.7 / side, 0.98, 0.98, wspace=0.06, hspace=0.06)
    grid = figure.add_gridspec(len(names), len(names))
    spans = {name: _span([c[name] for c in chains.values()], truth.get(name)) for name in names}
    for (row, y), (column, x) in product(enumerate(names), repeat=2):
        if column > row:
            continue
        axes, shown = figure.add_subplot(grid[row, column]), [x] if row == column else [x, y]
        for index, chain in enumerate(chains.values()):
            _draw(axes, np.stack([chain[name] for name in shown], axis=1), f"C{index}")
        for name, mark, limits in zip(shown, (axes.axvline, axes.axhline), "xy", strict=False):
            axes.set(**{f"{limits}lim": spans[name]})
            if name in truth:
                mark(truth[name], color="0.3", linewidth=0.8, linestyle="--")
        _label(axes, x if row == len(names) - 1 else "", y if row and not column else "")
    if any(chains):
        lines = figure.axes[0].lines[: len(chains)]
        legend = figure.legend(lines, list(chains), frameon=False, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _span(draws: Sequence[np.ndarray], truth: float | None) -> tuple[float, float]:
    ends = [end for x in draws for end in np.quantile(x, [0.0005, 0.9995])]
    ends += [] if truth is None else [truth]
    return min(ends), max(ends)


def _draw(axes: Any, points: Float[np.ndarray, "n k"], colour: str) -> None:
    from scipy.ndimage import gaussian_filter

    # The cells end at the outermost draws and the kernel is mirrored there, so that a posterior
    # which runs into a prior's edge does not fade out before it.
    counts, edges = np.histogramdd(points, _CELLS)
    centres = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    correlation = np.corrcoef(points.T)[0, 1] if points.shape[1] == 2 else 0.0
    narrowest = points.std(0) * np.sqrt(max(1 - correlation**2, 0))
    width = 0.8 * len(points) ** (-1 / 6) * narrowest / [edge[1] - edge[0] for edge in edges]
    density = gaussian_filter(counts, np.maximum(width, 0.7), mode="reflect")
    if len(centres) == 1:
        axes.plot(centres[0], density / density.max(), color=colour)
        axes.set(ylim=(0, 1.1), yticks=[])
        return
    descending = np.sort(density.ravel())[::-1]
    levels = descending[np.searchsorted(np.cumsum(descending) / descending.sum(), _LEVELS)]
    for level in levels:
        axes.contourf(*centres, density.T, [level, np.inf], colors=colour, alpha=0.25)
    axes.contour(*centres, density.T, np.unique(levels), colors=colour, linewidths=0.8)


def _label(axes: Any, x: str, y: str) -> None:
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    axes.locator_params(axis="both" if len(axes.get_yticks()) else "x", nbins=3)
    axes.tick_params(labelbottom=bool(x), labelleft=bool(y), labelsize=8)
