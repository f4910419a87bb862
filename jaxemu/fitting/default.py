"""The default search for hyperparameters, in which the data choose the form of the model.

1. Up to three candidates are optimised: a kernel with a trend and warped inputs, the trend alone,
   and on a grid a kernel whose length scales come from cross-validation.
2. Each candidate drops the kernels and components that do not help on held-out runs (`grouping`).
3. The candidate with the least held-out error wins. It is then challenged by one with further
   inputs: the `features` learned from the runs, or those that the caller offers.
4. Under method="hmc", the winner's posterior (`evidence`) is sampled.
5. A large design lends only some of its runs to those steps. The kernels are then refined on all.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxemu.core.progress import progress
from jaxemu.core.space import Space
from jaxemu.fitting import evidence, features
from jaxemu.fitting.estimate import Estimate, FitOptions, Refit, Training, thinned
from jaxemu.fitting.evidence import Group, hyperparameters, make_groups, objective_of
from jaxemu.fitting.grouping import prune, squared_errors
from jaxemu.gp.hold_outs import folds_of, levels_of, neighbourhoods
from jaxemu.gp.network import Network
from jaxemu.gp.process import InputMap, spans
from jaxemu.gp.uncertainty import chosen_runs
from jaxemu.numerics import nuts as hmc
from jaxemu.numerics.optimize import laplace_factor, minimise

# Each step costs the cube of its runs, so it takes at most so many.
SEARCH_RUNS = 384  # to optimise the candidates
SCORING_RUNS = 1024  # to score them
NEIGHBOURHOOD_RUNS = 640  # in each part of the design on which the winner is refined
NEIGHBOURHOODS = 6  # more parts than this would not move the hyperparameters
MULTISTART_RUNS = 120  # up to this many runs, each mode is sought from several starts
# A search over p hyperparameters is taken to shrink the held-out squared error of its n runs by the
# factor 1 + OVERFIT_PER_HYPERPARAMETER p / n. The value is a setting, with no derivation.
OVERFIT_PER_HYPERPARAMETER = 6

SMOOTH = "squared_exponential"
ROUGH = "matern52"
KERNEL_TRIAL_GROUPS = 3  # the leading groups, on which those two kernels are compared
ROUGH_KERNEL_MARGIN = 3.0  # the gain in log posterior, per group, that the rough one needs

REFITS = 8  # the folds without which the search is repeated
FEATURE_PRICE = 0.2  # the fraction of the held-out squared error that further inputs must remove

# The betas that are tried on a grid, from nearly a polynomial to about five wiggles in a range
GRID_BETAS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
GRID_VARIANCES = (10.0, 1.0, 1.0, 1e-30)  # the kernel's, the two trends' and no nugget
_GRID_AXES = 6  # more parameters than this share one beta

_MIN_WARP_WIDTH = 0.3  # of the prior, for a narrow range whose logarithm is nearly linear
_WARP_UNIT = 0.1  # the optimiser's unit for warps, which are better determined than the logs


class _WarpPrior(NamedTuple):
    """A normal prior on the warp of each input. A width of zero holds it at the centre."""

    centre: Float[np.ndarray, " d"]
    width: Float[np.ndarray, " d"]

    @property
    def held(self) -> "_WarpPrior":
        """The prior for a trend alone, or beside features: neither would constrain the warps."""
        return self._replace(width=0 * self.width)


class _Candidate(NamedTuple):
    """One form of model, optimised and pruned. The first four fields have an entry per group."""

    groups: list[Group]
    logs: np.ndarray
    fitted_to: list[slice]  # the components on which each group's kernel was optimised
    sizes: tuple[int, ...]  # how many components each group serves after pruning
    errors: np.ndarray  # each component's squared error on held-out runs
    is_mode: bool = True  # False if cross-validation chose `logs`, and not the posterior
    inflation: float = 1.0  # the factor by which learned inputs made their own `errors` too small

    @property
    def hyperparameter_count(self) -> int:
        """How many hyperparameters were fitted for each group."""
        if not self.is_mode:
            return self.groups[0].unit.shape[1]
        return self.logs.shape[1] if self.groups[0].stationary else 3  # two trends and the nugget

    def expected_error(self, runs: int) -> float:
        """The squared error at new points, which the search has not seen."""
        total = self.errors.sum() + (self.inflation - 1) * self.errors[: features.COMPONENTS].sum()
        return total * overfit(self.hyperparameter_count, runs)


def estimate(
    space: Space,
    whole: Training,
    options: FitOptions,
    show: bool,
    refit: bool,
    offered: Sequence[Network] = (),
) -> Estimate:
    """Choose the form of the model and its hyperparameters. The options are `fit_layer`'s."""
    prior = _warp_prior(space, whole)
    training = whole.at_most(SCORING_RUNS)
    scored = len(training.unit)
    candidates = _candidates(training, prior, options, show)
    best = min(candidates, key=lambda candidate: candidate.expected_error(scored))
    if offered or options.networks:
        best = _with_more_inputs(whole, best, prior, offered, options, show)
    first = best.groups[0]
    logs = best.logs
    drawn = None
    record: dict[str, Any] = {"freedom": best.hyperparameter_count}  # the key is in model files
    if not best.is_mode:
        record["method"] = "map"
    elif options.method == "hmc":
        logs, drawn, record["diagnostics"] = _sample(training, best, options.seed, show)

    runs = len(whole.unit)
    inflation = np.r_[[1 + (best.inflation - 1) * scored / runs] * features.COMPONENTS, 1.0]
    refits: tuple[Refit, ...] = ()
    rival = None
    if runs > SEARCH_RUNS and best.is_mode:
        logs = _refined(whole, best, show)
        inflation *= overfit(best.hyperparameter_count, runs)
        if drawn is not None:  # the posterior narrows as the root of the number of runs
            drawn = logs + (drawn - drawn.mean(0)) * np.sqrt(SEARCH_RUNS / runs)
    elif refit:
        refits = tuple(_refits(training, best, prior)) if best.is_mode else ()
        rival = _rival(training, best, prior)
    hyper = hyperparameters(logs, first.stationary)
    draws = None if drawn is None else hyperparameters(drawn, first.stationary)
    checks = refits, rival, tuple(inflation)
    return Estimate(first.inputs, first.kernel, best.sizes, hyper, draws, record, *checks)


def overfit(hyperparameter_count: int, runs: int) -> float:
    """The factor by which a search makes the held-out squared error of its own runs too small."""
    return 1 + OVERFIT_PER_HYPERPARAMETER * hyperparameter_count / runs


def _candidates(
    training: Training, prior: _WarpPrior, options: FitOptions, show: bool
) -> Iterator[_Candidate]:
    """The forms of model that compete."""
    inputs = _starting_inputs(training, prior)
    yield _with_kernel(training, inputs, prior, options, show)

    searched = training.at_most(SEARCH_RUNS)
    if options.kernel is None:  # the trend alone
        groups = make_groups(searched, training.initial_groups, None, inputs)
        yield _pruned(training, groups, _modes(groups)[0], options)

    if training.is_grid:
        groups = make_groups(searched, training.initial_groups, options.kernel or SMOOTH, inputs)
        logs = _cross_validated_logs(searched, groups[0])
        yield _pruned(training, groups, logs, options)._replace(is_mode=False)


def _with_kernel(
    training: Training, inputs: InputMap, prior: _WarpPrior, options: FitOptions, show: bool
) -> _Candidate:
    """A kernel and a trend: first for each group alone, and then all together with the warps."""
    searched = training.at_most(SEARCH_RUNS)
    initial = training.initial_groups
    with progress("Optimising", len(initial) + 2, show) as advance:
        kernel = options.kernel or _choose_kernel(searched, initial[:KERNEL_TRIAL_GROUPS], inputs)
        advance(1)
        groups = make_groups(searched, initial, kernel, inputs)
        logs, warped = _joint_mode(groups, _modes(groups, advance)[0], prior, inputs.bend)
    return _pruned(training, make_groups(searched, initial, kernel, warped), logs, options)


def _with_more_inputs(
    whole: Training,
    best: _Candidate,
    prior: _WarpPrior,
    offered: Sequence[Network],
    options: FitOptions,
    show: bool,
) -> _Candidate:
    """The `best` candidate, or a clearly better one with the `offered` or with learned features."""
    training = whole.at_most(SCORING_RUNS)
    runs = len(training.unit)
    plain = _starting_inputs(training, prior)
    to_beat = (1 - FEATURE_PRICE) * best.expected_error(runs)

    def candidate(network: Any) -> _Candidate:
        inputs = dataclasses.replace(plain, features=features.standardised(network, training.unit))
        return _with_kernel(training, inputs, prior.held, options, show)

    for other in map(candidate, offered):
        if other.expected_error(runs) < to_beat:
            best = other
            to_beat = other.expected_error(runs)
    if not (options.networks and features.has_enough_runs(training) and best.groups[0].stationary):
        return best
    # A large design can spare runs that the scores never see, and its features need no check.
    spare = np.setdiff1d(range(len(whole.unit)), chosen_runs(len(whole.unit), SCORING_RUNS))
    is_unseen = len(spare) >= 2 * SCORING_RUNS
    with progress("Learning inputs", 1, show):
        found = features.learned(whole.rows(spare) if is_unseen else training, plain, options.seed)
    # Each test is costlier than the last, and most features fail the first.
    if found.errors(training).mean() > to_beat:
        return best
    other = candidate(found.inputs.features)
    if other.expected_error(runs) < to_beat and not is_unseen:
        with progress("Checking the inputs", 1, show):
            inflation = features.inflation(training, found, plain, options.seed)
        other = other._replace(inflation=inflation)
    return other if other.expected_error(runs) < to_beat else best


def _refined(training: Training, best: _Candidate, show: bool) -> Float[np.ndarray, "groups p"]:
    """The `logs` that all the runs favour, with neighbourhoods of them taken as independent."""
    first = best.groups[0]
    kernel = first.kernel if first.stationary else None
    parts = neighbourhoods(training.unit, NEIGHBOURHOOD_RUNS)
    parts = [parts[i] for i in chosen_runs(len(parts), NEIGHBOURHOODS)]
    groups = [
        make_groups(training.rows(own), best.fitted_to, kernel, first.inputs) for own in parts
    ]

    def mode(index: int) -> np.ndarray:
        objectives = [objective_of(own[index]) for own in groups]

        def mean_objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradients = zip(*(own(logs) for own in objectives), strict=True)
            return np.mean(values), np.mean(gradients, axis=0)

        return minimise(mean_objective, best.logs[index], steps=30, tolerance=0.2)[0]

    with progress("Refining", len(best.logs), show) as advance:
        modes = []
        for index in range(len(best.logs)):
            modes.append(mode(index))
            advance(1)
    return np.array(modes)


def _warp_prior(space: Space, training: Training) -> _WarpPrior:
    """The prior on the warps. An input with a `transform` of the user's is not warped further.

    An input of one sign is centred on its logarithm. Over a wide range it is centred on a linear
    scale instead, if a plane then fits the outputs better.
    """
    free = np.array([limits.transform is None for limits in space.ranges])
    log_range = np.array([np.log(r.high / r.low) if r.excludes_zero else 0.0 for r in space.ranges])

    def misfit(warps: np.ndarray) -> float:
        x = InputMap.of_warps(warps).on_host(training.unit)
        plane = np.c_[np.ones(len(x)), x]
        return ((plane @ np.linalg.lstsq(plane, training.scores)[0] - training.scores) ** 2).sum()

    centre = log_range * free
    for wide in np.flatnonzero(abs(centre) > 1):
        linear = centre * (np.arange(len(centre)) != wide)
        centre = min(centre, linear, key=misfit)
    if training.is_grid:  # a warp and a quadratic trend could pass through any four levels exactly
        free &= np.array([levels_of(column).max() >= 4 for column in training.unit.T])
    # The linear scale lies up to two standard deviations from the logarithmic one.
    width = np.where(log_range == 0, 1.0, np.hypot(_MIN_WARP_WIDTH, log_range / 2))
    return _WarpPrior(centre, free * width)


def _starting_inputs(training: Training, prior: _WarpPrior) -> InputMap:
    """The prior's central warps, and the direction along which a linear fit changes most."""
    x = InputMap.of_warps(prior.centre).on_host(training.unit)
    weight = 1 / np.sqrt(1 + training.noise[:, :1])
    centred = x - np.average(x, axis=0, weights=weight[:, 0] ** 2)
    slopes = np.linalg.lstsq(weight * centred, weight * training.scores)[0]
    count = min(1, x.shape[1] - 1)  # a single parameter has no other direction
    return InputMap(prior.centre, np.linalg.svd(slopes, full_matrices=False)[0][:, :count])


def _choose_kernel(training: Training, tried: list[slice], inputs: InputMap) -> str:
    """The smooth kernel, unless the rough one is clearly more probable on the `tried` groups."""

    def mean_potential(kernel: str) -> float:
        return _modes(make_groups(training, tried, kernel, inputs))[1].mean()

    return ROUGH if mean_potential(ROUGH) + ROUGH_KERNEL_MARGIN < mean_potential(SMOOTH) else SMOOTH


def _modes(
    groups: list[Group], advance: Callable[[int], None] = lambda _: None
) -> tuple[Float[np.ndarray, "groups p"], Float[np.ndarray, " groups"]]:
    """The `logs` at each group's posterior mode with the warps held, and the potentials there.

    "Wiggly and exact" and "smooth and noisy" are often separate modes. The search starts near each,
    and at the previous group's mode. With many runs that is costly and the modes seldom compete, so
    only the first start is used.
    """
    centre, _ = evidence.prior(groups[0].inputs.coordinates)
    wiggly = np.r_[np.full(len(centre) - 4, -0.5), centre[-4:]]  # larger betas than the prior's
    noisy = np.r_[centre[:-1], -4.0]  # a larger nugget than the prior's
    multistart = groups[0].stationary and len(groups[0].unit) <= MULTISTART_RUNS
    modes: list[np.ndarray] = []
    potentials = []
    for group in groups:
        starts = [wiggly, noisy, *modes[-1:]] if multistart else [wiggly]
        objective = objective_of(group)
        mode, value = min((minimise(objective, start) for start in starts), key=lambda end: end[1])
        modes.append(mode)
        potentials.append(value)
        advance(1)
    return np.array(modes), np.array(potentials)


def _joint_mode(
    groups: list[Group], logs: np.ndarray, prior: _WarpPrior, warps: Any
) -> tuple[Float[np.ndarray, "groups p"], InputMap]:
    """The mode of all the groups' `logs` and the `warps` that they share, from those starts."""
    free = np.flatnonzero(prior.width)
    on_device = jax.device_put(groups)

    def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        warps = prior.centre.copy()
        warps[free] += _WARP_UNIT * point[logs.size :]
        return point[: logs.size].reshape(logs.shape), warps

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        rows, warps = unpack(point)
        pairs = zip(rows, on_device, strict=True)
        pending = [evidence.potential_and_gradients(row, warps, group) for row, group in pairs]
        results = np.array(jax.device_get(pending))
        values, by_logs, by_warps = np.split(results, [1, 1 + logs.shape[1]], axis=1)
        pull = (warps - prior.centre)[free] / prior.width[free]
        slope = _WARP_UNIT * (by_warps.sum(0)[free] + pull / prior.width[free])
        return values.sum() + pull @ pull / 2, np.r_[by_logs.ravel(), slope]

    # The small offset keeps clear of zero warp, where the formula has no gradient.
    start = np.r_[logs.ravel(), (warps - prior.centre)[free] / _WARP_UNIT + 1e-2]
    best_logs, best_warps = unpack(minimise(objective, start, tolerance=5e-3)[0])
    return best_logs, dataclasses.replace(groups[0].inputs, bend=best_warps)


def _cross_validated_logs(training: Training, group: Group) -> Float[np.ndarray, "groups p"]:
    """For each initial group, the length scales that best predict a whole level from the others.

    The likelihood misleads on a grid. Where the outputs are exactly linear or additive, most runs
    follow from the others. The likelihood then gains more by matching those to the last digit than
    by interpolating well between the levels.
    """
    d, directions = group.inputs.directions.shape

    def logs(betas: tuple[float, ...]) -> np.ndarray:
        return np.log([*betas, *[1e-30] * directions, *GRID_VARIANCES])  # directions are not used

    @cache
    def errors(betas: tuple[float, ...]) -> np.ndarray:
        return _held_out_errors(training, group, logs(betas))

    def best(choices: list[tuple[float, ...]], span: slice) -> tuple[float, ...]:
        return min(choices, key=lambda betas: errors(betas)[span].sum())

    # Start from the best common beta, and then improve each axis in turn, twice over.
    axes = [*range(d)] * 2 if d <= _GRID_AXES else []
    found = []
    for span in training.initial_groups:
        betas = best([(beta,) * d for beta in GRID_BETAS], span)
        for axis in axes:
            betas = best([(*betas[:axis], beta, *betas[axis + 1 :]) for beta in GRID_BETAS], span)
        found.append(logs(betas))
    return np.array(found)


def _held_out_errors(training: Training, group: Group, logs: np.ndarray) -> Float[np.ndarray, " q"]:
    """Every component's squared error under one kernel."""
    hyper = hyperparameters(logs[None], group.stationary)
    for_all = Estimate(group.inputs, group.kernel, (len(training.eigenvalues),), hyper, None, {})
    return squared_errors(training, for_all.serving(training).held_out(training).mean)


def _pruned(
    training: Training, groups: list[Group], logs: np.ndarray, options: FitOptions
) -> _Candidate:
    """The candidate that keeps only the kernels and components that are worth their cost."""
    errors = np.array([_held_out_errors(training, *own) for own in zip(groups, logs, strict=True)])
    kept, sizes = prune(training, errors, options.components is not None, options.kernels)
    served = [errors[i, span] for i, span in zip(kept, spans(sizes), strict=True)]
    dropped = squared_errors(training, 0.0)[sum(sizes) :]
    fitted_to = [training.initial_groups[i] for i in kept]
    return _Candidate(
        [groups[i] for i in kept], logs[kept], fitted_to, sizes, np.r_[*served, dropped]
    )


def _sample(
    training: Training, best: _Candidate, seed: int, show: bool
) -> tuple[Float[np.ndarray, "groups p"], Float[np.ndarray, "draws groups p"], dict[str, float]]:
    """Sample each group. Returns the `logs` for predictions, some draws, and the diagnostics.

    Predictions use one point of each posterior. It is whichever predicts held-out runs best of the
    median, the mode reached from the most probable draw, and the mode that was found before.
    """
    objectives = [objective_of(group) for group in best.groups]
    targets = [
        hmc.Target(group, mode, laplace_factor(objective, mode), objective)
        for group, mode, objective in zip(best.groups, best.logs, objectives, strict=True)
    ]
    # Up to six rounds where draws are cheap, and one from 150 runs on.
    rounds = int(np.clip(300 / len(best.groups[0].unit), 1, 6))
    results = hmc.sample(evidence.potential, targets, seed, rounds=rounds, show=show)

    def best_point(i: int, span: slice) -> np.ndarray:
        draws = results[i].draws.reshape(-1, best.logs.shape[1])
        other_mode, _ = minimise(objectives[i], draws[results[i].potential.argmin()])
        return min(
            (np.median(draws, axis=0), other_mode, best.logs[i]),
            key=lambda at: _held_out_errors(training, best.groups[i], at)[span].sum(),
        )

    chosen = [best_point(i, span) for i, span in enumerate(spans(best.sizes))]
    kept = np.stack([thinned(chains.draws) for chains in results], axis=1)
    return np.array(chosen), kept, hmc.diagnostics(results)


def _refits(training: Training, best: _Candidate, prior: _WarpPrior) -> Iterator[Refit]:
    """Search again without each fold of the runs, so that its errors are free of overfitting."""
    first = best.groups[0]
    kernel = first.kernel if first.stationary else None
    prior = prior if first.stationary and first.inputs.features is None else prior.held
    # Few levels hardly constrain a warp, which would then keep what the held-out level taught it.
    warps = prior.centre if training.is_grid else np.asarray(first.inputs.bend)
    folds = folds_of(training.hold_outs, REFITS)
    for fold in range(folds.max() + 1):
        unseen = folds == fold
        noise = np.where(unseen.any(0)[:, None], evidence.NO_INFORMATION, training.noise)
        others = training._replace(noise=noise)
        start = dataclasses.replace(_starting_inputs(others, prior), features=first.inputs.features)
        groups = make_groups(others, best.fitted_to, kernel, start)
        logs, inputs = _joint_mode(groups, best.logs, prior, warps)
        yield Refit(unseen, inputs, hyperparameters(logs, first.stationary))


def _rival(training: Training, best: _Candidate, prior: _WarpPrior) -> Estimate:
    """A quick fit with the other kind of kernel, and with the warps held at the prior's centre."""
    kernel = SMOOTH if best.groups[0].kernel == ROUGH else ROUGH
    learned = best.groups[0].inputs.features
    inputs = dataclasses.replace(_starting_inputs(training, prior), features=learned)
    logs, _ = _modes(make_groups(training.at_most(SEARCH_RUNS), spans(best.sizes), kernel, inputs))
    return Estimate(inputs, kernel, best.sizes, hyperparameters(logs, 1.0), None, {})
