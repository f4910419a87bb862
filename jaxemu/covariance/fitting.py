"""Fitting a covariance emulator (Morrison & Schneider 2013, Sec. 3).

Noise-free matrices are decomposed into d and phi, which `jaxemu.fit` then interpolates.
The estimators for mock realizations are in `realizations/`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxemu.core.checks import require_integer
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info
from jaxemu.covariance import gcd
from jaxemu.covariance.components import PAPER_VARIANCE_CUT, EmulatedComponents
from jaxemu.covariance.emulator import CovarianceEmulator, Frame
from jaxemu.covariance.matrices import checked_matrices, invert_root, principal_root
from jaxemu.covariance.realizations.joint import sample_jointly
from jaxemu.covariance.realizations.mocks import as_groups, read_suite
from jaxemu.covariance.realizations.select import select_regression
from jaxemu.covariance.realizations.singles import read_without_mean
from jaxemu.covariance.scores import Scores
from jaxemu.emulator.emulator import Emulator
from jaxemu.fitting.fit import checked_design, fit


def fit_covariance(
    space: Space,
    theta: Parameters,
    matrices: Float[ArrayLike, "n p p"] | None = None,
    *,
    realizations: Float[ArrayLike, "n r p"] | Sequence[ArrayLike] | None = None,
    mean: Float[ArrayLike, "n p"] | None = None,
    method: str = "auto",
    preset: str | None = None,
    seed: int = 0,
    repair: bool = False,
    progress: bool = True,
) -> CovarianceEmulator:
    """Fit a covariance as a function of the parameters, in float64.

    Args:
        space: The parameters and their domain.
        theta: The design, (n, d) or a mapping of columns.
        matrices: A noise-free covariance at each design point.
        realizations: In their place, data vectors at each design point: an array, or a list of
            arrays (r_i, p). There may be far fewer at a point than there are bins. Mocks that
            share a random seed are recognised, and count as one. A mock of NaN is left out.
        mean: The realizations' true mean at each point. Without it their own mean is used, which
            costs one degree of freedom at each point. Where points have one mock each, the mean
            is fitted over the design, and returned as `cov.mean`.
        method: For matrices, "hmc", "map" or "auto", as in `jaxemu.fit`. For realizations, "auto"
            is "regression", which scores better than "hmc", the posterior of Morrison & Schneider
            (2013), Eq. 3.13.
        preset: For matrices, "paper" is Sec. 3 of that paper as written. The default whitens first.
        seed: The same seed gives the same model.
        repair: Accept matrices with tiny negative eigenvalues, and raise those above zero.
        progress: Show progress bars on a terminal.

    Returns:
        The emulator, in the units of the data. `info["cross_validation"]` has its held-out scores.
    """
    if (matrices is None) == (realizations is None):
        raise ValueError("Give either `matrices` or `realizations`.")
    seed = require_integer("seed", seed, 0)
    with jax.enable_x64():
        design = checked_design(space, theta)
        if realizations is None:
            if mean is not None:
                raise ValueError("`mean` goes with `realizations`, not with `matrices`.")
            checked = checked_matrices(matrices, len(design), repair)
            model, record = _from_matrices(space, design, checked, method, preset, seed, progress)
            record |= {"source": "matrices", "repair": repair}
        else:
            if preset is not None or repair:
                raise ValueError("`preset` and `repair` go with `matrices`, not `realizations`.")
            model, record = _from_mocks(space, design, realizations, mean, method, seed, progress)
    return dataclasses.replace(model, info=Info(record, points=len(model.theta), seed=seed))


def _from_mocks(
    space: Space,
    theta: Float[np.ndarray, "n d"],
    realizations: Any,
    mean: Any,
    method: str,
    seed: int,
    progress: bool,
) -> tuple[CovarianceEmulator, dict[str, Any]]:
    """The model of mock realizations, and its record for `info`. This needs float64."""
    if method not in ("auto", "regression", "hmc"):
        raise ValueError(f"method must be 'auto', 'regression' or 'hmc'; got {method!r}.")
    if isinstance(realizations, Iterator):
        realizations = list(realizations)
    groups = as_groups(realizations, len(theta))
    fitted = None
    notes: dict[str, Any] = {}
    if mean is None:
        suite, fitted, notes = read_without_mean(space, theta, groups, seed, progress)
    else:
        suite = read_suite(space, theta, groups, mean)
    checked_design(space, suite.theta)
    estimator = sample_jointly if method == "hmc" else select_regression
    model, record = estimator(space, suite, seed, progress)
    if fitted is not None:
        model = dataclasses.replace(model, mean=fitted.model, mean_power=fitted.power or None)
    return model, record | notes | {
        "source": "realizations",
        "known_mean": mean is not None,
        "fitted_mean": fitted is not None,
        "degrees_of_freedom": round(suite.mocks.counts.sum()),
        "missing_mocks": sum(map(len, realizations)) - sum(map(len, groups)),
        "skipped_rows": _skipped_rows(theta, suite.theta),
        "shared_seeds": suite.seeds is not None,
    }


def _skipped_rows(given: np.ndarray, kept: np.ndarray) -> list[int]:
    """The rows of the `given` design that were left out, or merged with an earlier one."""
    skipped: list[int] = []
    for row, point in enumerate(given):
        place = row - len(skipped)
        if place == len(kept) or (point != kept[place]).any():
            skipped.append(row)
    return skipped


def _from_matrices(
    space: Space,
    theta: Float[np.ndarray, "n d"],
    matrices: Float[np.ndarray, "n p p"],
    method: str,
    preset: str | None,
    seed: int,
    progress: bool,
) -> tuple[CovarianceEmulator, dict[str, Any]]:
    """The model of noise-free matrices, and its record for `info`. This needs float64."""
    if preset not in (None, "paper"):
        raise ValueError(f"preset must be None or 'paper'; got {preset!r}.")
    options: dict[str, Any] = {"method": method, "seed": seed, "progress": progress}
    if preset == "paper":
        frame = "bins"
        root = np.eye(matrices.shape[1])
        emulators = paper_emulators(space, theta, matrices, **options)
    else:
        frame, root = _best_frame(space, theta, matrices)
        emulators = (fit(space, theta, _components(matrices, root), same_units=True, **options),)
    held_out = _held_out(emulators, root, matrices)
    others = (matrices.sum(0) - matrices) / (len(matrices) - 1)
    baseline = Scores.of(matrices, others).summary()
    record = {
        "method": emulators[0].info["method"],
        "preset": preset,
        "frame": frame,
        "components": [len(emulator.basis.vectors) for emulator in emulators],
        "diagnostics": _worst_diagnostics([emulator.info["diagnostics"] for emulator in emulators]),
        "cross_validation": held_out.summary()
        | {"kl": held_out.kl}
        | {f"mean_matrix_{name}": value for name, value in baseline.items()},
    }
    components = EmulatedComponents(tuple(emulator.without_runs() for emulator in emulators))
    return CovarianceEmulator(space, theta, Frame.of(root), components), record


def paper_emulators(
    space: Space, theta: np.ndarray, matrices: Float[np.ndarray, "n p p"], **options: Any
) -> tuple[Emulator, ...]:
    """The emulators of d and of phi in the paper's Secs. 3.2-3.3.

    Each has its own principal components (Eq. 3.7), whose amplitudes are zero-mean Gaussian
    processes (Eq. 3.10).
    """
    bins = matrices.shape[1]
    families = np.split(_components(matrices, np.eye(bins)), [bins], axis=1)
    return tuple(
        fit(space, theta, family, preset="paper", components=PAPER_VARIANCE_CUT, **options)
        for family in families
        if family.size
    )


def _best_frame(space: Space, theta: np.ndarray, matrices: np.ndarray) -> tuple[str, np.ndarray]:
    """The name and the square root of the mean matrix that whitens best, by leave-one-out.

    Neither root depends on any bin's units. Eigenvectors suit a covariance that changes in a few
    broad modes, and the Cholesky factor suits one that changes bin by bin.
    """

    def loss(candidate: tuple[str, np.ndarray]) -> float:
        components = _components(matrices, candidate[1])
        trial = fit(
            space, theta, components, same_units=True, method="map", networks=False, progress=False
        )
        return float(_held_out((trial,), candidate[1], matrices).kl.mean())

    lower = np.linalg.cholesky(matrices.mean(0))
    return min([("cholesky", lower), ("eigenvectors", principal_root(lower))], key=loss)


def _held_out(emulators: tuple[Emulator, ...], root: np.ndarray, matrices: np.ndarray) -> Scores:
    """The scores of each matrix as the other design points predict it."""
    components = np.hstack([emulator.leave_one_out().mean for emulator in emulators])
    roots = gcd.roots_in_frame(root, components)
    return Scores.of(matrices, roots @ roots.mT)


def _worst_diagnostics(runs: list[Any]) -> dict[str, Any] | None:
    """The sampler's diagnostics over all the emulators."""
    if runs[0] is None:
        return None
    rules: dict[str, Any] = {"r_hat": max, "ess": min, "divergences": sum}
    return runs[0] | {name: rule(run[name] for run in runs) for name, rule in rules.items()}


def _components(matrices: np.ndarray, root: np.ndarray) -> Float[np.ndarray, "n m"]:
    """The packed d and phi of each matrix, after whitening by `root`."""
    white = invert_root(root) @ np.linalg.cholesky(matrices)
    return gcd.pack(*jax.device_get(gcd.decompose(white @ white.mT)))
