"""The region where the parameters are allowed, and a smooth map onto it from all of R^d."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Bool, Float

_FEWEST_POINTS = 64


class Limit(NamedTuple):
    """A linear limit: low <= sum(factor * parameter) <= high. `terms` holds the factors."""

    terms: Mapping[str, float]
    low: float
    high: float
    hint: str

    def __str__(self) -> str:
        terms = [n if factor == 1 else f"{factor:g} {n}" for n, factor in self.terms.items()]
        return f"{' + '.join(terms)} outside [{self.low:.7g}, {self.high:.7g}]"


class Region:
    """A box cut by linear limits.

    Samplers and optimisers work in unconstrained coordinates u. A parameter with two bounds is
    low + (high - low) Phi(u), where Phi is the normal distribution function. A uniform prior then
    becomes a standard normal, which is easy to sample. A parameter with one bound is a softplus of
    u, and one with none is linear in u. A limit on several parameters bounds the last of them in
    `order`, given the others.

    Args:
        draws: Draws from the priors, which set the scale of each parameter that lacks a bound.
    """

    def __init__(
        self,
        box: Mapping[str, tuple[float, float]],
        limits: Sequence[Limit],
        draws: Mapping[str, np.ndarray],
    ) -> None:
        self.names = tuple(box)
        self.box = _tighten(dict(box), limits)
        joint = [limit for limit in limits if len(limit.terms) > 1]
        self.linked = frozenset(name for limit in joint for name in limit.terms)
        dependent = {list(limit.terms)[-1] for limit in joint}
        self.order = sorted(self.names, key=lambda name: name in dependent)
        self._joint: dict[str, list[Limit]] = {}
        for limit in sorted(joint, key=lambda limit: max(map(self.order.index, limit.terms))):
            self._joint.setdefault(max(limit.terms, key=self.order.index), []).append(limit)
        low, high = np.array(list(self.box.values())).T
        origin, scale = np.array([self._placement(name, draws) for name in self.names]).T
        side = np.isfinite(low) * 1.0 - np.isfinite(high)  # 1 if bounded only below, -1 only above
        self._table = np.array([low, high, origin, scale, side])
        self._closed = np.isfinite(low) & np.isfinite(high)
        alone = [name not in self._joint for name in self.names]
        normal = 0.5 * math.log(2 * math.pi) * self._closed.sum()
        self._log_constant = float(np.log(scale[alone]).sum() - normal)

    def interval(self, name: str, earlier: Mapping[str, Any]) -> tuple[Any, Any]:
        """A parameter's bounds, given those before it in `order`."""
        low: Any = self.box[name][0]
        high: Any = self.box[name][1]
        for limit in self._joint.get(name, ()):
            rest = sum(f * earlier[other] for other, f in limit.terms.items() if other != name)
            factor = limit.terms[name]
            ends = [(limit.low - rest) / factor, (limit.high - rest) / factor]
            xp = jnp if isinstance(rest, jax.Array) else np
            low = xp.maximum(low, ends[factor < 0])
            high = xp.minimum(high, ends[factor > 0])
        return low, high

    def constrain(self, u: Float[Array, " d"]) -> tuple[Float[Array, " d"], Float[Array, ""]]:
        """The parameters at `u`, and the logarithm of the map's Jacobian."""
        lowest, highest, origin, scale, side = self._table.astype(u.dtype)
        fraction = ndtr(u)
        open_ended = u
        log_jacobian = self._log_constant - 0.5 * (jnp.where(self._closed, u, 0) ** 2).sum()
        if side.any():
            open_ended = jnp.where(side != 0, side * jax.nn.softplus(u), u)
            log_jacobian += jnp.where(side != 0, jax.nn.log_sigmoid(u), 0).sum()
        theta = origin + scale * jnp.where(self._closed, fraction, open_ended)
        for name in self._joint:
            index = self.names.index(name)
            low, high = self.interval(name, dict(zip(self.names, theta, strict=True)))
            theta = theta.at[index].set(low + (high - low) * fraction[index])
            log_jacobian += jnp.log(jnp.maximum(high - low, 0))
        # Rounding must not carry a parameter past its bound.
        return theta + jax.lax.stop_gradient(theta.clip(lowest, highest) - theta), log_jacobian

    def unconstrain(self, theta: Float[Array, " d"]) -> Float[Array, " d"]:
        """The inverse of `constrain`."""
        _, _, origin, scale, side = self._table.astype(theta.dtype)
        reduced = (theta - origin) / scale
        for name in self._joint:
            index = self.names.index(name)
            low, high = self.interval(name, dict(zip(self.names, theta, strict=True)))
            reduced = reduced.at[index].set((theta[index] - low) / (high - low))
        beyond = jnp.where(side != 0, side * reduced, 1)
        open_ended = jnp.where(side != 0, beyond + jnp.log(-jnp.expm1(-beyond)), reduced)
        edge = jnp.finfo(theta.dtype).eps
        return jnp.where(self._closed, ndtri(reduced.clip(edge, 1 - edge)), open_ended)

    def contains(self, theta: Float[Array, " d"]) -> Bool[Array, ""]:
        """Whether one point is in the region."""
        return self._holds(dict(zip(self.names, theta, strict=True)))

    def inside(self, draws: Mapping[str, np.ndarray], count: int) -> Float[np.ndarray, "n d"]:
        """Those of the priors' `count` draws that lie inside. A name without draws is uniform.

        Too few may, as when only a prior's far tail is kept. Then the result is `count` points
        spread over the whole region.
        """
        rng = np.random.default_rng(1)
        named = {
            name: draws[name] if name in draws else rng.uniform(*self.box[name], count)
            for name in self.names
        }
        points = np.column_stack(list(named.values()))[self._holds(named)]
        if len(points) > _FEWEST_POINTS + 4 * len(self.names):
            return points
        positions = rng.normal(size=(count, len(self.names)))
        return np.asarray(jax.jit(jax.vmap(self.constrain))(positions)[0], float)

    def _holds(self, named: Mapping[str, Any]) -> Any:
        inside = True
        for name in self.names:
            low, high = self.interval(name, named)
            inside &= (named[name] >= low) & (named[name] <= high)
        return inside

    def _placement(self, name: str, draws: Mapping[str, np.ndarray]) -> tuple[float, float]:
        """The origin and scale of a parameter's map, from its bounds or else from its prior."""
        low, high = self.box[name]
        if math.isfinite(high - low):
            return low, high - low
        lower, median, upper = np.percentile(draws[name], [16, 50, 84])
        edge = next((side for side in (low, high) if math.isfinite(side)), None)
        return (median, (upper - lower) / 2) if edge is None else (edge, abs(median - edge))


def _tighten(
    box: dict[str, tuple[float, float]], limits: Sequence[Limit]
) -> dict[str, tuple[float, float]]:
    """Shrink each side of the box to what the limits allow, whatever the other parameters are."""
    for limit in sorted(limits, key=lambda limit: len(limit.terms)) * 2:
        for name, factor in limit.terms.items():
            others = [sorted(f * x for x in box[n]) for n, f in limit.terms.items() if n != name]
            least, most = (sum(ends[side] for ends in others) for side in (0, 1))
            low, high = sorted([(limit.low - most) / factor, (limit.high - least) / factor])
            box[name] = max(box[name][0], low), min(box[name][1], high)
            if box[name][0] >= box[name][1]:
                raise ValueError(
                    f"The priors leave no room in the domains: every point has {limit}."
                )
    return box
