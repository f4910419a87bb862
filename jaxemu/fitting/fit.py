"""`fit`: from a design and its outputs to an emulator.

A fit takes these steps, each in the module named:

1. Check the runs (here), and that the design can determine a model at all (`determination`).
2. Subtract the baselines, if there are any (`baseline`).
3. Fill the `gaps`, and set apart outputs that would spoil the others (`tiers`).
4. Reduce the outputs to the weights of their principal components (`training`).
5. Find the hyperparameters of the weights' Gaussian processes (`default`, or `paper`).
6. Condition them on the runs, perhaps with a `network` as their mean (`conditioning`).
7. Scale their variance so that the error bars hold (`calibration`), also in an `absence` of data.

Shapes use n for the runs, d for the parameters, m for the flat outputs and q for the components.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info
from jaxemu.emulator.emulator import Emulator
from jaxemu.emulator.runs import flat_transformed, leave_one_out
from jaxemu.fitting import absence, features, gaps
from jaxemu.fitting import baseline as baselines
from jaxemu.fitting.determination import why_undetermined
from jaxemu.fitting.estimate import FitOptions
from jaxemu.fitting.suite import Suite, checked_suite
from jaxemu.fitting.tiers import fit_layers
from jaxemu.gp.network import Network

MIN_RUNS = 3
MAX_RUNS = 100_000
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
    baseline: baselines.Baseline | Sequence[baselines.Baseline] | None = None,
    derived: Callable[[np.ndarray], Any] | None = None,
    components: int | float | None = None,
    kernel: str | None = None,
    kernels: int | None = None,
    same_units: bool = False,
    networks: bool = True,
    one_basis: bool = False,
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
            ratio under "log". Of a list of baselines, each serves the outputs where it is good.
        derived: A function from parameters (n, d) to a few quantities that may make better inputs,
            such as sigma_8. They are used if they lower the held-out error.
        components: The number of principal components, or as a float the fraction of the variance
            below which one is left out.
        kernel: "squared_exponential", "matern52" or "matern32".
        kernels: The most kernels that the components share; fewer predict faster.
        same_units: Use one scale for all the outputs, as under "log", so that those that vary
            most count most. By default each output is scaled to unit variance.
        networks: Let small networks find better inputs and serve as the processes' mean, where
            that lowers the held-out error. False makes large fits quicker.
        one_basis: Do not set clean outputs apart from noisy ones, or fit outputs one by one.
        progress: Show progress bars on a terminal.

    Returns:
        An `Emulator`. `emu(params)` has the shape and units of one run's output, and
        `emu.predict(params)` adds its error.
    """
    form = components, kernel, kernels, same_units, networks, bool(one_basis)
    options = FitOptions(transform, method, preset, seed, *form)
    with jax.enable_x64():
        theta = checked_design(space, theta)
        options = options.resolved(len(theta))
        suite = checked_suite(theta, y, noise, x, output_names, transform)
        given = baselines.checked(baseline, space, suite, transform)
        if derived is not None and (preset or not callable(derived)):
            raise ValueError("`derived` must be a function, and does not go with a preset.")
        inputs = None if derived is None else features.of_function(derived, space, theta, seed)
        return _fit(space, suite, given, inputs, options, progress)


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
    recorded = emulator.info.keys() & FitOptions._fields
    options = FitOptions(**{name: emulator.info[name] for name in recorded})
    options = options._replace(method=method or options.method).resolved(len(suite.y))
    with jax.enable_x64():
        layers = baselines.with_vectors(emulator.layers[1:], runs.baseline_vectors)
        known = baselines.Known(layers, np.ones(runs.y[0].size, bool), {"kind": "emulator"})
        given = [known] if layers else []
        return _fit(emulator.space, suite, given, runs.derived, options, show=False)


def _fit(
    space: Space,
    suite: Suite,
    given: list[Any],
    derived: Network | None,
    options: FitOptions,
    show: bool,
) -> Emulator:
    """Fit checked runs. `given` holds the checked baselines."""
    present = ~np.isnan(suite.y).reshape(len(suite.y), -1)
    empty = gaps.empty_outputs(present, len(space.names))
    has_values = present[:, ~empty].any(1)
    if not has_values.all():
        _require_enough(space, suite.theta[has_values], present)
        suite = suite.rows(has_values)
    theta, y, noise, x, names = suite
    usable = suite._replace(y=np.where(empty.reshape(y.shape[1:]), np.nan, y))
    baseline, source = baselines.as_layers(given, space, usable, options, show)
    flat = flat_transformed(usable.y, options.transform)
    flat_noise = None if noise is None else noise.reshape(flat.shape)
    layers, runs, record = fit_layers(
        space, theta, flat, flat_noise, baseline, derived, options, show
    )

    pairs = zip(layers, leave_one_out(layers, runs, theta), strict=True)
    held_out = sum(own.basis.mean + weights @ own.basis.vectors for own, (weights, _) in pairs)
    layers += absence.layers(space, theta, held_out - flat)
    missed = (held_out - flat)[~np.isnan(flat)]
    adjusted = {"adjusted": record.pop("adjusted")}
    info = Info(
        options._asdict() | {"diagnostics": None} | record,
        runs=len(y),
        missing=int((~present).sum()),
        empty_runs=np.flatnonzero(~has_values),
        empty_outputs=np.flatnonzero(empty),
        baseline=source and source | adjusted,
        known_noise=noise is not None,
        error_includes="the nugget (scatter found between runs), but not known noise",
        scores={"leave_one_out_rms": np.hypot.reduce(missed) / missed.size**0.5},
    )
    runs = dataclasses.replace(runs, y=y, noise=noise)
    in_range = _fits_float32(y, options.transform) and _fits_float32(space.bounds.T, None)
    for array in (theta, y):  # a user can reach these, and the model must not change
        array.flags.writeable = False
    labels = x, names, empty if empty.any() else None
    shape = y.shape[1:]
    return Emulator(
        layers, theta, runs, space, shape, options.transform, in_range, *labels, info=info
    )


def _require_enough(space: Space, theta: np.ndarray, present: np.ndarray) -> None:
    """Raise ValueError unless the runs at `theta`, which are those with values, make a design."""
    if not len(theta):
        raise ValueError(
            f"Too many values are missing: no output has more than {present.sum(0).max()} of the "
            f"{len(present)} runs."
        )
    try:
        checked_design(space, theta)
    except ValueError as error:
        raise ValueError(f"Only {len(theta)} of {len(present)} runs have values. {error}") from None


def _fits_float32(values: np.ndarray, transform: str | None) -> bool:
    """Whether float32 can hold the largest of each column, or under "log" every value."""
    smallest, largest = _FLOAT32_RANGE
    sizes = np.abs(np.nan_to_num(values))
    sizes = sizes if transform == "log" else sizes.max(0)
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
