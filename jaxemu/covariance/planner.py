"""How many design points, and how many realizations at each, a target precision needs.

This is the design study of Morrison & Schneider (2013), Sec. 4.4, which forecasts errors on mode
amplitudes. Simulated campaigns add the error of the whole matrix.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.special import digamma

from jaxemu.core.checks import require_integer
from jaxemu.core.progress import progress as progress_bar
from jaxemu.core.space import Space
from jaxemu.covariance import fisher, gcd
from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.fitting import paper_emulators
from jaxemu.covariance.realizations.mocks import LEAST_DOF, LEAST_POINTS, Mocks
from jaxemu.covariance.realizations.regression import regress
from jaxemu.covariance.scores import Scores
from jaxemu.design import generate
from jaxemu.emulator.emulator import Emulator
from jaxemu.gp.kernels import PROFILES

MOST_POINTS = 512
_PROBES = 32  # points of the domain at which predictions are judged
_DESIGN_EFFORT = 0.1  # of the search for a maximin design, which need only be typical here


class ModeErrors(NamedTuple):
    """Fisher errors on the q mode amplitudes of d, or of phi. Amplitudes have unit variance.

    `joint` has the Gaussian-process prior and `independent` does not, as in Figure 6 of Morrison &
    Schneider (2013). Their last axis is the least and the greatest error over the design points.
    All of them assume that the basis is known, so a real fit does worse.
    """

    joint: Float[np.ndarray, "points realizations q 2"]
    independent: Float[np.ndarray, "points realizations q 2"]
    anywhere: Float[np.ndarray, "points realizations q"]  # joint, as an rms over the domain
    prior: Float[np.ndarray, " q"]  # the error with no realizations


class Split(NamedTuple):
    """One way to split a campaign between design points and realizations."""

    points: int
    realizations: int  # at each point

    @property
    def runs(self) -> int:
        return self.points * self.realizations


class Plan(NamedTuple):
    """Forecasts for each number of design points (rows) and of realizations at each (columns)."""

    points: Int[np.ndarray, " points"]
    realizations: Int[np.ndarray, " realizations"]
    d_modes: ModeErrors
    phi_modes: ModeErrors
    kl: Float[np.ndarray, "points realizations"]  # of the whole matrix: the median over the domain
    sigma_error: Float[np.ndarray, "points realizations"]  # rms, fractional, on sqrt(diag)
    sample_kl: Float[np.ndarray, "points realizations"]  # of one sample covariance of all the runs

    def mode_error(self, modes: int = 1) -> Float[np.ndarray, "points realizations"]:
        """The largest error, anywhere, among the leading `modes` amplitudes of d and of phi."""
        families = self.d_modes, self.phi_modes
        return np.concatenate([errors.anywhere[..., :modes] for errors in families], -1).max(-1)

    def cheapest(
        self,
        *,
        kl: float | None = None,
        sigma_error: float | None = None,
        mode_error: float | None = None,
        point_cost: float = 0.0,
    ) -> Split:
        """The split that meets every stated limit with the least work, interpolating in counts.

        `point_cost` is the cost of setting up one design point, in realizations.
        """
        stated = {"kl": kl, "sigma_error": sigma_error, "mode_error": mode_error}
        limits = {name: limit for name, limit in stated.items() if limit is not None}
        if not limits or not all(limit > 0 for limit in limits.values()) or not point_cost >= 0:
            raise ValueError(
                "State a positive kl, sigma_error or mode_error; point_cost is 0 or more."
            )
        errors = {"kl": self.kl, "sigma_error": self.sigma_error, "mode_error": self.mode_error()}
        excess = np.max([errors[name] / limit for name, limit in limits.items()], axis=0)
        # Monte Carlo noise must not make a campaign look better than a larger one.
        excess = np.maximum.accumulate(excess[:, ::-1], axis=1)
        counts = np.log(self.realizations[::-1])
        # The 1e-9 keeps rounding error from adding one to a whole number.
        splits = [
            Split(int(points), math.ceil(np.exp(np.interp(0, np.log(row), counts)) - 1e-9))
            for points, row in zip(self.points, excess, strict=True)
            if row[0] <= 1
        ]
        if not splits:
            best = ", ".join(f"{name} {errors[name].min():.3g}" for name in limits)
            raise ValueError(f"No planned campaign gets there (at best {best}). Plan larger ones.")
        return min(splits, key=lambda split: split.runs + point_cost * split.points)


def plan(
    pilot: CovarianceEmulator,
    points: Sequence[int] = (16, 32, 64),
    realizations: Sequence[int] = (4, 16, 64, 256, 1024),
    *,
    known_mean: bool = False,
    trials: int = 3,
    seed: int = 0,
    progress: bool = True,
) -> Plan:
    """Forecast campaigns of Gaussian realizations on maximin designs.

    Errors on mode amplitudes are Fisher forecasts. Those on the whole matrix come from running
    the curved regression on `trials` simulated campaigns of each size.

    Args:
        pilot: The covariance that is expected, such as an emulator of an analytic model.
        points: The numbers of design points to forecast, n_d in Morrison & Schneider (2013).
        realizations: The numbers of realizations at each point, their n_r.
        known_mean: Whether the fit will be given the true mean at each point.
    """
    if not isinstance(pilot, CovarianceEmulator) or pilot.bins < 2:
        raise ValueError("The pilot must be a covariance emulator of two bins or more.")
    sizes = _counts(points, "points", LEAST_POINTS, MOST_POINTS)
    counts = _counts(realizations, "realizations", 2 - known_mean, 10**9)
    trials = require_integer("trials", trials, 1, 1000)
    seed = require_integer("seed", seed, 0)
    dof = counts - (not known_mean)
    if sizes[0] * dof[0] < LEAST_DOF:
        raise ValueError(f"The smallest campaign has under {LEAST_DOF} degrees of freedom.")
    space = pilot.space
    rng = np.random.default_rng(seed)
    modes = []
    matrix_errors = []
    with jax.enable_x64():
        matrices = np.asarray(pilot(pilot.theta))
        probes = space.sample(_PROBES, seed)
        if np.allclose(matrices, matrices[0], rtol=1e-9, atol=0):
            raise ValueError("The pilot does not depend on the parameters: one point is enough.")
        families = paper_emulators(space, pilot.theta, matrices, method="map", progress=False)
        with progress_bar("Forecasting", len(sizes) * len(counts), progress) as tick:
            for size in sizes.tolist():
                theta = np.r_[
                    generate(space, size, seed, effort=_DESIGN_EFFORT, progress=False), probes
                ]
                truth = np.asarray(pilot(theta))
                modes.append(_mode_errors(families, space, theta, truth[:size], dof))
                for count in dof.tolist():
                    fits = [_simulate(space, theta, truth, count, rng) for _ in range(trials)]
                    matrix_errors.append(np.mean(fits, axis=0))
                    tick(1)
    d_modes, phi_modes = (_stack(family) for family in zip(*modes, strict=True))
    kl, sigma_error = np.reshape(np.transpose(matrix_errors), (2, len(sizes), -1))
    pooled = [_sample_kl(n * r - (not known_mean), pilot.bins) for n, r in product(sizes, counts)]
    return Plan(sizes, counts, d_modes, phi_modes, kl, sigma_error, np.reshape(pooled, kl.shape))


def _counts(values: Any, name: str, least: int, most: int) -> np.ndarray:
    """The distinct `values` in order; ValueError unless all are whole and within the limits."""
    counts = np.unique(values)
    if counts.dtype.kind not in "iu" or not least <= counts[0] <= counts[-1] <= most:
        raise ValueError(f"`{name}` takes whole numbers from {least} to {most:,}; got {values}.")
    return counts


def _stack(rows: Sequence[ModeErrors]) -> ModeErrors:
    """The errors of every design size in one array. They all have the same prior."""
    return ModeErrors._make(map(np.stack, zip(*rows, strict=True)))._replace(prior=rows[0].prior)


def _mode_errors(
    families: Sequence[Emulator],
    space: Space,
    theta: np.ndarray,
    matrices: np.ndarray,
    dof: np.ndarray,
) -> list[ModeErrors]:
    """The errors of the modes of d and of phi, for each number `dof` of realizations.

    `theta` holds the design, at which the covariances are `matrices`, and then the probes.
    """
    of_d, of_phi = families
    n, bins, _ = matrices.shape
    phi_modes = gcd.unpack(np.pad(of_phi.basis.vectors, ((0, 0), (bins, 0)))).phi
    blocks = (
        fisher.variance_block(of_d.basis.vectors, np.ones(n)),
        fisher.regression_block(phi_modes, gcd.decompose(matrices), np.ones(n)),
    )
    results = []
    for family, block in zip(families, map(np.asarray, blocks), strict=True):
        prior = _prior_covariance(family.gp.hyper, family.gp.kernel, space.to_unit(theta) - 0.5)
        joint = np.array([fisher.joint_errors(count * block, prior) for count in dof])
        alone = np.asarray(fisher.independent_errors(block)) / np.sqrt(dof)[:, None, None]
        anywhere = np.sqrt((joint[:, n:] ** 2).mean(1))
        spread = np.sqrt(family.gp.hyper.variance)
        results.append(ModeErrors(_extremes(joint[:, :n]), _extremes(alone), anywhere, spread))
    return results


@jax.jit(static_argnums=1)
def _prior_covariance(hyper: Any, kernel: str, x: np.ndarray) -> jax.Array:
    return hyper.covariance(PROFILES[kernel], x, x)


def _extremes(errors: Float[np.ndarray, "counts n q"]) -> Float[np.ndarray, "counts q 2"]:
    return np.stack([errors.min(1), errors.max(1)], axis=-1)


def _simulate(
    space: Space, theta: np.ndarray, truth: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[float, float]:
    """The median KL and the rms sigma error of one campaign, at the probes that end `theta`."""
    n = len(theta) - _PROBES
    bins = truth.shape[-1]
    # Bartlett's triangular factor of a Wishart matrix costs the same for any count.
    rank = np.arange(min(count, bins))
    rows = np.triu(rng.normal(size=(n, len(rank), bins)), 1)
    rows[:, rank, rank] = np.sqrt(rng.chisquare(count - rank, (n, len(rank))))
    mocks = Mocks(rows @ np.linalg.cholesky(truth[:n]).mT, np.full(n, float(count)))
    *_, curved = regress(space, theta[:n], mocks)
    roots = curved.roots(theta[n:])
    scores = Scores.of(truth[n:], roots @ roots.mT)
    return float(np.median(scores.kl)), float(np.sqrt((scores.sigma_error**2).mean()))


def _sample_kl(dof: int, bins: int) -> float:
    """The expected KL(true || sample covariance), from the Wishart distribution's moments."""
    if dof <= bins + 1:
        return math.inf
    log_det = digamma((dof - np.arange(bins)) / 2).sum() + bins * math.log(2 / dof)
    return 0.5 * (bins * (bins + 1) / (dof - bins - 1) + log_det)
