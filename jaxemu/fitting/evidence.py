"""The default recipe's posterior for one group of components.

Priors are wide normals in the logarithms. A term that the data do not need, such as a trend or a
parameter's length scale, then fades out by itself.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemu._jax.tracing import namespace
from jaxemu.fitting.estimate import Training
from jaxemu.gp.algebra import log_marginal_likelihood
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import Hyperparameters
from jaxemu.numerics.optimize import Objective

# Mean and width of the prior on ln beta, and on ln of the kernel's, the linear and the quadratic
# term's variance and the nugget. The weights have unit variance.
BETA_PRIOR = (-2.0, 3.0)
VARIANCE_PRIORS = ((3.0, 3.0), (-1.0, 2.0), (-3.0, 3.0), (-8.0, 5.0))

SEARCH_RUNS = 384  # a larger design lends this many of its runs to the search
NO_INFORMATION = 1e30  # a run with this variance of noise tells nothing
SERIES = 8  # a group's kernel is fitted to its leading components


class Group(NamedTuple):
    """One group's data, padded so that designs of similar size share compiled programs."""

    unit: np.ndarray
    weights: np.ndarray
    series: int
    noise: np.ndarray
    kernel: int
    stationary: float  # 0 leaves the trend and the nugget alone
    inputs: InputMap


def prior(features: int) -> np.ndarray:
    """The centres and the widths."""
    return np.array([BETA_PRIOR] * features + list(VARIANCE_PRIORS)).T


def hyperparameters(logs: Any, stationary: Any) -> Hyperparameters:
    """From the logarithms of beta, the three variances and the nugget."""
    xp = namespace(logs)
    values = xp.exp(logs)
    trend = xp.concatenate([xp.ones_like(values[..., :1]), values[..., -3:-1]], axis=-1)
    return Hyperparameters(
        stationary * values[..., :-4], stationary * values[..., -4], trend, values[..., -1]
    )


def potential(logs: Array, group: Group) -> Array:
    """Minus the log posterior."""
    x = group.inputs(group.unit)
    profile = partial(jax.lax.switch, group.kernel, list(PROFILES.values()))
    covariance = hyperparameters(logs, group.stationary).of_runs(profile, x, group.noise)
    centre, width = prior(x.shape[1])
    surprise = (((logs - centre) / width) ** 2).sum() / 2
    return surprise - log_marginal_likelihood(covariance, group.weights, group.series)


@jax.jit
def evaluate(logs: Array, bend: Array, group: Group) -> Array:
    """The potential and its gradients in `logs` and `bend`, as one array for one transfer."""

    def bent(logs: Array, bend: Array) -> Array:
        return potential(logs, group._replace(inputs=InputMap(bend, group.inputs.directions)))

    value, gradients = jax.value_and_grad(bent, (0, 1))(logs, bend)
    return jnp.concatenate([value[None], *gradients])


def objective_of(group: Group) -> Objective:
    """The potential and its gradient, at the group's own bends."""
    on_device = jax.device_put(group)

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        result = np.asarray(evaluate(logs, on_device.inputs.bend, on_device))
        return result[0], result[1 : 1 + len(logs)]

    return objective


def padded(training: Training, span: slice, kernel: str | None, inputs: InputMap) -> Group:
    """The group of the components in `span`; without a kernel it has the trend alone."""
    training = training.at_most(SEARCH_RUNS)
    weights, extra = training.weights[:, span][:, :SERIES], -len(training.unit) % 8
    return Group(
        np.pad(training.unit, ((0, extra), (0, 0))),
        np.pad(weights, ((0, extra), (0, SERIES - weights.shape[1]))),
        weights.shape[1],
        np.pad(training.noise[:, span.start], (0, extra), constant_values=NO_INFORMATION),
        list(PROFILES).index(kernel) if kernel else 0,
        float(kernel is not None),
        inputs,
    )
