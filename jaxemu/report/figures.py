"""The figures of a model and its runs. Each function returns a Matplotlib figure.

Figure numbers are those of Heitmann et al. (2009), whose plots these repeat for any emulator.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxemu.analysis import SobolIndices, Sweeps, gaps, sweeps
from jaxemu.core.function import as_model
from jaxemu.core.space import Parameters, Space
from jaxemu.emulator.emulator import Emulator
from jaxemu.gp.process import spans
from jaxemu.gp.uncertainty import chosen_runs
from jaxemu.report.canvas import (
    BLUE,
    ORANGE,
    curve_panels,
    grid,
    label_x,
    output_rows,
    plain,
    shades,
    wrapped,
)
from jaxemu.report.layout import Curve, Layout

_NAMED_LINES = 10  # parameters in a plot of Sobol indices
MOST_PARAMETERS = 12  # that get panels
MOST_CURVES = 200  # training runs that are drawn as curves
MOST_DOTS = 1000  # and as points of the design
_WEIGHT_STEPS = 16  # along each parameter in a plot of the weights


def plot_design(
    space: Space, theta: Parameters, derived: Mapping[str, ArrayLike] | None = None
) -> Figure:
    """Figure 6: the design in every pair of parameters, with any `derived` ones in orange."""
    own = list(zip(space.names, np.asarray(space.stack(theta)).T, strict=True))[:MOST_PARAMETERS]
    columns: list[tuple[str, Any]] = own + list((derived or {}).items())
    runs = len(own[0][1])
    if len(columns) == 1:
        columns.append(("run", np.arange(runs)))
    drawn = chosen_runs(runs, MOST_DOTS)
    columns = [(name, np.asarray(values)[drawn]) for name, values in columns]
    dot = 4 if runs <= MOST_CURVES else 1.5
    side = len(columns) - 1
    size = min(2.2, 10 / side)
    figure, axes = grid(side, side, size, size, sharex="col", sharey="row")
    for (row, column), panel in np.ndenumerate(axes):
        if column > row:
            panel.remove()
            continue
        (x_name, x) = columns[column]
        (y_name, y) = columns[row + 1]
        panel.plot(x, y, ".", markersize=dot, color=BLUE if row + 1 < len(own) else ORANGE)
        _scale_like(space, panel, x=x_name, y=y_name)
        for axis in (panel.xaxis, panel.yaxis):
            few = {"numticks": 4} if axis.get_scale() == "log" else {"nbins": 3}
            axis.get_major_locator().set_params(**few)
        panel.set_xlabel(plain(x_name) if row == side - 1 else "")
        panel.set_ylabel(plain(y_name) if column == 0 else "")
    return figure


def plot_runs(emulator: Emulator, layout: Layout | None = None) -> Figure:
    """Figure 7: the outputs of the training runs. An output that stands alone gets a histogram."""
    layout = layout or Layout.of(emulator)
    rows = chosen_runs(len(emulator.theta), MOST_DOTS if layout.is_apart else MOST_CURVES)
    y = emulator(emulator.theta[rows]) if emulator.runs is None else emulator.y[rows]
    factor = np.broadcast_to(layout.y_factor, (len(layout.slices), len(layout.x)))[None]
    if layout.is_apart:
        figure, axes = wrapped(len(layout.curves), height=2.1)
        for curve, panel in zip(layout.curves, axes, strict=True):
            _histogram(panel, curve.of(y) * curve.of(factor), emulator.is_logarithmic)
            panel.set_title(plain(curve.title or layout.y_label), fontsize=10)
            panel.set_ylabel("runs" if panel.get_subplotspec().is_first_col() else "")
        return figure
    # Only slices of one named quantity are sure to have the same units.
    same_units = emulator.is_logarithmic and layout.y_label != "output" and not layout.breaks
    figure, panels = curve_panels(layout, plain(layout.y_label), sharey=same_units)
    for curve, panel in panels:
        values = curve.of(y) * curve.of(factor)
        # A value between two gaps is on no line, so it needs a marker.
        style = curve.style or ({"marker": ".", "markersize": 1} if np.isnan(values).any() else {})
        panel.plot(curve.x, values.T, color=BLUE, alpha=0.4, linewidth=0.7, **style)
        panel.set_yscale(emulator.transform or "linear")
    return figure


def _histogram(panel: Any, values: np.ndarray, log: bool) -> None:
    values = values[~np.isnan(values)]
    log = log and len(values) > 0 and values.max() > 30 * values.min()
    scaled = np.log(values) if log else values
    # An output that varies only by rounding has no room for several bins.
    centre = scaled[0] if len(scaled) else 0.0
    is_constant = np.allclose(scaled, centre, rtol=1e-12, atol=0)
    bins = centre + (abs(centre) or 1) * np.array([-0.05, 0.05]) if is_constant else 12
    counts, edges = np.histogram(scaled, bins)
    panel.stairs(counts, np.exp(edges) if log else edges, fill=True, color=BLUE, alpha=0.6)
    panel.yaxis.get_major_locator().set_params(integer=True, nbins=3)
    if log:
        panel.set_xscale("log")
        panel.minorticks_off()


def plot_basis(emulator: Emulator, layout: Layout | None = None, components: int = 5) -> Figure:
    """Figure 8: the mean and the leading components. With a baseline, of the difference from it.

    Outputs that may differ in their units are divided by their spread, and have no mean drawn.
    """
    layout = layout or Layout.of(emulator)
    basis = emulator.layers[0].basis
    curves = layout.curves
    parts = np.asarray(basis.vectors[:components])
    titles = [f"component {number + 1}" for number in range(len(parts))]
    if in_own_units(emulator, layout):
        parts = np.vstack([basis.mean, parts])
        titles.insert(0, "mean")
    elif not emulator.is_logarithmic:
        spread = np.hypot.reduce(np.asarray(basis.vectors))
        parts = parts / np.where(spread > 0, spread, 1)
    if emulator.empty is not None:
        parts = np.where(emulator.empty, np.nan, parts)
    if layout.is_apart:
        shown = np.hstack([curve.of(parts) for curve in curves]).T
        reach = float(gaps.largest(abs(shown), None)) or 1.0
        return _heat_map(curves, shown, titles, "RdBu_r", (-reach, reach))
    figure, axes = wrapped(len(parts), height=2.3)
    for number, (panel, title) in enumerate(zip(axes, titles, strict=True)):
        for curve, colour in zip(curves, shades(len(curves)), strict=True):
            values = curve.of(parts)[number]
            panel.plot(curve.x, values, color=colour, label=plain(curve.title), **curve.style)
        panel.set_title(title)
        label_x(layout, panel, named=panel.get_subplotspec().is_last_row())
    if len(curves) > 1:
        axes[0].legend(frameon=False, fontsize=8)
    return figure


def in_own_units(emulator: Emulator, layout: Layout) -> bool:
    """Whether `plot_basis` can draw all the outputs on one axis as they are."""
    if layout.is_apart or layout.breaks:
        return False
    return emulator.is_logarithmic or len(layout.slices) == 1


def _heat_map(
    curves: Sequence[Curve],
    values: np.ndarray,
    columns: Sequence[str],
    colours: str,
    limits: tuple[float, float],
) -> Figure:
    """A number without units for each output that stands alone, in each of the `columns`."""
    figure, (panel,) = output_rows(curves)
    figure.set_figheight(figure.get_figheight() + 0.5)
    image = panel.imshow(values, cmap=colours, clim=limits, aspect="auto", interpolation="nearest")
    panel.set_xticks(range(len(columns)), [plain(name, 16) for name in columns])
    panel.tick_params(axis="x", labelrotation=45)
    for label in panel.get_xticklabels():
        label.set(horizontalalignment="right", rotation_mode="anchor")
    figure.colorbar(image, ticks=MaxNLocator(4)).ax.tick_params(labelsize=8)
    return figure


def plot_sweeps(
    model: Any, layout: Layout | None = None, space: Space | None = None, log: bool | None = None
) -> Figure:
    """Figure 10: the change in the output as each parameter goes from low (light) to high (dark).

    `log` shows the change in its logarithm, which is the default under a log transform.
    """
    own = as_model(model)
    found = sweeps(model, space)
    if layout is None:
        values = np.concatenate(found.outputs)
        layout = Layout.of_outputs(values, own.x, own.output_names)
    log = own.is_logarithmic if log is None else log
    return draw_sweeps(found, space or own.space, layout, layout.curves, log)


def draw_sweeps(
    found: Sweeps, space: Space, layout: Layout, curves: Sequence[Curve], log: bool
) -> Figure:
    """`plot_sweeps`, with a row for each of the `curves`."""
    changes = np.log(found.outputs / found.at_centre) if log else found.outputs - found.at_centre
    names = space.names[:MOST_PARAMETERS]
    change = f"change{' in ln' if log else ''}"
    if layout.is_apart and len(curves) > 1:
        return _sweeps_apart(changes, names, curves, change)
    width = min(3.4, 12 / len(names))
    share = {"sharex": "col" if layout.is_apart else "row", "sharey": "row"}
    figure, axes = grid(len(curves), len(names), width, 2.1, **share)
    for (row, column), panel in np.ndenumerate(axes):
        curve = curves[row]
        values = curve.of(changes[column])
        if layout.is_apart:  # one number is drawn against the parameter itself
            panel.plot(found.values[column], values, color=BLUE, **curve.style)
            _scale_like(space, panel, x=names[column])
        else:
            panel.set_prop_cycle(color=shades(len(values)))
            panel.plot(curve.x, values.T, linewidth=1, **curve.style)
            is_last = row == len(curves) - 1
            label_x(layout, panel, named=is_last)
            panel.tick_params(labelbottom=is_last or bool(layout.breaks))
        panel.set_title(plain(names[column], 18) if row == 0 else "")
    for panel, curve in zip(axes[:, 0], curves, strict=True):
        panel.set_ylabel(f"{plain(curve.title, 22)}\n{change}".strip())
    return figure


def _sweeps_apart(
    changes: np.ndarray, names: Sequence[str], curves: Sequence[Curve], label: str
) -> Figure:
    """A panel for each output, with a line for each parameter."""
    figure, axes = wrapped(len(curves), height=2.2)
    steps = np.linspace(0, 1, changes.shape[1])
    for curve, panel in zip(curves, axes, strict=True):
        values = np.hstack([curve.of(own) for own in changes[: len(names)]])
        lines = panel.plot(steps, values)
        for line in lines[_NAMED_LINES:]:  # the colours repeat
            line.set_linestyle("--")
        panel.set_xticks([0, 0.5, 1], ["low", "middle", "high"])
        panel.set_title(plain(curve.title), fontsize=10)
        panel.set_ylabel(label if panel.get_subplotspec().is_first_col() else "")
    _legend_below(figure, lines, names)
    return figure


def _legend_below(figure: Figure, lines: Sequence[Any], names: Sequence[str]) -> None:
    labels = [plain(name, 16) for name in names]
    columns = int(figure.get_figwidth() / (0.6 + 0.09 * max(map(len, labels))))  # in inches
    figure.set_figheight(figure.get_figheight() + 0.25 * -(-len(names) // columns))
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)


def plot_weights(
    emulator: Emulator, names: Sequence[str] | None = None, components: int = 5
) -> Figure:
    """Figure 11: the leading weights over two parameters, with the others in mid-range.

    By default these are the two that move the weights most.
    """
    space = emulator.space
    count = min(components, sum(emulator.gp.sizes))
    if names is None:
        reach = np.ptp(sweeps(emulator.weights, space).outputs[..., :count], axis=1).sum(axis=1)
        names = [space.names[i] for i in np.argsort(-reach)[:2]]
    if not (0 < len(names) == len(set(names) & set(space.names)) <= 2):
        raise ValueError(f"Choose one or two of {', '.join(space.names)}; got {names}.")
    varied = [space.names.index(name) for name in names]
    mesh = np.meshgrid(*[np.linspace(0, 1, _WEIGHT_STEPS) for _ in varied])
    unit = np.full((*mesh[0].shape, len(space.names)), 0.5)
    unit[..., varied] = np.stack(mesh, axis=-1)
    theta = space.from_unit(unit)
    weights = np.asarray(emulator.weights(theta))
    places = [theta[..., i] for i in varied]
    figure, axes = grid(1, count, 2.4, 2.7, sharey=len(varied) == 2)
    for number, panel in enumerate(axes[0]):
        if len(varied) == 2:
            filled = panel.contourf(*places, weights[..., number], levels=12, cmap="viridis")
            bar = figure.colorbar(filled, location="bottom", ticks=MaxNLocator(3))
            bar.ax.tick_params(labelsize=8)
        else:
            panel.plot(places[0], weights[:, number], color=BLUE)
        panel.set(title=f"weight {number + 1}", xlabel=plain(names[0]))
        _scale_like(space, panel, **dict(zip("xy", names, strict=False)))
    axes[0, 0].set_ylabel(plain(names[1]) if len(varied) == 2 else "")
    return figure


def plot_correlations(emulator: Emulator, components: int = 5) -> Figure:
    """Figure 14: the posterior of each kernel's correlation parameters rho.

    Where rho is near 1, the weights change slowly with that parameter.
    Components that share a kernel share a panel. Without draws, the best fit is shown alone.
    """
    process = emulator.gp
    posterior = emulator.runs.posterior if emulator.runs else None
    groups = [span for span in spans(process.sizes) if span.start < components]
    names = [plain(name) for name in emulator.space.names]
    names += [f"mixture {i + 1}" for i in range(process.x.shape[1] - len(names))]
    figure, axes = grid(1, len(groups), 2.4, 3.0, sharey=True)
    for group, (panel, span) in enumerate(zip(axes[0], groups, strict=True)):
        if posterior is not None:
            look = {"whis": (0, 100), "medianprops": {"color": ORANGE}, "boxprops": {"color": BLUE}}
            panel.boxplot(posterior.rho[:, group], positions=range(len(names)), **look)
        else:
            panel.plot(process.hyper.rho[group], "o", color=BLUE)
        panel.set_xticks(range(len(names)), names, rotation=90)
        shared = f"s {span.start + 1} to" if span.stop > span.start + 1 else ""
        panel.set_title(f"component{shared} {span.stop}")
    axes[0, 0].set(ylabel="rho", ylim=(-0.03, 1.03))
    return figure


def _scale_like(space: Space, panel: Any, **names: str) -> None:
    """Make the x or y axis logarithmic if its parameter is, and spans a decade."""
    for axis, name in names.items():
        limits = space.limits.get(name)
        if limits and limits.power == 0 and not limits.plus and 0 < 10 * limits.low <= limits.high:
            panel.set(**{f"{axis}scale": "log"})


def plot_sobol(indices: SobolIndices, names: Sequence[str], layout: Layout | None = None) -> Figure:
    """Total (solid) and first-order (dotted) indices of the parameters that matter most.

    Outputs that stand alone get a map of their total indices.
    """
    layout = layout or Layout.by_index(indices.total.shape[1:])
    return draw_sobol(indices, names, layout, layout.curves)


def draw_sobol(
    indices: SobolIndices, names: Sequence[str], layout: Layout, curves: Sequence[Curve]
) -> Figure:
    """`plot_sobol`, for these `curves`."""
    first, total = indices
    leading = np.argsort(-gaps.largest(total.reshape(len(total), -1), 1))[:_NAMED_LINES]
    names = [names[i] for i in leading]
    if layout.is_apart:
        shown = np.hstack([curve.of(total[leading]) for curve in curves]).T
        return _heat_map(curves, shown, names, "Blues", (0, 1))
    figure, panels = curve_panels(layout, "share of the variance")
    for curve, (_, panel) in zip(curves, panels, strict=True):
        lines = panel.plot(curve.x, curve.of(total[leading]).T, **curve.style)
        for line, alone in zip(lines, curve.of(first[leading]), strict=True):
            panel.plot(curve.x, alone, ":", color=line.get_color())
        panel.set_ylim(-0.03, 1.03)
    _legend_below(figure, lines, names)
    return figure


def plot_correlation_matrix(covariance: ArrayLike) -> Figure:
    """A covariance matrix, scaled to ones on its diagonal."""
    matrix = np.asarray(covariance, dtype=float)
    std = np.sqrt(matrix.diagonal())
    figure, ((panel,),) = grid(1, 1, height=4.2)
    image = panel.imshow(matrix / np.outer(std, std), cmap="RdBu_r", vmin=-1, vmax=1)
    figure.colorbar(image, label="correlation")
    panel.set(xlabel="bin", ylabel="bin")
    return figure
