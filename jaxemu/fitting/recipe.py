"""The options of a fit."""

from typing import Any, NamedTuple

from jaxemu.core.checks import require_integer
from jaxemu.gp.kernels import PROFILES

MAX_HMC_RUNS = 200  # for method="auto": the cost of a draw grows as runs^3


class Recipe(NamedTuple):
    """The options of `jaxemu.fit`, which a model's `info` keeps under the same names."""

    transform: str | None
    method: str
    preset: str | None
    seed: int
    components: int | float | None
    kernel: str | None
    kernels: int | None
    same_units: bool

    @property
    def each_output(self) -> bool:
        """Whether each output has its own scale: they may differ in units, unless logarithms."""
        return not (self.transform or self.preset or self.same_units)

    def resolved(self, runs: int) -> "Recipe":
        """The checked options, with the method that "auto" means for this many runs."""
        _choice("transform", self.transform, None, "log")
        _choice("method", self.method, "auto", "hmc", "map")
        _choice("preset", self.preset, None, "paper")
        _choice("kernel", self.kernel, None, *PROFILES)
        if self.preset and (self.kernel or self.kernels):
            raise ValueError('preset="paper" fixes the kernels: give no `kernel` or `kernels`.')
        is_share = isinstance(self.components, float) and 0 < self.components < 1
        automatic = "hmc" if runs <= MAX_HMC_RUNS else "map"
        return self._replace(
            method=automatic if self.method == "auto" else self.method,
            seed=require_integer("seed", self.seed, 0),
            components=self.components if is_share else _count("components", self.components),
            kernels=_count("kernels", self.kernels),
        )


def _choice(name: str, value: Any, *allowed: str | None) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}; got {value!r}.")


def _count(name: str, value: Any) -> int | None:
    return None if value is None else require_integer(name, value, 1)
