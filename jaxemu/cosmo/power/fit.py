"""`fit_power`: from a team's own spectra to a `PowerSpectrum`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu.core.checks import as_floats
from jaxemu.core.function import from_function
from jaxemu.core.model import Model
from jaxemu.core.space import Parameters, Space
from jaxemu.cosmo.approximate import FormulaOptions, dimensionless_power
from jaxemu.cosmo.parameters import Cosmology, require_choice
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.spectrum import PowerSpectrum, checked_grid
from jaxemu.emulator.runs import checked_noise, checked_outputs, floats_with_gaps
from jaxemu.fitting.fit import checked_design, fit

# The baselines from fitting formulae, and whether each has baryon wiggles
BASELINES = {"halofit": True, "halofit-no-wiggle": False}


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
    baseline: str | Model | Callable[..., Any] | None = "auto",
    **options: Any,
) -> PowerSpectrum:
    """Fit a power spectrum to the nonlinear spectra of runs at the parameters `theta`.

    Args:
        k, z: The grid of `power`, each in any order.
        power: The runs' spectra, of shape (n, nz, nk).
        fixed: Parameters that every run holds, such as {"n_s": 0.96}. h may be "cmb".
        names: From your names to standard ones, such as {"ns": "n_s", "omega0": "Omega_m"}.
        units: "1/Mpc", with P in Mpc^3, or "h/Mpc", with P in (Mpc/h)^3.
        linear: The runs' linear spectra, for `pk.linear`.
        matter: "total", or "cold" if the spectra leave out neutrinos.
        baseline: "auto" takes whichever of "halofit", "halofit-no-wiggle" and None does best in
            leave-one-out. A function or a Model is passed on to `jaxemu.fit`.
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
    if (noise := checked_noise(options.get("noise"), power, None)) is not None:
        options["noise"] = noise[order]
    scores: dict[str, float] = {}
    if not isinstance(baseline, str):
        chosen = "none" if baseline is None else "custom"
        baseline = _reordered(baseline, order)
    elif baseline not in ("auto", *BASELINES):
        raise ValueError(f'baseline must be "auto", None or one of {list(BASELINES)}.')
    else:
        chosen = "none" if baseline == "auto" else baseline
        if baseline == "auto" and not options.get("preset") and _has_physics(parameters, theta):
            trials = {name: physics(name, True)(theta) for name in BASELINES}
            scores = _trial_scores(space, theta, power, trials, options)
            chosen = min(scores, key=scores.__getitem__)
        baseline = physics(chosen, True) if chosen in BASELINES else None

    emulator = fit(space, theta, power, "log", baseline=baseline, **options)
    linear_emulator = None
    if linear is not None:
        linear_baseline = physics("halofit", False) if chosen in BASELINES else None
        options.pop("noise", None)
        linear_emulator = fit(space, theta, linear, "log", baseline=linear_baseline, **options)
    info = {**emulator.info, "matter": matter, "physics": chosen, "physics_trials": scores}
    return PowerSpectrum.from_emulators(
        emulator, k, z, linear=linear_emulator, fixed=fixed, names=names, units=units, info=info
    )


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
    scores = {}
    for name, known in {"none": np.ones(1), **trials}.items():
        noise = None if options.get("noise") is None else options["noise"] / known
        quick = {**options, "method": "map", "noise": noise}
        trial = fit(space, theta, power / known, "log", **quick)
        scores[name] = trial.info["scores"]["leave_one_out_rms"]
    return scores


def _reordered(baseline: Any, order: tuple[Any, ...]) -> Any:
    """Sort the output of a user's baseline, which follows the user's order of z and k."""
    if all((np.diff(index.ravel()) > 0).all() for index in order[1:]) or baseline is None:
        return baseline
    if not isinstance(baseline, Model):
        return lambda points: np.asarray(baseline(points))[order]
    if baseline.engine is not None:
        return baseline.engine.mapped(lambda rows: rows[order])
    return from_function(lambda params: baseline(params)[order], baseline.space)
