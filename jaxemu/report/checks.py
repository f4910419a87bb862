"""Figures beyond the paper's: coverage, the error of each run, and Sobol indices."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.figure import Figure
from scipy.special import erf

from jaxemu.analysis import SobolIndices, Validation
from jaxemu.report.canvas import BLUE, GREY, ORANGE, Layout, grid, plain

_NAMED_LINES = 10


def plot_coverage(validations: Sequence[Validation]) -> Figure:
    """The share of outputs within so many error bars, beside what a normal error gives."""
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
    figure, axes = grid(1, len(layout.shown), sharey=True)
    for panel, i in zip(axes[0], layout.shown, strict=True):
        lines = panel.plot(layout.x, total[leading, i].T, **layout.style)
        for line, curve in zip(lines, first[leading, i], strict=True):
            panel.plot(layout.x, curve, ":", color=line.get_color())
        panel.set_title(plain(layout.slices[i]))
    axes[0, 0].set(ylabel="share of the variance", ylim=(-0.03, 1.03))
    figure.legend(lines, [plain(names[i]) for i in leading], loc="outside right upper")
    layout.label_x(axes)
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
