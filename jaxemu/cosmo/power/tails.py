"""Tails: the extrapolation of a spectrum beyond its trained k and z, and the error of that.

These have nothing to do with an emulator's `tail`, which is its truncated principal components.
Here `time` means ln(1 + z).

**The value.** Beyond its range a spectrum follows a template, the *guide*: Eisenstein & Hu's
spectrum, linear growth and Halofit. With G the guide's logarithm,

    ln P(x) = model(s) + G(x) - G(s),    s = soft_clip(x).

Inside the range s is x. Outside, s levels off smoothly. So the value and the slope are continuous
at the edge, and far from it the spectrum is a constant multiple of the guide. The guide is itself
emulated, by scripts/build_tails.py, since the formulae's gradient is slow to compile and to run.

**The error.** Let D be ln of a CAMB spectrum over the guide. A model that is exact up to an edge
has the residual D(x) - D(edge) at a point x beyond it. scripts/build_tail_errors.py tabulates D for
a set of runs, so these residuals are known for any model's range.

The error bar at a distance from the edge covers every run up to that distance, and so never
shrinks. It is split into smooth modes, shaped like the residuals' principal components.

The guide is poorer far from the observed cosmology, and where w_0 + w_a nears zero, since it lacks
the clustering of dark energy. Such *remote* runs count only for cosmologies that are remote too.
"""

from functools import cache, lru_cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu.core.archive import read_archive
from jaxemu.core.model import Fitted
from jaxemu.core.prediction import Prediction, in_quadrature
from jaxemu.core.space import Space
from jaxemu.core.stored import decode
from jaxemu.cosmo.approximate import PIVOT, sigma
from jaxemu.cosmo.background import MAX_REDSHIFT
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.cosmo.quantities import LIMITS
from jaxemu.emulator.surface import Surface, Values
from jaxemu.numerics.spline import Spline

FILE = Path(__file__).with_name("tails.npz")
K_LIMITS = (1e-9, 1e9)
Z_LIMITS = (0.0, MAX_REDSHIFT)

ERRORS_FILE = Path(__file__).with_name("tail_errors.npz")
RESOLUTION = 2e-5  # the file holds D as integer multiples of this
MODES = 3  # for each of k and z
LARGEST_ERROR = 10.0  # in ln P; draws with a larger error would overflow float32
# A cosmology begins to be remote at the first value of each pair, and is wholly so at the second.
REMOTE = {
    "w_early": [(-0.4, -0.1), (-2.8, -3.4)],
    "w_pivot": [(-0.4, -0.2), (-1.8, -2.1)],
    "sigma_8": [(0.55, 0.45), (1.1, 1.25)],
    "Omega_m": [(0.125, 0.1), (0.67, 0.8)],
    "omega_m": [(0.09, 0.08), (0.24, 0.27)],
    "f_b": [(0.079, 0.065), (0.29, 0.35)],
}

# Tables run over ln(1 + distance / _NEAR), which is even close to an edge and logarithmic far away.
_NEAR = 0.05
_GAP_NODES = np.linspace(0, np.log1p(45 / _NEAR), 24)
_SUBSTEPS = 8  # between two nodes, to catch the peaks of the baryon wiggles
_TIME, _LN_K = 0, 1  # the axes of the tables

Limits = tuple[float, float]


class Tails(Fitted, kind="tails"):
    """The guide in ln(1 + z) and ln k, up to a constant: a linear spectrum and Halofit's boost."""

    guide: Surface

    @property
    def space(self) -> Space:
        return self.guide.emulators[-1].space

    def change(
        self, values: Values, nonlinear: bool, start: tuple[Array, Array], end: tuple[Array, Array]
    ) -> Float[Array, "nz nk"]:
        """G(end) - G(start), for pairs of ln(1 + z) and rows of ln k in 1/Mpc."""
        guide = self.guide if nonlinear else self.guide.first(1)
        space = guide.emulators[-1].space
        # A cosmology beyond even this wide box takes the shape of the nearest one in it.
        inputs = {
            name: jnp.clip(_input(values, name), limits.low, limits.high)
            for name, limits in space.limits.items()
        }
        nz = len(end[0])
        nk = end[1].shape[1]
        rows = jnp.concatenate([jnp.broadcast_to(ln_k, (nz, nk)) for _, ln_k in (end, start)])
        both = guide(inputs, jnp.concatenate([end[0], start[0]]), rows)
        return both[:nz] - both[nz:] + _running(values, nonlinear, start[1], end[1])


def _running(values: Values, nonlinear: bool, start: Array, end: Array) -> Array | float:
    """What the running of the tilt, which the guide lacks, adds between two ln k.

    Nonlinear growth erases most of it on small scales.
    """
    if isinstance(alpha_s := values.get("alpha_s", 0.0), float) and not alpha_s:
        return 0.0
    first, last = start - np.log(PIVOT), end - np.log(PIVOT)
    # A constant running would dominate everything at the far ends of the tails.
    last = first + soft_clip(last - first, [-5.0, 5.0], 1.0)
    change = alpha_s / 2 * (last**2 - first**2)
    return jnp.where(first > 0, 0.0, change) if nonlinear else change


@cache
def shipped_tails() -> Tails:
    """The guides that every extended model shares."""
    header, arrays = read_archive(FILE)
    return decode(header["model"], arrays)


def _input(values: Values, name: str) -> Array:
    """One input of the guide. sigma_8 comes from fitting formulae if the model has only A_s."""
    if name == "sigma_8" and name not in values:
        names = [name for name in LIMITS if name != "sigma_8"]
        return sigma(Cosmology(**{n: values[n] for n in names}), 8 / values["h"], wiggles=False)
    return values[name]


def remoteness(values: Values) -> Array:
    """0 for an ordinary cosmology, rising smoothly to 1 for one that is `REMOTE` in any way."""
    quantities = jnp.stack([_input(values, name) for name in REMOTE], dtype=float)
    first, last = np.array(list(REMOTE.values())).T.astype(quantities.dtype)
    ramps = jnp.clip((quantities[None] - first) / (last - first), 0, 1)
    return 1 - jnp.prod(jnp.cos(jnp.pi / 2 * ramps) ** 2)


def soft_clip(x: Array, limits: list[float], reach: float) -> Array:
    """x between its limits, and never more than `reach` beyond them. Twice differentiable."""
    low, high = limits
    if low == high:  # one node has no slope to continue
        return jnp.full_like(x, low)
    edge = jnp.where(x < low, low, high)
    return jnp.where((x < low) | (x > high), edge + reach * jnp.tanh((x - edge) / reach), x)


def extrapolation_error(
    kind: str,
    limits: tuple[Limits, Limits],
    time: Float[Array, " nz"],
    ln_k: Float[Array, "#nz nk"],
    remote: ArrayLike,
) -> Prediction:
    """The error of ln P at ln(1 + z) and ln k, for a term that was trained within `limits` of them.

    `kind` is "linear", "gravity", "baryons" for the feedback's factor, or "hydro" for a nonlinear
    spectrum that may hold feedback itself. k is in 1/Mpc, and `remote` is the `remoteness`.
    """
    times, wavenumbers, distances = _splines()
    time_gap, later = _beyond(time, limits[_TIME])
    k_gap, higher = _beyond(ln_k, limits[_LN_K])

    # A point is reached in two independent steps: to its redshift at a trained k, and then along k.
    table = jnp.asarray(_table(kind, _TIME, limits[_TIME]))
    rows = distances.blend(table.mT, time_gap)
    rows = jnp.where(later[None, :, None], rows[1], rows[0])
    inner_k = jnp.clip(jnp.clip(ln_k, *limits[_LN_K]), *wavenumbers.nodes[[0, -1]])
    in_time = _modes(wavenumbers(rows, inner_k), time_gap[:, None] > 0, remote)

    table = jnp.asarray(_table(kind, _LN_K, limits[_LN_K]))
    rows = times.blend(table, jnp.minimum(time, times.nodes[-1]))
    sides = distances(rows, k_gap)
    in_k = _modes(jnp.where(higher[None], sides[1], sides[0]), k_gap > 0, remote)

    modes = jnp.concatenate([in_time, in_k])
    sources = ((("tails", kind, limits), len(modes)),)
    std = in_quadrature(list(modes))
    return Prediction.of_error(jnp.ones(len(modes)), modes, jnp.zeros_like(std), sources, std)


def _beyond(x: Array, limits: Limits) -> tuple[Array, Array]:
    """Each point's distance from the range, on the tables' scale, and whether it is above it."""
    low, high = limits
    return jnp.log1p(jnp.abs(x - jnp.clip(x, low, high)) / _NEAR), x > high


def _modes(
    fields: Float[Array, "fields nz nk"], outside: Array, remote: ArrayLike
) -> Float[Array, "modes nz nk"]:
    """The error's modes, from the `fields` of `_table` at each point."""
    std = jnp.where(outside, (1 - remote) * fields[0] + remote * fields[1], 0.0)
    shapes = fields[2:]
    return shapes * (std / in_quadrature(list(shapes)))[None]


@cache
def _camb_runs() -> dict[str, np.ndarray]:
    """The nodes, which cosmologies are remote, and for each kind D, of shape (runs, time, ln k).

    A kind may have several spectra of each cosmology, which then repeat in the same order.
    """
    with np.load(ERRORS_FILE) as file:
        labels = {name: file[name] for name in ("time", "ln_k", "is_remote")}
        runs = {name: RESOLUTION * file[name].cumsum(-1) for name in file if name not in labels}
    with_feedback = runs["gravity"][: len(runs["baryons"])] + runs["baryons"]
    return labels | runs | {"hydro": np.concatenate([runs["gravity"], with_feedback])}


@cache
def _splines() -> tuple[Spline, Spline, Spline]:
    return Spline(_camb_runs()["time"]), Spline(_camb_runs()["ln_k"]), Spline(_GAP_NODES)


@lru_cache(maxsize=64)
def _table(kind: str, axis: int, limits: Limits) -> Float[np.ndarray, "2 fields other gaps"]:
    """The error against the distance below and above `limits` on one axis.

    The fields are the standard deviation without the remote runs, that with them, and the shapes
    of the modes. The values serve as B-spline coefficients, so the curve rises
    wherever they do.
    """
    from scipy.interpolate import make_interp_spline

    *axes, distances = _splines()
    along = make_interp_spline(axes[axis].nodes, _camb_runs()[kind], k=1, axis=1 + axis)
    # A coefficient stands at the mean of its knots, which is the coefficient of x itself.
    knots = distances.coefficients(_GAP_NODES).clip(0)
    fine = np.linspace(knots[:-1], knots[1:], _SUBSTEPS + 1, axis=1)[:, 1:].ravel()
    gaps = _NEAR * np.expm1(fine)
    low, high = limits
    sides = along(low - gaps) - along([low]), along(high + gaps) - along([high])
    residuals = np.moveaxis(np.stack(sides, 1), 2 + axis, -1)  # (runs, 2, other, fine)

    kept = np.r_[0, _SUBSTEPS - 1 : len(fine) : _SUBSTEPS]
    ordinary = ~np.resize(_camb_runs()["is_remote"], len(residuals))
    without_remote = _covering_std(residuals[ordinary])
    with_remote = np.maximum(without_remote, _covering_std(residuals))
    stds = np.maximum.accumulate([without_remote, with_remote], -1)[..., kept] * (kept > 0)
    return np.stack([*stds, *_mode_shapes(residuals[..., kept])], 1)


def _covering_std(residuals: Float[np.ndarray, "runs *points"]) -> Float[np.ndarray, "*points"]:
    """The runs' rms, widened until every run is within 2 sigma, in ln P and in P itself."""
    linearised = np.expm1(residuals.clip(max=LARGEST_ERROR))
    worst = np.maximum(abs(residuals), linearised).max(0)
    return np.maximum(np.sqrt(np.mean(residuals**2, 0)), worst / 2).clip(max=LARGEST_ERROR)


def _mode_shapes(
    residuals: Float[np.ndarray, "runs *points"],
) -> Float[np.ndarray, "modes *points"]:
    """The principal components of the residuals, with every point given the same weight."""
    shapes = residuals / np.hypot(np.linalg.norm(residuals, axis=0), RESOLUTION)
    flat = shapes.reshape(len(shapes), -1)
    leading = np.linalg.eigh(flat @ flat.T)[1][:, ::-1][:, :MODES]
    components = np.tensordot(leading.T, shapes, 1)
    components[0] += RESOLUTION  # where every residual is zero, there must still be a direction
    return components
