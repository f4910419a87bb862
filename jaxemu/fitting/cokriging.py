"""A correction that depends on what the layers so far predict.

Where a simulator departs from a baseline, it tends to do so with the nonlinear patterns that the
baseline already shows. A few runs can then learn how much of each pattern to add. That is a ridge
regression on the baseline's weights (Kennedy & O'Hagan 2000). The same regression carries outputs
that many runs hold over to those that few do.

What is left may still be a curved function of the baseline's leading weights (Perdikaris et al.
2017). Those are then offered to the search as further inputs.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxemu._jax.tracing import AnyArray
from jaxemu.core.space import Space
from jaxemu.emulator.layer import Layer
from jaxemu.fitting import features, pilot
from jaxemu.fitting.baseline import mean_error, with_vectors
from jaxemu.fitting.default import SEARCH_RUNS, overfit
from jaxemu.fitting.estimate import TINY, FitOptions, Training
from jaxemu.fitting.evidence import FITTED_COMPONENTS
from jaxemu.fitting.training import fit_layer, probes_of, reduced
from jaxemu.gp.algebra import condition, leave_one_out, log_marginal_likelihood
from jaxemu.gp.network import Network
from jaxemu.gp.uncertainty import chosen_runs
from jaxemu.numerics.optimize import minimise

SLOPE_RUNS = 2048  # more runs than this would not change the slopes
# Each of the baseline's weights is a regressor, scaled by its eigenvalue to this power, so that the
# prior favours the larger patterns. The value is a setting, with no derivation.
EIGENVALUE_EXPONENT = 0.25
_GROUPS = (slice(0, 4), slice(4, 24))  # components of the difference that share a ridge
_LOG_VARIANCE_PRIOR = (-3.0, 2.0)  # mean and standard deviation, for each term of the regression

FEATURES = 4  # the baseline's leading components that may be inputs
_FEATURE_SHARE = 0.5  # they are offered if they leave less than this of a pilot's squared error


class Difference(NamedTuple):
    """What some layers leave of the `wanted` outputs of the runs."""

    theta: Float[np.ndarray, "n d"]
    values: Float[np.ndarray, "n wanted"]
    noise: Float[np.ndarray, "n wanted"] | None
    wanted: Bool[np.ndarray, " m"]

    def rows(self, rows: np.ndarray) -> "Difference":
        """These runs alone."""
        noise = None if self.noise is None else self.noise[rows]
        return Difference(self.theta[rows], self.values[rows], noise, self.wanted)


class Cokriged(NamedTuple):
    """Layers, and the difference from them."""

    layers: tuple[Layer, ...]
    difference: Difference
    # Co-kriging has used the runs, so held-out squared errors are too small by this factor.
    inflation: float = 1.0


def cokriged(
    layers: tuple[Layer, ...],
    space: Space,
    difference: Difference,
    options: FitOptions,
    separate: bool,
) -> Cokriged:
    """The layers after co-kriging to the runs, or as they are if that is no better."""
    theta, values, noise, wanted = difference
    options = options.for_trials
    basis, training = reduced(space, theta, values, noise, options, separate)
    vectors = np.vstack([layer.basis.vectors for layer in layers])
    importance = (_standardised(vectors, options) ** 2).sum(1) ** EIGENVALUE_EXPONENT
    regressors = importance * _weights(layers, theta)
    rows = chosen_runs(len(theta), SLOPE_RUNS)
    slopes, inflation = _ridge_regression(training.rows(rows), regressors[rows])
    # The regression is linear in the layers' weights, so their basis vectors can absorb it.
    change = slopes @ basis.vectors[: slopes.shape[1]]
    vectors[:, wanted] += importance[:, None] * change
    ends = np.cumsum([len(layer.basis.vectors) for layer in layers])
    rescaled = with_vectors(layers, np.split(vectors, ends[:-1]))
    remaining = difference._replace(values=values - regressors @ change)

    def total_error(choice: Cokriged) -> float:
        """The mean squared error of a trial fit of the difference, plus the layers' own."""
        theta, values, noise, _ = choice.difference.rows(chosen_runs(len(regressors), SEARCH_RUNS))
        trial = fit_layer(space, theta, values, noise, options, show=False, separate=separate)
        factor = choice.inflation * overfit(trial.record["freedom"], len(theta))
        own = mean_error(choice.layers, space.sample(len(theta)))[wanted]
        return float(np.mean((np.hypot(factor**0.5 * trial.rms_error(), own) / basis.scale) ** 2))

    choices = Cokriged(layers, difference), Cokriged(rescaled, remaining, inflation)
    return min(choices, key=total_error)


def _weights(layers: Sequence[Layer], theta: np.ndarray) -> Float[np.ndarray, "n r"]:
    """The weights of all the layers, side by side."""
    return np.hstack([layer.on_host(Layer.weights, theta) for layer in layers])


def _standardised(vectors: Float[np.ndarray, "r m"], options: FitOptions) -> np.ndarray:
    """The basis vectors over each output's spread, if the outputs may differ in their units."""
    return vectors / (np.hypot.reduce(vectors) + TINY) if options.scales_each_output else vectors


def _ridge_regression(
    training: Training, regressors: Float[np.ndarray, "n r"]
) -> tuple[Float[np.ndarray, "r q"], float]:
    """The slopes of the leading weights on the `regressors`, and the variance inflation.

    This is a Gaussian process with four terms: the regressors, a linear trend, a quadratic trend
    and white noise. Their variances are those at the posterior mode.
    """
    x = training.unit - 0.5
    centred = regressors - regressors.mean(0)
    size = (centred**2).sum() / len(x) + TINY
    linear = x @ x.T * 12 / x.shape[1]  # of unit mean variance, as a uniform x has 1/12
    terms = np.array([centred @ centred.T / size, linear, linear**2, np.eye(len(x))])
    searched = slice(SEARCH_RUNS)

    def held_out_error(covariance: np.ndarray, values: np.ndarray, span: slice) -> float:
        missed = np.asarray(leave_one_out(covariance, values)[0]) - values
        return (missed**2 * training.importance[:, span]).sum()

    slopes = []
    true_error = apparent_error = TINY
    for span in training.initial_groups if training.separate else _GROUPS:
        weights = training.weights[:, span]
        if not weights.size:
            continue
        noise = training.noise_of(span)
        data = terms[:, searched, searched], noise[searched], weights[searched, :FITTED_COMPONENTS]
        logs, _ = minimise(partial(_potential, data=data), np.full(len(terms), -2.0))
        covariance = np.asarray(_covariance(logs, terms, noise))
        alpha = np.asarray(condition(covariance, weights).alpha)
        slopes.append(np.exp(logs[0]) / size * centred.T @ alpha)
        # The true error holds each run out of the regression too. A later fit of the residuals
        # sees only the apparent error, for which the slopes are fixed.
        true_error += held_out_error(covariance, weights, span)
        without_regressors = covariance - np.exp(logs[0]) * terms[0]
        apparent_error += held_out_error(without_regressors, weights - centred @ slopes[-1], span)
    return np.hstack(slopes), max(1.0, true_error / apparent_error)


def _covariance(logs: AnyArray, terms: Float[AnyArray, "terms n n"], noise: AnyArray) -> Array:
    return 1 + (jnp.exp(logs)[:, None, None] * terms).sum(0) + jnp.diag(noise)


@jax.jit
@jax.value_and_grad
def _potential(logs: Array, data: tuple[Array, Array, Array]) -> Array:
    """The negative log posterior of the terms' log variances."""
    terms, noise, weights = data
    centre, width = _LOG_VARIANCE_PRIOR
    negative_log_prior = (((logs - centre) / width) ** 2).sum() / 2
    return negative_log_prior - log_marginal_likelihood(_covariance(logs, terms, noise), weights)


def as_features(
    layers: Sequence[Layer], space: Space, difference: Difference, options: FitOptions
) -> Network | None:
    """The layers' leading components as features, if the difference seems to depend on them."""
    theta, values, noise, _ = difference.rows(chosen_runs(len(difference.theta), pilot.MOST_RUNS))
    weights = partial(_leading_weights, layers, space, options)
    _, training = reduced(space, theta, values, noise, options)
    scores = training.leading(FITTED_COMPONENTS).scores
    at_runs = weights(theta) / 12**0.5
    # The difference may depend on any number of the leading components.
    coordinates = [at_runs[:, : count + 1] for count in range(at_runs.shape[1])]
    without = pilot.regress(training.unit, scores).error
    with_them = pilot.regress(training.unit, scores, coordinates).error
    if (with_them**2).sum() >= _FEATURE_SHARE * (without**2).sum():
        return None
    return features.of_function(weights, space, theta, options.seed)


def _leading_weights(
    layers: Sequence[Layer], space: Space, options: FitOptions, theta: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, "n FEATURES"]:
    """The weights of the principal components of the layers' sum."""
    vectors = np.vstack([layer.basis.vectors for layer in layers])
    scaled = _standardised(vectors, options)
    weights = _weights(layers, theta)
    sample = _weights(layers, probes_of(space))
    variances, axes = np.linalg.eigh(scaled @ scaled.T)
    root = axes * np.sqrt(variances.clip(0))
    centre = sample.mean(0)
    _, sizes, directions = np.linalg.svd((sample - centre) @ root, full_matrices=False)
    count = min(FEATURES, int((sizes > 1e-4 * sizes[0]).sum()) or 1)
    return (
        (weights - centre)
        @ root
        @ directions[:count].T
        * len(sample) ** 0.5
        / (sizes[:count] + TINY)
    )
