"""One call from a posterior to converged chains."""

import os
import time
import warnings
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import subjaxprs
from jaxtyping import Array, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu.core.checks import require_integer
from jaxemu.core.function import Named
from jaxemu.inference.chain import Chain
from jaxemu.inference.funnel import Coordinates, coordinates_of
from jaxemu.inference.optimize import ConvergenceWarning, Peak, find_peaks
from jaxemu.inference.posterior import Posterior, require_posterior
from jaxemu.numerics import nuts
from jaxemu.numerics.optimize import is_finite

_FACTORISATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}


def sample(
    posterior: Posterior,
    library: Literal["numpyro", "blackjax"] = "numpyro",
    *,
    chains: int = 4,
    draws: int = 1000,
    warmup: int = 250,
    seed: int = 0,
    start: Named | None = None,
    target_acceptance: float | None = None,
    progress: bool = True,
) -> Chain:
    """Run NUTS, and warn if R-hat exceeds 1.01 or a transition diverges.

    Each chain starts near a peak that the optimiser has found. The first metric is the curvature
    there, and in warm-up the chains pool their draws to improve it. The chains run at once, spread
    over the local devices.

    Args:
        library: Whose NUTS makes the transitions.
        draws, warmup: Transitions in each chain. Warm-up is rounded up to a multiple of 50.
        start: Where the optimiser starts, in place of random points of the prior.
        target_acceptance: Raise it towards 1 if there are divergences. The default is 0.8, or 0.9
            with a discrepancy, which lets the parameters move far along their degeneracies.
    """
    if library not in nuts.LIBRARIES:
        raise ValueError(f'The library must be "numpyro" or "blackjax"; got {library!r}.')
    require_posterior(posterior)
    chains = require_integer("chains", chains, 1)
    draws = require_integer("draws", draws, 4)
    warmup = require_integer("warmup", warmup, 1)
    seed = require_integer("seed", seed, 0)
    if target_acceptance is None:
        target_acceptance = 0.8 if posterior.likelihood.discrepancy is None else 0.9
    if not 0 < target_acceptance < 1:
        raise ValueError(f"`target_acceptance` must be between 0 and 1; got {target_acceptance}.")
    began = time.perf_counter()
    rng = np.random.default_rng(seed)
    peaks = find_peaks(posterior, chains, rng, start)
    coordinates = coordinates_of(posterior, peaks[0])
    peaks = [coordinates.of_peak(peak) for peak in peaks]
    first = _first_positions(coordinates, peaks, chains, rng)
    (result,) = nuts.sample(
        _potential,
        [nuts.Target(coordinates, first, peaks[0].scale, coordinates.evaluate)],
        seed,
        library=library,
        chains=chains,
        warmup=warmup,
        draws=draws,
        acceptance=target_acceptance,
        max_depth=10,
        threads=min(chains, _safe_threads(posterior)),
        show=progress,
    )
    theta, log_jacobian = jax.device_get(call(_constrain, coordinates, result.draws[:, :draws]))
    chain = Chain(
        samples={name: theta[..., i].astype(float) for i, name in enumerate(posterior.names)},
        log_prob=(-result.potential[:, :draws] - log_jacobian).astype(float),
        divergent=result.divergent[:, :draws],
        bounds=dict(posterior.prior.region.box),
        gradients=result.gradients,
        seconds=time.perf_counter() - began,
    )
    _warn_if_unconverged(chain)
    return chain


def _potential(z: Float[Array, " d"], coordinates: Coordinates) -> Float[Array, ""]:
    position, of_coordinates = coordinates.position(z)
    _, log_prob, log_jacobian, _ = coordinates.posterior.terms(position)
    return -(log_prob + log_jacobian + of_coordinates)


def _constrain(coordinates: Coordinates, draws: Array) -> tuple[Array, Array]:
    """The parameters at each draw, and the logarithm of the Jacobian of both maps."""

    def at(z: Array) -> tuple[Array, Array]:
        position, of_coordinates = coordinates.position(z)
        theta, log_jacobian = coordinates.posterior.prior.region.constrain(position)
        return theta, log_jacobian + of_coordinates

    return over_rows(at, draws)


def _safe_threads(posterior: Posterior) -> int:
    """How many chains may run at once.

    A user's model may hand LAPACK a stack of matrices, which concurrent programs must not do.
    `jaxemu.numerics.linalg` says why, and its own functions never do.
    """
    program = jax.make_jaxpr(posterior.log_density)(np.zeros(len(posterior.names)))
    if jax.default_backend() == "cpu" and _factorises_batches(program.jaxpr):
        return 1
    return max(jax.local_device_count(), os.cpu_count() or 1)


def _factorises_batches(program: Any) -> bool:
    """Whether a traced program, or one nested in it, factorises a stack of matrices."""
    steps = [step for step in program.eqns if step.primitive.name in _FACTORISATIONS]
    is_batched = any(step.invars[0].aval.ndim > 2 for step in steps)
    return is_batched or any(map(_factorises_batches, subjaxprs(program)))


def _first_positions(
    coordinates: Coordinates, peaks: list[Peak], chains: int, rng: np.random.Generator
) -> Float[np.ndarray, "chains d"]:
    """Points around the peaks. R-hat needs them to be more spread out than the posterior."""
    centres = np.array([peaks[chain % len(peaks)].position for chain in range(chains)])
    points = centres + 1.5 * rng.normal(size=centres.shape) @ peaks[0].scale.T
    usable = [is_finite(*coordinates.evaluate(point)) for point in points]
    return np.where(np.array(usable)[:, None], points, centres)


def _warn_if_unconverged(chain: Chain) -> None:
    name, r_hat = max(chain.r_hat.items(), key=lambda item: item[1])
    faults = []
    if r_hat > nuts.POSTERIOR_R_HAT:
        faults.append(
            f"R-hat of {name} is {r_hat:.3f}: take more draws, or look for a second peak."
        )
    if chain.divergences:
        faults.append(f"{chain.divergences} transitions diverged: raise target_acceptance.")
    if faults:
        warnings.warn(" ".join(faults), ConvergenceWarning, stacklevel=3)
