"""The figures of Heitmann et al. (2009), for any emulator. Each returns a Matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxemu.analysis import Validation, sweeps
from jaxemu.core.function import as_model
from jaxemu.core.space import Parameters, Space
from jaxemu.emulator.emulator import Emulator
from jaxemu.gp.process import spans
from jaxemu.report.canvas import BLUE, GREY, ORANGE, Layout, grid, plain, shades

MOST_PARAMETERS = 12
_MOST_CURVES = 200


def plot_design(
    space: Space, theta: Parameters, derived: Mapping[str, ArrayLike] | None = None
) -> Figure:
    """Figure 6: the design in every pair of parameters, with any `derived` ones in orange."""
    own = list(zip(space.names, np.asarray(space.stack(theta)).T, strict=True))[:MOST_PARAMETERS]
    columns: list[tuple[str, Any]] = own + list((derived or {}).items())
    columns += [("run", np.arange(len(own[0][1])))] * (len(columns) == 1)
    side = len(columns) - 1
    size = min(2.2, 10 / side)
    figure, axes = grid(side, side, size, size, sharex="col", sharey="row")
    for (row, column), panel in np.ndenumerate(axes):
        if column > row:
            panel.remove()
            continue
        (x_name, x), (y_name, y) = columns[column], columns[row + 1]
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
    figure, axes = grid(1, len(layout.shown), sharey=emulator.transform == "log")
    for panel, i in zip(axes[0], layout.shown, strict=True):
        panel.plot(layout.x, curves[:, i].T, color=BLUE, alpha=0.4, linewidth=0.7, **layout.style)
        panel.set(title=plain(layout.slices[i]), yscale=emulator.transform or "linear")
    axes[0, 0].set_ylabel(plain(layout.y_label))
    layout.label_x(axes)
    return figure


def plot_basis(emulator: Emulator, layout: Layout | None = None, components: int = 5) -> Figure:
    """Figure 8: the mean and the leading components. With a baseline, of the difference from it."""
    layout, basis = layout or Layout.by_index(emulator.shape), emulator.layers[0].basis
    parts = layout.curves(np.vstack([basis.mean, basis.vectors[:components]]))
    columns = min(3, len(parts))
    figure, axes = grid(-(-len(parts) // columns), columns, height=2.3)
    layout.label_x(axes)
    for number, (panel, part) in enumerate(zip(axes.flat, parts, strict=False)):
        for i, colour in zip(layout.shown, shades(len(layout.shown)), strict=True):
            panel.plot(
                layout.x, part[i], color=colour, label=plain(layout.slices[i]), **layout.style
            )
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
    figure, axes = grid(1, len(layout.shown), sharey=True)
    for panel, i in zip(axes[0], layout.shown, strict=True):
        for band, alpha, label in ((1, 0.25, "middle 90%"), (2, 0.6, "middle 50%")):
            edges, look = (levels[band, i], levels[-1 - band, i]), {"alpha": alpha, "label": label}
            if layout.style:
                panel.vlines(layout.x, *edges, color=BLUE, linewidth=10, **look)
            else:
                panel.fill_between(layout.x, *edges, color=BLUE, linewidth=0, **look)
        extremes = panel.plot(layout.x, levels[[0, -1], i].T, ":", color=GREY, **layout.style)
        extremes[0].set_label("extremes")
        panel.axhline(0, color="black", linewidth=0.5)
        panel.set_title(plain(layout.slices[i]))
    axes[0, 0].set_ylabel(error_label(validation))
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    layout.label_x(axes)
    return figure


def error_label(validation: Validation) -> str:
    return "error [%]" if validation.relative else "error [% of the spread]"


def plot_sweeps(
    model: Any, layout: Layout | None = None, space: Space | None = None, log: bool | None = None
) -> Figure:
    """Figure 10: the change in the output as each parameter goes from low (light) to high (dark).

    `log` shows the change in its logarithm, which is the default under a log transform.
    """
    space, found = space or model.space, sweeps(model, space)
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
    space, count = emulator.space, min(components, sum(emulator.gp.sizes))
    if names is None:
        reach = np.ptp(sweeps(emulator.weights, space).outputs[..., :count], axis=1).sum(axis=1)
        names = [space.names[i] for i in np.argsort(-reach)[:2]]
    if not (0 < len(names) == len(set(names) & set(space.names)) <= 2):
        raise ValueError(f"Choose one or two of {', '.join(space.names)}; got {names}.")
    varied, steps = [space.names.index(name) for name in names], np.linspace(0, 1, 16)
    unit = np.full((*[len(steps)] * len(varied), len(space.names)), 0.5)
    unit[..., varied] = np.stack(np.meshgrid(*[steps] * len(varied)), axis=-1)
    theta = space.from_unit(unit)
    weights, places = np.asarray(emulator.weights(theta)), np.moveaxis(theta[..., varied], -1, 0)
    figure, axes = grid(1, count, 2.4, 2.7, sharey=len(varied) == 2)
    for number, panel in enumerate(axes[0]):
        if len(varied) == 2:
            filled = panel.contourf(*places, weights[..., number], levels=12, cmap="viridis")
            bar = figure.colorbar(filled, location="bottom")
            bar.locator = MaxNLocator(3)
            bar.ax.tick_params(labelsize=8)
        else:
            panel.plot(places[0], weights[:, number], color=BLUE)
        panel.set(title=f"weight {number + 1}", xlabel=plain(names[0]))
        _scale_like(space, panel, **dict(zip("xy", names, strict=False)))
    axes[0, 0].set_ylabel(plain(names[1]) if len(varied) == 2 else "")
    return figure


def plot_correlations(emulator: Emulator, components: int = 5) -> Figure:
    """Figure 14: the posterior of each kernel's rho; near 1, a parameter does little.

    Components that share a kernel share a panel. Without draws, the best fit is shown alone.
    """
    process = emulator.gp
    posterior = emulator.runs.posterior if emulator.runs else None
    groups = [span for span in spans(process.sizes) if span.start < components]
    inputs, names = process.x.shape[1], [plain(name) for name in emulator.space.names]
    names += [f"mixture {i + 1}" for i in range(inputs - len(names))]
    figure, axes = grid(1, len(groups), 2.4, 3.0, sharey=True)
    for group, (panel, span) in enumerate(zip(axes[0], groups, strict=True)):
        if posterior is not None:
            look = {"whis": (0, 100), "medianprops": {"color": ORANGE}, "boxprops": {"color": BLUE}}
            panel.boxplot(posterior.rho[:, group], positions=range(inputs), **look)
        else:
            panel.plot(process.hyper.rho[group], "o", color=BLUE)
        panel.set_xticks(range(inputs), names, rotation=90)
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
