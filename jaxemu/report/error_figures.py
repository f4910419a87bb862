"""The figures of held-out errors and of missing values. Each function returns a Matplotlib figure.

Figure numbers are those of Heitmann et al. (2009).
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Bool
from matplotlib.figure import Figure
from scipy.special import erf

from jaxemu.analysis import Validation, gaps
from jaxemu.analysis.scores import flat
from jaxemu.gp.uncertainty import chosen_runs
from jaxemu.report.canvas import (
    BLUE,
    GREY,
    ORANGE,
    curve_panels,
    grid,
    label_x,
    output_rows,
    plain,
    tidy,
)
from jaxemu.report.layout import MOST_POINTS, Layout

_LEVELS = (0, 0.05, 0.25, 0.75, 0.95, 1)
_BANDS = ((1, 0.25, "middle 90%"), (2, 0.6, "middle 50%"))  # the level, the opacity and the label
_SIGMAS = np.linspace(0, 4, 33)
_MOST_DOTS = 500  # runs that are drawn, besides the worst
_WORST_DOTS = 20
_MOST_CELLS = 300  # along each side of the map of missing values


def error_label(validation: Validation) -> str:
    """The axis label for a validation's errors."""
    return "error [%]" if validation.relative else "error [% of the spread]"


def plot_errors(validation: Validation, layout: Layout | None = None) -> Figure:
    """Figure 9: the middle 50% and 90% of the errors, and their extremes."""
    layout = layout or _layout_of(validation)
    if layout.is_apart:
        figure, (panel,) = output_rows(layout.curves)
        errors = np.hstack([curve.of(validation.error) for curve in layout.curves])
        levels = 100 * gaps.quantiles(errors, _LEVELS)
        rows = np.arange(errors.shape[1])
        for band, alpha, label in _BANDS:
            low, high = levels[[band, -1 - band]]
            panel.hlines(rows, low, high, color=BLUE, linewidth=10, alpha=alpha, label=label)
        panel.plot(levels[[0, -1]].ravel(), np.tile(rows, 2), "|", color=GREY, label="extremes")
        panel.axvline(0, color="black", linewidth=0.5)
        panel.set_xlabel(error_label(validation))
    else:
        figure, panels = curve_panels(layout, error_label(validation))
        for curve, panel in panels:
            levels = 100 * gaps.quantiles(curve.of(validation.error), _LEVELS)
            # A few outputs get bars, and many get a band.
            draw, width = (panel.vlines, 10) if curve.style else (panel.fill_between, 0)
            for band, alpha, label in _BANDS:
                low, high = levels[[band, -1 - band]]
                draw(curve.x, low, high, color=BLUE, linewidth=width, alpha=alpha, label=label)
            extremes = panel.plot(curve.x, levels[[0, -1]].T, ":", color=GREY, **curve.style)
            extremes[0].set_label("extremes")
            panel.axhline(0, color="black", linewidth=0.5)
    legend = panel.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _layout_of(validation: Validation) -> Layout:
    if validation.predicted is None:
        return Layout.by_index(validation.error.shape[1:])
    layout = Layout.of_outputs(validation.predicted, validation.x, validation.output_names)
    return layout._replace(wanted=validation.by_output.ranking)


def plot_coverage(validations: Sequence[Validation]) -> Figure:
    """The share of outputs within each number of error bars, beside that of a normal error."""
    figure, ((panel,),) = grid(1, 1)
    panel.plot(_SIGMAS, 100 * erf(_SIGMAS / 2**0.5), "--", color="black", label="ideal")
    for validation, colour in zip(validations, (BLUE, ORANGE, GREY), strict=False):
        panel.plot(_SIGMAS, _covered(validation.misses), color=colour, label=validation.method)
    panel.set(xlabel="error bars", ylabel="outputs within [%]")
    panel.legend(frameon=False)
    return figure


def _covered(misses: np.ndarray) -> np.ndarray:
    """The percentage of the `misses` within each of `_SIGMAS`. It is NaN if there are none."""
    counts, _ = np.histogram(abs(misses[~np.isnan(misses)]), np.r_[_SIGMAS, np.inf])
    return 100 * np.r_[0, np.cumsum(counts[:-1])] / (counts.sum() or np.nan)


def plot_output_coverage(validation: Validation, layout: Layout | None = None) -> Figure:
    """The share of each output's values within one and two error bars. The ideal is dashed."""
    layout = layout or _layout_of(validation)
    scores = validation.by_output
    shares = 100 * np.array([scores.within_1_sigma, scores.within_2_sigma])
    ideal = 100 * erf(np.array([1, 2]) / 2**0.5)
    looks = [{"color": ORANGE, "label": "one error bar"}, {"color": BLUE, "label": "two"}]
    if layout.is_apart:
        figure, (panel,) = output_rows(layout.curves)
        shown = np.hstack([curve.of(shares) for curve in layout.curves])
        for share, level, look in zip(shown, ideal, looks, strict=True):
            panel.plot(share, range(len(share)), "o", **look)
            panel.axvline(level, linestyle="--", linewidth=0.8, color=look["color"])
        panel.set(xlabel="values within [%]", xlim=(-3, 103))
    else:
        figure, panels = curve_panels(layout, "values within [%]")
        for curve, panel in panels:
            for share, level, look in zip(curve.of(shares), ideal, looks, strict=True):
                panel.plot(curve.x, share, linewidth=1, **look, **curve.style)
                panel.axhline(level, linestyle="--", linewidth=0.8, color=look["color"])
            panel.set_ylim(-3, 103)
    legend = panel.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_predicted(validation: Validation, output: str | int = 0) -> Figure:
    """One output's predictions against its true values, with their errors and their coverage.

    `output` is a name or a flat index. Runs that are missed by over two error bars are orange.
    """
    scores = validation.by_output
    if not scores[output]["count"]:
        raise ValueError(f"No value of output {output!r} was scored.")
    index = scores.names.index(output) if isinstance(output, str) else output
    arrays = validation.truth, validation.predicted, validation.error, validation.misses
    columns = np.array([flat(values)[:, index] for values in arrays])
    columns = columns[:, ~np.isnan(columns[2])]
    worst = np.argsort(-abs(columns[2]))[:_WORST_DOTS]
    drawn = np.union1d(chosen_runs(columns.shape[1], _MOST_DOTS), worst)
    truth, predicted, error, misses = columns[:, drawn]

    # The margins are fixed, since a report holds many of these and fitting them doubles the time.
    figure = Figure((5.2, 3.2))
    margins = {"left": 0.15, "right": 0.98, "bottom": 0.15, "top": 0.93, "wspace": 0.4}
    cells = figure.add_gridspec(2, 2, width_ratios=(3, 2), height_ratios=(3, 2), **margins)
    above = figure.add_subplot(cells[0, 0], ylabel="predicted")
    below = figure.add_subplot(cells[1, 0], xlabel="true", sharex=above)
    beside = figure.add_subplot(cells[:, 1], xlabel="error bars", ylabel="values within [%]")
    for panel in figure.axes:
        tidy(panel)
        panel.locator_params(nbins=4)
        panel.ticklabel_format(scilimits=(-2, 4))
    below.set_ylabel("error [%]" if validation.relative else "[% of spread]")
    above.tick_params(labelbottom=False)
    above.xaxis.offsetText.set_visible(False)
    ends = [truth.min(), truth.max()]
    if 0 < 30 * ends[0] < ends[1] and predicted.min() > 0:
        above.set(xscale="log", yscale="log")
        above.minorticks_off()
    above.plot(ends, ends, color="black", linewidth=0.5)
    below.axhline(0, color="black", linewidth=0.5)
    far = abs(misses) > 2
    for rows, colour in ((~far, BLUE), (far, ORANGE)):
        above.plot(truth[rows], predicted[rows], ".", markersize=4, color=colour)
        below.plot(truth[rows], 100 * error[rows], ".", markersize=4, color=colour)
    beside.plot(_SIGMAS, 100 * erf(_SIGMAS / 2**0.5), "--", color="black", label="ideal")
    beside.plot(_SIGMAS, _covered(columns[3]), color=BLUE)
    beside.legend(frameon=False, loc="lower right")
    return figure


def plot_each_run(values: ArrayLike, label: str, suspects: np.ndarray, runs: np.ndarray) -> Figure:
    """One number for each run, with the rows in `suspects` in orange.

    Of many runs, the highest in each stretch stands for the rest.
    """
    heights = np.asarray(values)
    stretches = np.array_split(np.arange(len(heights)), min(len(heights), MOST_POINTS))
    highest = [rows[np.nan_to_num(heights[rows]).argmax()] for rows in stretches]
    drawn = np.r_[np.setdiff1d(highest, suspects), suspects].astype(int)
    figure, ((panel,),) = grid(1, 1)
    colours = np.where(np.isin(drawn, suspects), ORANGE, BLUE)
    width = min(6, 200 / len(drawn) + 0.3)
    panel.vlines(runs[drawn], 0, heights[drawn], colors=colours, linewidth=width)
    panel.plot(runs[suspects], heights[suspects], "o", markersize=4, color=ORANGE)
    panel.set(xlabel="run", ylabel=label, ylim=(0, None))
    panel.xaxis.get_major_locator().set_params(integer=True)
    return figure


def plot_missing(missing: Bool[np.ndarray, "n m"], layout: Layout, runs: np.ndarray) -> Figure:
    """A map of the missing values, and the share of the runs that lack each output."""
    figure, ((left, right),) = grid(1, 2, 3.6)
    cells = missing
    for axis, length in enumerate(missing.shape):
        starts = np.unique(np.linspace(0, length, _MOST_CELLS, endpoint=False).astype(int))
        sizes = np.expand_dims(np.diff(np.r_[starts, length]), 1 - axis)
        cells = np.add.reduceat(cells, starts, axis, dtype=float) / sizes
    extent = (-0.5, missing.shape[1] - 0.5, len(runs) - 0.5, -0.5)
    # The square root keeps a lone gap visible in a cell that stands for many values.
    look = {"cmap": "Oranges", "vmin": 0, "vmax": 1.3, "interpolation": "nearest"}
    left.imshow(np.sqrt(cells), extent=extent, aspect="auto", **look)
    left.set(xlabel="flat output index", ylabel="run")
    left.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    ticks = np.unique(np.linspace(0, len(runs) - 1, 5).astype(int))
    left.set_yticks(ticks, map(str, runs[ticks]))

    share = 100 * missing.mean(0, keepdims=True)
    curves = layout._replace(wanted=np.argsort(-share[0], kind="stable")).curves
    if layout.is_apart:
        heights = [curve.of(share).item() for curve in curves]
        right.barh(range(len(curves)), heights, color=ORANGE)
        right.set_yticks(range(len(curves)), [plain(curve.title, 16) for curve in curves])
        right.set(xlabel="runs without it [%]", ylim=(len(curves) - 0.5, -0.5))
        return figure
    for curve in curves:
        right.plot(curve.x, curve.of(share)[0], label=plain(curve.title), **curve.style)
    label_x(layout, right)
    right.set(ylabel="runs without it [%]", ylim=(0, None))
    if len(curves) > 1:
        right.legend(frameon=False, fontsize=8)
    return figure
