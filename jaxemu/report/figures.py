"""The figures of a report. Each function returns a Matplotlib figure.

Figure numbers are those of Heitmann et al. (2009), whose plots these repeat for any emulator.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import erf

from jaxemu.analysis import SobolIndices, Validation, sweeps
from jaxemu.core.function import as_model
from jaxemu.core.space import Parameters, Space
from jaxemu.emulator.emulator import Emulator
from jaxemu.gp.process import spans
from jaxemu.report.canvas import BLUE, GREY, ORANGE, Layout, grid, plain, shades

_NAMED_LINES = 10  # parameters in a plot of Sobol indices
MOST_PARAMETERS = 12  # that get panels
_MOST_CURVES = 200  # training runs that are drawn
_WEIGHT_STEPS = 16  # along each parameter in a plot of the weights


def plot_design(
    space: Space, theta: Parameters, derived: Mapping[str, ArrayLike] | None = None
) -> Figure:
    """Figure 6: the design in every pair of parameters, with any `derived` ones in orange."""
    own = list(zip(space.names, np.asarray(space.stack(theta)).T, strict=True))[:MOST_PARAMETERS]
    columns: list[tuple[str, Any]] = own + list((derived or {}).items())
    if len(columns) == 1:
        columns.append(("run", np.arange(len(own[0][1]))))
    side = len(columns) - 1
    size = min(2.2, 10 / side)
    figure, axes = grid(side, side, size, size, sharex="col", sharey="row")
    for (row, column), panel in np.ndenumerate(axes):
        if column > row:
            panel.remove()
            continue
        (x_name, x) = columns[column]
        (y_name, y) = columns[row + 1]
        panel.plot(x, y, ".", markersize=4, color=BLUE if row + 1 < len(own) else ORANGE)
        _scale_like(space, panel, x=x_name, y=y_name)
        for axis in (panel.xaxis, panel.yaxis):
            few = {"numticks": 4} if axis.get_scale() == "log" else {"nbins": 3}
            axis.get_major_locator().set_params(**few)
        panel.set_xlabel(plain(x_name) if row == side - 1 else "")
        panel.set_ylabel(plain(y_name) if column == 0 else "")
    return figure


def plot_runs(emulator: Emulator, layout: Layout | None = None) -> Figure:
    """Figure 7: the outputs of the training runs."""
    layout = layout or Layout.by_index(emulator.shape)
    y = emulator(emulator.theta) if emulator.runs is None else emulator.y
    curves = layout.curves(y)[:_MOST_CURVES] * layout.y_factor
    figure, panels = layout.panels(plain(layout.y_label), sharey=emulator.transform == "log")
    for i, panel in panels.items():
        panel.plot(layout.x, curves[:, i].T, color=BLUE, alpha=0.4, linewidth=0.7, **layout.style)
        panel.set_yscale(emulator.transform or "linear")
    return figure


def plot_basis(emulator: Emulator, layout: Layout | None = None, components: int = 5) -> Figure:
    """Figure 8: the mean and the leading components. With a baseline, of the difference from it."""
    layout = layout or Layout.by_index(emulator.shape)
    basis = emulator.layers[0].basis
    parts = layout.curves(np.vstack([basis.mean, basis.vectors[:components]]))
    columns = min(3, len(parts))
    figure, axes = grid(math.ceil(len(parts) / columns), columns, height=2.3)
    layout.label_x(axes)
    for number, (panel, part) in enumerate(zip(axes.flat, parts, strict=False)):
        for i, colour in zip(layout.shown, shades(len(layout.shown)), strict=True):
            label = plain(layout.slices[i])
            panel.plot(layout.x, part[i], color=colour, label=label, **layout.style)
        panel.set_title(f"component {number}" if number else "mean")
    for panel in axes.flat[len(parts) :]:
        panel.remove()
    if len(layout.slices) > 1:
        axes[0, 0].legend(frameon=False, fontsize=8)
    return figure


def plot_errors(validation: Validation, layout: Layout | None = None) -> Figure:
    """Figure 9: the middle 50% and 90% of the errors, and their extremes."""
    layout = layout or Layout.by_index(validation.error.shape[1:])
    levels = np.quantile(100 * layout.curves(validation.error), [0, 0.05, 0.25, 0.75, 0.95, 1], 0)
    width = 10 if layout.style else 0  # a few outputs get bars, and many get a band
    figure, panels = layout.panels(error_label(validation))
    for i, panel in panels.items():
        draw = panel.vlines if layout.style else panel.fill_between
        for band, alpha, label in ((1, 0.25, "middle 90%"), (2, 0.6, "middle 50%")):
            low, high = levels[[band, -1 - band], i]
            draw(layout.x, low, high, color=BLUE, linewidth=width, alpha=alpha, label=label)
        extremes = panel.plot(layout.x, levels[[0, -1], i].T, ":", color=GREY, **layout.style)
        extremes[0].set_label("extremes")
        panel.axhline(0, color="black", linewidth=0.5)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def error_label(validation: Validation) -> str:
    """The axis label for a validation's errors."""
    return "error [%]" if validation.relative else "error [% of the spread]"


def plot_sweeps(
    model: Any, layout: Layout | None = None, space: Space | None = None, log: bool | None = None
) -> Figure:
    """Figure 10: the change in the output as each parameter goes from low (light) to high (dark).

    `log` shows the change in its logarithm, which is the default under a log transform.
    """
    found = sweeps(model, space)
    space = space or model.space
    layout = layout or Layout.by_index(found.at_centre.shape)
    log = as_model(model).is_logarithmic if log is None else log
    changes = np.log(found.outputs / found.at_centre) if log else found.outputs - found.at_centre
    names = space.names[:MOST_PARAMETERS]
    width = min(3.4, 12 / len(names))
    single = len(layout.x) == 1  # one number is drawn against the parameter itself
    share = {"sharex": "col" if single else True, "sharey": "row"}
    figure, axes = grid(len(layout.shown), len(names), width, 2.1, **share)
    for (row, column), panel in np.ndenumerate(axes):
        curves = layout.curves(changes[column])[:, layout.shown[row]]
        if single:
            panel.plot(found.values[column], curves, color=BLUE, **layout.style)
            _scale_like(space, panel, x=names[column])
        else:
            panel.set_prop_cycle(color=shades(len(curves)))
            panel.plot(layout.x, curves.T, linewidth=1, **layout.style)
        panel.set_title(plain(names[column]) if row == 0 else "")
    for panel, i in zip(axes[:, 0], layout.shown, strict=True):
        panel.set_ylabel(f"{plain(layout.slices[i])}\nchange{' in ln' if log else ''}".strip())
    if not single:
        layout.label_x(axes)
    return figure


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


def plot_coverage(validations: Sequence[Validation]) -> Figure:
    """The share of outputs within each number of error bars, beside that of a normal error."""
    figure, ((panel,),) = grid(1, 1)
    sigmas = np.linspace(0, 4, 33)
    panel.plot(sigmas, 100 * erf(sigmas / 2**0.5), "--", color="black", label="ideal")
    for validation, colour in zip(validations, (BLUE, ORANGE, GREY), strict=False):
        covered = [100 * validation.coverage(sigma) for sigma in sigmas]
        panel.plot(sigmas, covered, color=colour, label=validation.method)
    panel.set(xlabel="error bars", ylabel="outputs within [%]")
    panel.legend(frameon=False)
    return figure


def plot_each_run(values: ArrayLike, label: str, suspects: np.ndarray, runs: np.ndarray) -> Figure:
    """One number for each run, with the rows in `suspects` in orange."""
    heights = np.asarray(values)
    figure, ((panel,),) = grid(1, 1)
    colours = np.where(np.isin(np.arange(len(heights)), suspects), ORANGE, BLUE)
    panel.vlines(runs, 0, heights, colors=colours, linewidth=min(6, 200 / len(heights) + 0.3))
    panel.set(xlabel="run", ylabel=label, ylim=(0, None))
    panel.xaxis.get_major_locator().set_params(integer=True)
    return figure


def plot_sobol(indices: SobolIndices, names: Sequence[str], layout: Layout | None = None) -> Figure:
    """Total (solid) and first-order (dotted) indices of the parameters that matter most."""
    layout = layout or Layout.by_index(indices.total.shape[1:])
    first, total = map(layout.curves, indices)
    leading = np.argsort(-total.max(axis=(1, 2)))[:_NAMED_LINES]
    figure, panels = layout.panels("share of the variance")
    for i, panel in panels.items():
        lines = panel.plot(layout.x, total[leading, i].T, **layout.style)
        for line, curve in zip(lines, first[leading, i], strict=True):
            panel.plot(layout.x, curve, ":", color=line.get_color())
        panel.set_ylim(-0.03, 1.03)
    figure.legend(lines, [plain(names[i]) for i in leading], loc="outside right upper")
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
