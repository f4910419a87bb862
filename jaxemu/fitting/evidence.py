"""The default posterior of one group's hyperparameters: the marginal likelihood times the priors.

Searches and samplers work on `logs`, a vector of natural logarithms. It holds beta for each of the
kernel's coordinates, and then four variances: the kernel's, the linear trend's, the quadratic
trend's and the nugget.

The priors are wide normals in those logarithms. A term that the data do not need, such as a trend
or the dependence on one parameter, can then fade out.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.tracing import namespace
from jaxemu.fitting.estimate import Training
from jaxemu.gp.algebra import log_marginal_likelihood
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import Hyperparameters, InputMap
from jaxemu.numerics.optimize import Objective

# The mean and standard deviation of the prior on each logarithm. The weights have unit variance.
BETA_PRIOR = (-2.0, 3.0)
VARIANCE_PRIORS = ((3.0, 3.0), (-1.0, 2.0), (-3.0, 3.0), (-8.0, 5.0))

FITTED_COMPONENTS = 8  # the search sees at most this many components of a group, the leading ones
NO_INFORMATION = 1e30  # a variance of noise so large that the run is ignored
_SLIGHT_NOISE = 1e-3  # a variance well under this does not change how the components are weighed


class Group(NamedTuple):
    """The data and the kind of kernel for one group of components.

    The arrays are padded and the choices are numbers, so that one compiled program serves every
    group, every kernel and all designs of similar size.
    """

    unit: Float[np.ndarray, "n d"]
    weights: Float[np.ndarray, "n FITTED_COMPONENTS"]
    components: int  # the columns of `weights` that are not padding
    noise: Float[np.ndarray, " n"]
    profile: int  # an index into PROFILES
    stationary: float  # 1, or 0 for a model with only the trend and the nugget
    inputs: InputMap

    @property
    def kernel(self) -> str:
        """The name of the kernel."""
        return list(PROFILES)[self.profile]


def make_groups(
    training: Training, spans: list[slice], kernel: str | None, inputs: InputMap
) -> list[Group]:
    """One group for each span of components. Without a kernel they have only the trend."""
    extra = (0, -len(training.unit) % 8)  # pad to a multiple of 8 runs
    unit = np.pad(training.unit, (extra, (0, 0)))
    profile = list(PROFILES).index(kernel) if kernel else 0

    def group(span: slice) -> Group:
        count = min(span.stop - span.start, FITTED_COMPONENTS)
        padding = (extra, (0, FITTED_COMPONENTS - count))
        noise = training.noise_of(span)
        # The group has one noise, so scale each component until that is right for it.
        level = np.median(training.noise[:, span], axis=0) + _SLIGHT_NOISE
        weights = training.weights[:, span] * np.sqrt((np.median(noise) + _SLIGHT_NOISE) / level)
        weights = np.pad(weights[:, :count], padding)
        noise = np.pad(noise, extra, constant_values=NO_INFORMATION)
        return Group(unit, weights, count, noise, profile, float(kernel is not None), inputs)

    return [group(span) for span in spans]


def prior(coordinates: int) -> Float[np.ndarray, "2 coordinates+4"]:
    """The means and the standard deviations of the priors on `logs`."""
    return np.array([BETA_PRIOR] * coordinates + list(VARIANCE_PRIORS)).T


def hyperparameters(logs: Any, stationary: Any) -> Hyperparameters:
    """The hyperparameters that `logs` stands for. The constant trend always has unit variance."""
    xp = namespace(logs)
    values = xp.exp(logs)
    beta = stationary * values[..., :-4]
    trend = xp.concatenate([xp.ones_like(values[..., :1]), values[..., -3:-1]], axis=-1)
    return Hyperparameters(beta, stationary * values[..., -4], trend, nugget=values[..., -1])


def potential(logs: Array, group: Group) -> Array:
    """The negative log posterior, up to a constant."""
    x = group.inputs(group.unit)
    profile = partial(jax.lax.switch, group.profile, list(PROFILES.values()))
    hyper = hyperparameters(logs, group.stationary)
    covariance = hyper.of_runs(profile, x, group.noise)
    centre, width = prior(x.shape[1])
    negative_log_prior = (((logs - centre) / width) ** 2).sum() / 2
    return negative_log_prior - log_marginal_likelihood(covariance, group.weights, group.components)


@jax.jit
def potential_and_gradients(logs: Array, warps: Array, group: Group) -> Array:
    """The potential and its gradients in `logs` and `warps`, joined to leave the device at once."""

    def with_warps(logs: Array, warps: Array) -> Array:
        return potential(logs, group._replace(inputs=dataclasses.replace(group.inputs, bend=warps)))

    value, gradients = jax.value_and_grad(with_warps, (0, 1))(logs, warps)
    return jnp.concatenate([value[None], *gradients])


def objective_of(group: Group) -> Objective:
    """The function from `logs` to the potential and its gradient, with the input warps held."""
    on_device = jax.device_put(group)

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        result = np.asarray(potential_and_gradients(logs, on_device.inputs.bend, on_device))
        return result[0], result[1 : 1 + len(logs)]

    return objective
