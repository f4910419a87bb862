"""Priors on named parameters, confined to where every model is defined."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.core.function import Named
from jaxemu.core.space import Range, Space
from jaxemu.inference.inner_limits import InnerLimits, missing_parameters
from jaxemu.inference.prior_mass import log_mass
from jaxemu.inference.region import Limit, Region

Priors = Mapping[Any, Any]

_DRAWS = 4096
_TOLERATED_MASS = 0.01


class Prior:
    """The product of the user's priors, uniform for the rest of the domains' parameters.

    Args:
        domains: The spaces that are known to confine the parameters.
        function: What will be called with them. The models inside it confine them too.
    """

    def __init__(
        self,
        priors: Priors,
        domains: Sequence[Space],
        function: Callable[[Named], Any],
        truncate: bool,
    ) -> None:
        self.fixed: dict[str, float] = {}
        self._box: dict[str, tuple[float, float]] = {}
        self._distributions: dict[tuple[str, ...], Any] = {}
        for key, prior in priors.items():
            self._add((key,) if isinstance(key, str) else key, prior)
        rest = [name for space in domains for name in space.names if name not in self.fixed]
        named = list(dict.fromkeys([*self._box, *rest]))
        limits = [limit for space in domains for limit in self._limits(space)]

        def of_free(params: Named) -> Any:
            return function({**params, **self.fixed})

        left_out = missing_parameters(of_free, named)
        self.names = (*named, *left_out)
        if not self.names:
            raise ValueError("No parameter is free: give at least one a range or a distribution.")
        stated = self._draw()
        box = {name: self._box.get(name, (-math.inf, math.inf)) for name in named} | left_out
        _require_inside([] if truncate else limits, stated)
        region = Region(box, limits, stated)

        # The draws that are inside the known domains show which other limits the function has.
        inner = InnerLimits(of_free, self.names, region.inside(stated, _DRAWS), region.box)
        _require_inside([] if truncate else inner.linear, stated)
        self.region = Region(box, [*limits, *inner.linear], stated)
        points = self.region.inside(stated, _DRAWS)
        inside, limit = inner.within_curved(points)
        if not inside.any():
            raise ValueError(f"The priors leave no room in the domains: every point has {limit}.")
        if not truncate and 1 - inside.mean() > _TOLERATED_MASS:
            raise ValueError(_too_wide(1 - inside.mean(), limit))
        self.has_curved_edge = inner.has_curved
        self._examples = points[inside]
        self._log_mass = log_mass(self.region, self._distributions, self._box, stated)
        self._log_mass += math.log(inside.mean())

    def examples(self, count: int) -> dict[str, Any]:
        """Columns of `count` points at which every model is defined, and the fixed values."""
        rows = np.resize(self._examples, (count, len(self.names)))
        return dict(zip(self.names, rows.T, strict=True)) | self.fixed

    def log_prob(self, theta: Float[Array, " d"]) -> Float[Array, ""]:
        """The log-density of a point that is inside `region`, over which it integrates to 1."""
        total = jnp.full((), -self._log_mass, theta.dtype)
        for names, distribution in self._distributions.items():
            values = theta[np.array([self.names.index(name) for name in names])]
            total += distribution.log_prob(values.reshape(distribution.shape())).sum()
        return total

    def _add(self, names: Any, prior: Any) -> None:
        if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"A prior's key is a name or a tuple of names; got {names!r}.")
        for name in names:
            if name in self.fixed or name in self._box or names.count(name) > 1:
                raise ValueError(f"{name} has two priors.")
        if hasattr(prior, "log_prob") and hasattr(prior, "support"):
            self._box |= _support(names, prior)
            self._distributions[names] = prior
        elif len(names) == 1 and isinstance(prior, tuple | list):
            limits = Space({names[0]: prior}).ranges[0]
            if limits != Range(limits.low, limits.high):
                raise ValueError(f"A uniform prior on {names[0]} is (low, high); got {prior!r}.")
            self._box[names[0]] = limits.low, limits.high
        elif len(names) == 1 and _is_number(prior):
            self.fixed[names[0]] = float(prior)
        else:
            raise ValueError(
                f"The prior on {', '.join(names)} must be (low, high), a NumPyro distribution, or "
                f"a finite number to hold it at; got {prior!r}."
            )

    def _limits(self, space: Space) -> list[Limit]:
        """The space's limits on the free parameters. Those on fixed ones alone are checked."""
        limits = []
        held: dict[str, Range] = {}
        for name, allowed in space.conditions:
            terms = {other: factor for other, factor in allowed.plus if factor} | {name: 1.0}
            free = {other: factor for other, factor in terms.items() if other not in self.fixed}
            shift = sum(terms[other] * self.fixed[other] for other in terms.keys() - free.keys())
            if free:
                limits.append(Limit(free, allowed.low - shift, allowed.high - shift, allowed.hint))
            else:
                held.setdefault(name, allowed)
        if held:
            Space(held).stack({name: self.fixed[name] for name in held})
        return limits

    def _draw(self) -> dict[str, np.ndarray]:
        """Draws from the priors that the user stated."""

        @jax.jit
        def from_distributions() -> list[Array]:
            keys = jax.random.split(jax.random.key(0), len(self._distributions))
            pairs = zip(self._distributions.values(), keys, strict=True)
            return [prior.sample(key, (_DRAWS,)).reshape(_DRAWS, -1).T for prior, key in pairs]

        draws: dict[str, np.ndarray] = {}
        if self._distributions:
            for names, values in zip(self._distributions, from_distributions(), strict=True):
                draws |= zip(names, np.asarray(values, float), strict=True)
                if not np.isfinite(values).all():
                    raise ValueError(f"The prior on {', '.join(names)} has invalid arguments.")
        rng = np.random.default_rng(0)
        return draws | {n: rng.uniform(*self._box[n], _DRAWS) for n in self._box if n not in draws}


def _is_number(value: Any) -> bool:
    scalar = isinstance(value, np.ndarray | jax.Array) and value.ndim == 0
    return (scalar or isinstance(value, Real)) and math.isfinite(value)


def _support(names: tuple[str, ...], distribution: Any) -> dict[str, tuple[float, float]]:
    from numpyro.distributions import constraints

    support = distribution.support
    label = ", ".join(names)
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if math.prod(distribution.shape()) != len(names):
        raise ValueError(f"The prior on {label} has shape {distribution.shape()}.")
    bounded = hasattr(support, "lower_bound") or hasattr(support, "upper_bound")
    if support.is_discrete or not (bounded or isinstance(support, type(constraints.real))):
        raise ValueError(f"The prior on {label} must be continuous, on an interval.")
    sides = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    low, high = (np.broadcast_to(np.ravel(side), len(names)).tolist() for side in sides)
    return dict(zip(names, zip(low, high, strict=True), strict=True))


def _require_inside(limits: Sequence[Limit], draws: Mapping[str, np.ndarray]) -> None:
    for limit in limits:
        if limit.terms.keys() <= draws.keys():
            values = sum(factor * draws[name] for name, factor in limit.terms.items())
            outside = np.mean((values < limit.low) | (values > limit.high))
            if outside > _TOLERATED_MASS:
                raise ValueError(_too_wide(outside, limit))


def _too_wide(share: Any, limit: Any) -> str:
    return (
        f"The prior is wider than the model's domain: {share:.0%} of it has {limit}. Narrow "
        f"it, or pass truncate=True to cut it off there. {limit.hint}".strip()
    )
