"""The default recipe: the data choose the kernel, the trend and the bend of each input."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxemu.core.progress import progress
from jaxemu.fitting.estimate import Estimate, Refit, Training, thinned
from jaxemu.fitting.evidence import (
    NO_INFORMATION,
    SEARCH_RUNS,
    Group,
    evaluate,
    hyperparameters,
    objective_of,
    padded,
    potential,
    prior,
)
from jaxemu.fitting.grouping import errors, first_groups, prune, unmodelled_errors
from jaxemu.fitting.recipe import Recipe
from jaxemu.gp.hold_outs import NEVER, folds_of, held_out
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import spans
from jaxemu.numerics import nuts as hmc
from jaxemu.numerics.optimize import laplace_factor, minimise

THOROUGH_RUNS = 120
SCORING_RUNS = 2048  # each kernel that is tried costs runs^3
KERNEL_TRIAL_GROUPS = 3
ROUGH_KERNEL_MARGIN = 3.0  # nats for each group tried
REFITS = 8
REFITTING_RUNS = 512  # more runs are hardly flattered by a search that saw only SEARCH_RUNS
# The betas that are tried on a grid, from nearly a polynomial to about five wiggles in a range
GRID_BETAS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
GRID_VARIANCE = 10.0
GRID_KERNEL = "squared_exponential"
_GRID_AXES = 6  # more parameters share one beta
_BEND_UNIT = 0.1  # bends are better determined than the logarithms beside them


class Bends(NamedTuple):
    """A normal prior on the bend of each input; a width of zero holds it."""

    centre: Float[np.ndarray, " d"]
    width: Float[np.ndarray, " d"]


def _starting_inputs(training: Training, bends: Bends) -> InputMap:
    """The prior's bends, and the direction along which a linear fit changes most."""
    dimensions = training.unit.shape[1]
    x = InputMap.bending(bends.centre).of_runs(training.unit)
    trust = 1 / np.sqrt(1 + training.noise[:, :1])
    response = training.weights * np.sqrt(training.power)
    slopes = np.linalg.lstsq(
        trust * (x - np.average(x, axis=0, weights=trust[:, 0] ** 2)), trust * response
    )[0]
    directions = np.linalg.svd(slopes, full_matrices=False)[0][:, : min(1, dimensions - 1)]
    return InputMap(bends.centre, directions)


def _modes(groups: list[Group]) -> Iterator[tuple[np.ndarray, float]]:
    """Each group's best mode, and the potential there.

    "Smooth and noisy" and "wiggly and exact" are often separate modes, so the search starts near
    each. A long design, where that is dear and the modes seldom compete, needs only the second.
    """
    centre = prior(sum(groups[0].inputs.directions.shape))[0]
    noisy, exact = centre.copy(), centre.copy()
    noisy[-1], exact[:-4] = -4.0, -0.5
    previous: list[np.ndarray] = []
    thorough = groups[0].stationary and len(groups[0].unit) <= THOROUGH_RUNS
    for group in groups:
        starts = [exact, noisy, *previous] if thorough else [exact]
        objective = objective_of(group)
        best = min((minimise(objective, start) for start in starts), key=lambda found: found[1])
        previous = [best[0]]
        yield best


def _choose_kernel(training: Training, groups: list[slice], inputs: InputMap) -> str:
    def cost(kernel: str) -> float:
        tried = [padded(training, span, kernel, inputs) for span in groups[:KERNEL_TRIAL_GROUPS]]
        return float(np.mean([value for _, value in _modes(tried)]))

    rough = cost("matern52") + ROUGH_KERNEL_MARGIN < cost("squared_exponential")
    return "matern52" if rough else "squared_exponential"


def _bend_inputs(
    groups: list[Group], logs: np.ndarray, bends: Bends, start_bend: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The joint mode of every group's hyperparameters and the bends, which they share."""
    free, on_device = np.flatnonzero(bends.width), jax.device_put(groups)

    def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bend = bends.centre.copy()
        bend[free] += _BEND_UNIT * point[logs.size :]
        return point[: logs.size].reshape(logs.shape), bend

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        rows, bend = unpack(point)
        pending = [evaluate(row, bend, group) for row, group in zip(rows, on_device, strict=True)]
        value, own, shared = np.split(np.array(jax.device_get(pending)), [1, 1 + rows.shape[1]], 1)
        pull = (bend - bends.centre)[free] / bends.width[free]
        slope = _BEND_UNIT * (shared.sum(0)[free] + pull / bends.width[free])
        return value.sum() + pull @ pull / 2, np.r_[own.ravel(), slope]

    # The small offset keeps clear of zero bend, where the formula's gradient is not defined.
    start = np.r_[logs.ravel(), (start_bend - bends.centre)[free] / _BEND_UNIT + 1e-2]
    return unpack(minimise(objective, start, tolerance=1e-2)[0])


def _explore(
    groups: list[Group], modes: np.ndarray, seed: int, show: bool
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Sample each group. Also returns its posterior median, and the mode by its best draw."""
    objectives = [objective_of(group) for group in groups]
    targets = [
        hmc.Target(group, mode, laplace_factor(objective, mode))
        for group, mode, objective in zip(groups, modes, objectives, strict=True)
    ]
    rounds = int(np.clip(300 / len(groups[0].unit), 1, 6))  # more patience where draws are cheap
    results = hmc.sample(potential, targets, seed, rounds=rounds, show=show)
    summaries = []
    for objective, chains in zip(objectives, results, strict=True):
        draws = chains.draws.reshape(-1, modes.shape[1])
        found, _ = minimise(objective, draws[chains.potential.argmin()])
        summaries.append([np.median(draws, axis=0), found])
    kept = np.stack([thinned(chains.draws) for chains in results], axis=1)
    return np.array(summaries), kept, hmc.diagnostics(results)


class _Candidate(NamedTuple):
    """One kind of model at its mode: a group and its logarithms for each span of components."""

    groups: list[Group]
    logs: np.ndarray
    fitted_to: list[slice]  # the components that each group's search saw
    sizes: tuple[int, ...]
    error: float  # on held-out runs
    is_mode: bool = True  # of the posterior; otherwise the held-out error chose the logarithms

    @property
    def freedom(self) -> int:
        """The number of hyperparameters that each group has fitted."""
        if not self.is_mode:
            return self.groups[0].unit.shape[1]
        return self.logs.shape[1] if self.groups[0].stationary else 3


def _cost(training: Training, group: Group, span: slice, logs: np.ndarray) -> np.ndarray:
    """Every component's held-out error under the kernel that was fitted to `span`."""
    hyper, x = hyperparameters(logs, group.stationary), group.inputs.of_runs(training.unit)
    noise = training.noise[:, span.start]
    kernel = list(PROFILES)[group.kernel]
    found = held_out(kernel, hyper, x, training.weights, noise, training.hold_outs)
    # A run that one way never holds out adds no error to it.
    means = np.where(training.hold_outs[..., None] == NEVER, training.weights, found.mean)
    return errors(training, means).sum(0)


def _pruned(
    training: Training, groups: list[Group], logs: np.ndarray, recipe: Recipe
) -> _Candidate:
    first = spans(first_groups(training))
    costs = np.array([_cost(training, *own) for own in zip(groups, first, logs, strict=True)])
    kept, sizes = prune(training, costs, recipe.components is not None, recipe.kernels)
    modelled = sum(costs[group, span].sum() for group, span in zip(kept, spans(sizes), strict=True))
    ignored = unmodelled_errors(training)[sum(sizes) :].sum()
    fitted_to = [first[i] for i in kept]
    return _Candidate([groups[i] for i in kept], logs[kept], fitted_to, sizes, modelled + ignored)


def _candidates(
    training: Training, bends: Bends, recipe: Recipe, show: bool
) -> Iterator[_Candidate]:
    """The full model and, unless a kernel was asked for, the trend alone."""
    first, inputs = spans(first_groups(training)), _starting_inputs(training, bends)
    with progress("Optimising", len(first) + 2, show) as advance:
        kernel = recipe.kernel or _choose_kernel(training, first, inputs)
        advance(1)
        groups, modes = [padded(training, span, kernel, inputs) for span in first], []
        for mode, _ in _modes(groups):
            modes.append(mode)
            advance(1)
        logs, bend = _bend_inputs(groups, np.array(modes), bends, bends.centre)
    bent = [group._replace(inputs=InputMap(bend, inputs.directions)) for group in groups]
    yield _pruned(training, bent, logs, recipe)
    if recipe.kernel is None:
        groups = [padded(training, span, None, inputs) for span in first]
        yield _pruned(training, groups, np.array([mode for mode, _ in _modes(groups)]), recipe)
    if len(training.hold_outs) > 1:
        inputs = InputMap(bends.centre, inputs.directions)
        groups = [padded(training, span, recipe.kernel or GRID_KERNEL, inputs) for span in first]
        logs = _logs_on_a_grid(training.at_most(SEARCH_RUNS), groups, first)
        yield _pruned(training, groups, logs, recipe)._replace(is_mode=False)


def _logs_on_a_grid(training: Training, groups: list[Group], first: list[slice]) -> np.ndarray:
    """For each group, the length scales that best predict a whole level from the other levels.

    The likelihood misleads on a grid. Where the outputs are exactly linear or additive, most of
    its runs repeat the others, and it gains more by matching them to the last digit than by
    interpolating between the levels.
    """
    dimensions = training.unit.shape[1]
    absent = np.full(groups[0].inputs.directions.shape[1], 1e-30)

    def logs(betas: tuple[float, ...]) -> np.ndarray:
        return np.log(np.r_[betas, absent, GRID_VARIANCE, 1.0, 1.0, 1e-30])

    @cache
    def costs(betas: tuple[float, ...], noisy_group: int) -> np.ndarray:
        return _cost(training, groups[0], first[noisy_group], logs(betas))

    def best(options: list[tuple[float, ...]], index: int) -> tuple[float, ...]:
        shared = index if training.noise.any() else 0
        return min(options, key=lambda betas: costs(betas, shared)[first[index]].sum())

    found = []
    for index in range(len(groups)):
        betas = best([(beta,) * dimensions for beta in GRID_BETAS], index)
        for axis in [*range(dimensions)] * 2 if dimensions <= _GRID_AXES else ():
            betas = best([(*betas[:axis], b, *betas[axis + 1 :]) for b in GRID_BETAS], index)
        found.append(logs(betas))
    return np.array(found)


def _refits(training: Training, best: _Candidate, bends: Bends) -> Iterator[Refit]:
    """Search again without each fold of the runs, for errors that the search has not flattered."""
    folds = folds_of(training.hold_outs, REFITS)
    first = best.groups[0]
    kernel = list(PROFILES)[first.kernel] if first.stationary else None
    bends = bends._replace(width=bends.width * first.stationary)
    # Few levels hardly constrain a bend, which would then keep what the held-out level taught it.
    start_bend = bends.centre if len(training.hold_outs) > 1 else np.asarray(first.inputs.bend)
    for fold in range(folds.max() + 1):
        unseen = (folds == fold).any(0)
        others = training._replace(noise=np.where(unseen[:, None], NO_INFORMATION, training.noise))
        inputs = _starting_inputs(others, bends)
        groups = [padded(others, span, kernel, inputs) for span in best.fitted_to]
        logs, bend = _bend_inputs(groups, best.logs, bends, start_bend)
        hyper = hyperparameters(logs, first.stationary)
        yield Refit(folds == fold, InputMap(bend, inputs.directions), hyper)


def _rival(training: Training, best: _Candidate, bends: Bends) -> Estimate:
    """A plain fit of the other kind of kernel, with no bends of its own."""
    is_matern = list(PROFILES)[best.groups[0].kernel] == "matern52"
    kernel = "squared_exponential" if is_matern else "matern52"
    inputs = _starting_inputs(training, bends)
    groups = [padded(training, span, kernel, inputs) for span in spans(best.sizes)]
    logs = np.array([mode for mode, _ in _modes(groups)])
    return Estimate(inputs, kernel, best.sizes, hyperparameters(logs, 1.0), None, {})


def overfit(freedom: int, runs: int) -> float:
    """How much a search over `freedom` hyperparameters flatters the leave-one-out squared error."""
    return 1 + 6 * freedom / runs


def estimate(training: Training, bends: Bends, recipe: Recipe, show: bool, refit: bool) -> Estimate:
    """Fit kernels, drop what does not help in leave-one-out, and sample the rest if asked."""
    training = training.at_most(SCORING_RUNS)
    best = min(
        _candidates(training, bends, recipe, show),
        key=lambda candidate: candidate.error * overfit(candidate.freedom, len(training.unit)),
    )
    first, logs, draws = best.groups[0], best.logs, None
    record: dict[str, Any] = {"freedom": best.freedom}
    checked = refit and len(training.unit) <= REFITTING_RUNS
    refits = tuple(_refits(training, best, bends)) if checked and best.is_mode else ()
    rival = _rival(training, best, bends) if checked else None
    if not best.is_mode:
        record["method"] = "map"
    if recipe.method == "hmc" and best.is_mode:
        summaries, kept, record["diagnostics"] = _explore(best.groups, logs, recipe.seed, show)
        # One kernel stands for the posterior: the summary that predicts held-out runs best.
        parts = zip(best.groups, spans(best.sizes), summaries, logs, strict=True)
        logs = np.array(
            [
                min([*own, mode], key=lambda row: _cost(training, group, span, row)[span].sum())
                for group, span, own, mode in parts
            ]
        )
        draws = hyperparameters(kept, first.stationary)
    hyper, kernel = hyperparameters(logs, first.stationary), list(PROFILES)[first.kernel]
    return Estimate(first.inputs, kernel, best.sizes, hyper, draws, record, refits, rival)
