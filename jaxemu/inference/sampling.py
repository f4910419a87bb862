"""One call from a posterior to converged chains."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Float

from jaxemu._jax.tracing import float_type
from jaxemu.core.checks import require_integer
from jaxemu.core.function import Named
from jaxemu.core.progress import progress as progress_bar
from jaxemu.inference.chain import Chain
from jaxemu.inference.kernels import LIBRARIES, STRETCH, Start, Stretch, advance
from jaxemu.inference.optimize import ConvergenceWarning, Peaks, evaluate, find_peaks
from jaxemu.inference.posterior import Posterior, require_posterior

R_HAT_LIMIT = 1.01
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
    target_acceptance: float = 0.8,
    progress: bool = True,
) -> Chain:
    """Run NUTS, and warn if R-hat exceeds 1.01 or a transition diverges.

    Each chain starts near a peak that an optimiser found from its own point, and the first metric
    is the curvature there. In warm-up the chains pool their draws to improve it. They run side by
    side, dealt out over the local devices.

    Args:
        draws, warmup: Transitions in each chain. Warm-up is rounded up to a multiple of 50.
        start: Where the optimiser starts, in place of random points of the prior.
        target_acceptance: Raise it towards 1 if there are divergences.
    """
    if library not in LIBRARIES:
        raise ValueError(f'The library must be "numpyro" or "blackjax"; got {library!r}.')
    require_posterior(posterior)
    chains, draws = require_integer("chains", chains, 1), require_integer("draws", draws, 4)
    warmup, seed = require_integer("warmup", warmup, 1), require_integer("seed", seed, 0)
    if not 0 < target_acceptance < 1:
        raise ValueError(f"`target_acceptance` must be between 0 and 1; got {target_acceptance}.")
    began, rng = time.perf_counter(), np.random.default_rng(seed)
    tuning, drawing = math.ceil(warmup / STRETCH), math.ceil(draws / STRETCH)
    with (
        progress_bar("Sampling", tuning + drawing, progress) as tick,
        ThreadPoolExecutor(min(chains, _safe_threads(posterior))) as pool,
    ):
        run = _runner(library, posterior, chains, pool.map, rng)
        peaks = find_peaks(posterior, chains, rng, start)
        first = _first_positions(posterior, peaks, chains, rng)
        stretches = []
        for stretch in _schedule(run, first, peaks.scale, tuning, drawing, target_acceptance):
            stretches.append(stretch)
            tick(1)
    chain = _collect(posterior, stretches, tuning, draws, time.perf_counter() - began)
    _warn_if_unconverged(chain)
    return chain


def _safe_threads(posterior: Posterior) -> int:
    """How many chains may run at once.

    A user's model may hand LAPACK a stack of matrices, which concurrent programs must not do.
    `jaxemu.numerics.linalg` says why, and its own functions never do.
    """
    program = jax.make_jaxpr(posterior.log_density)(np.zeros(len(posterior.names)))
    if jax.default_backend() == "cpu" and _factorises_batches(program):
        return 1
    return max(jax.local_device_count(), os.cpu_count() or 1)


def _factorises_batches(program: Any) -> bool:
    for equation in program.eqns:
        if equation.primitive.name in _FACTORISATIONS and equation.invars[0].aval.ndim > 2:
            return True
        if any(
            _factorises_batches(x) for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")
        ):
            return True
    return False


Runner = Callable[[np.ndarray, np.ndarray, float, bool, float], Stretch]


def _runner(
    library: str, posterior: Posterior, chains: int, parallel_map: Any, rng: np.random.Generator
) -> Runner:
    """A function that takes every chain one stretch further; results have a leading chain axis."""
    devices, x64, dtype = jax.local_devices()[:chains], jax.enable_x64.value, float_type()
    copies = [jax.device_put(posterior, device) for device in devices]

    def one(chain: int, seed: int, start: Start) -> Stretch:
        with jax.enable_x64(x64):  # the setting belongs to the thread
            copy = copies[chain % len(copies)]
            return jax.device_get(advance(library, copy, jax.random.key(seed), start))

    def run(
        positions: np.ndarray, scale: np.ndarray, step_size: float, adapt: bool, target: float
    ) -> Stretch:
        starts = []
        for position in positions:
            value, gradient = evaluate(posterior, position)
            reals = position, value, gradient @ scale, scale, step_size, target
            starts.append(Start._make([*(np.array(x, dtype) for x in reals), np.array(adapt)]))
        results = parallel_map(
            one, range(chains), rng.integers(2**31, size=chains).tolist(), starts
        )
        return Stretch(*map(np.stack, zip(*results, strict=True)))

    return run


def _first_positions(
    posterior: Posterior, peaks: Peaks, chains: int, rng: np.random.Generator
) -> Float[np.ndarray, "chains d"]:
    """Points around the peaks, more spread out than the posterior so that R-hat can see a fault."""
    centres = np.resize(peaks.positions, (chains, len(peaks.scale)))
    points = centres + 1.5 * rng.normal(size=centres.shape) @ peaks.scale.T
    usable = [np.isfinite(np.hstack(evaluate(posterior, point))).all() for point in points]
    return np.where(np.array(usable)[:, None], points, centres)


def _schedule(
    run: Runner, positions: np.ndarray, scale: np.ndarray, tuning: int, drawing: int, target: float
) -> Iterator[Stretch]:
    step_size, history = 0.5, []
    for index in range(tuning + drawing):
        stretch = run(positions, scale, step_size, index < tuning, target)
        positions, step_size = stretch.position[:, -1].astype(float), np.median(stretch.step_size)
        if index < tuning - 1:  # the last stretch of warm-up tunes the step for the final metric
            history.append(stretch.position)
            scale = _better_scale(scale, np.concatenate(history, axis=1, dtype=float))
        yield stretch


def _better_scale(scale: np.ndarray, history: Float[np.ndarray, "chains n d"]) -> np.ndarray:
    """The chains' own covariance, shrunk towards the present one while there are few draws."""
    recent = history[:, history.shape[1] // 4 :]
    centred = (recent - recent.mean(1, keepdims=True)).reshape(-1, len(scale))
    white, weight = np.linalg.solve(scale, centred.T), 5 * len(scale)
    covariance = (white @ white.T + weight * np.eye(len(scale))) / (len(centred) + weight)
    return scale @ np.linalg.cholesky(covariance)


def _collect(
    posterior: Posterior, stretches: list[Stretch], tuning: int, draws: int, seconds: float
) -> Chain:
    def kept(field: str) -> np.ndarray:
        return np.concatenate([getattr(s, field) for s in stretches[tuning:]], axis=1)[:, :draws]

    theta = kept("theta").astype(float)
    return Chain(
        samples={name: theta[..., i] for i, name in enumerate(posterior.names)},
        log_prob=kept("log_prob").astype(float),
        divergent=kept("divergent"),
        bounds=dict(posterior.prior.region.box),
        gradients=int(sum(stretch.gradients.sum() for stretch in stretches)),
        seconds=seconds,
    )


def _warn_if_unconverged(chain: Chain) -> None:
    name, r_hat = max(chain.r_hat.items(), key=lambda item: item[1])
    faults = []
    if r_hat > R_HAT_LIMIT:
        faults.append(
            f"R-hat of {name} is {r_hat:.3f}: take more draws, or look for a second peak."
        )
    if chain.divergences:
        faults.append(f"{chain.divergences} transitions diverged: raise target_acceptance.")
    if faults:
        warnings.warn(" ".join(faults), ConvergenceWarning, stacklevel=3)
