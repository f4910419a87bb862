"""Corner plots, drawn by GetDist."""

from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import numpy as np

from jaxemu.core.checks import unknown_name

if TYPE_CHECKING:
    from getdist import MCSamples
    from matplotlib.figure import Figure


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
    from getdist import plots
    from matplotlib import pyplot

    if not chains or not all(hasattr(chain, "keys") for chain in chains.values()):
        raise ValueError('Give each chain under a label: corner({"label": chain}).')
    first = next(iter(chains.values()))
    shared = [name for name in first if all(name in chain for chain in chains.values())]
    names = list(shared if names is None else names)
    if unknown := [name for name in names if name not in shared]:
        raise ValueError(unknown_name(unknown[0], shared))
    if not names:
        raise ValueError("There is no parameter to plot.")

    # GetDist reads names as LaTeX and as patterns, so it gets stand-ins and the text is set after.
    keys = {f"p{index}": name for index, name in enumerate(names)}
    marks = {key: truth[name] for key, name in keys.items() if truth and name in truth}
    colours = [f"C{index}" for index in range(len(chains))]
    plotter = plots.get_subplot_plotter(subplot_size=max(1.8, 3.5 / len(names)))
    plotter.triangle_plot(
        [_samples(chain, keys) for chain in chains.values()],
        filled=True,
        contour_colors=colours,
        markers=marks,
        legend_labels=[],
        param_limits={key: _span(chains, name, marks.get(key)) for key, name in keys.items()},
    )
    for index, name in enumerate(names):
        plotter.subplots[-1, index].set_xlabel(name, parse_math=False)
        plotter.subplots[index, 0].set_ylabel(name if index else "", parse_math=False)
    if any(chains):
        lines = plotter.subplots[0, 0].lines[: len(chains)]
        for text in plotter.fig.legend(lines, list(chains), frameon=False).get_texts():
            text.set_parse_math(False)
    pyplot.close(plotter.fig)  # or pyplot would keep it alive, and a notebook show it twice
    return plotter.fig


def _samples(chain: Mapping[str, np.ndarray], keys: Mapping[str, str]) -> "MCSamples":
    """The draws as GetDist holds them, each name under its key."""
    from getdist import MCSamples

    columns = {key: np.asarray(chain[name], float) for key, name in keys.items()}
    if constant := [keys[key] for key, draws in columns.items() if not np.ptp(draws)]:
        raise ValueError(
            f"{constant[0]} has the same value in every draw. Leave it out of `names`."
        )
    # With these as edges, a posterior that runs into a prior's edge does not fade out before it.
    ranges = {key: (draws.min(), draws.max()) for key, draws in columns.items()}
    settings = {"smooth_scale_1D": 0.3}  # in standard deviations; the automatic width fails if flat
    with redirect_stdout(None):  # GetDist reports that it removed no burn-in
        return MCSamples(
            samples=list(columns.values()), names=list(keys), ranges=ranges, settings=settings
        )


def _span(
    chains: Mapping[str, Mapping[str, np.ndarray]], name: str, truth: float | None
) -> tuple[float, float]:
    """The ends of an axis that shows 99.9% of each chain, and the truth."""
    ends = [end for chain in chains.values() for end in np.quantile(chain[name], [0.0005, 0.9995])]
    if truth is not None:
        margin = 0.03 * np.ptp([*ends, truth])
        ends += [truth - margin, truth + margin]
    return min(ends), max(ends)
