"""One self-contained HTML report for any kind of model."""

import os
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxemu import analysis
from jaxemu.analysis import gaps
from jaxemu.core.atomic import atomic_write
from jaxemu.core.model import Fitted, require_engine, require_model
from jaxemu.cosmo.background import last_scattering_distance
from jaxemu.cosmo.power.spectrum import PowerSpectrum
from jaxemu.covariance import CovarianceEmulator
from jaxemu.emulator.emulator import Emulator
from jaxemu.report import of_covariance, of_emulator
from jaxemu.report.layout import Layout
from jaxemu.report.of_emulator import Tested
from jaxemu.report.page import Content, render
from jaxemu.report.verdict import Finding


class _Request(NamedTuple):
    """The validation that the caller asked for."""

    test: tuple[Any, ...] | None
    test_noise: ArrayLike | None
    folds: int | None
    progress: bool

    def require_test_of(self, *lengths: int) -> None:
        """Refuse a test set that is not a tuple of one of these lengths."""
        if self.test is not None and len(self.test) not in lengths:
            raise ValueError(
                "test must be (theta, outputs), or for a spectrum (theta, k, z, power)."
            )


def write_report(
    model: Fitted,
    path: str | os.PathLike[str],
    *,
    test: tuple[Any, ...] | None = None,
    test_noise: ArrayLike | None = None,
    folds: int | None = None,
    layout: Layout | None = None,
    title: str = "Emulator report",
    progress: bool = True,
) -> list[Finding]:
    """Validate a Model or a power spectrum, write the report to `path`, and return its verdict.

    Args:
        path: The HTML file to write.
        test: Runs that the fit never saw, as (theta, outputs). A power spectrum also takes
            (theta, k, z, power), in the units of its training data.
        test_noise: The standard deviations of the test runs' outputs, given as `noise` is to `fit`.
        folds: Also validate by this many new fits; see `analysis.k_fold`.
        layout: How to draw the outputs; by default as `Layout.of` finds, or against k.
    """
    if test_noise is not None and test is None:
        raise ValueError("test_noise describes the test runs, but there are none.")
    with jax.enable_x64():
        content = _describe(model, layout, _Request(test, test_noise, folds, progress))
    page = render(title, content, model.info)
    with atomic_write(path) as file:
        file.write(page.encode())
    return content.verdict


def power_layout(k: ArrayLike, z: ArrayLike, units: str = "1/Mpc") -> Layout:
    """Outputs against k, one slice for each redshift, drawn as k^3 P / (2 pi^2)."""
    x = np.ravel(k)
    slices = tuple(f"z = {value:.3g}" for value in np.ravel(z))
    return Layout(x, f"k [{units}]", slices, "k³ P / 2π²", True, x**3 / (2 * np.pi**2))


def _tested(
    model: Any, fitted: Emulator | None, theta: Any, y: Any, noise: Any, layout: Layout
) -> Tested:
    """Score `model` on the test runs.

    If the runs of the emulator `fitted` were noisy and the test runs declare no noise, they are
    also scored with the training runs' median noise.
    """
    validation = analysis.on_test_set(model, theta, y, noise)
    if noise is not None or fitted is None or fitted.runs is None or fitted.runs.noise is None:
        return Tested(validation, layout)
    (usual,) = gaps.quantiles(np.where(np.isnan(fitted.y), np.nan, fitted.runs.noise), [0.5])
    usual = usual if usual.shape == model.shape else np.nanmedian(usual)
    # The scored runs are in the model's order, with NaN for whatever was missing.
    theta = validation.theta
    y = validation.truth
    usual = np.nan_to_num(usual) * (y if fitted.transform == "log" else np.ones(np.shape(y)))
    return Tested(validation, layout, analysis.on_test_set(model, theta, y, usual))


@singledispatch
def _describe(given: Any, layout: Layout | None, request: _Request) -> Content:
    """The content of the report. A kind of model that needs another layout registers below."""
    model = require_model(given)
    request.require_test_of(2)
    layout = layout or Layout.of(model)
    tested = []
    if request.test is not None:
        theta, y = request.test
        tested = [_tested(model, model.engine, theta, y, request.test_noise, layout)]
    if model.engine is None and not request.folds:
        _require_fit(layout, model.shape)
        return of_emulator.describe_parts(model, layout, tested, model.info)
    return _of_engine(model, layout, {}, tested, request)


@_describe.register
def _of_power(pk: PowerSpectrum, layout: Layout | None, request: _Request) -> Content:
    request.require_test_of(2, 4)
    layout = layout or power_layout(*pk.own_grid, pk.units)
    tested = []
    if request.test is not None:
        theta, *grid, power = request.test
        k, z = grid or pk.own_grid
        on_grid = pk.at(k, z, pk.units)
        drawn = power_layout(k, z, pk.units)
        tested = [_tested(on_grid, pk.engine, theta, power, request.test_noise, drawn)]
    if pk.engine is None and not request.folds:
        return of_emulator.describe_parts(pk.at(*pk.own_grid, pk.units), layout, tested, pk.info)
    return _of_engine(pk, layout, _derived(pk), tested, request)


@_describe.register
def _of_covariance(model: CovarianceEmulator, layout: Layout | None, request: _Request) -> Content:
    request.require_test_of(2)
    if request.folds:
        raise ValueError("A covariance is cross-validated as it is fitted; give no folds.")
    if request.test_noise is not None:
        raise ValueError("A covariance is tested on true matrices; give no test_noise.")
    return of_covariance.describe(model, layout, request.test)


def _of_engine(
    model: Fitted, layout: Layout, derived: dict[str, Any], tested: list[Tested], request: _Request
) -> Content:
    """The report of a model that has one emulator behind it, with folds if they were asked for."""
    emulator = require_engine(model, "Validation by folds")
    _require_fit(layout, emulator.shape)
    if request.folds:
        folded = analysis.k_fold(emulator, request.folds, progress=request.progress)
        tested = [*tested, Tested(folded, layout)]
    return of_emulator.describe(emulator, layout, derived, tested, model.info)


def _require_fit(layout: Layout, shape: tuple[int, ...]) -> None:
    if layout.size != np.prod(shape) or len(layout.names or range(layout.size)) != layout.size:
        raise ValueError(f"The layout does not fit outputs of shape {shape}.")


def _derived(pk: PowerSpectrum) -> dict[str, Any]:
    """The three derived parameters of Heitmann et al.'s (2009) Figure 6, if the CMB sets h."""
    if "cmb" not in dict(pk.parameters.fixed).values():
        return {}
    values = pk.parameters.values(pk.emulator.theta)
    distance = last_scattering_distance(values["omega_m"], values["omega_b"])
    columns = {"Omega_m": values["Omega_m"], "h": values["h"], "d_ls [Gpc]": distance / 1000}
    return {name: column for name, column in columns.items() if np.ndim(column)}
