"""Fitting the mean where design points have one mock each, so that what is left is their scatter.

1. A polynomial `pilot` chooses between y and ln y, and finds the modes in which the mean changes.
2. `jaxemu.fit` emulates the amplitudes of those modes, in units of their scatter.
3. `absorption` separates the scatter from the mean's own error.

The first pass has the single mocks alone, so that points with several cannot hide a seed which the
single ones share (`one_seed`). Another pass follows if there are such points, if the scatter is
very uneven over the design, or if the engine found it to be far smaller than the pilot did.
Shapes have n design points and p bins.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemu.core.space import Space
from jaxemu.core.stored import Info
from jaxemu.covariance.mean import MockMean
from jaxemu.covariance.realizations.absorption import Absorption
from jaxemu.covariance.realizations.mocks import (
    LEAST_DOF,
    LEAST_POINTS,
    Mocks,
    Suite,
    read_suite,
    require_varying,
)
from jaxemu.covariance.realizations.one_seed import (
    NoScatterError,
    error_share,
    require_full_rank,
    require_many_seeds,
    require_scatter,
    why_doubtful,
)
from jaxemu.covariance.realizations.pilot import Pilot, amplitudes, best_pilot, log_volume
from jaxemu.emulator.emulator import Emulator
from jaxemu.fitting.determination import why_undetermined
from jaxemu.fitting.fit import fit

_POINTS_PER_TERM = 5  # for each term of a linear mean
_SPARE_PER_TERM = 2  # likewise, beyond the number of bins
_MOST_PASSES = 3
_SETTLED = 0.3  # no pass follows one that leaves this share of the variance in every mode
_EVEN_NOISE = 10.0  # variances within this factor of each other are fitted without weights
_FEW_POINTS = 200  # with so few, the engine may prefer a bare trend, whose misfit passes for noise
_POWERS = (0.0, 0.5, 1.0)  # of the mean, that the scatter may follow: fixed, as counts, or as P(k)


class FittedMean(NamedTuple):
    """The mean, and how the covariance depends on it."""

    model: MockMean
    power: float  # the suite's mocks were divided by exp(power * model.change)


def read_without_mean(
    space: Space, theta: np.ndarray, groups: list[np.ndarray], seed: int, show: bool
) -> tuple[Suite, FittedMean | None, dict[str, Any]]:
    """The suite, its mean if single mocks need one, and entries for `info`. Needs float64.

    Single mocks that cannot be used are left out if the other points suffice, and else refused.
    """
    if any(len(group) == 1 for group in groups):
        theta, groups = _merged(theta, groups)
    sizes = np.array([len(group) for group in groups])
    if not (sizes == 1).any():
        return read_suite(space, theta, groups, None), None, {}
    try:
        present = [group for group in groups if len(group)]
        return *_about_fitted_mean(space, theta[sizes > 0], present, seed, show), {}
    except NoScatterError as error:
        if (sizes > 1).sum() < LEAST_POINTS or (sizes - 1).clip(0).sum() < LEAST_DOF:
            raise ValueError(str(error)) from None
        warnings.warn(f"Design points with one mock are left out. {error}", stacklevel=4)
        return read_suite(space, theta, groups, None), None, {"single_mocks_unused": str(error)}


def _merged(theta: np.ndarray, groups: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The design with each point listed once, since a table may give each of its mocks a row."""
    at_point: dict[tuple[float, ...], list[np.ndarray]] = {}
    for row, group in zip(theta.tolist(), groups, strict=True):
        at_point.setdefault(tuple(row), []).append(group)
    return np.array(list(at_point)), [np.concatenate(own) for own in at_point.values()]


def _require_enough(space: Space, theta: np.ndarray, bins: int) -> None:
    """Refuse single mocks that are too few to determine a mean and to leave scatter in each bin."""
    terms = theta.shape[1] + 1
    needed = max(_POINTS_PER_TERM * terms, bins + _SPARE_PER_TERM * terms, LEAST_DOF + 2 * terms)
    if len(theta) < needed:
        raise NoScatterError(
            f"There are too few design points with one mock each: {bins} bins and {terms - 1} "
            f"parameters need {needed}, since the mean is fitted too, and there are {len(theta)}. "
            "Use fewer bins, run more mocks, or give `mean`."
        )
    if (reason := why_undetermined(space, theta)) is not None:
        raise NoScatterError(f"The points with one mock each cannot determine a mean. {reason}")


class _Pass(NamedTuple):
    """One fit by the engine. The residuals are those of each point's average, transformed."""

    emulator: Emulator
    vectors: Float[np.ndarray, "q p"]
    residuals: Float[np.ndarray, "n p"]
    held_out: Float[np.ndarray, "n p"]


def _about_fitted_mean(
    space: Space, theta: np.ndarray, groups: list[np.ndarray], seed: int, show: bool
) -> tuple[Suite, FittedMean]:
    """The suite of residuals about the fitted mean, and that mean."""
    sizes = np.array([len(group) for group in groups])
    single = sizes == 1
    values = np.concatenate(groups)
    _require_enough(space, theta[single], values.shape[1])
    require_varying(np.ptp(values, axis=0) > 0)
    singles = values[single.repeat(sizes)]
    pilot = best_pilot(space, theta[single], singles, positive=bool((values > 0).all()))
    logarithmic = pilot.transform == "log"
    averages = np.array([(np.log(group) if logarithmic else group).mean(0) for group in groups])
    last, absorption = _passes(space, theta, averages, sizes, singles, pilot, seed, show)

    # About these centres, the mocks have the covariance of the noise alone.
    scatter = absorption.scatter(last.residuals, last.held_out, sizes)
    require_many_seeds(singles, scatter[single])
    centres = averages - scatter
    offset = averages[single].mean(0)
    change = averages - last.residuals - offset
    power = 0.0
    if logarithmic:
        # The mean of y lies above the exponential of the mean of ln y.
        excess = np.log(np.mean(values / np.exp(centres).repeat(sizes, 0), axis=0))
        offset += excess
        centres = np.exp(centres + excess)
        power = _best_power(pilot.unit, singles - centres[single], change[single])
    scales = np.exp(power * change)
    scaled = [group / scale for group, scale in zip(groups, scales, strict=True)]
    suite = read_suite(space, theta, scaled, centres / scales)
    spent = absorption.share.mean() * single.sum()
    kept = 1 - spent / len(values)
    suite = suite._replace(mocks=Mocks(suite.mocks.rows * kept**0.5, suite.mocks.counts * kept))

    modes, trend = absorption.error(pilot.unit, last.residuals[single], last.held_out[single])
    doubt = why_doubtful(absorption.seen)
    info = Info(
        transform=pilot.transform,
        modes=len(last.vectors),
        spent_degrees_of_freedom=spent,
        error_chi2=(absorption.share / (1 - absorption.share)).sum(),
        error_share=error_share(absorption.seen),
        doubt=doubt,
    )
    if doubt:
        warnings.warn(doubt, stacklevel=5)
    emulator = last.emulator.without_runs()
    model = MockMean(emulator, offset, last.vectors, modes, trend, pilot.transform, info=info)
    return suite, FittedMean(model, power)


def _passes(
    space: Space,
    theta: np.ndarray,
    averages: Float[np.ndarray, "n p"],
    sizes: Int[np.ndarray, " n"],
    singles: Float[np.ndarray, "singles p"],
    pilot: Pilot,
    seed: int,
    show: bool,
) -> tuple[_Pass, Absorption]:
    """The last fit of the `averages` of `sizes` mocks, and what it absorbs.

    `singles` holds the single mocks as they were given, and `pilot` is the fit to those.
    """
    single = sizes == 1
    centred = averages - averages[single].mean(0)
    used = single
    weighted = False
    scatter = pilot.residuals
    for _ in range(_MOST_PASSES):
        require_full_rank(singles, pilot.residuals, pilot.transform == "log")
        dual, vectors = pilot.modes()
        size = amplitudes(pilot.unit, scatter, space.to_unit(theta))
        variance = size**2 / sizes[:, None]
        noise = None
        if weighted:
            # The engine finds the part of the noise that all the points have in common.
            noise = np.sqrt(variance - variance.min()) * (scatter / size[single] @ dual).std(0)
        emulator = fit(
            space,
            theta[used],
            centred[used] @ dual,
            method="map",
            seed=seed,
            noise=noise,
            kernel="squared_exponential" if used.sum() <= _FEW_POINTS else None,
            networks=False,
            one_basis=True,
            same_units=True,
            progress=show,
        )
        predictions = emulator(theta[used]), emulator.leave_one_out().mean
        inner, outer = (centred[used] - np.asarray(own) @ vectors for own in predictions)
        residuals = inner[single[used]]
        held_out = outer[single[used]]
        absorption = Absorption.of(pilot.unit, residuals, held_out, centred[single] - residuals)
        require_scatter(absorption.seen)

        left = np.linalg.svd(held_out / size[single] @ dual, compute_uv=False) ** 2 / len(held_out)
        needs_weights = not weighted and variance.max() > _EVEN_NOISE * variance.min()
        if used.all() and left.min() > _SETTLED and not needs_weights:
            break
        used = np.ones(len(theta), bool)
        weighted |= needs_weights
        scatter = absorption.scatter(residuals, held_out, sizes[single])
        pilot = pilot._replace(residuals=held_out)
    return _Pass(emulator, vectors, inner, outer), absorption


def _best_power(unit: np.ndarray, residuals: np.ndarray, log_mean: np.ndarray) -> float:
    """The power of the mean that each bin's scatter follows best, by the Gaussian likelihood."""

    def cost(power: float) -> float:
        jacobian = power * log_mean.sum(1).mean()
        return log_volume(unit, residuals / np.exp(power * log_mean)) + jacobian

    return min(_POWERS, key=cost)
