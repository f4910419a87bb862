"""One self-contained HTML report for any kind of model."""

import os
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxemu import analysis
from jaxemu.core.atomic import atomic_write
from jaxemu.core.model import Model
from jaxemu.cosmo.background import last_scattering_distance
from jaxemu.cosmo.power.grid import has_one_emulator, own_grid
from jaxemu.cosmo.power.spectrum import PowerSpectrum
from jaxemu.covariance import CovarianceEmulator
from jaxemu.emulator.emulator import Emulator
from jaxemu.report import of_covariance, of_emulator
from jaxemu.report.canvas import Layout
from jaxemu.report.of_emulator import Tested
from jaxemu.report.page import Content, render
from jaxemu.report.verdict import Finding


def write_report(
    model: Emulator | PowerSpectrum | CovarianceEmulator,
    path: str | os.PathLike[str],
    *,
    test: tuple[Any, ...] | None = None,
    test_noise: ArrayLike | None = None,
    folds: int | None = None,
    layout: Layout | None = None,
    title: str = "Emulator report",
    progress: bool = True,
) -> list[Finding]:
    """Validate a model, write the report to `path`, and return its verdict.

    Args:
        test: Runs that the fit never saw, as (theta, outputs). A power spectrum also takes
            (theta, k, z, power), in the units of its training data.
        test_noise: The standard deviations of the test runs' outputs, given as `noise` is to `fit`.
        folds: Also validate by this many new fits; see `analysis.k_fold`.
        layout: How to draw the outputs; by default against their index, or against k.
    """
    if not isinstance(model, Emulator | PowerSpectrum | CovarianceEmulator):
        raise ValueError(
            "A report takes an Emulator, a PowerSpectrum or a CovarianceEmulator, "
            f"not a {type(model).__name__}."
        )
    if test is not None and len(test) not in (2, 4 if isinstance(model, PowerSpectrum) else 2):
        raise ValueError("test must be (theta, outputs), or for a spectrum (theta, k, z, power).")
    if test_noise is not None and (test is None or isinstance(model, CovarianceEmulator)):
        raise ValueError("test_noise describes the test runs of an emulator or a spectrum.")
    with jax.enable_x64():
        if isinstance(model, CovarianceEmulator):
            if folds:
                raise ValueError("A covariance is cross-validated as it is fitted; give no folds.")
            content = of_covariance.describe(model, layout, test)
        elif isinstance(model, PowerSpectrum):
            content = _of_power(model, layout, test, test_noise, folds, progress)
        else:
            layout = layout or Layout.by_index(model.shape)
            tested = [_tested(model, model, test[0], test[1], test_noise, layout)] if test else []
            content = _of_emulator(model, model, layout, {}, tested, folds, progress)
    page = render(title, content, model.info)
    with atomic_write(path) as file:
        file.write(page.encode())
    return content.verdict


def power_layout(k: ArrayLike, z: ArrayLike, units: str = "1/Mpc") -> Layout:
    """Outputs against k, one slice for each redshift, drawn as k^3 P / (2 pi^2)."""
    x, slices = np.ravel(k), tuple(f"z = {value:.3g}" for value in np.ravel(z))
    return Layout(x, f"k [{units}]", slices, "k³ P / 2π²", True, x**3 / (2 * np.pi**2))


def _tested(
    model: Any, fitted: Emulator | None, theta: Any, y: Any, noise: Any, layout: Layout
) -> Tested:
    """The test of `model`, whose training runs are those of `fitted`."""
    validation = analysis.on_test_set(model, theta, y, noise)
    if noise is not None or fitted is None or fitted.runs is None or fitted.runs.noise is None:
        return Tested(validation, layout)
    usual = np.median(fitted.runs.noise, axis=0)
    usual = usual if usual.shape == model.shape else np.median(usual)
    usual = usual * (np.asarray(y) if fitted.transform == "log" else np.ones(np.shape(y)))
    return Tested(validation, layout, analysis.on_test_set(model, theta, y, usual))


def _of_emulator(
    model: Model,
    emulator: Emulator,
    layout: Layout,
    derived: dict[str, Any],
    checked: list[Tested],
    folds: int | None,
    progress: bool,
) -> Content:
    if len(layout.x) * len(layout.slices) != np.prod(emulator.shape):
        raise ValueError(f"The layout does not fit outputs of shape {emulator.shape}.")
    if folds:
        checked = [*checked, Tested(analysis.k_fold(emulator, folds, progress=progress), layout)]
    numbering = of_emulator.Numbering.of(model.info, len(emulator.theta))
    return of_emulator.describe(emulator, layout, derived, numbering, checked, model.info)


def _of_power(
    pk: PowerSpectrum,
    layout: Layout | None,
    test: tuple[Any, ...] | None,
    test_noise: ArrayLike | None,
    folds: int | None,
    progress: bool,
) -> Content:
    layout, tested = layout or power_layout(*own_grid(pk), pk.units), []
    if test is not None:
        theta, *grid, power = test
        k, z = grid or own_grid(pk)
        fitted = pk.emulator if has_one_emulator(pk) else None
        on_grid, drawn = pk.at(k, z, pk.units), power_layout(k, z, pk.units)
        tested = [_tested(on_grid, fitted, pk.stack(theta), power, test_noise, drawn)]
    if not (has_one_emulator(pk) or folds):
        return of_emulator.describe_parts(pk.at(*own_grid(pk), pk.units), layout, tested, pk.info)
    return _of_emulator(pk, pk.emulator, layout, _derived(pk), tested, folds, progress)


def _derived(pk: PowerSpectrum) -> dict[str, Any]:
    """Where h follows from the acoustic scale, the three derived parameters of Figure 6."""
    if "cmb" not in dict(pk.parameters.fixed).values():
        return {}
    values = pk.parameters.values(pk.emulator.theta)
    distance = last_scattering_distance(values["omega_m"], values["omega_b"])
    columns = {"Omega_m": values["Omega_m"], "h": values["h"], "d_ls [Gpc]": distance / 1000}
    return {name: column for name, column in columns.items() if np.ndim(column)}
