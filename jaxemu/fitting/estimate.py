"""What a recipe for the hyperparameters is given, and what it returns."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.gp.hold_outs import HoldOuts
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.process import Hyperparameters
from jaxemu.gp.uncertainty import chosen_runs

KEPT_DRAWS = 100


class Training(NamedTuple):
    """The runs, reduced to the weights of a basis."""

    unit: Float[np.ndarray, "n d"]
    weights: Float[np.ndarray, "n q"]  # each of unit variance
    power: Float[np.ndarray, " q"]  # each component's squared norm, in standardised outputs
    noise: Float[np.ndarray, "n q"]  # known variance
    hold_outs: HoldOuts

    def leading(self, count: int) -> "Training":
        """The first `count` components, none with a power of exactly zero."""
        power = self.power[:count] + 1e-300
        return self._replace(
            weights=self.weights[:, :count], power=power, noise=self.noise[:, :count]
        )

    def at_most(self, runs: int) -> "Training":
        """A random choice of that many runs, if there are more."""
        if len(self.unit) <= runs:
            return self
        rows = chosen_runs(len(self.unit), runs)
        weights, noise = self.weights[rows], self.noise[rows]
        return Training(self.unit[rows], weights, self.power, noise, self.hold_outs[:, rows])


class Refit(NamedTuple):
    """The kernels as they come out of a search that has not seen some of the runs."""

    unseen: Bool[np.ndarray, "ways n"]
    inputs: InputMap
    hyper: Hyperparameters


class Estimate(NamedTuple):
    """Kernels for the leading `sum(sizes)` components."""

    inputs: InputMap
    kernel: str
    sizes: tuple[int, ...]
    hyper: Hyperparameters
    draws: Hyperparameters | None  # with a leading axis over KEPT_DRAWS posterior draws
    record: dict[str, Any]
    refits: tuple[Refit, ...] = ()
    rival: "Estimate | None" = None  # another kind of kernel, for the same groups


def thinned(draws: Float[np.ndarray, "chains draws p"]) -> Float[np.ndarray, "kept p"]:
    """KEPT_DRAWS draws, evenly spaced through the chains."""
    flat = draws.reshape(-1, draws.shape[-1])
    return flat[np.linspace(0, len(flat) - 1, KEPT_DRAWS).astype(int)]
