"""The limits that the models inside a user's function put on that function's own parameters.

The function is run on draws from the prior, and each model reports the parameters that it receives.
Most of those are linear in the user's: the same ones, or renamed, rescaled or summed. Their limits
become part of the region that the sampler maps, so that it never meets an edge. The others, such as
sigma_8 from S_8 and Omega_m, give curved edges beyond which the posterior is zero.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxemu.core.checks import ROUNDING
from jaxemu.core.function import DomainSurvey, Named, Visit
from jaxemu.core.space import MissingParameters
from jaxemu.inference.region import Limit

Bounds = tuple[float, float]

_PROBES = 128  # the function is surveyed at this many points, and four more for each parameter


def missing_parameters(function: Callable[[Named], Any], names: Sequence[str]) -> dict[str, Bounds]:
    """The parameters beyond `names` that a model inside the function asks for, with limits."""
    found: dict[str, Bounds] = {}
    while True:
        point = dict.fromkeys([*names, *found], jax.ShapeDtypeStruct((), jnp.result_type(float)))
        try:
            jax.eval_shape(lambda params: function(params), point)
            return found
        except MissingParameters as error:
            if error.bounds.keys() & point.keys():  # the function does not pass them on
                raise
            found |= {name: (low, high) for name, (low, high) in error.bounds.items()}


class InnerLimits:
    """The limits of every model that `function` calls, as found at some of `points`."""

    def __init__(
        self,
        function: Callable[[Named], Any],
        names: Sequence[str],
        points: Float[np.ndarray, "n d"],
        box: Mapping[str, Bounds],
    ) -> None:
        self._survey = DomainSurvey(function, names)
        # The function must see exactly the numbers that its results are regressed on.
        self._points = points[: _PROBES + 4 * len(names)].astype(np.float32).astype(float)
        found = [_quantities(visits) for visits in self._survey(self._points)]
        self.linear: list[Limit] = []
        # A function that branches may call other models at other points.
        self.has_curved = any(limits != found[0][1] for _, limits in found)
        if self.has_curved:
            return
        values = np.array([own for own, _ in found])
        bounded = {name for name in names if np.isfinite(box[name]).all()}
        fitted = [
            _as_linear(limit, column, names, self._points)
            for limit, column in zip(found[0][1], values.T, strict=True)
        ]
        bounded |= {name for own in fitted if own and len(own.terms) == 1 for name in own.terms}
        for own in fitted:
            if own is None or (len(own.terms) > 1 and not own.terms.keys() <= bounded):
                self.has_curved = True
            elif own.terms and own not in self.linear:
                self.linear.append(own)

    def within_curved(
        self, points: Float[np.ndarray, "n d"]
    ) -> tuple[Bool[np.ndarray, " n"], Limit | None]:
        """Which points are inside the curved edges, and the first limit that one of them breaks."""
        if self.has_curved and any(map(_broken, self._survey(points[: len(self._points)]))):
            broken = [_broken(visits) for visits in self._survey(points)]
            return np.array([not own for own in broken]), next(filter(None, broken))
        return np.ones(len(points), bool), None


def _quantities(visits: Sequence[Visit]) -> tuple[Float[np.ndarray, " m"], list[Limit]]:
    """Every limited quantity of every visit, and its limit under the model's own name for it."""
    values = [np.zeros(0)]
    limits = []
    for space, theta in visits:
        own = [Limit({r.label(name): 1.0}, r.low, r.high, r.hint) for name, r in space.conditions]
        cut = [space.names.index(name) for name, _ in space.conditions[len(space.names) :]]
        values.append(np.concatenate([space.limited(theta), theta[..., cut]], axis=-1).ravel())
        limits += own * (theta.size // len(space.names))
    return np.concatenate(values), limits


def _broken(visits: Sequence[Visit]) -> Limit | None:
    """A limit that the visits break, if they break any."""
    outside = [visit for visit in visits if not visit.space.contains(visit.theta).all()]
    values, limits = _quantities(outside)
    excess = [max(own.low - x, x - own.high) for own, x in zip(limits, values, strict=True)]
    return limits[np.argmax(np.nan_to_num(excess) > 0)] if outside else None


def _as_linear(
    limit: Limit, values: Float[np.ndarray, " n"], names: Sequence[str], points: np.ndarray
) -> Limit | None:
    """The limit in terms of the parameters, if `values` are a linear function of the `points`."""
    if not np.isfinite(values).all():
        return None
    tolerance = ROUNDING * abs(values).max()
    spread = points.std(0) + 1e-300
    centred = (points - points.mean(0)) / spread
    effects = np.linalg.lstsq(centred, values - values.mean())[0]
    # Rounding restores a factor that is exactly 1.
    factors = np.array([float(f"{x:.6g}") for x in effects * (abs(effects) > tolerance) / spread])
    offsets = values - points @ factors
    terms = {name: factor for name, factor in zip(names, factors.tolist(), strict=True) if factor}
    is_outside = not terms and not limit.low - tolerance <= values[0] <= limit.high + tolerance
    if np.ptp(offsets) > 4 * tolerance or is_outside:
        return None
    # Where rounding blurs the edge, the limits stay on the safe side of it.
    low = limit.low - offsets.min() + np.ptp(offsets)
    high = limit.high - offsets.max() - np.ptp(offsets)
    return Limit(terms, float(low), float(high), limit.hint)
