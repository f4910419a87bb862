"""What a search for hyperparameters is given, and what it returns.

There are two searches, `default.estimate` and `paper.estimate`. Each takes the `Training` set and
the `FitOptions`, and returns an `Estimate`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.core.checks import require_integer
from jaxemu.gp.hold_outs import HeldOut, HoldOuts, held_out_of_groups
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import GaussianProcess, Hyperparameters, InputMap, spans
from jaxemu.gp.uncertainty import chosen_runs

MAX_HMC_RUNS = 200  # for method="auto", since the cost of a draw grows as runs^3
KEPT_DRAWS = 100  # of the hyperparameters, in the model
TINY = 1e-300  # keeps a denominator from zero, as where the outputs are constant
_GROUP_STARTS = (0, 1, 2, 3, 4, 6, 9, 14, 24)  # the leading components have a kernel each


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
    networks: bool = True
    one_basis: bool = False

    @property
    def scales_each_output(self) -> bool:
        """Outputs may differ in units, unless they are logarithms or the options say otherwise."""
        return not (self.transform or self.preset or self.same_units)

    @property
    def for_trials(self) -> "FitOptions":
        """The options of a quick fit, which serves only to choose between alternatives."""
        return self._replace(method="map", networks=False)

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
            networks=bool(self.networks),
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
    separate: bool = False  # whether each component is one output, unlike all the others

    @property
    def is_grid(self) -> bool:
        """Whether the runs share values of some parameter, so that whole levels are held out."""
        return len(self.hold_outs) > 1

    @property
    def scores(self) -> Float[np.ndarray, "n q"]:
        """The weights, each scaled to its component's size in the standardised outputs."""
        return self.weights * np.sqrt(self.eigenvalues)

    @property
    def importance(self) -> Float[np.ndarray, "n q"]:
        """The factor on each weight's squared error. It is smaller where the noise is large."""
        return self.eigenvalues / (1 + self.noise)

    @property
    def initial_groups(self) -> list[slice]:
        """The groups of components from which the default search starts."""
        count = len(self.eigenvalues)
        starts = [start for start in range(count) if self.separate or start in _GROUP_STARTS]
        return [slice(start, stop) for start, stop in itertools.pairwise([*starts, count])]

    @property
    def noise_classes(self) -> list[slice]:
        """The components that are taken to have the same known noise."""
        return self.initial_groups if self.noise.any() else [slice(0, len(self.eigenvalues))]

    def leading(self, count: int) -> "Training":
        """The first `count` components, with no eigenvalue of exactly zero."""
        eigenvalues = self.eigenvalues[:count] + TINY
        weights = self.weights[:, :count]
        return self._replace(weights=weights, eigenvalues=eigenvalues, noise=self.noise[:, :count])

    def rows(self, rows: np.ndarray) -> "Training":
        """These runs alone."""
        own = {name: getattr(self, name)[rows] for name in ("unit", "weights", "noise")}
        return self._replace(hold_outs=self.hold_outs[:, rows], **own)

    def at_most(self, runs: int) -> "Training":
        """A random choice of that many runs, if there are more."""
        return self if len(self.unit) <= runs else self.rows(chosen_runs(len(self.unit), runs))

    def noise_of(self, span: slice) -> Float[np.ndarray, " n"]:
        """One variance of known noise for these components: their noise over their signal."""
        return np.average(self.noise[:, span], axis=1, weights=self.eigenvalues[span] + TINY)

    def group_noise(self, sizes: tuple[int, ...]) -> Float[np.ndarray, "groups n"]:
        """The `noise_of` each group."""
        return np.array([self.noise_of(span) for span in spans(sizes)])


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
    # These three serve only to measure the error.
    refits: tuple[Refit, ...] = ()
    rival: "Estimate | None" = None  # a fit of the same groups with another kind of kernel
    # The factor by which held-out squared errors are too small, for the leading components in turn.
    # The last entry serves for all the others.
    inflation: tuple[float, ...] = (1.0,)

    def serving(self, training: Training) -> "Estimate":
        """The estimate for just the components of `training`.

        The last kernel serves any that had none. A group is split where its known noise changes,
        and the parts keep its kernel.
        """
        count = len(training.eigenvalues)
        own = [span.start for span in spans(self.sizes) if span.start < count]
        starts = np.union1d(own, [span.start for span in training.noise_classes])
        kernels = np.searchsorted(own, starts, side="right") - 1
        return self._replace(
            sizes=tuple(np.diff([*starts, count]).tolist()),
            hyper=self.hyper[kernels],
            draws=None if self.draws is None else self.draws[:, kernels],
            refits=tuple(refit._replace(hyper=refit.hyper[kernels]) for refit in self.refits),
            rival=self.rival and self.rival.serving(training),
        )

    def held_out(self, training: Training) -> HeldOut:
        """The held-out predictions of the processes alone, in closed form."""
        x = self.inputs.on_host(training.unit)
        noise = training.group_noise(self.sizes)
        runs = training.weights, noise, training.hold_outs
        return held_out_of_groups(self.kernel, self.hyper, self.sizes, x, *runs)

    def honestly_held_out(self, training: Training, closed: HeldOut | None = None) -> HeldOut:
        """`held_out`, or the `closed` form that is given, without what the search has overfitted.

        Where there are refits, each run is predicted with hyperparameters that have not seen it.
        """
        mean, variance = closed or self.held_out(training)
        mean = mean.copy()
        for unseen, inputs, hyper in self.refits:
            refitted = self._replace(inputs=inputs, hyper=hyper)
            mean[unseen] = refitted.held_out(training).mean[unseen]
        inflation = np.take(self.inflation, range(mean.shape[-1]), mode="clip")
        return HeldOut(mean, variance).inflated(training.weights, inflation)

    def process(self, training: Training) -> GaussianProcess:
        """The processes with these hyperparameters, conditioned on the runs."""
        x = self.inputs.on_host(training.unit)
        noise = training.group_noise(self.sizes)
        return GaussianProcess.of(self.kernel, self.hyper, self.sizes, x, training.weights, noise)


def thinned(draws: Float[np.ndarray, "chains draws p"]) -> Float[np.ndarray, "kept p"]:
    """KEPT_DRAWS draws, evenly spaced through the chains."""
    flat = draws.reshape(-1, draws.shape[-1])
    return flat[np.linspace(0, len(flat) - 1, KEPT_DRAWS).astype(int)]
