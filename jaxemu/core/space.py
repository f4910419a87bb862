"""Named parameters, their domain, and the map to the unit cube."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxemu._jax.tracing import is_traced, stack_columns
from jaxemu.core.checks import as_floats, column_names, guard, out_of_range, unknown_name
from jaxemu.core.stored import storable

Transform = str | float | None
Parameters = Mapping[str, ArrayLike] | ArrayLike | Sequence[Any]

MAX_PARAMETERS = 100
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_ENOUGH_FLOAT32_VALUES = 1e5

# None, except during a `core.function.DomainSurvey`. It is then a function that is told of every
# traced point that is checked against a domain.
DOMAIN_LOG = jax.make_user_context(None)


class MissingParameters(ValueError):
    """Some parameters of a space were not given. `bounds` holds the limits of each."""

    def __init__(self, bounds: Mapping[str, Sequence[float]]) -> None:
        super().__init__(bounds)
        self.bounds = bounds

    def __str__(self) -> str:
        return f"Missing parameters: {', '.join(self.bounds)}."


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
        alone: With `plus`, further limits on the parameter itself. The domain is then a box with
            a corner cut off.
    """

    low: float
    high: float
    transform: Transform
    plus: tuple[tuple[str, float], ...]
    hint: str
    unit: str
    alone: tuple[float, float] | None = None

    def __init__(
        self,
        low: float,
        high: float,
        transform: Transform = None,
        plus: Mapping[str, float] | Sequence[tuple[str, float]] = (),
        hint: str = "",
        unit: str = "",
        alone: Sequence[float] | None = None,
    ) -> None:
        low, high = float(low), float(high)
        if not (math.isfinite(low) and math.isfinite(high) and low < high):
            raise ValueError(f"the limits must be finite, with low < high; got {low} and {high}")
        if isinstance(transform, str) and transform not in ("linear", "log"):
            raise ValueError(f'the transform must be "linear", "log" or a power; got {transform!r}')
        terms = tuple((name, float(factor)) for name, factor in dict(plus).items())
        transform = transform if isinstance(transform, str | None) else float(transform)
        values = {"low": low, "high": high, "transform": transform, "plus": terms}
        if alone is not None:
            if not terms or len(alone) != 2:
                raise ValueError("`alone` is (low, high), for a range that has `plus`")
            own = Range(alone[0], alone[1])
            alone = own.low, own.high
        self.__dict__.update(values, hint=hint, unit=unit, alone=alone)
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


def _as_range(name: Any, limits: Any) -> Range:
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


def _check_room(name: str, limits: Range, others: Mapping[str, Range]) -> None:
    """A parameter with both kinds of limits must have some values whatever the others are."""
    ends = [sorted([f * others[n].low, f * others[n].high]) for n, f in limits.plus]
    least, most = np.sum(ends, axis=0)
    low, high = limits.alone or (-np.inf, np.inf)
    if low + most > limits.high or high + least < limits.low:
        raise ValueError(
            f"Parameter {name}: at an end of the range of {', '.join(dict(limits.plus))}, no value "
            f"in [{low:g}, {high:g}] keeps {limits.label(name)} in its limits. Narrow that range."
        )


class _Geometry(NamedTuple):
    low: Any
    high: Any
    plus: Any  # (d, d): the limited quantities are theta + plus @ theta
    power: Any
    slack: Any  # (2, d): how far rounding to float32 can carry a value past each limit


@jax.tree_util.register_static
@storable("space")
@dataclasses.dataclass(frozen=True, init=False)
class Space:
    """Named parameters and their domain: `Space({"a": (0, 1), "b": Range(1, 100, "log")})`.

    Methods return NumPy float64 for NumPy input and JAX arrays for JAX input.
    """

    names: tuple[str, ...]
    ranges: tuple[Range, ...]

    def __init__(self, ranges: Mapping[str, Range | Sequence[float]]) -> None:
        if not isinstance(ranges, Mapping) or not 1 <= len(ranges) <= MAX_PARAMETERS:
            raise ValueError(
                f"A Space takes a mapping from 1 to {MAX_PARAMETERS} names to (low, high) limits."
            )
        parsed = {name: _as_range(name, limits) for name, limits in ranges.items()}
        for name, limits in parsed.items():
            for other, _ in limits.plus:
                if other not in parsed or parsed[other].plus:
                    raise ValueError(
                        f"Parameter {name}: `plus` names {other!r}, which must be another "
                        "parameter of the space, with limits of its own alone."
                    )
        self.__dict__.update(names=tuple(map(str, parsed)), ranges=tuple(parsed.values()))
        for name, limits in parsed.items():
            if limits.alone:
                _check_room(name, limits, parsed)

    @property
    def limits(self) -> dict[str, Range]:
        """Each parameter's `Range`, by name."""
        return dict(zip(self.names, self.ranges, strict=True))

    @property
    def conditions(self) -> list[tuple[str, Range]]:
        """Every pair of limits: the `ranges`, and then one for each parameter's `alone`."""
        further = [(n, Range(*r.alone, unit=r.unit)) for n, r in self.limits.items() if r.alone]
        return [*self.limits.items(), *further]

    @property
    def bounds(self) -> Float[np.ndarray, "d 2"]:
        """The smallest box around the domain."""
        low, high, plus, *_ = self._geometry
        shift = plus @ (high + low) / 2
        spread = abs(plus) @ (high - low) / 2
        box = np.stack([low - shift - spread, high - shift + spread], axis=-1)
        return box.clip(*self._alone[..., None])

    @cached_property
    def float32_values(self) -> float:
        """About how many float32 numbers lie in the range that holds the fewest."""
        low, high, _, _, slack = self._geometry
        return float(((high - low) / slack.max(0)).min())

    @cached_property
    def needs_float64(self) -> bool:
        """Whether a range is so narrow that rounding to float32 would change a model's answers."""
        return self.float32_values < _ENOUGH_FLOAT32_VALUES

    def with_transforms(self, transforms: Mapping[str, Transform]) -> "Space":
        """The same domain with other transforms for the named parameters."""
        ranges = self.limits
        self._check_names([*self.names, *transforms])
        return Space(
            ranges | {n: dataclasses.replace(ranges[n], transform=t) for n, t in transforms.items()}
        )

    def stack(self, params: Parameters, check: bool = True) -> Float[Any, "*batch d"]:
        """Parameters as one array in the order of `names`.

        Raises ValueError for a wrong name or shape and, with `check`, for a concrete value
        outside the domain.
        """
        names = column_names(params)
        theta = as_floats(params, "Parameters") if names is None else self._join(params, names)
        if theta.ndim == 0 or theta.shape[-1] != len(self.names):
            raise ValueError(
                f"Parameters must have shape (..., {len(self.names)}), in the order "
                f"{', '.join(self.names)}; got shape {theta.shape}."
            )
        if not check:
            return theta
        if not isinstance(theta, jax.core.Tracer):
            self._check_inside(np.asarray(theta))
            return theta
        if names is not None:
            self._check_concrete_columns(params)
        if (note := DOMAIN_LOG.value) is not None:
            jax.debug.callback(partial(note, self), jax.lax.stop_gradient(theta), ordered=True)
        return theta

    def limited(self, theta: Float[Any, "*batch d"]) -> Float[Any, "*batch d"]:
        """The quantities that the `ranges` limit: each parameter, with its `plus` terms added."""
        return self._shifted(theta, 1)

    def contains(self, theta: Parameters) -> Bool[Any, " *batch"]:
        """Whether each row is inside the domain. Edges are, also after rounding to float32."""
        theta = self.stack(theta, check=False)
        return self._within(theta, traced=isinstance(theta, jax.Array)).all(-1)

    def guard(self, theta: Float[Array, "*batch d"]) -> Float[Array, " *batch"]:
        """A factor of 1 inside the domain and NaN outside, which also reaches the gradient."""
        return jnp.where(self.contains(theta), 1.0, jnp.nan)

    def nan_outside(self, theta: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        """Each value times a guard of its own.

        This is cheaper than `guard`, and is enough where every output depends on every value.
        """
        return theta * jnp.where(self._within(theta, traced=True), 1.0, jnp.nan)

    def log_prior(self, theta: Parameters) -> Float[Any, " *batch"]:
        """The log of the uniform density on the domain, and -inf outside it."""
        inside = self.contains(theta)
        volume = np.log(self._geometry.high - self._geometry.low).sum() + np.log(self._kept_share)
        return inside.__array_namespace__().where(inside, -float(volume), -np.inf)

    def sample(self, n: int, seed: int = 0) -> Float[np.ndarray, "n d"]:
        """`n` points drawn uniformly from the domain."""
        rng = np.random.default_rng(seed)
        points = np.zeros((0, len(self.names)))
        while len(points) < n:
            drawn = self._evenly(rng.random((math.ceil(n / self._kept_share), len(self.names))))
            points = np.r_[points, drawn[self.contains(drawn)]]
        return points[:n]

    def corners(self) -> Float[np.ndarray, "n d"]:
        """The domain's corners: all of them up to 9 parameters, and beyond that 512."""
        d = len(self.names)
        bits = np.random.default_rng(0).integers(2, size=(512, d))
        return self.from_unit(np.arange(2**d)[:, None] >> np.arange(d) & 1 if d <= 9 else bits)

    def to_unit(self, theta: Parameters) -> Float[Any, "*batch d"]:
        """Transformed coordinates, in which the domain is the unit cube, less any cut corner."""
        theta = self.stack(theta, check=False)
        geometry = self._like(theta)
        limited = self.limited(theta)
        unit = (limited - geometry.low) / (geometry.high - geometry.low)
        if not self._curved.any():
            return unit
        xp = theta.__array_namespace__()
        start, span, power = self._curves(theta)
        log = xp.log(xp.where(self._curved, limited / start, 1.0))
        if self._geometry.power[self._curved].any():
            log = xp.where(self._geometry.power == 0, log, xp.expm1(power * log))
        return xp.where(self._curved, log / span, unit)

    def from_unit(self, unit: Float[ArrayLike, "*batch d"]) -> Float[Any, "*batch d"]:
        """The inverse of `to_unit`. A point in a corner that `alone` cuts off moves to its edge."""
        cube = self.stack(unit, check=False)
        xp = cube.__array_namespace__()
        geometry = self._like(cube)
        start, span, power = self._curves(cube)
        is_power = self._curved & (self._geometry.power != 0)
        rooted = xp.log1p(xp.where(is_power, cube * span, 0.0)) / power
        curved = start * xp.exp(xp.where(is_power, rooted, cube * span))
        straight = geometry.low * (1 - cube) + geometry.high * cube
        limited = xp.where(self._curved, curved, straight)
        if xp is np:  # rounding must not carry a design's edge past its limit
            limited = np.where(abs(cube - 0.5) <= 0.5, limited.clip(*geometry[:2]), limited)
        theta = self._shifted(limited, -1)
        return (
            xp.clip(theta, *(_constant(x, theta) for x in self._alone)) if self._is_cut else theta
        )

    def spread(self, unit: Float[np.ndarray, "*batch d"]) -> Float[np.ndarray, "*batch d"]:
        """Points of the cube, squeezed out of any corner that `alone` cuts off, as a design is."""
        if not self._is_cut:
            return unit
        is_cut = np.isfinite(self._alone[0])
        ends = (np.where(is_cut, end, unit) for end in (0.0, 1.0))
        low, high = (self.to_unit(self.from_unit(end)) for end in ends)
        return low + (high - low) * unit

    @cached_property
    def _alone(self) -> Float[np.ndarray, "2 d"]:
        return np.array([r.alone or (-np.inf, np.inf) for r in self.ranges]).T

    @cached_property
    def _is_cut(self) -> bool:
        return any(r.alone for r in self.ranges)

    @cached_property
    def _kept_share(self) -> float:
        """The share of the ranges' volume that the `alone` limits leave."""
        if not self._is_cut:
            return 1.0
        from scipy.stats import qmc  # slow to import

        # Along a cut parameter the share is exact. It is averaged over the others.
        low, high, plus, *_ = self._geometry
        added = self._evenly(qmc.Sobol(len(low), rng=0).random_base2(16)) @ plus.T
        start, end = ((edge + added).clip(low, high) for edge in self._alone)
        return float(((end - start) / (high - low)).prod(1).mean())

    def _evenly(self, unit: np.ndarray) -> np.ndarray:
        """Points of the cube, taken linearly to the ranges."""
        low, high, *_ = self._geometry
        return self._shifted(low + (high - low) * unit, -1)

    @cached_property
    def _geometry(self) -> _Geometry:
        low, high, power = np.array([(r.low, r.high, r.power) for r in self.ranges]).T
        plus = np.array([[dict(r.plus).get(n, 0.0) for n in self.names] for r in self.ranges])
        edges = np.abs([low, high])
        slack = _FLOAT32_EPSILON * (edges + 2 * abs(plus) @ edges.max(0))
        return _Geometry(low, high, plus, power, slack)

    @cached_property
    def _edges(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The limits for concrete values, and then for traced ones.

        The second are wider, since a value that passed must still pass once it is rounded.
        """
        low, high, _, _, slack = self._geometry
        return [(low - times * slack[0], high + times * slack[1]) for times in (1, 3)]

    @cached_property
    def _curved(self) -> Bool[np.ndarray, " d"]:
        return self._geometry.power != 1

    @cached_property
    def _added_columns(self) -> list[int]:
        return np.flatnonzero(self._geometry.plus.any(0)).tolist()

    def _like(self, array: Any) -> _Geometry:
        if isinstance(array, np.ndarray):
            return self._geometry
        return _Geometry(*(_constant(part, array) for part in self._geometry))

    def _curves(self, like: Any) -> tuple[Any, ...]:
        """The origin, the span and the power of each Box-Cox transform.

        The power of a logarithm is given as 1, so that all three are safe to divide by.
        """
        low, high, _, power, _ = self._geometry
        start = np.where(self._curved, low, 1.0)
        log = np.log(np.where(self._curved, high / start, 2.0))
        span = np.where(power == 0, log, np.expm1(power * log))
        return tuple(_constant(x, like) for x in (start, span, np.where(power == 0, 1.0, power)))

    def _shifted(self, theta: Any, sign: int) -> Any:
        """Add or subtract the `plus` terms. A matrix product would be in TF32 on a GPU."""
        for column in self._added_columns:
            factors = _constant(sign * self._geometry.plus[:, column], theta)
            theta = theta + factors * theta[..., column, None]
        return theta

    def _within(self, theta: Any, traced: bool) -> Bool[Any, "*batch d"]:
        limited = self.limited(theta)
        low, high = self._edges[traced]
        within = (limited >= _constant(low, theta)) & (limited <= _constant(high, theta))
        if self._is_cut:
            within &= self._box._within(theta, traced)
        return within

    @cached_property
    def _box(self) -> "Space":
        """The `bounds`, which hold the `alone` limits."""
        rows = zip(self.names, self.bounds, self.ranges, strict=True)
        return Space({name: Range(low, high, hint=own.hint) for name, (low, high), own in rows})

    def _check_inside(self, theta: np.ndarray) -> None:
        within = self._within(theta, traced=False)
        if within.all():
            return
        if self._is_cut:
            self._box._check_inside(theta)
        # A value that is not finite spreads to the sums that it enters, so it is named first.
        finite = np.isfinite(theta)
        values = self.limited(theta) if finite.all() else theta

        def refusal(index: tuple[int, ...]) -> str:
            *row, column = index
            own = self.ranges[column]
            place = f" (row {', '.join(map(str, row))})" if row else ""
            label = own.label(self.names[column])
            return out_of_range(label, values[index], (own.low, own.high), "", own.hint, place)

        guard(within if finite.all() else finite, refusal)

    def _check_concrete_columns(self, params: Any) -> None:
        """In a mapping where some values are traced, check the others."""
        known = [n for n in self.names if not isinstance(params[n], jax.core.Tracer)]
        ranges = {
            name: limits
            for name, limits in self.limits.items()
            if all(n in known for n in (name, *dict(limits.plus)))
        }
        if ranges:
            with jax.ensure_compile_time_eval():
                Space(ranges).stack({name: params[name] for name in ranges})

    def _check_names(self, given: Sequence[Any]) -> None:
        for name in given:
            if name not in self.names:
                raise ValueError(unknown_name(name, self.names))
        if missing := [name for name in self.names if name not in given]:
            bounds = dict(zip(self.names, self.bounds.tolist(), strict=True))
            raise MissingParameters({name: bounds[name] for name in missing})

    def _join(self, params: Any, names: Sequence[Any]) -> Any:
        self._check_names(names)
        if all(isinstance(params[name], float) for name in self.names):
            return np.array([params[name] for name in self.names])
        columns = [as_floats(params[name], f"Parameter {name}") for name in self.names]
        try:
            np.broadcast_shapes(*(column.shape for column in columns))
        except ValueError:
            shapes = ", ".join(f"{n} {c.shape}" for n, c in zip(self.names, columns, strict=True))
            raise ValueError(f"The parameters' shapes do not broadcast: {shapes}.") from None
        if is_traced(columns):
            return stack_columns(jnp.broadcast_arrays(*columns))
        return np.stack(np.broadcast_arrays(*columns), axis=-1)


def _constant(values: np.ndarray, like: Any) -> Any:
    """Per-parameter `values` in the precision and rank of `like`."""
    if isinstance(like, np.ndarray):
        return values
    return np.array(values, like.dtype, ndmin=like.ndim if values.ndim == 1 else 0)
