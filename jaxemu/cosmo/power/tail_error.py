"""The error of a spectrum's tails, which grows from zero at each edge of the trained range.

Let D be ln of a CAMB spectrum over the guide of `tails.py`. A model that is exact up to an edge
then misses by D(x) - D(edge) at a point x beyond it. scripts/build_tail_errors.py tabulates D for
a set of runs, so these misses are known for any model's range.

The bar at a distance from the edge covers every run up to that distance, and so never shrinks. It
is split into smooth modes, in the proportions of the misses' principal components.

The guide lacks the clustering of dark energy, which is strong only where w_0 + w_a nears zero. Runs
from there count only for cosmologies that are there too.
"""

from functools import cache, lru_cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu.core.prediction import Prediction, in_quadrature
from jaxemu.numerics.spline import Spline

FILE = Path(__file__).with_name("tail_errors.npz")
RESOLUTION = 2e-5  # of D in the file, which holds integers
MODES = 3  # for each of k and z
LARGEST = 10.0  # in ln P; draws from a wider bar would overflow float32
EARLY_DARK_ENERGY = (-0.4, -0.1)  # the w_0 + w_a over which those runs come to count

# Tables run over ln(1 + distance / _NEAR), which is even close to an edge and logarithmic far away.
_NEAR = 0.05
_PLACES = np.linspace(0, np.log1p(45 / _NEAR), 24)
_STEPS = 8  # between two places, to catch the peaks of the baryon wiggles
_TIME, _LN_K = 0, 1

Limits = tuple[float, float]


def error_of_tails(
    kind: str,
    limits: tuple[Limits, Limits],
    time: Float[Array, " nz"],
    ln_k: Float[Array, "#nz nk"],
    w_early: ArrayLike,
) -> Prediction:
    """The error of ln P at ln(1 + z) and ln k, for a term that was trained within `limits` of them.

    `kind` is "linear", "gravity", "baryons" for the feedback's factor, or "hydro" for a nonlinear
    spectrum that may hold feedback itself. k is in 1/Mpc, and `w_early` is w_0 + w_a.
    """
    times, wavenumbers, distances = _splines()
    first, last = EARLY_DARK_ENERGY
    early = jnp.sin(jnp.pi / 2 * jnp.clip((w_early - first) / (last - first), 0, 1)) ** 2
    time_gap, later = _beyond(time, limits[_TIME])
    k_gap, higher = _beyond(ln_k, limits[_LN_K])

    # The way to a point is first to its redshift, within the trained k, and then along k.
    table = jnp.asarray(_table(kind, _TIME, limits[_TIME]))
    rows = distances.blend(table.mT, time_gap)
    rows = jnp.where(later[None, :, None], rows[1], rows[0])
    inner_k = jnp.clip(jnp.clip(ln_k, *limits[_LN_K]), *wavenumbers.nodes[[0, -1]])
    in_time = _modes(wavenumbers(rows, inner_k), time_gap[:, None] > 0, early)

    table = jnp.asarray(_table(kind, _LN_K, limits[_LN_K]))
    rows = times.blend(table, jnp.minimum(time, times.nodes[-1]))
    sides = distances(rows, k_gap)
    in_k = _modes(jnp.where(higher[None], sides[1], sides[0]), k_gap > 0, early)

    modes = jnp.concatenate([in_time, in_k])
    sources = ((("tails", kind, limits), len(modes)),)
    std = in_quadrature(list(modes))
    return Prediction.of_error(jnp.ones(len(modes)), modes, jnp.zeros_like(std), sources, std)


def _beyond(x: Array, limits: Limits) -> tuple[Array, Array]:
    """Each point's place in a table of distances, and whether it is above the upper limit."""
    low, high = limits
    return jnp.log1p(jnp.abs(x - jnp.clip(x, low, high)) / _NEAR), x > high


def _modes(
    fields: Float[Array, "fields nz nk"], outside: Array, early: Array
) -> Float[Array, "modes nz nk"]:
    bar = jnp.where(outside, (1 - early) * fields[0] + early * fields[1], 0.0)
    proportions = fields[2:]
    return proportions * (bar / in_quadrature(list(proportions)))[None]


@cache
def _runs() -> dict[str, np.ndarray]:
    """The nodes, each cosmology's w_0 + w_a, and for each kind D, of shape (runs, time, ln k).

    A kind may have several spectra of each cosmology, which then repeat in the same order.
    """
    with np.load(FILE) as file:
        labels = {name: file[name] for name in ("time", "ln_k", "w_early")}
        runs = {name: RESOLUTION * file[name].cumsum(-1) for name in file if name not in labels}
    with_feedback = runs["gravity"][: len(runs["baryons"])] + runs["baryons"]
    return labels | runs | {"hydro": np.concatenate([runs["gravity"], with_feedback])}


@cache
def _splines() -> tuple[Spline, Spline, Spline]:
    return Spline(_runs()["time"]), Spline(_runs()["ln_k"]), Spline(_PLACES)


@lru_cache(maxsize=64)
def _table(kind: str, axis: int, limits: Limits) -> Float[np.ndarray, "2 fields other places"]:
    """Below and above `limits` on one axis: two bars, and then the modes' proportions.

    The first bar leaves out the runs with early dark energy. The values serve as B-spline
    coefficients, whose curve rises wherever they do.
    """
    from scipy.interpolate import make_interp_spline

    *axes, distances = _splines()
    along = make_interp_spline(axes[axis].nodes, _runs()[kind], k=1, axis=1 + axis)
    # A coefficient stands at the mean of its knots, which is the coefficient of x itself.
    places = distances.coefficients(_PLACES).clip(0)
    fine = np.linspace(places[:-1], places[1:], _STEPS + 1, axis=1)[:, 1:].ravel()
    gaps = _NEAR * np.expm1(fine)
    low, high = limits
    sides = along(low - gaps) - along([low]), along(high + gaps) - along([high])
    misses = np.moveaxis(np.stack(sides, 1), 2 + axis, -1)  # (runs, 2, other, fine)

    kept = np.r_[0, _STEPS - 1 : len(fine) : _STEPS]
    ordinary = np.resize(_runs()["w_early"], len(misses)) <= EARLY_DARK_ENERGY[0]
    without_early = _covering(misses[ordinary])
    with_early = np.maximum(without_early, _covering(misses))
    bars = np.maximum.accumulate([without_early, with_early], -1)[..., kept] * (kept > 0)
    return np.stack([*bars, *_proportions(misses[..., kept])], 1)


def _covering(misses: Float[np.ndarray, "runs *points"]) -> Float[np.ndarray, "*points"]:
    """The runs' rms, or more if that leaves one beyond two bars, in ln P or in P itself."""
    linearised = np.expm1(misses.clip(max=LARGEST))
    worst = np.maximum(abs(misses), linearised).max(0)
    return np.maximum(np.sqrt(np.mean(misses**2, 0)), worst / 2).clip(max=LARGEST)


def _proportions(misses: Float[np.ndarray, "runs *points"]) -> Float[np.ndarray, "modes *points"]:
    """The principal components of the misses, with every point given the same weight."""
    shapes = misses / np.hypot(np.linalg.norm(misses, axis=0), RESOLUTION)
    flat = shapes.reshape(len(shapes), -1)
    leading = np.linalg.eigh(flat @ flat.T)[1][:, ::-1][:, :MODES]
    components = np.tensordot(leading.T, shapes, 1)
    components[0] += RESOLUTION  # where no run misses, there must still be a direction
    return components
