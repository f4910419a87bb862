"""`fit`: from a design and its outputs to an emulator.

A fit takes these steps, each in the module named:

1. Check the runs (here), and that the design can determine a model at all (`determination`).
2. Subtract the baseline, if there is one (`baseline`).
3. Reduce what is left to the weights of its principal components (`training`).
4. Find the hyperparameters of the weights' Gaussian processes (`default`, or `paper`).
5. Scale their variance so that the error bars hold (`calibration`).

Shapes use n for the runs, d for the parameters, m for the flat outputs and q for the components.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info
from jaxemu.emulator.emulator import Emulator
from jaxemu.emulator.runs import checked_outputs, flat_transformed, leave_one_out
from jaxemu.fitting import baseline as baselines
from jaxemu.fitting.determination import why_undetermined
from jaxemu.fitting.estimate import FitOptions
from jaxemu.fitting.suite import Suite, checked_suite
from jaxemu.fitting.training import fit_layer

MIN_RUNS = 3
MAX_RUNS = 10_000
_FLOAT32_RANGE = (1e-33, 1e37)  # with room to spare, for errors and for overshoot between the runs


def fit(
    space: Space,
    theta: Parameters,
    y: Any,
    transform: str | None = None,
    *,
    x: ArrayLike | Sequence[ArrayLike] | None = None,
    output_names: Sequence[str] | None = None,
    method: str = "auto",
    preset: str | None = None,
    seed: int = 0,
    noise: ArrayLike | None = None,
    baseline: baselines.Baseline | None = None,
    components: int | float | None = None,
    kernel: str | None = None,
    kernels: int | None = None,
    same_units: bool = False,
    progress: bool = True,
) -> Emulator:
    """Fit an emulator to the outputs `y` of runs at the parameters `theta`, in float64.

    Args:
        space: The parameters and their domain.
        theta: The design, (n, d) or a mapping of columns.
        y: The outputs, (n, *shape): one array of any shape for each run. A mapping or a data frame
            of columns gives named outputs. NaN and masked values are missing.
        transform: "log" emulates ln y, which suits positive outputs that span decades.
        x: The coordinate of the outputs' last axis, for `emu.at`. Where runs have grids of their
            own, `x` and `y` are lists with one entry for each run.
        output_names: One name for each output.
        method: "hmc" samples the hyperparameters, and "map" only optimises them. "auto" samples
            for up to 200 runs.
        preset: "paper" is Appendix B of Heitmann et al. (2009). By default the data choose the
            components, the trend, the kernel and the scale of each input.
        seed: The same seed gives the same model.
        noise: Known standard deviations, in the units of `y`: one number, one for each run (n,),
            one for each output, or an array that broadcasts to the shape of `y`.
        baseline: A cheap function from an array of parameters to outputs like `y`, or any Model,
            such as an emulator of cheaper runs. The runs then teach only the difference, or the
            ratio under "log".
        components: The number of principal components, or as a float the fraction of the variance
            below which one is left out.
        kernel: "squared_exponential", "matern52" or "matern32".
        kernels: The most kernels that the components share; fewer predict faster.
        same_units: Use one scale for all the outputs, as under "log", so that those that vary
            most count most. By default each output is scaled to unit variance.
        progress: Show progress bars on a terminal.

    Returns:
        An `Emulator`. `emu(params)` has the shape and units of one run's output, and
        `emu.predict(params)` adds its error.
    """
    options = FitOptions(transform, method, preset, seed, components, kernel, kernels, same_units)
    with jax.enable_x64():
        theta = checked_design(space, theta)
        options = options.resolved(len(theta))
        suite = checked_suite(theta, y, noise, x, output_names, transform)
        given = baselines.checked(baseline, space, suite.y.shape[1:], transform)
        return _fit(space, suite, given, options, progress)


def refit(emulator: Emulator, keep: ArrayLike, method: str | None = None) -> Emulator:
    """Fit again, with the same options and baseline, on some of the runs.

    `keep` holds their indices, or is a Boolean mask. `method` replaces the emulator's own.
    """
    checked_design(emulator.space, emulator.theta[np.asarray(keep)])
    return fit_on_rows(emulator, np.asarray(keep), method)


def fit_on_rows(emulator: Emulator, rows: np.ndarray, method: str | None) -> Emulator:
    """`refit` without the check of the design, which a fold of a sound design may not pass."""
    runs = emulator.training_runs
    suite = Suite(emulator.theta, runs.y, runs.noise, emulator.coordinate, emulator.output_names)
    suite = suite.rows(rows)
    options = FitOptions(**{name: emulator.info[name] for name in FitOptions._fields})
    options = options._replace(method=method or options.method).resolved(len(suite.y))
    with jax.enable_x64():
        baseline = baselines.with_vectors(emulator.layers[1:], runs.baseline_vectors)
        return _fit(emulator.space, suite, baseline, options, show=False)


def _fit(space: Space, suite: Suite, given: Any, options: FitOptions, show: bool) -> Emulator:
    """Fit checked runs. The `given` baseline is a function, or a tuple of none or more layers."""
    theta, y, noise, x, names = suite
    checked_outputs(y, options.transform)
    flat = flat_transformed(y, options.transform)
    flat_noise = None if noise is None else noise.reshape(flat.shape)
    source = {"kind": "emulator"}
    if callable(given):
        base, source = baselines.emulate_function(given, space, theta, y, flat_noise, options, show)
        given = (base,)
    baseline = given
    inflation = 1.0
    if given and noise is None and not options.preset and len(y) <= baselines.MAX_COKRIGING_RUNS:
        baseline, inflation = baselines.cokriged(given, space, theta, flat, options)

    target = flat - baselines.outputs(baseline, theta)
    layer, runs, record = fit_layer(
        space, theta, target, flat_noise, options, show, refit=True, inflation=inflation
    )
    layers = (layer, *baseline)
    pairs = zip(layers, leave_one_out(layers, runs, theta), strict=True)
    held_out = sum(own.basis.mean + weights @ own.basis.vectors for own, (weights, _) in pairs)
    info = Info(
        options._asdict() | {"diagnostics": None} | record,
        runs=len(y),
        baseline=source | {"adjusted": baseline is not given} if given else None,
        known_noise=noise is not None,
        error_includes="the nugget (scatter found between runs), but not known noise",
        scores={"leave_one_out_rms": np.hypot.reduce((held_out - flat).ravel()) / y.size**0.5},
    )
    vectors = tuple(own.basis.vectors for own in given)
    runs = dataclasses.replace(runs, y=y, noise=noise, baseline_vectors=vectors)
    in_range = _fits_float32(y, options.transform) and _fits_float32(space.bounds.T, None)
    for array in (theta, y):  # a user can reach these, and the model must not change
        array.flags.writeable = False
    return Emulator(
        layers, theta, runs, space, y.shape[1:], options.transform, in_range, x, names, info=info
    )


def _fits_float32(values: np.ndarray, transform: str | None) -> bool:
    """Whether float32 can hold the largest of each column, or under "log" every value."""
    smallest, largest = _FLOAT32_RANGE
    sizes = np.abs(values) if transform == "log" else np.abs(values).max(0)
    return bool(((sizes < largest) & ((sizes > smallest) | (sizes == 0))).all())


def checked_design(space: Space, theta: Parameters) -> Float[np.ndarray, "n d"]:
    """The design as float64, or a ValueError that says why no model can be fitted on it."""
    if not isinstance(space, Space):
        raise ValueError('The first argument must be a Space, such as Space({"a": (0, 1)}).')
    design = np.array(space.stack(theta), float)
    if design.ndim != 2:
        raise ValueError(
            f"The design must have shape (runs, {len(space.names)}); got {design.shape}."
        )
    if not MIN_RUNS <= len(design) <= MAX_RUNS:
        raise ValueError(f"A fit takes {MIN_RUNS} to {MAX_RUNS:,} runs; got {len(design):,}.")
    if len(constant := np.flatnonzero(np.ptp(space.to_unit(design), axis=0) < 1e-9)):
        column = constant[0]
        raise ValueError(
            f"Parameter {space.names[column]} (column {column}) is constant in the design, so "
            "its effect cannot be learned. Vary it, or leave it out of the space."
        )
    if (reason := why_undetermined(space, design)) is not None:
        raise ValueError(reason)
    return design
