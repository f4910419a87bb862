"""What a search for hyperparameters is given, and what it returns.

There are two searches, `default.estimate` and `paper.estimate`. Each takes the `Training` set and
the `FitOptions`, and returns an `Estimate`.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.core.checks import require_integer
from jaxemu.gp.hold_outs import HoldOuts
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import GaussianProcess, Hyperparameters, InputMap, spans
from jaxemu.gp.uncertainty import chosen_runs

MAX_HMC_RUNS = 200  # for method="auto", since the cost of a draw grows as runs^3
KEPT_DRAWS = 100  # of the hyperparameters, in the model
TINY = 1e-300  # keeps a denominator from zero, as where the outputs are constant


class FitOptions(NamedTuple):
    """The options of `jaxemu.fit`. A model's `info` keeps them under the same names."""

    transform: str | None
    method: str
    preset: str | None
    seed: int
    components: int | float | None
    kernel: str | None
    kernels: int | None
    same_units: bool

    def resolved(self, runs: int) -> "FitOptions":
        """The checked options, with the method that "auto" means for this many runs."""
        _require_choice("transform", self.transform, None, "log")
        _require_choice("method", self.method, "auto", "hmc", "map")
        _require_choice("preset", self.preset, None, "paper")
        _require_choice("kernel", self.kernel, None, *PROFILES)
        if self.preset and (self.kernel or self.kernels):
            raise ValueError('preset="paper" fixes the kernels: give no `kernel` or `kernels`.')
        is_fraction = isinstance(self.components, float) and 0 < self.components < 1
        automatic = "hmc" if runs <= MAX_HMC_RUNS else "map"
        return self._replace(
            method=automatic if self.method == "auto" else self.method,
            seed=require_integer("seed", self.seed, 0),
            components=self.components if is_fraction else _count("components", self.components),
            kernels=_count("kernels", self.kernels),
        )


def _require_choice(name: str, value: Any, *allowed: str | None) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}; got {value!r}.")


def _count(name: str, value: Any) -> int | None:
    return None if value is None else require_integer(name, value, 1)


class Training(NamedTuple):
    """The n runs, with their outputs reduced to the weights of q principal components."""

    unit: Float[np.ndarray, "n d"]  # the design, in the unit cube
    weights: Float[np.ndarray, "n q"]  # each column has unit variance
    eigenvalues: Float[np.ndarray, " q"]  # each component's variance in the standardised outputs
    noise: Float[np.ndarray, "n q"]  # the known variance of each weight
    hold_outs: HoldOuts

    @property
    def is_grid(self) -> bool:
        """Whether the runs share values of some parameter, so that whole levels are held out."""
        return len(self.hold_outs) > 1

    @property
    def scores(self) -> Float[np.ndarray, "n q"]:
        """The weights, each scaled to its component's size in the standardised outputs."""
        return self.weights * np.sqrt(self.eigenvalues)

    def leading(self, count: int) -> "Training":
        """The first `count` components, with no eigenvalue of exactly zero."""
        eigenvalues = self.eigenvalues[:count] + TINY
        weights = self.weights[:, :count]
        return Training(self.unit, weights, eigenvalues, self.noise[:, :count], self.hold_outs)

    def at_most(self, runs: int) -> "Training":
        """A random choice of that many runs, if there are more."""
        if len(self.unit) <= runs:
            return self
        rows = chosen_runs(len(self.unit), runs)
        ways = self.hold_outs[:, rows]
        weights = self.weights[rows]
        return Training(self.unit[rows], weights, self.eigenvalues, self.noise[rows], ways)

    def group_noise(self, sizes: tuple[int, ...]) -> Float[np.ndarray, "groups n"]:
        """The noise of each group's first component. With known noise, that is its only one."""
        return np.array([self.noise[:, span.start] for span in spans(sizes)])


class Refit(NamedTuple):
    """The result of repeating the search without the `unseen` runs."""

    unseen: Bool[np.ndarray, "ways n"]
    inputs: InputMap
    hyper: Hyperparameters


class Estimate(NamedTuple):
    """The kernels of the leading `sum(sizes)` components. The others are not modelled."""

    inputs: InputMap
    kernel: str
    sizes: tuple[int, ...]  # of the groups of components that share hyperparameters
    hyper: Hyperparameters
    draws: Hyperparameters | None  # with a leading axis over KEPT_DRAWS posterior draws
    record: dict[str, Any]  # for the model's `info`
    # These two serve only to calibrate the error bars.
    refits: tuple[Refit, ...] = ()
    rival: "Estimate | None" = None  # a fit of the same groups with another kind of kernel

    def process(self, training: Training) -> GaussianProcess:
        """The processes with these hyperparameters, conditioned on the runs."""
        x = self.inputs.on_host(training.unit)
        noise = training.group_noise(self.sizes)
        return GaussianProcess.of(self.kernel, self.hyper, self.sizes, x, training.weights, noise)


def thinned(draws: Float[np.ndarray, "chains draws p"]) -> Float[np.ndarray, "kept p"]:
    """KEPT_DRAWS draws, evenly spaced through the chains."""
    flat = draws.reshape(-1, draws.shape[-1])
    return flat[np.linspace(0, len(flat) - 1, KEPT_DRAWS).astype(int)]
