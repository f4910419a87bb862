"""`fit_covariance`: from matrices, or from realizations."""

import dataclasses
from collections.abc import Sequence

import jax
from jaxtyping import ArrayLike, Float

from jaxemu.core.checks import require_integer
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info
from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.from_matrices import interpolate
from jaxemu.covariance.matrices import checked_matrices
from jaxemu.covariance.realizations.joint import sample_jointly
from jaxemu.covariance.realizations.select import select_regression
from jaxemu.covariance.realizations.suite import read_suite
from jaxemu.fitting.fit import checked_design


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
            share a random seed are recognised, and count as one.
        mean: The realizations' true mean at each point. Without it their own mean is used, which
            costs one degree of freedom at each point.
        method: For matrices, "hmc", "map" or "auto", as in `jaxemu.fit`. For realizations, "auto"
            is "regression", which scores better than "hmc", the posterior of Morrison & Schneider
            (2013), Eq. 3.13.
        preset: For matrices, "paper" is Sec. 3 of that paper as written. The default whitens first.
        seed: The same seed gives the same model.
        repair: Accept matrices with tiny negative eigenvalues, and raise those above zero.
        progress: Show progress bars on a terminal.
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
            model, record = interpolate(space, design, checked, method, preset, seed, progress)
            record |= {"source": "matrices", "repair": repair}
        else:
            if preset is not None or repair:
                raise ValueError("`preset` and `repair` go with `matrices`, not `realizations`.")
            if method not in ("auto", "regression", "hmc"):
                raise ValueError(f"method must be 'auto', 'regression' or 'hmc'; got {method!r}.")
            suite = read_suite(space, design, realizations, mean)
            design = checked_design(space, suite.theta)
            estimator = sample_jointly if method == "hmc" else select_regression
            model, record = estimator(space, suite, seed, progress)
            record |= {
                "source": "realizations",
                "known_mean": mean is not None,
                "degrees_of_freedom": round(suite.mocks.counts.sum()),
                "shared_seeds": suite.seeds is not None,
            }
    return dataclasses.replace(model, info=Info(record, points=len(design), seed=seed))
