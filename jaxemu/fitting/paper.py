"""The search for hyperparameters under preset="paper": Heitmann et al. (2009), Appendix B.

Each component has its own zero-mean process, with rho ~ Beta(1, 0.1) and lambda_w ~ Gamma(5, 5).
One precision, lambda_P, describes what the basis leaves out.

The search and the sampler work on a vector of unconstrained `parameters`. It holds ln lambda_P, and
then for each component ln lambda_w and the logit of u for each input. Here 1 - rho = u^(1 / B_RHO),
so that u has a uniform prior and rho does not round to 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.fitting.estimate import Estimate, Training, thinned
from jaxemu.gp.algebra import log_marginal_likelihood
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import Hyperparameters, InputMap
from jaxemu.numerics import nuts as hmc
from jaxemu.numerics.optimize import laplace_factor, minimise

KERNEL = "squared_exponential"
COMPONENTS = 5
A_W = B_W = 5.0  # the shape and the rate of the Gamma prior on lambda_w
B_RHO = 0.1  # of the Beta prior on rho
A_P = 1.0  # the shape of the Gamma prior on lambda_P
B_P = 1e-4  # and its rate


class PaperData(NamedTuple):
    """The weights, and lambda_P's Gamma prior as updated by what the basis leaves out."""

    x: Float[np.ndarray, "n d"]  # the design, centred
    training: Training
    shape: float  # Eq. B12
    rate: float  # Eq. B13

    @classmethod
    def of(cls, training: Training, outputs: int, left_out: float) -> "PaperData":
        """`left_out` is the sum of squares of the standardised outputs outside the basis."""
        runs, components = training.weights.shape
        shape = A_P + runs * (outputs - components) / 2
        return cls(training.unit - 0.5, training, shape, B_P + left_out / 2)


def _split(parameters: Array, data: PaperData) -> tuple[Array, Array, Array]:
    """The logits of u (q, d), ln lambda_w (q,) and ln lambda_P."""
    blocks = parameters[1:].reshape(len(data.training.eigenvalues), -1)
    return blocks[:, 1:], blocks[:, 0], parameters[0]


def beta_of(logit: Array) -> Array:
    """The kernel's beta = -4 ln rho, from logit u."""
    return -4 * jnp.log1p(-jnp.exp(jax.nn.log_sigmoid(logit) / B_RHO))


def log_prior(logit: Array, ln_lambda_w: Array) -> Array:
    """The log of the priors on rho and lambda_w, in these unconstrained forms."""
    uniform = jax.nn.log_sigmoid(logit) + jax.nn.log_sigmoid(-logit)
    return uniform.sum() + (A_W * ln_lambda_w - B_W * jnp.exp(ln_lambda_w)).sum()


def _hyperparameters(parameters: Array, data: PaperData) -> Hyperparameters:
    logit, ln_lambda_w, ln_lambda_p = _split(parameters, data)
    nugget = jnp.exp(-ln_lambda_p) / data.training.eigenvalues
    no_trend = jnp.zeros((len(logit), 3))
    return Hyperparameters(beta_of(logit), jnp.exp(-ln_lambda_w), no_trend, nugget)


def potential(parameters: Float[Array, " p"], data: PaperData) -> Float[Array, ""]:
    """Minus the log of the posterior that ends Appendix B, in unconstrained parameters."""

    def likelihood(component: tuple[Hyperparameters, Array, Array]) -> Array:
        hyper, weights, noise = component
        covariance = hyper.of_runs(PROFILES[KERNEL], data.x, noise)
        return log_marginal_likelihood(covariance, weights)

    logit, ln_lambda_w, ln_lambda_p = _split(parameters, data)
    each = (_hyperparameters(parameters, data), data.training.weights.T, data.training.noise.T)
    return -(
        jax.lax.map(likelihood, each).sum()
        + log_prior(logit, ln_lambda_w)
        # lambda_P's prior, with a constant that makes these two terms cancel at its mode
        + data.shape * (ln_lambda_p - jnp.log(data.shape / data.rate) + 1)
        - data.rate * jnp.exp(ln_lambda_p)
    )


_value_and_gradient = jax.jit(jax.value_and_grad(potential))
_of_draws = jax.jit(jax.vmap(_hyperparameters, (0, None)))


def target(data: PaperData) -> hmc.Target:
    """The posterior's mode and curvature."""
    each = [0.0] + [1.0] * data.x.shape[1]  # ln lambda_w and the logits
    start = np.r_[np.log(data.shape / data.rate), np.tile(each, len(data.training.eigenvalues))]
    # lambda_P is far better known than the rest, so it is searched in units of its prior's width.
    units = np.r_[data.shape**-0.5, np.ones(len(start) - 1)]

    def objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _value_and_gradient(start + units * steps, data)
        return float(value), units * np.asarray(gradient)

    steps, _ = minimise(objective, np.zeros_like(start), steps=400)
    return hmc.Target(
        data, start + units * steps, units[:, None] * laplace_factor(objective, steps)
    )


def estimate(data: PaperData, sample: bool, seed: int, show: bool) -> Estimate:
    """The posterior median of the hyperparameters if `sample`, and else their mode."""
    found = target(data)
    chosen = found.start[None]  # the point for predictions, followed by any draws
    record = {}
    if sample:
        (chains,) = hmc.sample(potential, [found], seed, warmup=100, draws=400, rounds=3, show=show)
        chosen = np.r_[np.median(chains.draws, axis=(0, 1))[None], thinned(chains.draws)]
        record["diagnostics"] = hmc.diagnostics([chains])
    hyper = jax.device_get(_of_draws(chosen, data))
    record["lambda_P"] = np.exp(chosen[0, 0])
    unwarped = InputMap.of_warps(np.zeros(data.x.shape[1]))
    sizes = (1,) * len(data.training.eigenvalues)
    return Estimate(unwarped, KERNEL, sizes, hyper[0], hyper[1:] if sample else None, record)
