"""The processes conditioned on all the runs, with a network as their mean where that helps.

With a network g, the prediction is lambda g + GP[w - lambda g], where GP interpolates values at the
runs. That is GP[w] + lambda (g - GP[g]). The last bracket is the error that the processes make on
the network, and it stands in for their error on the simulator. Each component's lambda, between 0
and 1, is the one that best explains its held-out errors.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.fitting.estimate import TINY, Estimate, Training
from jaxemu.fitting.grouping import errors_of_runs
from jaxemu.fitting.network import Ensemble
from jaxemu.gp.hold_outs import HeldOut, spread_runs
from jaxemu.gp.process import GaussianProcess, spans
from jaxemu.gp.solver import CENTRES, Regression, Solution, solution

NETWORK_PRICE = 0.05  # the fraction of a held-out run's mean error that a network must remove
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
    inflation = estimate.inflation_of(len(training.eigenvalues))
    alone, blended, shares = [], [], []
    for group, span in enumerate(spans(estimate.sizes)):
        hyper = estimate.hyper[group]
        problem = Regression(estimate.kernel, hyper, x, noise[group], training.hold_outs, centres)
        values = training.weights[:, span]
        if ensemble is not None:
            values = np.hstack([values, *_outputs(ensemble, x, span)])
        padded = np.pad(values, ((0, 0), (0, -values.shape[1] % _COLUMNS)))
        solved = solution(problem, padded, points)
        plain = _columns(solved, slice(span.stop - span.start))
        held_out = plain.held_out.inflated(training.weights[:, span], inflation[span])
        alone.append(plain._replace(held_out=held_out))
        if ensemble is not None:
            solved = _columns(solved, slice(values.shape[1]))
            importance = training.importance[:, span]
            result, share = _blended(solved, values, held_out, ensemble, importance)
            blended.append(result)
            shares.append(share)

    without = _joined(estimate, x[centres], alone)
    if ensemble is None:
        return without
    both = _joined(estimate, x[centres], blended)
    errors = [np.sqrt(errors_of_runs(training, own.held_out)).mean() for own in (without, both)]
    if errors[1] > (1 - NETWORK_PRICE) * errors[0]:
        return without
    network = ensemble.members.then(np.diag(np.concatenate(shares)))
    return both._replace(process=dataclasses.replace(both.process, network=network))


def _outputs(ensemble: Ensemble, x: np.ndarray, span: slice) -> list[Float[np.ndarray, "n c"]]:
    """These components at the runs: from the mean of the members, and then from each check."""
    chosen = np.eye(ensemble.members.linear.shape[-1])[:, span]
    members, checks = (np.asarray(own.then(chosen).of_members(x)) for own in ensemble[:2])
    return [members.mean(0), *checks]


def _columns(solved: Solution, columns: slice) -> Solution:
    alpha, coefficients, (mean, variance), at_probes = solved
    held_out = HeldOut(mean[..., columns].copy(), variance)
    return Solution(alpha[:, columns], coefficients[:, columns], held_out, at_probes)


def _blended(
    solved: Solution,
    values: np.ndarray,
    alone: HeldOut,
    ensemble: Ensemble,
    importance: Float[np.ndarray, "n c"],
) -> tuple[Solution, Float[np.ndarray, " c"]]:
    """The solution for w - lambda g, and lambda.

    `values` holds w and then the `_outputs`. `alone` is what the processes predict for w.
    """
    runs, count = importance.shape

    def by_series(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, count)

    missed = by_series(values - solved.held_out.mean[0])
    error = values[:, :count] - alone.mean[0]
    # A search that overfits w does the same to a network that is close to w.
    stand_in = missed[np.arange(runs), 2 + ensemble.unseen_by] + error - missed[:, 0]
    # A few extreme runs must not decide alone, so each counts by its error and not by the square.
    squares = (importance * (error**2 + (error - stand_in) ** 2)).sum(1, keepdims=True)
    importance = importance / np.sqrt(squares + np.median(squares) + TINY)
    share = (importance * error * stand_in).sum(0) / ((importance * stand_in**2).sum(0) + TINY)
    share = share.clip(0, 1)

    def combined(array: np.ndarray) -> np.ndarray:
        return by_series(array)[:, 0] - share * by_series(array)[:, 1]

    held_out = alone._replace(mean=alone.mean + share * stand_in)
    alpha = combined(solved.alpha)
    return Solution(alpha, combined(solved.coefficients), held_out, solved.variance), share


def _joined(estimate: Estimate, centres: np.ndarray, groups: list[Solution]) -> Conditioning:
    alpha, coefficients, held_out, variance = zip(*groups, strict=True)
    alpha = tuple(map(np.ascontiguousarray, alpha))
    trend = np.hstack(coefficients)
    process = GaussianProcess(centres, estimate.hyper, alpha, trend, estimate.kernel)
    means, variances = zip(*held_out, strict=True)
    each = np.repeat(np.concatenate(variances, axis=-1), process.sizes, axis=-1)
    left_out = HeldOut(np.concatenate(means, axis=-1), each)
    return Conditioning(process, left_out, process.per_component(np.array(variance)))
