"""The posterior of Heitmann et al. (2009), Appendix B.

Each component has its own zero-mean process, with rho ~ Beta(1, 0.1) and lambda_w ~ Gamma(5, 5).
One precision, lambda_P, describes what the basis leaves out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.fitting.estimate import Estimate, Training, thinned
from jaxemu.gp.algebra import log_marginal_likelihood
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import Hyperparameters
from jaxemu.numerics import nuts as hmc
from jaxemu.numerics.optimize import laplace_factor, minimise

KERNEL = "squared_exponential"
COMPONENTS = 5
A_W, B_W = 5.0, 5.0
B_RHO = 0.1
A_P, B_P = 1.0, 1e-4


class Data(NamedTuple):
    """The weights, and the Gamma prior that the rest of the outputs leave on lambda_P."""

    x: Float[np.ndarray, "n d"]
    training: Training
    shape: float  # Eq. B12
    rate: float  # Eq. B13

    @classmethod
    def of(cls, training: Training, outputs: int, left_out: float) -> "Data":
        """`left_out` is the sum of squares of the standardised outputs outside the basis."""
        runs, components = training.weights.shape
        shape = A_P + runs * (outputs - components) / 2
        return cls(training.unit - 0.5, training, shape, B_P + left_out / 2)


def _split(parameters: Array, data: Data) -> tuple[Array, Array, Array]:
    """logit u, where 1 - rho = u^(1 / B_RHO) makes u uniform; ln lambda_w; ln lambda_P."""
    blocks = parameters[1:].reshape(len(data.training.power), -1)
    return blocks[:, 1:], blocks[:, 0], parameters[0]


def beta_of(logit: Array) -> Array:
    """The kernel's beta = -4 ln rho, from logit u."""
    return -4 * jnp.log1p(-jnp.exp(jax.nn.log_sigmoid(logit) / B_RHO))


def log_prior(logit: Array, ln_lambda_w: Array) -> Array:
    """The log of the priors on rho and lambda_w, in these unconstrained forms."""
    uniform = jax.nn.log_sigmoid(logit) + jax.nn.log_sigmoid(-logit)
    return uniform.sum() + (A_W * ln_lambda_w - B_W * jnp.exp(ln_lambda_w)).sum()


def _hyperparameters(parameters: Array, data: Data) -> Hyperparameters:
    logit, ln_lambda_w, ln_lambda_p = _split(parameters, data)
    beta, nugget = beta_of(logit), jnp.exp(-ln_lambda_p) / data.training.power
    return Hyperparameters(beta, jnp.exp(-ln_lambda_w), jnp.zeros((len(beta), 3)), nugget)


def potential(parameters: Float[Array, " p"], data: Data) -> Float[Array, ""]:
    """Minus the log of the posterior that ends Appendix B, in unconstrained parameters."""

    def likelihood(component: tuple[Hyperparameters, Array, Array]) -> Array:
        hyper, weights, noise = component
        return log_marginal_likelihood(hyper.of_runs(PROFILES[KERNEL], data.x, noise), weights)

    logit, ln_lambda_w, ln_lambda_p = _split(parameters, data)
    hyper, training = _hyperparameters(parameters, data), data.training
    return -(
        jax.lax.map(likelihood, (hyper, training.weights.T, training.noise.T)).sum()
        + log_prior(logit, ln_lambda_w)
        + data.shape * (ln_lambda_p - jnp.log(data.shape / data.rate) + 1)
        - data.rate * jnp.exp(ln_lambda_p)
    )


_value_and_gradient = jax.jit(jax.value_and_grad(potential))
_of_draws = jax.jit(jax.vmap(_hyperparameters, (0, None)))


def target(data: Data) -> hmc.Target:
    """The posterior's mode and curvature."""
    components, dimensions = len(data.training.power), data.x.shape[1]
    start = np.r_[np.log(data.shape / data.rate), np.tile([0.0] + [1.0] * dimensions, components)]
    # lambda_P is far better known than the rest, which would slow the search.
    units = np.r_[data.shape**-0.5, np.ones(len(start) - 1)]

    def objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _value_and_gradient(start + units * steps, data)
        return float(value), units * np.asarray(gradient)

    steps, _ = minimise(objective, np.zeros_like(start), steps=400)
    return hmc.Target(
        data, start + units * steps, units[:, None] * laplace_factor(objective, steps)
    )


def estimate(data: Data, sample: bool, seed: int, show: bool) -> Estimate:
    """The posterior median of the hyperparameters if `sample`, and else their mode."""
    found, dimensions = target(data), data.x.shape[1]
    chosen, record = found.mode[None], {}
    if sample:
        (chains,) = hmc.sample(potential, [found], seed, warmup=200, draws=400, rounds=3, show=show)
        chosen = np.r_[np.median(chains.draws, axis=(0, 1))[None], thinned(chains.draws)]
        record["diagnostics"] = hmc.diagnostics([chains])
    hyper = jax.device_get(_of_draws(chosen, data))
    return Estimate(
        InputMap.bending(np.zeros(dimensions)),
        KERNEL,
        (1,) * len(data.training.power),
        hyper[0],
        hyper[1:] if sample else None,
        record | {"lambda_P": np.exp(chosen[0, 0])},
    )
