"""The integral of the priors over the region that the models allow, which normalises them.

The method is that of Genz (1992). The parameters are taken in turn. Each contributes its prior's
mass between its bounds, given those before it, and is then drawn from between those bounds. For a
box the product is the same at every draw, so it is exact. A limit on several parameters is averaged
over quasi-random draws, to about 1e-5.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from jaxemu.inference.region import Region
from jaxemu.numerics.quadrature import gauss_legendre

_DRAWS = 2**16
_CORRELATED_DRAWS = 2**18  # these are random, and give the mass to about 1e-3
_CELLS = 4096

Bounds = tuple[float, float]


class _Cumulative(NamedTuple):
    """The mass of one parameter's prior below each edge, in units of exp(log_unit)."""

    edges: Float[np.ndarray, " n"]
    below: Float[np.ndarray, " n"]
    log_unit: float


def log_mass(
    region: Region,
    distributions: Mapping[tuple[str, ...], Any],
    supports: Mapping[str, Bounds],
    draws: Mapping[str, np.ndarray],
) -> float:
    """The logarithm of the integral over `region` of the product of `distributions`.

    A parameter without a distribution has a density of 1. `supports` holds the bounds of each prior
    before the region cuts it, and `draws` holds draws from it.
    """
    cut = {name for name in region.names if region.box[name] != supports.get(name)}
    cut |= region.linked
    tables = {
        name: _Cumulative(np.array(bounds), np.array([0, bounds[1] - bounds[0]]), 0.0)
        for name, bounds in region.box.items()
        if not any(name in names for names in distributions)
    }
    values: dict[str, np.ndarray] = {}
    log_weights = np.zeros(1)
    for index, (names, distribution) in enumerate(distributions.items()):
        if cut.isdisjoint(names):
            continue
        if len(names) == 1:
            tables[names[0]] = _tabulate(distribution, region.box[names[0]], draws[names[0]])
        else:
            points, log_ratio = _weighted_draws(distribution, [region.box[n] for n in names], index)
            values |= zip(names, points.T, strict=True)
            log_weights = log_weights + log_ratio

    fractions = _quasi_random(region.linked, max(_DRAWS, len(log_weights)))
    for name in region.order:
        low, high = region.interval(name, values)
        if name in tables:
            edges, below, log_unit = tables[name]
            start = np.interp(low, edges, below)
            share = np.maximum(np.interp(high, edges, below) - start, 0)
            values[name] = np.interp(start + share * fractions.get(name, 0.5), below, edges)
            with np.errstate(divide="ignore"):
                log_weights = log_weights + np.log(share) + log_unit
        elif name in values:
            inside = (values[name] >= low) & (values[name] <= high)
            log_weights = np.where(inside, log_weights, -np.inf)
    if not np.isfinite(log_weights).any():
        raise ValueError("The priors give no probability to the models' domains. Move them inside.")
    return float(logsumexp(log_weights) - np.log(len(log_weights)))


def _quasi_random(names: frozenset[str], count: int) -> dict[str, np.ndarray]:
    if not names:
        return {}
    from scipy.stats import qmc  # slow to import, and a box does not need it

    return dict(zip(sorted(names), qmc.Sobol(len(names), seed=0).random(count).T, strict=True))


def _log_density(distribution: Any, points: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
    def at(point: jax.Array) -> jax.Array:
        return distribution.log_prob(point.reshape(distribution.shape())).sum()

    values = np.asarray(jax.jit(jax.vmap(at))(points), float)
    return np.where(np.isfinite(values), values, -np.inf)


def _tabulate(distribution: Any, bounds: Bounds, draws: np.ndarray) -> _Cumulative:
    """The cumulative mass, by quadrature. The cells follow the draws, to resolve a narrow prior."""
    centre = np.median(draws)
    widening = np.median(abs(draws - centre)) * np.sinh(np.linspace(-12, 12, _CELLS))
    edges = np.unique(np.r_[np.linspace(*bounds, _CELLS), draws, centre + widening].clip(*bounds))
    nodes, weights = gauss_legendre(3)
    widths = np.diff(edges)[:, None]
    log_density = _log_density(distribution, (edges[:-1, None] + widths * nodes).reshape(-1, 1))
    log_unit = float(np.nan_to_num(log_density.max()))
    masses = (widths * np.exp(log_density - log_unit).reshape(len(widths), -1)) @ weights
    return _Cumulative(edges, np.r_[0, masses.cumsum()], log_unit)


def _weighted_draws(
    distribution: Any, box: list[Bounds], seed: int
) -> tuple[Float[np.ndarray, "n d"], Float[np.ndarray, " n"]]:
    """Importance samples of a prior on several parameters, and their log-weights.

    If most of the prior's own draws miss the box, half of the samples are uniform in the box.
    """
    own = jax.jit(lambda key: distribution.sample(key, (_CORRELATED_DRAWS,)))(jax.random.key(seed))
    own = np.asarray(own, float).reshape(_CORRELATED_DRAWS, -1)
    low, high = np.array(box).T
    if ((own >= low) & (own <= high)).all(1).mean() > 0.5:
        return own, np.zeros(len(own))
    low = np.where(np.isfinite(low), low, own.min(0))
    high = np.where(np.isfinite(high), high, own.max(0))
    rng = np.random.default_rng(seed)
    points = rng.permutation(np.r_[own[::2], rng.uniform(low, high, own[::2].shape)])
    in_box = ((points >= low) & (points <= high)).all(1)
    log_uniform = np.where(in_box, -np.log(high - low).sum(), -np.inf)
    log_density = _log_density(distribution, points)
    return points, log_density - np.logaddexp(log_density, log_uniform) + np.log(2)
