"""The limits of one parameter."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxemu.core.stored import storable

Transform = str | float | None


@storable("range")
@dataclasses.dataclass(frozen=True, init=False)
class Range:
    """The limits of one parameter.

    Args:
        low, high: The limits, which are inside the domain.
        transform: The scale on which designs spread and emulators interpolate: "linear", "log" or
            a power, the last two of the absolute value. With None, designs are linear and `fit`
            chooses.
        plus: Multiples of other parameters that are added before the limits and the transform
            apply. `Range(-2.5, -0.4, plus={"w_0": 1})` for `w_a` limits w_0 + w_a.
        hint: Advice added to the error for a value outside the limits.
        unit: The parameter's unit, for reports.
    """

    low: float
    high: float
    transform: Transform
    plus: tuple[tuple[str, float], ...]
    hint: str
    unit: str

    def __init__(
        self,
        low: float,
        high: float,
        transform: Transform = None,
        plus: Mapping[str, float] | Sequence[tuple[str, float]] = (),
        hint: str = "",
        unit: str = "",
    ) -> None:
        low, high = float(low), float(high)
        if not (math.isfinite(low) and math.isfinite(high) and low < high):
            raise ValueError(f"the limits must be finite, with low < high; got {low} and {high}")
        if isinstance(transform, str) and transform not in ("linear", "log"):
            raise ValueError(f'the transform must be "linear", "log" or a power; got {transform!r}')
        terms = tuple((name, float(factor)) for name, factor in dict(plus).items())
        transform = transform if isinstance(transform, str | None) else float(transform)
        values = {"low": low, "high": high, "transform": transform, "plus": terms}
        self.__dict__.update(values, hint=hint, unit=unit)
        if not math.isfinite(self.power + sum(factor for _, factor in terms)):
            raise ValueError("the transform and the factors in `plus` must be finite")
        if self.power != 1 and not self.excludes_zero:
            raise ValueError(f"the transform {transform!r} needs limits that exclude zero")

    def label(self, name: str) -> str:
        """The quantity that is limited, if this is the range of the parameter `name`."""
        terms = [other if factor == 1 else f"{factor:g} {other}" for other, factor in self.plus]
        return " + ".join([*terms, name])

    @property
    def power(self) -> float:
        """The transform as a Box-Cox power, which is 0 for the logarithm."""
        named = {None: 1.0, "linear": 1.0, "log": 0.0}
        return self.transform if isinstance(self.transform, float) else named[self.transform]

    @property
    def excludes_zero(self) -> bool:
        """Whether both limits have one sign, as a logarithm or a power needs."""
        return self.low > 0 or self.high < 0


def as_range(name: Any, limits: Any) -> Range:
    """A `Range` from what a user gave for the parameter `name`."""
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"A parameter's name must be text that is not blank; got {name!r}.")
    if isinstance(limits, Range):
        return limits
    try:
        return Range(*limits)
    except TypeError:
        raise ValueError(f"Parameter {name}: give (low, high); got {limits!r}.") from None
    except ValueError as error:
        raise ValueError(f"Parameter {name}: {error}.") from None
