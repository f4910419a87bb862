"""The error of a process's mean: its own variance, and the spread of its hyperparameters."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu._jax.tracing import AnyArray, namespace
from jaxemu.core.stored import Stored
from jaxemu.gp.algebra import remaining_variance
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import GaussianProcess, Hyperparameters, solve

# The exact variance costs runs^2 in time and in the file. Past EXACT_RUNS it takes its shape from
# ANCHORS of the runs, and its size from the exact variance over the domain.
EXACT_RUNS = 400
ANCHORS = 128


class Uncertainty(Stored, kind="uncertainty"):
    """What the variance of each component's weight needs beyond the `GaussianProcess`."""

    anchors: Float[AnyArray, "a d"]
    whitener: Float[AnyArray, "groups a a"]
    scale: Float[AnyArray, " q"]
    draws: GaussianProcess | None  # with a leading axis over draws of the hyperparameters

    @classmethod
    def of(
        cls,
        process: GaussianProcess,
        weights: Float[np.ndarray, "n q"],
        noise: Float[np.ndarray, "groups n"],
        draws: Sequence[Hyperparameters] = (),
        exact_runs: int = EXACT_RUNS,
    ) -> "Uncertainty":
        """Factorise the covariance of the runs, or of some anchors among them. The scale is 1."""
        rows = chosen_runs(len(weights), ANCHORS if len(weights) > exact_runs else exact_runs)
        anchors = process.x[rows]
        posteriors = [
            solve(process.kernel, process.hyper[i], anchors, weights[rows], noise[i, rows])[0]
            for i in range(len(process.sizes))
        ]
        whitener = stacked([posterior.whitener for posterior in posteriors])
        others = stacked([process.conditioned(weights, noise, hyper) for hyper in draws])
        return cls(anchors, whitener, np.ones(weights.shape[1]), others)

    def unscaled(
        self, process: GaussianProcess, points: Float[np.ndarray, "a d"]
    ) -> Float[np.ndarray, "groups a"]:
        """Each group's variance at many points, before `scale`."""
        return np.asarray(_variances(process, self.anchors, self.whitener, points)).T

    @property
    def each_draw(self) -> list[GaussianProcess]:
        """The processes whose spread is part of the error."""
        count = 0 if self.draws is None else len(self.draws.x)
        return [jax.tree.map(itemgetter(i), self.draws) for i in range(count)]

    def variance(
        self, process: GaussianProcess, point: Float[AnyArray, " d"]
    ) -> Float[Array, " q"]:
        """Each weight's variance at one point: with the nugget, without known noise or draws."""
        own = _variance(process, self.anchors, self.whitener, point)
        return own[np.repeat(np.arange(len(own)), process.sizes)] * self.scale


def chosen_runs(runs: int, most: int) -> Int[np.ndarray, " most"]:
    """A random choice of `most` rows, the same at every call."""
    if runs <= most:
        return np.arange(runs)
    return np.random.default_rng(0).choice(runs, most, replace=False)


def stacked(trees: Sequence[Any]) -> Any:
    """One pytree with a leading axis over `trees`, or None if there are none."""
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *trees) if trees else None


def _variance(
    process: GaussianProcess, anchors: AnyArray, whitener: AnyArray, point: AnyArray
) -> Array:
    hyper, profile = process.hyper, PROFILES[process.kernel]
    cross = hyper.covariance(profile, point[None], anchors)
    prior = hyper.prior(point)[:, 0]
    return remaining_variance(whitener, cross, prior)[:, 0] + hyper.white(len(anchors))


_variances = jax.jit(jax.vmap(_variance, (None, None, None, 0)))
