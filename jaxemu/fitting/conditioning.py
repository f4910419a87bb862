"""The processes conditioned on all the runs, with a network as their mean where that helps.

With a network g, the prediction is lambda g + GP[w - lambda g], where GP interpolates values at the
runs. That is GP[w] + lambda (g - GP[g]). The last bracket is the error that the processes make on
the network, and it stands in for their error on the simulator. Each component's lambda, between 0
and 1, is the one that best explains its held-out errors.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.fitting.estimate import TINY, Estimate, Training
from jaxemu.fitting.grouping import errors_of_runs
from jaxemu.fitting.network import MANY_RUNS, Ensemble
from jaxemu.gp.hold_outs import HeldOut, spread_runs
from jaxemu.gp.process import GaussianProcess, spans
from jaxemu.gp.solver import CENTRES, Regression, Solution, solution

# A network must remove this fraction of a held-out run's typical error, and 1 / sqrt(runs) more,
# which is about what chance can give.
NETWORK_PRICE = 0.02
# The members have a fifth more runs than a check, and are averaged. If errors fall as 1 / runs,
# and averaging removes a seventh of their square, this much of a check's squared error is left.
MEMBERS_ERROR = 0.6
_COLUMNS = 32  # values are padded to a multiple of this, so that groups share a compiled program


class Conditioning(NamedTuple):
    """The processes of q components, and what the calibration needs of them."""

    process: GaussianProcess
    held_out: HeldOut
    variance: Float[np.ndarray, "probes q"]  # given every run

    def leading(self, count: int) -> "Conditioning":
        """The same for the first `count` components."""
        old = self.process
        pairs = zip(old.alpha, spans(old.sizes), strict=True)
        alpha = tuple(own[:, : count - span.start] for own, span in pairs if span.start < count)
        network = old.network and old.network.then(np.eye(sum(old.sizes), count))
        hyper = old.hyper[: len(alpha)]
        coefficients = old.coefficients[:, :count]
        process = GaussianProcess(old.x, hyper, alpha, coefficients, old.kernel, network)
        held_out = HeldOut(*(array[..., :count] for array in self.held_out))
        return Conditioning(process, held_out, self.variance[:, :count])


def conditioned(
    estimate: Estimate,
    training: Training,
    probes: Float[np.ndarray, "probes d"],
    ensemble: Ensemble | None,
) -> Conditioning:
    """Condition on the runs, with the `ensemble` as the mean if that is worth its cost."""
    x = estimate.inputs.on_host(training.unit)
    points = estimate.inputs.on_host(probes)
    centres = spread_runs(x, CENTRES)
    noise = training.group_noise(estimate.sizes)
    groups = spans(estimate.sizes)
    series, solutions = [], []
    for group, span in enumerate(groups):
        hyper = estimate.hyper[group]
        problem = Regression(estimate.kernel, hyper, x, noise[group], training.hold_outs, centres)
        values = training.weights[:, span]
        if ensemble is not None:
            values = np.hstack([values, *_outputs(ensemble, x, span)])
        padded = np.pad(values, ((0, 0), (0, -values.shape[1] % _COLUMNS)))
        series.append(values)
        solutions.append(_columns(solution(problem, padded, points), values.shape[1]))

    alone = _joined(estimate, x[centres], list(map(_columns, solutions, estimate.sizes)))
    alone = alone._replace(held_out=estimate.honestly_held_out(training, alone.held_out))
    if ensemble is None:
        return alone
    blended, shares, spared = zip(
        *(
            _blended(
                solved,
                values,
                alone.held_out.mean[..., span],
                ensemble,
                training.importance[:, span],
            )
            for solved, values, span in zip(solutions, series, groups, strict=True)
        ),
        strict=True,
    )
    both = _joined(estimate, x[centres], blended)
    errors = [_typical(errors_of_runs(training, own.held_out)) for own in (alone, both)]
    if len(x) >= MANY_RUNS:  # fewer cannot measure this well enough
        # The held-out errors are those of the checks, and the members do better.
        less, whole = np.sum(spared, axis=0)
        errors[1] *= np.sqrt(1 - less / (whole + TINY))
    if errors[1] > (1 - NETWORK_PRICE - len(x) ** -0.5) * errors[0]:
        return alone
    network = ensemble.members.then(np.diag(np.concatenate(shares)))
    return both._replace(process=dataclasses.replace(both.process, network=network))


def _typical(squares: Float[np.ndarray, " n"]) -> float:
    """The runs' typical error: a mean of the errors' roots, which a few runs cannot decide."""
    return float(np.mean(squares**0.25) ** 2)


def _outputs(ensemble: Ensemble, x: np.ndarray, span: slice) -> list[Float[np.ndarray, "n c"]]:
    """These components at the runs: from the mean of the members, and then from each check."""
    chosen = np.eye(ensemble.members.linear.shape[-1])[:, span]
    members, checks = (np.asarray(own.then(chosen).of_members(x)) for own in ensemble[:2])
    return [members.mean(0), *checks]


def _columns(solved: Solution, count: int) -> Solution:
    alpha, coefficients, (mean, variance), at_probes = solved
    held_out = HeldOut(mean[..., :count].copy(), variance)
    return Solution(alpha[:, :count], coefficients[:, :count], held_out, at_probes)


def _blended(
    solved: Solution,
    values: np.ndarray,
    alone: Float[np.ndarray, "ways n c"],
    ensemble: Ensemble,
    importance: Float[np.ndarray, "n c"],
) -> tuple[Solution, Float[np.ndarray, " c"], tuple[float, float]]:
    """The solution for w - lambda g, and lambda.

    Last come the part of the held-out squared error that the members would not make, and its whole.
    `values` holds w and then the `_outputs`. `alone` is w as the processes predict it, held out.
    """
    runs, count = importance.shape

    def by_series(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, count)

    missed = by_series(values - solved.held_out.mean[0])
    error = values[:, :count] - alone[0]
    # A search that overfits w does the same to a network that is close to w.
    stand_in = missed[np.arange(runs), 2 + ensemble.unseen_by] + error - missed[:, 0]
    # A few extreme runs must not decide alone, so each counts by its error and not by the square.
    squares = (importance * (error**2 + (error - stand_in) ** 2)).sum(1, keepdims=True)
    importance = importance / np.sqrt(squares + np.median(squares) + TINY)
    # These are the squared errors that only the processes make, and that only the checks make.
    of_processes = (importance * error * stand_in).sum(0).clip(0)
    of_checks = ((importance * stand_in**2).sum(0) - of_processes).clip(0)
    share = of_processes / (of_processes + MEMBERS_ERROR * of_checks + TINY)

    def combined(array: np.ndarray) -> np.ndarray:
        return by_series(array)[:, 0] - share * by_series(array)[:, 1]

    held_out = solved.held_out._replace(mean=alone + share * stand_in)
    alpha = combined(solved.alpha)
    result = Solution(alpha, combined(solved.coefficients), held_out, solved.variance)
    less = ((1 - MEMBERS_ERROR) * share**2 * of_checks).sum()
    whole = (importance * (error - share * stand_in) ** 2).sum()
    return result, share, (min(less, (1 - MEMBERS_ERROR) * whole), whole)


def _joined(estimate: Estimate, centres: np.ndarray, groups: Sequence[Solution]) -> Conditioning:
    alpha, coefficients, held_out, variance = zip(*groups, strict=True)
    alpha = tuple(map(np.ascontiguousarray, alpha))
    trend = np.hstack(coefficients)
    process = GaussianProcess(centres, estimate.hyper, alpha, trend, estimate.kernel)
    means, variances = zip(*held_out, strict=True)
    each = np.repeat(np.concatenate(variances, axis=-1), process.sizes, axis=-1)
    left_out = HeldOut(np.concatenate(means, axis=-1), each)
    return Conditioning(process, left_out, process.per_component(np.array(variance)))
