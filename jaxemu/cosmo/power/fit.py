"""`fit_power`: from a team's own spectra to a `PowerSpectrum`."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu.core.checks import ROUNDING, as_floats, within
from jaxemu.core.function import from_function
from jaxemu.core.model import Model
from jaxemu.core.space import Parameters, Space
from jaxemu.cosmo.approximate import FormulaOptions, dimensionless_power, sigma
from jaxemu.cosmo.parameters import Cosmology, require_choice
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.spectrum import PowerSpectrum, checked_grid
from jaxemu.emulator.runs import checked_noise, checked_outputs, floats_with_gaps
from jaxemu.fitting.fit import checked_design, fit
from jaxemu.fitting.gaps import empty_outputs
from jaxemu.gp.uncertainty import chosen_runs

# The baselines from fitting formulae, and whether each has baryon wiggles
BASELINES = {"halofit": True, "halofit-no-wiggle": False}
TRIAL_RUNS = 384  # the most on which they are compared
_LEAST_DECAY = 0.02  # of -w_0 - w_a, whose fourth root is infinitely steep at zero

Baseline = PowerSpectrum | Model | Callable[..., Any]


def fit_power(
    space: Space,
    theta: Parameters,
    k: Float[ArrayLike, " nk"],
    z: Float[ArrayLike, " nz"],
    power: Float[ArrayLike, "n nz nk"],
    fixed: Mapping[str, float | str] | None = None,
    *,
    names: Mapping[str, str] | None = None,
    units: str = "1/Mpc",
    linear: Float[ArrayLike, "n nz nk"] | None = None,
    matter: str = "total",
    baseline: str | Baseline | Sequence[Baseline] | None = "auto",
    **options: Any,
) -> PowerSpectrum:
    """Fit a power spectrum to the nonlinear spectra of runs at the parameters `theta`.

    Args:
        k, z: The grid of `power`, each in any order.
        power: The runs' spectra, of shape (n, nz, nk). NaN and masked values are missing.
        fixed: Parameters that every run holds, such as {"n_s": 0.96}. h may be "cmb".
        names: From your names to standard ones, such as {"ns": "n_s", "omega0": "Omega_m"}.
        units: "1/Mpc", with P in Mpc^3, or "h/Mpc", with P in (Mpc/h)^3.
        linear: The runs' linear spectra, for `pk.linear`.
        matter: "total", or "cold" if the spectra leave out neutrinos.
        baseline: "auto" takes whichever of "halofit", "halofit-no-wiggle" and None does best in
            leave-one-out. A spectrum, a Model, a function or a list of those is passed on to
            `jaxemu.fit`. A spectrum may cover only some of `k`.
        options: Those of `jaxemu.fit`.
    """
    theta = checked_design(space, theta)
    parameters = PowerParameters(space, fixed, names)
    require_choice("matter", matter, ("total", "cold"))
    k, z = (np.atleast_1d(as_floats(axis, name)) for axis, name in ((k, "k"), (z, "z")))
    order: Any = (..., *np.ix_(np.argsort(z.ravel()), np.argsort(k.ravel())))
    k, z = checked_grid(np.sort(k), np.sort(z), units)
    shape = (len(theta), len(z), len(k))

    def on_grid(spectra: Any) -> np.ndarray:
        spectra = floats_with_gaps(spectra, "The spectra")
        spectra = spectra[:, None] if spectra.ndim == 2 and len(z) == 1 else spectra
        return checked_outputs(spectra, "log", shape, missing=True)[order]

    def physics(name: str, nonlinear: bool) -> Callable[[np.ndarray], np.ndarray]:
        cold = matter == "cold"
        formulae = FormulaOptions(BASELINES[name], nonlinear, cold, dynamic_dark_energy=True)
        return lambda points: physics_baseline(parameters, points, k, z, units, formulae)

    power = on_grid(power)
    linear = None if linear is None else on_grid(linear)
    _require_filled(power, k, z, len(space.names))
    if (noise := checked_noise(options.get("noise"), power, None)) is not None:
        options["noise"] = noise[order]
    scores: dict[str, float] = {}
    if not isinstance(baseline, str):
        chosen = "none" if baseline is None else "custom"
        several = baseline if isinstance(baseline, list | tuple) else [baseline]
        baseline = [_on_grid(own, Grid(k, z, units, order)) for own in several if own is not None]
    elif baseline not in ("auto", *BASELINES):
        raise ValueError(f'baseline must be "auto", None or one of {list(BASELINES)}.')
    else:
        chosen = "none" if baseline == "auto" else baseline
        if baseline == "auto" and not options.get("preset") and _has_physics(parameters, theta):
            trials = {name: physics(name, True)(theta) for name in BASELINES}
            scores = _trial_scores(space, theta, power, trials, options)
            chosen = min(scores, key=scores.__getitem__)
        baseline = physics(chosen, True) if chosen in BASELINES else None

    if not options.get("preset") and options.get("networks", True):
        options.setdefault("derived", physical_inputs(parameters, theta))
    emulator = fit(space, theta, power, "log", x=k, baseline=baseline, **options)
    linear_emulator = None
    if linear is not None:
        linear_baseline = physics("halofit", False) if chosen in BASELINES else None
        options.pop("noise", None)
        linear_emulator = fit(space, theta, linear, "log", x=k, baseline=linear_baseline, **options)
    info = {**emulator.info, "matter": matter, "physics": chosen, "physics_trials": scores}
    return PowerSpectrum.from_emulators(
        emulator, k, z, linear=linear_emulator, fixed=fixed, names=names, units=units, info=info
    )


def _require_filled(power: np.ndarray, k: np.ndarray, z: np.ndarray, parameters: int) -> None:
    empty = empty_outputs(~np.isnan(power).reshape(len(power), -1), parameters)
    if empty.any():
        row, column = np.argwhere(empty.reshape(len(z), len(k)))[0]
        raise ValueError(
            f"Too few runs have a value at {empty.sum()} points of the grid, the first at k = "
            f"{k[column]:.4g} and z = {z[row]:g}. Cut k or z to a range that the runs fill."
        )


def physical_inputs(
    parameters: PowerParameters, theta: Float[np.ndarray, "n d"]
) -> Callable[[np.ndarray], np.ndarray] | None:
    """The inputs that suit a spectrum and that the space lacks, as a function, or else None.

    They are ln sigma_8, and (-w_0 - w_a)^(1/4) as in Heitmann et al. (2016).
    """
    free = parameters.free

    def decay(points: np.ndarray) -> np.ndarray:
        return np.maximum(-parameters.values(points)["w_early"], _LEAST_DECAY) ** 0.25

    def amplitude(points: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            cosmology = parameters.cosmology(points).named()
            columns = np.broadcast_arrays(points[:, 0], *cosmology.values())[1:]
            return np.log(_sigma_8(dict(zip(cosmology, columns, strict=True))))

    inputs = []
    if "w_a" in free and not parameters.space.limits[free["w_a"]].plus:
        inputs.append(decay)
    has_shape = all(map(parameters.knows, ("omega_m", "omega_b", "h", "n_s", "A_s")))
    if has_shape and not parameters.knows("sigma_8") and np.isfinite(amplitude(theta)).all():
        inputs.append(amplitude)
    return (lambda points: np.column_stack([own(points) for own in inputs])) if inputs else None


@jax.jit
def _sigma_8(params: dict[str, Array]) -> Array:
    """From the fitting formulae. It is NaN where they do not hold."""
    return jax.lax.map(lambda row: sigma(row, 8 / row["h"]), params)


def physics_baseline(
    parameters: PowerParameters,
    theta: Float[np.ndarray, "n d"],
    k: Float[np.ndarray, " nk"],
    z: Float[np.ndarray, " nz"],
    units: str,
    formulae: FormulaOptions,
) -> Float[np.ndarray, "n nz nk"]:
    """The fitting formulae's spectra on a training grid, in its units and in float64."""
    with jax.enable_x64():
        leaves, structure = jax.tree.flatten(parameters.cosmology(theta))
        # Taking one cosmology at a time compiles one program for any number of them.
        rows = zip(*np.broadcast_arrays(theta[:, 0], *leaves)[1:], strict=True)
        return np.array(
            [_spectrum(jax.tree.unflatten(structure, row), k, z, units, formulae) for row in rows]
        )


@jax.jit(static_argnums=(3, 4))
def _spectrum(
    cosmology: Cosmology, k: Array, z: Array, units: str, formulae: FormulaOptions
) -> Array:
    in_mpc = k * cosmology.h if units == "h/Mpc" else k
    return dimensionless_power(cosmology, in_mpc[None], z, formulae) * 2 * jnp.pi**2 / k**3


def _has_physics(parameters: PowerParameters, theta: np.ndarray) -> bool:
    """Whether the fitting formulae cover the whole domain. If not, it warns."""
    space = parameters.space
    try:
        with jax.enable_x64():
            cosmology = parameters.cosmology(np.r_[theta, space.corners()])
            Cosmology.of(cosmology.named(), spectrum=True)
    except ValueError as error:
        warnings.warn(
            f"Fitting without the physics baseline, which usually helps. {error} "
            "baseline=None silences this.",
            stacklevel=3,
        )
        return False
    return True


def _trial_scores(
    space: Space,
    theta: np.ndarray,
    power: np.ndarray,
    trials: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
) -> dict[str, float]:
    """The leave-one-out rms of ln P with each baseline, and with none."""
    rows = chosen_runs(len(theta), TRIAL_RUNS)
    scores = {}
    for name, known in {"none": np.ones(1), **trials}.items():
        noise = None if options.get("noise") is None else (options["noise"] / known)[rows]
        quick = {**options, "method": "map", "networks": False, "noise": noise}
        trial = fit(space, theta[rows], (power / known)[rows], "log", **quick)
        scores[name] = trial.info["scores"]["leave_one_out_rms"]
    return scores


class Grid(NamedTuple):
    """The runs' sorted k and z, and the index that sorts an array in the user's order."""

    k: np.ndarray
    z: np.ndarray
    units: str
    order: tuple[Any, ...]


@singledispatch
def _on_grid(baseline: Any, grid: Grid) -> Any:
    """A user's baseline, whose output follows the user's order of z and k, for the sorted grid."""
    order = grid.order
    if all((np.diff(index.ravel()) > 0).all() for index in order[1:]):
        return baseline
    if not isinstance(baseline, Model):
        return lambda points: np.asarray(baseline(points))[order]
    if baseline.engine is None:
        return from_function(lambda params: baseline(params)[order], baseline.space)
    if baseline.x is None:
        return baseline.engine.mapped(lambda rows: rows[order])
    # `fit` matches the wavenumbers of a model that knows its own.
    by_redshift = baseline.engine.mapped(lambda rows: rows[..., order[1].ravel(), :])
    return dataclasses.replace(by_redshift, coordinate=baseline.engine.coordinate)


@_on_grid.register
def _(pk: PowerSpectrum, grid: Grid) -> Any:
    k, z, units, _ = grid
    if pk.engine is None or pk.factors or pk.units != units:
        return pk.at(k, z, units)
    pairs = zip((k, z), pk.own_grid, strict=True)
    if all(a.shape == b.shape and np.allclose(a, b, ROUNDING, 0) for a, b in pairs):
        return dataclasses.replace(pk.engine, coordinate=tuple(k.tolist()))
    # A smaller box, or a coarser one, covers only some of the wavenumbers.
    reached = k[within(k, pk.k_range)]
    if not len(reached):
        raise ValueError(f"The baseline reaches none of the runs' wavenumbers: it is {pk}.")
    model = pk.at(reached, z, units)
    if model.engine is None:
        return pk.at(k, z, units)
    return dataclasses.replace(model.engine, coordinate=tuple(reached.tolist()))
