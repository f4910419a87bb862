"""A stretch of NUTS transitions by NumPyro or by BlackJAX, each as one jitted function."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxemu._jax.precision import matmul
from jaxemu.inference.posterior import Posterior

STRETCH = 50
MAX_DEPTH = 10

Density = Callable[[Array], Array]
# From a key, the library's state and a step size, to its next state and a `_Transition`.
Kernel = Callable[[PRNGKeyArray, Any, Array], tuple[Any, "_Transition"]]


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


class _Transition(NamedTuple):
    x: Float[Array, " d"]
    value: Float[Array, ""]
    divergent: Bool[Array, ""]
    gradients: Any
    acceptance: Float[Array, ""]


@partial(jax.jit, static_argnums=0)
def advance(library: str, posterior: Posterior, key: PRNGKeyArray, start: Start) -> Stretch:
    """STRETCH transitions of one chain."""

    def density(x: Array) -> Array:
        _, log_prob, log_jacobian, _ = posterior.terms(start.position + matmul(start.scale, x))
        return log_prob + log_jacobian

    steps, step_size = _run(*LIBRARIES[library](density, start), key, start)
    position = start.position[None] + matmul(steps.x, start.scale.T)
    theta, log_jacobian = jax.vmap(posterior.prior.region.constrain)(position)
    log_prob = steps.value - log_jacobian
    return Stretch(position, theta, log_prob, steps.divergent, steps.gradients, step_size)


def _run(kernel: Kernel, state: Any, key: PRNGKeyArray, start: Start) -> tuple[_Transition, Array]:
    """The transitions, and the step size for those that follow.

    NumPyro's own warm-up would not do: it restarts the tuning for the last tenth of a stretch.
    """
    from numpyro.infer.hmc_util import dual_averaging

    begin_tuning, tune = dual_averaging()

    def step(carry: Any, key: PRNGKeyArray) -> tuple[Any, _Transition]:
        state, size, tuning = carry
        state, transition = kernel(key, state, size)
        tuning = tune(start.target - transition.acceptance, tuning)
        return (state, jnp.where(start.adapt, jnp.exp(tuning[0]), size), tuning), transition

    carry = state, start.step_size, begin_tuning(jnp.log(10 * start.step_size))
    (_, size, (_, log_average, *_)), steps = jax.lax.scan(
        step, carry, jax.random.split(key, STRETCH)
    )
    return steps, jnp.where(start.adapt, jnp.exp(log_average), size)


def _numpyro(density: Density, start: Start) -> tuple[Kernel, Any]:
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    initialise, transition = hmc(lambda x: -density(x), algo="NUTS")

    def kernel(key: PRNGKeyArray, state: Any, size: Array) -> tuple[Any, _Transition]:
        sized = state.adapt_state._replace(step_size=size)
        new = transition(state._replace(rng_key=key, adapt_state=sized))
        step = new.z, -new.potential_energy, new.diverging, new.num_steps, new.accept_prob
        return new, _Transition(*step)

    return kernel, initialise(
        ParamInfo(jnp.zeros_like(start.position), -start.value, -start.gradient),
        num_warmup=0,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        trajectory_length=None,
        max_tree_depth=MAX_DEPTH,
    )


def _blackjax(density: Density, start: Start) -> tuple[Kernel, Any]:
    import blackjax

    transition, origin = blackjax.nuts.build_kernel(), jnp.zeros_like(start.position)

    def kernel(key: PRNGKeyArray, state: Any, size: Array) -> tuple[Any, _Transition]:
        new, info = transition(key, state, density, size, jnp.ones_like(origin), MAX_DEPTH)
        step = info.is_divergent, info.num_integration_steps, info.acceptance_rate
        return new, _Transition(new.position, new.logdensity, *step)

    return kernel, blackjax.mcmc.hmc.HMCState(origin, start.value, start.gradient)


LIBRARIES = {"numpyro": _numpyro, "blackjax": _blackjax}
