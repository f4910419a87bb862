"""The error of a process's mean: its posterior variance, and the spread of its hyperparameters."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu._jax.tracing import AnyArray, namespace
from jaxemu.core.stored import Stored
from jaxemu.gp.algebra import remaining_variance
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.network import Network
from jaxemu.gp.process import GaussianProcess, Hyperparameters, solve

# The exact variance costs runs^2, in time and in the file. A design of more than EXACT_RUNS keeps
# a network that has learned it. Without networks it keeps the variance given only ANCHORS of its
# runs, scaled to match the exact one over the domain.
EXACT_RUNS = 400
ANCHORS = 128


class Uncertainty(Stored, kind="uncertainty"):
    """What the variance of the weights needs, beyond the `GaussianProcess` itself."""

    anchors: Float[AnyArray, "a f"]  # the runs on which the variance is conditioned
    whitener: Float[AnyArray, "groups a a"]  # the inverse Cholesky factor of their covariance
    scale: Float[AnyArray, " q"]  # the calibrated factor on each component's variance
    draws: GaussianProcess | None  # with a leading axis over draws of the hyperparameters
    # The logarithm of each group's variance, in place of that given the anchors
    learned: Network | None = None

    @classmethod
    def of(
        cls,
        process: GaussianProcess,
        x: Float[AnyArray, "n f"],
        weights: Float[np.ndarray, "n q"],
        noise: Float[np.ndarray, "groups n"],
        draws: Sequence[Hyperparameters] = (),
        exact_runs: int = EXACT_RUNS,
    ) -> "Uncertainty":
        """Choose anchors among the runs at `x`, and condition each of `draws`. The scale is 1."""
        rows = chosen_runs(len(weights), ANCHORS if len(weights) > exact_runs else exact_runs)
        anchors = x[rows]
        whiteners = [
            solve(process.kernel, process.hyper[i], anchors, weights[rows], own[rows])[0].whitener
            for i, own in enumerate(noise)
        ]
        drawn = [process.conditioned(weights, noise, hyper) for hyper in draws]
        return cls(anchors, stacked(whiteners), np.ones(weights.shape[1]), stacked(drawn))

    def with_learned(self, network: Network) -> "Uncertainty":
        """The same with the variance from a `network`, which needs no anchors."""
        return Uncertainty(
            self.anchors[:0], self.whitener[:, :0, :0], self.scale, self.draws, network
        )

    @property
    def each_draw(self) -> list[GaussianProcess]:
        """One process for each draw of the hyperparameters. Their spread is part of the error."""
        count = 0 if self.draws is None else len(self.draws.x)
        return [jax.tree.map(itemgetter(i), self.draws) for i in range(count)]

    def variance(
        self, process: GaussianProcess, point: Float[AnyArray, " f"]
    ) -> Float[Array, " q"]:
        """Each weight's variance at one point: with the nugget, without known noise or draws."""
        if self.learned is None:
            of_groups = _variance(process.kernel, process.hyper, self.anchors, self.whitener, point)
        else:
            of_groups = jnp.exp(self.learned(point))
        return of_groups[np.repeat(np.arange(len(of_groups)), process.sizes)] * self.scale

    def unscaled(self, process: GaussianProcess, points: np.ndarray) -> Float[np.ndarray, "p q"]:
        """`variance` at p points, without `scale`."""
        if self.learned is not None:
            return process.per_component(np.exp(self.learned(points)).T)
        of_groups = variances(process.kernel, process.hyper, self.anchors, self.whitener, points)
        return process.per_component(of_groups)


def _variance(
    kernel: str, hyper: Hyperparameters, anchors: AnyArray, whitener: AnyArray, point: AnyArray
) -> Float[Array, " *groups"]:
    cross = hyper.covariance(PROFILES[kernel], point[None], anchors)
    prior = hyper.prior_variance(point)[..., 0]
    return remaining_variance(whitener, cross, prior)[..., 0] + hyper.white(len(anchors))


variances = jax.jit(jax.vmap(_variance, (None, None, None, None, 0), -1), static_argnums=0)


def chosen_runs(runs: int, most: int) -> Int[np.ndarray, " rows"]:
    """All the rows, or a random choice of `most` of them that is the same at every call."""
    if runs <= most:
        return np.arange(runs)
    return np.random.default_rng(0).choice(runs, most, replace=False)


def stacked(trees: Sequence[Any]) -> Any:
    """One pytree with a leading axis over `trees`, or None if there are none."""
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *trees) if trees else None
