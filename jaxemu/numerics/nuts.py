"""The one driver of the No-U-Turn Sampler (Hoffman & Gelman 2014), and its diagnostics.

NumPyro or BlackJAX makes the transitions, in compiled blocks of 50. Between the blocks of warm-up,
the chains of one posterior pool their draws to improve the metric, and share one step size.
Python regains control after every block, so Ctrl-C stops a run promptly.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import float_type
from jaxemu.core.progress import progress
from jaxemu.numerics.optimize import Objective

BLOCK = 50  # transitions in one compiled call

# A fit keeps one summary of its hyperparameters, so it needs less than a posterior that is quoted.
POSTERIOR_R_HAT = 1.01  # above this, `inference.sample` warns
FIT_R_HAT = 1.02  # a fit samples until it is below this, with FIT_ESS effective samples
REPORT_R_HAT = 1.05  # above this, a fit's report warns
FIT_ESS = 100

Potential = Callable[[Array, Any], Array]  # minus the log-density, of a position and some data


class Target(NamedTuple):
    """One posterior to sample."""

    data: Any  # the potential's second argument
    start: Float[np.ndarray, "*chains p"]  # one point for all the chains, or one for each
    scale: Float[np.ndarray, "p p"]  # S, where S S^T is roughly the posterior's covariance
    objective: Objective | None = None  # the potential and its gradient, if compiled already


class Chains(NamedTuple):
    """The draws from one `Target` after warm-up, and the potential at each."""

    draws: Float[np.ndarray, "chains draws p"]
    potential: Float[np.ndarray, "chains draws"]
    divergent: Bool[np.ndarray, "chains draws"]
    gradients: int  # evaluations, warm-up included


def sample(
    potential: Potential,
    targets: Sequence[Target],
    seed: int,
    *,
    library: str = "numpyro",
    chains: int = 2,
    warmup: int = 150,
    draws: int = 250,
    rounds: int = 1,
    acceptance: float = 0.8,
    max_depth: int = 7,
    threads: int | None = None,
    show: bool = True,
) -> list[Chains]:
    """Sample exp(-potential(position, data)) for each target, in the caller's precision.

    Targets of one shape share their compiled code, also between calls.

    Args:
        warmup, draws: Transitions in each chain. Both are rounded up to whole blocks.
        rounds: A target that has not converged is tuned again and gets `draws` more, up to this
            many times in all.
        acceptance: The mean acceptance probability that the step size is tuned for.
        max_depth: A trajectory has at most 2^max_depth steps.
        threads: How many chains run at once; by default one on each device.
    """
    devices = jax.local_devices()
    step = partial(advance, potential, library, max_depth)
    runs = []
    for index, target in enumerate(targets):
        own = [devices[(index * chains + chain) % len(devices)] for chain in range(chains)]
        objective = target.objective or partial(_value_and_gradient, potential, target.data)
        runs.append(_Run(step, target._replace(objective=objective), own, [seed, index]))
    pending = runs
    tuning = math.ceil(warmup / BLOCK)
    pool = ThreadPoolExecutor(threads or len(devices))
    try:
        for remaining in reversed(range(rounds)):
            blocks = tuning + math.ceil(draws / BLOCK)
            with progress("Sampling", blocks, show) as tick:
                for index in range(blocks):
                    started = [run.submit(pool, acceptance, index < tuning) for run in pending]
                    for run, results in zip(pending, started, strict=True):
                        run.record(results, keep=index >= tuning)
                        # The last block of warm-up tunes the step size for the final metric.
                        if index < tuning - 1:
                            run.improve_metric()
                    tick(1)
            pending = [run for run in pending if remaining and not _converged(run.chains())]
            if not pending:
                break
            for run in pending:
                run.improve_metric()
            tuning = 1
            acceptance = max(acceptance, 0.9)
    finally:
        pool.shutdown(cancel_futures=True)
    return [run.chains() for run in runs]


class _Start(NamedTuple):
    """Where a block begins. The sampler moves in x, at position + scale @ x, with unit mass."""

    position: Float[Any, " p"]
    potential: Float[Any, ""]
    gradient: Float[Any, " p"]  # with respect to x
    scale: Float[Any, "p p"]
    step_size: Float[Any, ""]
    acceptance: Float[Any, ""]


class _Transitions(NamedTuple):
    """What the sampler reports of one transition, or of many along leading axes."""

    position: Float[Any, "*n p"]
    potential: Float[Any, "*n"]
    divergent: Bool[Any, "*n"]
    gradients: Int[Any, "*n"]
    acceptance: Float[Any, "*n"]


class _Run:
    """The chains of one target, as they advance block by block. Each has one of `devices`.

    `step` is `advance` with its static arguments given.
    """

    def __init__(self, step: Any, target: Target, devices: list[Any], seed: list[int]) -> None:
        copies = {device: jax.device_put(target.data, device) for device in set(devices)}
        self.data = [copies[device] for device in devices]
        self.advance = step
        self.objective: Any = target.objective
        self.rng = np.random.default_rng(seed)
        self.positions = np.broadcast_to(target.start, (len(devices), len(target.scale)))
        self.scale = target.scale
        self.step_size = 0.5
        self.blocks: list[_Transitions] = []
        self.kept: list[_Transitions] = []

    def submit(self, pool: Executor, acceptance: float, tune: bool) -> Iterator[Any]:
        """Start the next block of every chain."""
        x64 = jax.enable_x64.value

        def one_chain(data: Any, seed: int, start: _Start) -> Any:
            with jax.enable_x64(x64):  # the setting belongs to the thread
                return jax.device_get(self.advance(data, jax.random.key(seed), start, tune))

        starts = []
        for position in self.positions:
            value, gradient = self.objective(position)
            gradient = np.asarray(gradient) @ self.scale
            start = _Start(position, value, gradient, self.scale, self.step_size, acceptance)
            starts.append(_Start._make(np.array(part, float_type()) for part in start))
        seeds = self.rng.integers(2**31, size=len(starts)).tolist()
        return pool.map(one_chain, self.data, seeds, starts)

    def record(self, results: Iterator[Any], keep: bool) -> None:
        """Wait for the block that `submit` started."""
        block, step_sizes = jax.tree.map(lambda *chains: np.stack(chains), *results)
        self.positions = block.position[:, -1].astype(float)
        self.step_size = np.median(step_sizes)
        self.blocks.append(block)
        if keep:
            self.kept.append(block)

    def improve_metric(self) -> None:
        """Use the chains' own covariance, shrunk towards the present one while draws are few."""
        history = np.concatenate([block.position for block in self.blocks], axis=1, dtype=float)
        recent = history[:, history.shape[1] // 4 :]
        size = len(self.scale)
        centred = (recent - recent.mean(1, keepdims=True)).reshape(-1, size)
        white = np.linalg.solve(self.scale, centred.T)
        prior_draws = 5 * size
        covariance = (white @ white.T + prior_draws * np.eye(size)) / (len(centred) + prior_draws)
        self.scale = self.scale @ np.linalg.cholesky(covariance)

    def chains(self) -> Chains:
        kept = jax.tree.map(lambda *blocks: np.concatenate(blocks, axis=1), *self.kept)
        gradients = sum(int(block.gradients.sum()) for block in self.blocks)
        return Chains(kept.position, kept.potential, kept.divergent, gradients)


@jax.jit(static_argnums=0)
def _value_and_gradient(potential: Potential, data: Any, position: Any) -> Any:
    return jax.value_and_grad(potential)(position, data)


@jax.jit(static_argnums=(0, 1, 2))
def advance(
    potential: Potential,
    library: str,
    max_depth: int,
    data: Any,
    key: PRNGKeyArray,
    start: _Start,
    tune: Bool[Array, ""],
) -> tuple[_Transitions, Float[Array, ""]]:
    """One block of one chain, and the step size for the next, which changes only if `tune`."""
    from numpyro.infer.hmc_util import dual_averaging

    def whitened(x: Array) -> Array:
        return potential(start.position + matmul(start.scale, x), data)

    transition, state = LIBRARIES[library](whitened, start, max_depth)
    begin_tuning, update_tuning = dual_averaging()

    def step(carry: Any, key: PRNGKeyArray) -> tuple[Any, _Transitions]:
        state, size, tuning = carry
        state, report = transition(key, state, size)
        tuning = update_tuning(start.acceptance - report.acceptance, tuning)
        return (state, jnp.where(tune, jnp.exp(tuning[0]), size), tuning), report

    carry = (state, start.step_size, begin_tuning(jnp.log(10 * start.step_size)))
    (_, size, tuning), block = jax.lax.scan(step, carry, jax.random.split(key, BLOCK))
    position = start.position[None] + matmul(block.position, start.scale.T)
    # Dual averaging keeps the latest ln(step size) first, and its running average second.
    return block._replace(position=position), jnp.where(tune, jnp.exp(tuning[1]), size)


def _numpyro(potential: Callable[[Array], Array], start: _Start, max_depth: int) -> tuple[Any, Any]:
    """NumPyro's transition, as a function of a key, a state and a step size; and a first state."""
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    initialise, kernel = hmc(potential, algo="NUTS")

    def transition(key: PRNGKeyArray, state: Any, size: Array) -> tuple[Any, _Transitions]:
        sized = state.adapt_state._replace(step_size=size)
        new = kernel(state._replace(rng_key=key, adapt_state=sized))
        return new, _Transitions(
            new.z, new.potential_energy, new.diverging, new.num_steps, new.accept_prob
        )

    # NumPyro's own warm-up is off: it would restart the tuning for the last tenth of each block.
    return transition, initialise(
        ParamInfo(jnp.zeros_like(start.position), start.potential, start.gradient),
        num_warmup=0,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        trajectory_length=None,
        max_tree_depth=max_depth,
    )


def _blackjax(
    potential: Callable[[Array], Array], start: _Start, max_depth: int
) -> tuple[Any, Any]:
    """The same as `_numpyro`, from BlackJAX."""
    import blackjax

    kernel = blackjax.nuts.build_kernel()
    origin = jnp.zeros_like(start.position)

    def transition(key: PRNGKeyArray, state: Any, size: Array) -> tuple[Any, _Transitions]:
        new, info = kernel(key, state, lambda x: -potential(x), size, origin + 1, max_depth)
        steps = info.num_integration_steps
        return new, _Transitions(
            new.position, -new.logdensity, info.is_divergent, steps, info.acceptance_rate
        )

    return transition, blackjax.mcmc.hmc.HMCState(origin, -start.potential, -start.gradient)


LIBRARIES = {"numpyro": _numpyro, "blackjax": _blackjax}


def r_hat_and_ess(draws: Float[np.ndarray, "chains draws"]) -> tuple[float, float]:
    """One parameter's rank-normalised split R-hat and bulk effective sample size.

    Both are BlackJAX's, after Vehtari et al. (2021, arXiv:1903.08008). R-hat is the larger of those
    for location and for spread. Draws that never move give infinity and 1.
    """
    if not np.ptp(draws):
        return math.inf, 1.0
    with jax.enable_x64():
        r_hat, ess = _r_hat_and_ess(np.array(draws, float))
    return float(r_hat), float(ess)


# Each length of chain is compiled anew, and optimising the code would take longer than running it.
@jax.jit(compiler_options={"xla_backend_optimization_level": 0})
def _r_hat_and_ess(draws: Array) -> tuple[Array, Array]:
    from blackjax.diagnostics import ess_bulk, rhat

    return jnp.nan_to_num(rhat(draws), nan=jnp.inf, posinf=jnp.inf), ess_bulk(draws)


def diagnostics(results: Sequence[Chains]) -> dict[str, float]:
    """The largest R-hat, the smallest effective sample size, and the number of divergences."""
    parameters = [x for result in results for x in np.moveaxis(result.draws, -1, 0)]
    r_hat, ess = np.transpose([r_hat_and_ess(x) for x in parameters])
    return {
        "r_hat": float(min(r_hat.max(), 1e9)),  # a model's file holds only finite numbers
        "ess": float(ess.min()),
        "divergences": sum(int(result.divergent.sum()) for result in results),
        "chains": len(results[0].draws),
        "draws": max(result.draws.shape[1] for result in results),
    }


def _converged(chains: Chains) -> bool:
    found = diagnostics([chains])
    return found["r_hat"] < FIT_R_HAT and found["ess"] > FIT_ESS
