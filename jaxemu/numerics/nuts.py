"""NumPyro's NUTS, started at a mode and preconditioned by the curvature there."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu.core.progress import progress

Potential = Callable[[Array, Any], Array]

GOOD_R_HAT = 1.02
GOOD_ESS = 100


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
    rounds: int = 1,
    show: bool = True,
) -> list[Chains]:
    """Sample exp(-potential(parameters, data)) for each target, in float64.

    Chains that have not converged go on, for up to `rounds` times `draws`. Targets of one shape
    share a compiled chain, also between calls.

    Each device runs one chain at a time.
    """
    devices, results = jax.local_devices(), dict[int, Chains]()

    def run(job: tuple[int, int, int]) -> tuple[np.ndarray, ...]:
        _, index, chain = job
        target, start, acceptance = targets[index], targets[index].mode, 0.8
        if (so_far := results.get(index)) is not None:
            target, start, acceptance = _refined(target, so_far), so_far.draws[chain, -1], 0.9
        key = np.random.SeedSequence([seed, *job]).generate_state(2)
        with jax.enable_x64():  # the setting is per thread
            device = devices[(index * chains + chain) % len(devices)]
            arguments = jax.device_put((target._replace(mode=start), key, acceptance), device)
            return jax.device_get(_chain(potential, *arguments, warmup, draws))

    pending = list(range(len(targets)))
    pool = ThreadPoolExecutor(len(devices))
    try:
        for round_ in range(rounds):
            jobs, done = [(round_, i, chain) for i in pending for chain in range(chains)], []
            with progress("Sampling", len(jobs), show) as advance:
                for result in pool.map(run, jobs):
                    done.append(result)
                    advance(1)
            for place, index in enumerate(pending):
                new = done[place * chains : (place + 1) * chains]
                results[index] = _extended(
                    results.get(index), *map(np.stack, zip(*new, strict=True))
                )
            pending = [i for i in pending if not _converged(results[i])]
    finally:
        pool.shutdown(cancel_futures=True)
    return list(results.values())


def _extended(old: Chains | None, draws: np.ndarray, energy: np.ndarray, bad: np.ndarray) -> Chains:
    if old is None:
        return Chains(draws, energy, int(bad.sum()))
    joined = np.hstack([old.draws, draws]), np.hstack([old.potential, energy])
    return Chains(*joined, old.divergences + int(bad.sum()))


def _converged(chains: Chains) -> bool:
    found = diagnostics([chains])
    return found["r_hat"] < GOOD_R_HAT and found["ess"] > GOOD_ESS


def _refined(target: Target, chains: Chains) -> Target:
    """Precondition by the draws so far, which see more of the posterior than its mode does."""
    spread = np.cov(chains.draws.reshape(-1, len(target.mode)), rowvar=False)
    covariance = 0.8 * spread + 0.2 * target.factor @ target.factor.T
    return target._replace(factor=np.linalg.cholesky(covariance))


@jax.jit(static_argnums=(0, 4, 5))
def _chain(
    potential: Potential, target: Target, key: Array, acceptance: Array, warmup: int, draws: int
) -> tuple[Array, Array, Array]:
    from numpyro.infer.hmc import hmc

    def parameters(white: Array) -> Array:
        return target.mode + matmul(white, target.factor.T)

    start, step = hmc(lambda white: potential(parameters(white), target.data), algo="NUTS")
    state = start(
        np.zeros(len(target.mode)),
        warmup,
        step_size=0.3,
        target_accept_prob=acceptance,
        max_tree_depth=7,
        rng_key=key,
    )

    def advance(state: Any, _: None) -> tuple[Any, tuple[Array, ...]]:
        state = step(state)
        return state, (state.z, state.potential_energy, state.diverging)

    white, energy, diverging = jax.lax.scan(advance, state, length=warmup + draws)[1]
    return parameters(white[warmup:]), energy[warmup:], diverging[warmup:]


def normal_ranks(draws: Float[np.ndarray, "chains draws *p"]) -> np.ndarray:
    """Each parameter's ranks over all chains, as normal scores (Vehtari et al. 2021)."""
    from scipy.special import ndtri
    from scipy.stats import rankdata

    ranks = rankdata(draws.reshape(-1, *draws.shape[2:]), axis=0)
    return ndtri((ranks - 0.5) / len(ranks)).reshape(draws.shape)


def diagnostics(results: Sequence[Chains]) -> dict[str, float]:
    """The largest split R-hat, the smallest effective sample size, and the divergences."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    r_hat, ess = [], []
    for draws, _, _ in results:
        normal = normal_ranks(draws)
        r_hat.append(np.nan_to_num(split_gelman_rubin(normal), nan=1e9).max())
        ess.append(np.nan_to_num(effective_sample_size(normal)).min())
    return {
        "r_hat": float(max(r_hat)),
        "ess": float(min(ess)),
        "divergences": sum(result.divergences for result in results),
        "chains": len(results[0].draws),
        "draws": max(result.draws.shape[1] for result in results),
    }
