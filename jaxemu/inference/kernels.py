"""A stretch of NUTS transitions by NumPyro or by BlackJAX, each as one jitted function."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxemu.inference.posterior import Posterior
from jaxemu.precision import matmul

STRETCH = 50
MAX_DEPTH = 10

Density = Callable[[Array], Array]


class Start(NamedTuple):
    """Where a stretch begins. The sampler moves in x, at position + scale @ x, with unit mass."""

    position: Float[Any, " d"]
    value: Float[Any, ""]
    gradient: Float[Any, " d"]  # with respect to x
    scale: Float[Any, "d d"]
    step_size: Float[Any, ""]
    target: Float[Any, ""]  # for the acceptance probability
    adapt: Bool[Any, ""]  # whether to tune the step size


class Stretch(NamedTuple):
    position: Float[Any, "n d"]
    theta: Float[Any, "n d"]
    log_prob: Float[Any, " n"]
    divergent: Bool[Any, " n"]
    gradients: Any  # evaluations in each transition
    step_size: Float[Any, ""]


@partial(jax.jit, static_argnums=0)
def advance(library: str, posterior: Posterior, key: PRNGKeyArray, start: Start) -> Stretch:
    def density(x: Array) -> Array:
        _, log_prob, log_jacobian, _ = posterior.terms(start.position + matmul(start.scale, x))
        return log_prob + log_jacobian

    (x, value, divergent, gradients), step_size = LIBRARIES[library](density, key, start)
    position = start.position[None] + matmul(x, start.scale.T)
    theta, log_jacobian = jax.vmap(posterior.prior.region.constrain)(position)
    return Stretch(position, theta, value - log_jacobian, divergent, gradients, step_size)


def _numpyro(density: Density, key: PRNGKeyArray, start: Start) -> tuple[Any, Array]:
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    initialise, transition = hmc(lambda x: -density(x), algo="NUTS")
    state = initialise(
        ParamInfo(jnp.zeros_like(start.position), -start.value, -start.gradient),
        num_warmup=STRETCH,
        step_size=start.step_size,
        adapt_mass_matrix=False,
        target_accept_prob=start.target,
        trajectory_length=None,
        max_tree_depth=MAX_DEPTH,
        rng_key=key,
    )

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = transition(state)
        return state, (state.z, -state.potential_energy, state.diverging, state.num_steps)

    # NumPyro adapts while its counter is below num_warmup.
    state = state._replace(i=state.i + jnp.where(start.adapt, 0, STRETCH))
    state, trace = jax.lax.scan(step, state, length=STRETCH)
    return trace, state.adapt_state.step_size


def _blackjax(density: Density, key: PRNGKeyArray, start: Start) -> tuple[Any, Array]:
    import blackjax
    from blackjax.adaptation.step_size import dual_averaging_adaptation

    transition = blackjax.nuts.build_kernel()
    begin_tuning, tune, tuned = dual_averaging_adaptation(start.target)
    unit_mass = jnp.ones_like(start.position)

    def step(carry: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        state, tuning = carry
        size = jnp.where(start.adapt, jnp.exp(tuning.log_step_size), start.step_size)
        state, info = transition(key, state, density, size, unit_mass, MAX_DEPTH)
        record = state.position, state.logdensity, info.is_divergent, info.num_integration_steps
        return (state, tune(tuning, info.acceptance_rate)), record

    state = blackjax.mcmc.hmc.HMCState(jnp.zeros_like(start.position), start.value, start.gradient)
    carry = state, begin_tuning(start.step_size)
    (_, tuning), trace = jax.lax.scan(step, carry, jax.random.split(key, STRETCH))
    return trace, jnp.where(start.adapt, tuned(tuning), start.step_size)


LIBRARIES = {"numpyro": _numpyro, "blackjax": _blackjax}
