"""The default recipe: the evidence chooses the kernel, the trend and the bend of each input.

Priors are wide normals in the logarithms. A term that the data do not need, such as a trend or a
parameter's length scale, then fades out by itself.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.gp import hmc
from jaxemu.gp.algebra import log_marginal_likelihood
from jaxemu.gp.estimate import Estimate, Training, thinned
from jaxemu.gp.grouping import errors, first_groups, prune
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.optimise import Objective, laplace_factor, minimise
from jaxemu.gp.process import Hyperparameters, spans
from jaxemu.gp.recipe import Recipe
from jaxemu.gp.uncertainty import held_out
from jaxemu.progress import progress
from jaxemu.tracing import namespace

# Mean and width of the prior on ln beta, and on ln of the kernel's, the linear and the quadratic
# term's variance and the nugget. The weights have unit variance.
BETA_PRIOR = (-2.0, 3.0)
VARIANCE_PRIORS = ((3.0, 3.0), (-1.0, 2.0), (-3.0, 3.0), (-8.0, 5.0))

SEARCH_RUNS = 384  # a larger design lends this many of its runs to the search
THOROUGH_RUNS = 120
SERIES = 8  # a group's kernel is fitted to its leading components
KERNEL_TRIAL_GROUPS = 3
ROUGH_KERNEL_MARGIN = 3.0  # nats for each group tried
_BEND_UNIT = 0.1  # bends are better determined than the logarithms beside them


class Bends(NamedTuple):
    """A normal prior on the bend of each input; a width of zero holds it."""

    centre: Float[np.ndarray, " d"]
    width: Float[np.ndarray, " d"]


class _Group(NamedTuple):
    """One group's data, padded so that designs of similar size share compiled programs."""

    unit: np.ndarray
    weights: np.ndarray
    series: int
    noise: np.ndarray
    kernel: int
    inputs: InputMap


def _prior(features: int) -> np.ndarray:
    return np.array([BETA_PRIOR] * features + list(VARIANCE_PRIORS)).T


def _hyperparameters(logs: Any) -> Hyperparameters:
    xp = namespace(logs)
    values = xp.exp(logs)
    trend = xp.concatenate([xp.ones_like(values[..., :1]), values[..., -3:-1]], axis=-1)
    return Hyperparameters(values[..., :-4], values[..., -4], trend, values[..., -1])


def _potential(logs: Array, group: _Group) -> Array:
    x = group.inputs(group.unit)
    profile = partial(jax.lax.switch, group.kernel, list(PROFILES.values()))
    covariance = _hyperparameters(logs).of_runs(profile, x, group.noise)
    centre, width = _prior(x.shape[1])
    surprise = (((logs - centre) / width) ** 2).sum() / 2
    return surprise - log_marginal_likelihood(covariance, group.weights, group.series)


@jax.jit
def _evaluate(logs: Array, bend: Array, group: _Group) -> Array:
    """The potential and its gradients in `logs` and `bend`, as one array for one transfer."""

    def bent(logs: Array, bend: Array) -> Array:
        return _potential(logs, group._replace(inputs=InputMap(bend, group.inputs.directions)))

    value, gradients = jax.value_and_grad(bent, (0, 1))(logs, bend)
    return jnp.concatenate([value[None], *gradients])


def _objective(group: _Group) -> Objective:
    on_device = jax.device_put(group)

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        result = np.asarray(_evaluate(logs, on_device.inputs.bend, on_device))
        return result[0], result[1 : 1 + len(logs)]

    return objective


def _padded(training: Training, span: slice, kernel: str, inputs: InputMap) -> _Group:
    rows = np.arange(len(training.unit))
    if len(rows) > SEARCH_RUNS:
        rows = np.random.default_rng(0).choice(rows, SEARCH_RUNS, replace=False)
    weights, extra = training.weights[rows, span][:, :SERIES], -len(rows) % 8
    return _Group(
        np.pad(training.unit[rows], ((0, extra), (0, 0))),
        np.pad(weights, ((0, extra), (0, SERIES - weights.shape[1]))),
        weights.shape[1],
        # A run with overwhelming noise tells nothing.
        np.pad(training.noise[rows, span.start], (0, extra), constant_values=1e30),
        list(PROFILES).index(kernel),
        inputs,
    )


def _starting_inputs(training: Training, bends: Bends) -> InputMap:
    """The prior's bends, and the direction along which a linear fit changes most."""
    dimensions = training.unit.shape[1]
    x = InputMap.bending(bends.centre).of_runs(training.unit)
    trust = 1 / np.sqrt(1 + training.noise[:, :1])
    response = training.weights * np.sqrt(training.power)
    slopes = np.linalg.lstsq(trust * (x - x.mean(0)), trust * response)[0]
    directions = np.linalg.svd(slopes, full_matrices=False)[0][:, : min(1, dimensions - 1)]
    return InputMap(bends.centre, directions)


def _modes(groups: list[_Group]) -> Iterator[tuple[np.ndarray, float]]:
    """Each group's best mode, and the potential there.

    "Smooth and noisy" and "wiggly and exact" are often separate modes, so the search starts near
    each. A long design, where that is dear and the modes seldom compete, needs only the second.
    """
    centre = _prior(sum(groups[0].inputs.directions.shape))[0]
    noisy, exact = centre.copy(), centre.copy()
    noisy[-1], exact[:-4] = -4.0, -0.5
    previous: list[np.ndarray] = []
    for group in groups:
        starts = [exact, noisy, *previous] if len(group.unit) <= THOROUGH_RUNS else [exact]
        objective = _objective(group)
        best = min((minimise(objective, start) for start in starts), key=lambda found: found[1])
        previous = [best[0]]
        yield best


def _choose_kernel(training: Training, groups: list[slice], inputs: InputMap) -> str:
    def cost(kernel: str) -> float:
        tried = [_padded(training, span, kernel, inputs) for span in groups[:KERNEL_TRIAL_GROUPS]]
        return float(np.mean([value for _, value in _modes(tried)]))

    rough = cost("matern52") + ROUGH_KERNEL_MARGIN < cost("squared_exponential")
    return "matern52" if rough else "squared_exponential"


def _bend_inputs(
    groups: list[_Group], logs: np.ndarray, bends: Bends
) -> tuple[np.ndarray, np.ndarray]:
    """The joint mode of every group's hyperparameters and the bends, which they share."""
    free, on_device = np.flatnonzero(bends.width), jax.device_put(groups)

    def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bend = bends.centre.copy()
        bend[free] += _BEND_UNIT * point[logs.size :]
        return point[: logs.size].reshape(logs.shape), bend

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        rows, bend = unpack(point)
        pending = [_evaluate(row, bend, group) for row, group in zip(rows, on_device, strict=True)]
        value, own, shared = np.split(np.array(jax.device_get(pending)), [1, 1 + rows.shape[1]], 1)
        pull = (bend - bends.centre)[free] / bends.width[free]
        slope = _BEND_UNIT * (shared.sum(0)[free] + pull / bends.width[free])
        return value.sum() + pull @ pull / 2, np.r_[own.ravel(), slope]

    # The small offset keeps clear of zero bend, where the formula's gradient is not defined.
    start = np.r_[logs.ravel(), np.full(len(free), 1e-2)]
    return unpack(minimise(objective, start, tolerance=1e-2)[0] if len(free) else start)


def _explore(
    groups: list[_Group], modes: np.ndarray, seed: int, show: bool
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Sample each group. Also returns its posterior median, and the mode by its best draw."""
    objectives = [_objective(group) for group in groups]
    targets = [
        hmc.Target(group, mode, laplace_factor(objective, mode))
        for group, mode, objective in zip(groups, modes, objectives, strict=True)
    ]
    rounds = int(np.clip(300 / len(groups[0].unit), 1, 6))  # more patience where draws are cheap
    results = hmc.sample(_potential, targets, seed, rounds=rounds, show=show)
    summaries = []
    for objective, chains in zip(objectives, results, strict=True):
        draws = chains.draws.reshape(-1, modes.shape[1])
        found, _ = minimise(objective, draws[chains.potential.argmin()])
        summaries.append([np.median(draws, axis=0), found])
    kept = np.stack([thinned(chains.draws) for chains in results], axis=1)
    return np.array(summaries), kept, hmc.diagnostics(results)


def estimate(training: Training, bends: Bends, recipe: Recipe, show: bool) -> Estimate:
    """Fit kernels, drop what does not help in leave-one-out, and sample the rest if asked."""
    first = spans(first_groups(training))
    inputs = _starting_inputs(training, bends)
    with progress("Optimising", len(first) + 2, show) as advance:
        kernel = recipe.kernel or _choose_kernel(training, first, inputs)
        advance(1)
        groups, modes = [_padded(training, span, kernel, inputs) for span in first], []
        for mode, _ in _modes(groups):
            modes.append(mode)
            advance(1)
        logs, bend = _bend_inputs(groups, np.array(modes), bends)
    inputs = InputMap(bend, inputs.directions)

    x = inputs.of_runs(training.unit)

    def cost(group: int, row: np.ndarray) -> np.ndarray:
        noise = training.noise[:, first[group].start]
        held, _ = held_out(kernel, _hyperparameters(row), x, training.weights, noise)
        return errors(training, held)

    costs = np.array([cost(group, row) for group, row in enumerate(logs)])
    kept, sizes = prune(training, costs, recipe.components is not None, recipe.kernels)
    if recipe.method == "map":
        return Estimate(inputs, kernel, sizes, _hyperparameters(logs[kept]), None, {})

    groups = [groups[i]._replace(inputs=inputs) for i in kept]
    summaries, draws, diagnostics = _explore(groups, logs[kept], recipe.seed, show)
    # One kernel stands for the posterior: the summary that predicts held-out runs best.
    chosen = [
        min([*own, logs[group]], key=lambda row: cost(group, row)[span].sum())
        for group, span, own in zip(kept, spans(sizes), summaries, strict=True)
    ]
    hyper, record = _hyperparameters(np.array(chosen)), {"diagnostics": diagnostics}
    return Estimate(inputs, kernel, sizes, hyper, _hyperparameters(draws), record)
