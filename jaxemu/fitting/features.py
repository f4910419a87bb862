"""Better inputs, learned from the runs.

Outputs often depend mostly on a few nonlinear combinations of the parameters, as a power spectrum
does on sigma_8. A tiny network finds such features, by maximising the marginal likelihood of a
process that has them as further coordinates (Calandra et al. 2016).

Features that are known beforehand are also turned into a network, so that a model stands alone.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxemu.core.checks import as_floats
from jaxemu.core.space import Space
from jaxemu.fitting import evidence
from jaxemu.fitting.estimate import TINY, Training
from jaxemu.fitting.grouping import errors_of_runs
from jaxemu.fitting.network import regression
from jaxemu.gp.hold_outs import folds_of, held_out, spread_runs
from jaxemu.gp.network import Network
from jaxemu.gp.process import InputMap
from jaxemu.gp.uncertainty import chosen_runs
from jaxemu.numerics.optimize import minimise

# These are settings, with no derivation. `python -m benchmarks suites` shows what they achieve.
FEWEST_RUNS = 80
RUNS_PER_PARAMETER = 10  # the fewest
LEARNING_RUNS = 512  # the most
RUNS_PER_UNIT = 64  # of the hidden layer, which has 2 to 8 units
COMPONENTS = 4  # the most from which the features are learned
# Each of those counts equally, so past the second, none is used once this much variance is held.
ENOUGH_VARIANCE = 0.98
STARTS = 3  # each is followed briefly, and then only the best
STEPS = (40, 260)
WEIGHT_PRIOR = 1.0  # the standard deviation of each of the network's numbers
FOLDS = (3, 6)  # the features are learned again without each of three folds out of six

MOST_DERIVED = 8
_SAMPLES = 3072  # points on which a network learns known features, beside as many of the runs
_SAMPLE_STEPS = 8000

KERNEL = "matern52"  # with a smoother one, the features that are found do less well at new points


class Learned(NamedTuple):
    """Inputs with features, and the kernel with which those were learned."""

    inputs: InputMap
    logs: Float[np.ndarray, " p"]
    start: Sequence[int]  # the seed of the start that won

    def errors(self, training: Training) -> Float[np.ndarray, " n"]:
        """Each run's held-out squared error in the leading components."""
        training = training.leading(COMPONENTS)
        hyper = evidence.hyperparameters(self.logs, 1.0)
        x = self.inputs.on_host(training.unit)
        noise = training.noise_of(slice(None))
        found = held_out(KERNEL, hyper, x, training.weights, noise, training.hold_outs)
        return errors_of_runs(training, found)


def has_enough_runs(training: Training) -> bool:
    """Whether features are worth seeking. A grid has too few values of each parameter."""
    runs, parameters = training.unit.shape
    fewest = max(FEWEST_RUNS, RUNS_PER_PARAMETER * parameters)
    return runs >= fewest and parameters > 1 and not training.is_grid


def learned(training: Training, plain: InputMap, seed: int) -> Learned:
    """Add features to the `plain` inputs."""
    return _from_starts(training, plain, [(seed, i) for i in range(STARTS)], len(training.unit))


def _from_starts(
    training: Training, plain: InputMap, seeds: Sequence[Sequence[int]], runs: int
) -> Learned:
    """The best features from these random starts, with a network that is sized for `runs`."""
    held = np.cumsum(training.eigenvalues) / training.eigenvalues.sum()
    count = int(np.clip(1 + np.searchsorted(held, ENOUGH_VARIANCE), 2, COMPONENTS))
    training = training.rows(spread_runs(training.unit, LEARNING_RUNS)).leading(count)
    parameters = training.unit.shape[1]
    widths = [parameters, int(np.clip(runs // RUNS_PER_UNIT, 2, 8)), 2 if runs < 256 else 3]
    # The search starts from the directions in which a plane through the runs rises fastest.
    slopes = np.linalg.lstsq(training.unit - training.unit.mean(0), training.scores)[0]
    axes = np.linalg.svd(slopes)[0] @ np.eye(parameters, widths[-1])
    logs = evidence.prior(plain.coordinates + widths[-1])[0]

    def start(seed: Sequence[int]) -> tuple[np.ndarray, Network]:
        network = Network.random(widths, np.random.default_rng(seed)).then(0.1 * np.eye(widths[-1]))
        return logs, dataclasses.replace(network, linear=axes)

    (group,) = evidence.make_groups(training, [slice(0, len(training.eigenvalues))], KERNEL, plain)
    on_device = jax.device_put((group, start(seeds[0])))

    def descended(point: Any, steps: int) -> tuple[np.ndarray, float]:
        return minimise(lambda at: jax.device_get(_potential(at, *on_device)), point, steps, 0.02)

    brief, rest = STEPS
    trials = [descended(ravel_pytree(start(seed))[0], brief) for seed in seeds]
    best = int(np.argmin([value for _, value in trials]))
    mode, _ = descended(trials[best][0], rest)
    logs, network = jax.device_get(ravel_pytree(on_device[1])[1](jnp.asarray(mode)))
    return Learned(dataclasses.replace(plain, features=network), logs, seeds[best])


@jax.jit
@jax.value_and_grad
def _potential(point: Array, group: evidence.Group, like: tuple[Array, Network]) -> Array:
    """The negative log posterior of the kernel's logs and the network, joined in `point`."""
    logs, network = ravel_pytree(like)[1](point)
    group = group._replace(inputs=dataclasses.replace(group.inputs, features=network))
    prior = ((point[len(logs) :] / WEIGHT_PRIOR) ** 2).sum() / 2
    return evidence.potential(logs, group) + prior


def of_function(
    function: Callable[[np.ndarray], Any], space: Space, theta: np.ndarray, seed: int
) -> Network:
    """Features that follow a `function` of many points, wherever in the domain it is finite."""
    runs = theta[chosen_runs(len(theta), _SAMPLES)]
    points = np.r_[runs, space.sample(_SAMPLES)]
    values = np.asarray(as_floats(function(points.copy()), "The derived inputs"), float)
    if values.shape[:1] != (len(points),) or not 0 < values[0].size <= MOST_DERIVED:
        raise ValueError(
            f"`derived` must map parameters of shape (n, {theta.shape[1]}) to (n, 1) up to "
            f"(n, {MOST_DERIVED}); for {len(points)} points it gave {values.shape}."
        )
    values = values.reshape(len(points), -1)
    is_finite = np.isfinite(values).all(1)
    if not is_finite[: len(runs)].all():
        raise ValueError(f"`derived` is not finite at the run {runs[is_finite.argmin()].tolist()}.")
    standard = values[is_finite] / (values[: len(runs)].std(0) + TINY)
    return regression(space.to_unit(points[is_finite]) - 0.5, standard, seed, _SAMPLE_STEPS)


def standardised(features: Network, unit: Float[np.ndarray, "n d"]) -> Network:
    """The features, shifted and scaled to vary over the runs as the other coordinates do."""
    values = np.asarray(features(unit - 0.5))
    scale = 1 / (12**0.5 * values.std(0) + 1e-9)
    return features.then(np.diag(scale), -scale * values.mean(0))


def inflation(training: Training, found: Learned, plain: InputMap, seed: int) -> float:
    """The factor by which the leading components' held-out squared errors are too small."""
    tried, count = FOLDS
    folds = folds_of(training.hold_outs, count, seed)[0]
    # Errors are summed and not their squares, or one extreme run would decide.
    apparent = np.sqrt(found.errors(training)[folds < tried]).sum()
    true = 0.0
    for fold in range(tried):
        others = training.rows(np.flatnonzero(folds != fold))
        again = _from_starts(others, plain, [found.start], len(folds))
        true += np.sqrt(again.errors(training)[folds == fold]).sum()
    return max(1.0, true / (apparent + TINY)) ** 2
