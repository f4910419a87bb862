"""NumPyro's NUTS, started at a mode and preconditioned by the curvature there."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxemu.precision import matmul
from jaxemu.progress import progress

Potential = Callable[[Array, Any], Array]


class Target(NamedTuple):
    """One posterior: the potential's data, its mode, and a square root of its covariance."""

    data: Any
    mode: Float[np.ndarray, " p"]
    factor: Float[np.ndarray, "p p"]


class Chains(NamedTuple):
    """The draws from one `Target`, and the potential at each."""

    draws: Float[np.ndarray, "chains draws p"]
    potential: Float[np.ndarray, "chains draws"]
    divergences: int


def sample(
    potential: Potential,
    targets: Sequence[Target],
    seed: int,
    *,
    chains: int = 2,
    warmup: int = 150,
    draws: int = 250,
    show: bool = True,
) -> list[Chains]:
    """Sample exp(-potential(parameters, data)) for each target, in float64.

    Targets of one shape share a compiled chain, also between calls. Each device runs one chain at
    a time. The potential must not `vmap` a factorisation: on CPU, batched LAPACK calls in
    concurrent programs can exhaust XLA's threads and wait on each other for ever.
    """
    devices = jax.local_devices()

    def run(job: int) -> tuple[np.ndarray, ...]:
        with jax.enable_x64():  # the setting is per thread
            key = np.random.SeedSequence([seed, job]).generate_state(2)
            target, key = jax.device_put((targets[job // chains], key), devices[job % len(devices)])
            return jax.device_get(_chain(potential, target, key, warmup, draws))

    jobs, results = range(len(targets) * chains), []
    pool = ThreadPoolExecutor(len(devices))
    try:
        with progress("Sampling", len(jobs), show) as advance:
            for result in pool.map(run, jobs):
                results.append(result)
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    by_target = (zip(*results[i : i + chains], strict=True) for i in jobs[::chains])
    return [Chains(np.stack(z), np.stack(u), int(np.sum(bad))) for z, u, bad in by_target]


@jax.jit(static_argnums=(0, 3, 4))
def _chain(
    potential: Potential, target: Target, key: Array, warmup: int, draws: int
) -> tuple[Array, Array, Array]:
    from numpyro.infer.hmc import hmc

    def parameters(white: Array) -> Array:
        return target.mode + matmul(white, target.factor.T)

    start, step = hmc(lambda white: potential(parameters(white), target.data), algo="NUTS")
    state = start(
        np.zeros(len(target.mode)),
        warmup,
        step_size=0.3,
        target_accept_prob=0.8,
        max_tree_depth=7,
        rng_key=key,
    )

    def advance(state: Any, _: None) -> tuple[Any, tuple[Array, ...]]:
        state = step(state)
        return state, (state.z, state.potential_energy, state.diverging)

    white, energy, diverging = jax.lax.scan(advance, state, length=warmup + draws)[1]
    return parameters(white[warmup:]), energy[warmup:], diverging[warmup:]


def diagnostics(results: Sequence[Chains]) -> dict[str, float]:
    """The largest split R-hat, the smallest effective sample size, and the divergences."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
    from scipy.special import ndtri
    from scipy.stats import rankdata

    draws = np.concatenate([result.draws for result in results], axis=-1)
    ranks = rankdata(draws.reshape(-1, draws.shape[-1]), axis=0)
    normal = ndtri((ranks - 0.5) / len(ranks)).reshape(draws.shape)  # Vehtari et al. 2021
    return {
        "r_hat": float(np.nan_to_num(split_gelman_rubin(normal), nan=1e9).max()),
        "ess": float(np.nan_to_num(effective_sample_size(normal)).min()),
        "divergences": sum(result.divergences for result in results),
        "chains": draws.shape[0],
        "draws": draws.shape[1],
    }
