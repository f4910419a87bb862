"""Model discrepancy: a smooth difference between the simulator and nature, of unknown size.

    data = model(theta) + delta(x) + noise                      (Kennedy & O'Hagan 2001)

As in Higdon et al. (2008) and SEPIA, delta is a sum of normal kernels along x, and each kernel has
an independent Gaussian weight. The likelihood is integrated over the weights in closed form. That
leaves only the amplitude of delta and the kernels' length to be sampled with theta.
"""

import dataclasses
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemu._jax.precision import matmul
from jaxemu.core.checks import finite_array, require_integer, unknown_name
from jaxemu.core.function import Named
from jaxemu.emulator.coordinate import is_logarithmic_axis
from jaxemu.inference.noise import Whitened
from jaxemu.numerics import linalg

_FEWEST_KERNELS = 4
_USUAL_KERNELS = 32  # the most that are used unasked, since the cost grows as their square
_MOST_KERNELS = 1001
_SHORTEST_CURVE = 3  # if x rises for fewer points than this, it is taken to be in no order
_QUANTITIES = ("amplitude", "shared_amplitude", "length")


@dataclasses.dataclass(frozen=True, eq=False)
class Discrepancy:
    """A Gaussian process delta(x) that a `Likelihood` adds to its model.

    It brings these parameters, each with a default prior that `Posterior` lets you replace:

        discrepancy_log10_amplitude: The standard deviation of delta in each bin.
        discrepancy_log10_length: That of a kernel, as a fraction of the range of x that is kept.
        discrepancy_log10_shared_amplitude: Only where the data are several curves. Each then has a
            delta of its own, and this is the size of a further one that is common to them all.

    Args:
        x: The coordinate of the data's last axis, or of every bin. The default is `model.x`.
        relative: Make the data model * (1 + delta), so that the amplitude is a fraction.
        length: Hold the length at this fraction of the range of x.
        kernels: How many are spaced evenly along x. Their spacing is the shortest length. The
            default is one for each point of a curve, up to 32.
        log_x: Whether they are even in ln x. By default they are if the points are more even there.
        basis: Your own functions in place of the kernels, one to a row, along the last axis or over
            all bins. The amplitude is then the standard deviation of each one's weight.
        curves: For each bin, a label of the curve that it belongs to. By default each row of the
            data is a curve, and in flat data a new one begins wherever x starts again.
        name: What the parameters' names begin with.

    Example:
        Likelihood(emu, data, covariance, discrepancy=Discrepancy(k, relative=True))
    """

    x: ArrayLike | None = None
    _: dataclasses.KW_ONLY
    relative: bool = False
    length: float | None = None
    kernels: int | None = None
    log_x: bool | None = None
    basis: ArrayLike | None = None
    curves: Any = None
    name: str = "discrepancy"

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise ValueError(f"The discrepancy's `name` must be some text; got {self.name!r}.")
        of_kernels = (self.x, self.length, self.kernels, self.log_x)
        if self.basis is not None and any(option is not None for option in of_kernels):
            raise ValueError("A `basis` replaces the kernels: give no x, length, kernels or log_x.")
        if self.kernels is not None:
            require_integer("kernels", self.kernels, _FEWEST_KERNELS, _MOST_KERNELS)
        shortest = 1 / ((self.kernels or _MOST_KERNELS) - 1)
        if not (self.length is None or (isinstance(self.length, Real) and self.length <= 1)):
            raise ValueError(
                f"`length` is a fraction of the range of x, at most 1; got {self.length!r}."
            )
        if self.length is not None and self.length < shortest:
            raise ValueError(
                f"`length` must be at least the kernels' spacing, {shortest:g}; got {self.length}."
            )


class DiscrepancyEstimate(NamedTuple):
    """The posterior of delta, in the data's shape. Bins that are cut hold NaN."""

    mean: Float[np.ndarray, " *shape"]
    std: Float[np.ndarray, " *shape"]
    draws: Float[np.ndarray, "n *shape"]  # one for each point of the chain


class DiscrepancyTerm(eqx.Module):
    """A `Discrepancy` on the bins that a likelihood keeps."""

    basis: Float[np.ndarray, "m k"] | None  # None if it changes with the length
    offsets: Float[np.ndarray, "m k"] | None  # if so, from each kernel to each bin
    membership: Float[np.ndarray, "curves k"]  # 1 where a bin is on a curve, and 0 elsewhere
    relative: bool = eqx.field(static=True)
    prefix: str = eqx.field(static=True)

    def __init__(
        self,
        given: Discrepancy,
        model_x: Float[np.ndarray, " points"] | None,
        shape: tuple[int, ...],
        keep: Int[np.ndarray, " k"],
    ) -> None:
        if not isinstance(given, Discrepancy):
            raise ValueError(f"`discrepancy` must be a Discrepancy(x); got {given!r}.")
        self.relative = bool(given.relative)
        self.prefix = given.name
        self.offsets = None
        self.basis = None
        if given.basis is not None:
            basis = finite_array(given.basis, "The discrepancy's basis")
            if basis.ndim < 2:
                raise ValueError(f"The basis has one function to a row; got shape {basis.shape}.")
            points = _checked_size(basis.shape[1:], shape, "Each function of the basis")
            self.membership = _membership(given.curves, points, shape, keep)
            self.basis = basis.reshape(len(basis), points)[:, keep % points]
            if not self.basis.any():
                raise ValueError("The discrepancy's basis is zero in every bin that is kept.")
            return
        if given.x is None and model_x is None:
            raise ValueError("The model has no coordinate `x`, so give one: Discrepancy(x).")
        x = finite_array(model_x if given.x is None else given.x, "The discrepancy's x")
        points = _checked_size(x.shape, shape, "The discrepancy's x")
        curves = _joined_curves(x) if given.curves is None and len(shape) == 1 else given.curves
        self.membership = _membership(curves, shape[-1] if shape else 1, shape, keep)
        offsets = _kernel_offsets(given, x.ravel()[keep % points], self.membership)
        if given.length is None:
            self.offsets = offsets
        else:
            with jax.enable_x64():
                self.basis = np.array(_kernels(offsets.copy(), given.length))

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters that the term brings."""
        present = (True, self._has_several_curves, self.offsets is not None)
        return tuple(self._name(own) for own, has in zip(_QUANTITIES, present, strict=True) if has)

    def check_names(self, given: Iterable[str]) -> None:
        """Refuse a slip in one of `names`, which a plain function would take for its own."""
        slips = {f"{self.prefix}_{log}{own}" for log in ("", "log10_") for own in _QUANTITIES}
        for name in given:
            if name in slips and name not in self.names:
                advice = "A discrepancy's parameters are logarithms, and a held length is not one."
                raise ValueError(unknown_name(name, self.names, advice))

    def modes(self, params: Named) -> Float[Array, "r k"]:
        """The rows whose sum, with standard normal weights, is delta."""
        basis: Any = self.basis
        if self.offsets is not None:
            basis = _kernels(self.offsets, 10.0 ** params[self._name("length")])
        on_each_curve = (self.membership[:, None] * basis).reshape(-1, basis.shape[1])
        own = 10.0 ** params[self._name("amplitude")] * on_each_curve
        if not self._has_several_curves:
            return own
        return jnp.concatenate([own, 10.0 ** params[self._name("shared_amplitude")] * basis])

    def modes_of_data(self, params: Named, mean: Float[Array, " k"]) -> Float[Array, "r k"]:
        """`modes` in the data's units, where the model predicts `mean`."""
        return self.modes(params) * mean if self.relative else self.modes(params)

    def unit_point(self) -> dict[str, float]:
        """Parameters with amplitudes of 1, and a length in the middle of its default prior."""
        lengths = {name: sum(limits) / 2 for name, limits in self._length_prior().items()}
        return dict.fromkeys(self.names, 0.0) | lengths

    def default_priors(self, unit_chi2: float) -> dict[str, Any]:
        """The priors, given what delta adds to the expected chi^2 at `unit_point`.

        An amplitude A has the density A_1 / (A_1 + A)^2, where A_1 is the one that adds 1 to chi^2.
        So delta is as likely to show in the data as not, whatever their units. The long tail lets
        the data ask for any size. A prior that is flat in ln A would instead allow large and smooth
        discrepancies that mimic the parameters, and so widen their errors with no evidence.
        """
        import numpyro.distributions as dist

        of_log10_amplitude = dist.Logistic(-0.5 * math.log10(unit_chi2), 1 / math.log(10))
        return dict.fromkeys(self.names, of_log10_amplitude) | self._length_prior()

    def _length_prior(self) -> dict[str, tuple[float, float]]:
        """From the kernels' spacing to the whole range of x."""
        if self.offsets is None:
            return {}
        return {self._name("length"): (-math.log10(len(self.offsets) - 1), 0.0)}

    @property
    def _has_several_curves(self) -> bool:
        return len(self.membership) > 1

    def _name(self, quantity: str) -> str:
        return f"{self.prefix}_log10_{quantity}"


def marginalised(vectors: Float[Array, "n k"], modes: Float[Array, "r k"]) -> Whitened:
    """Rows whose inner products are u^T (1 + modes^T modes)^-1 v, and that matrix's ln det."""
    basis, upper = _factors(modes)
    padded = jnp.pad(vectors, ((0, 0), (0, len(modes))))
    unexplained = padded - matmul(matmul(padded, basis), basis.T)
    return unexplained, 2 * jnp.log(jnp.diag(upper)).sum()


def weights_given(
    residual: Float[Array, " k"], modes: Float[Array, "r k"]
) -> tuple[Float[Array, " r"], Float[Array, "r r"]]:
    """The mean of the modes' weights given a whitened residual, and S with covariance S^T S."""
    basis, upper = _factors(modes)
    spread = linalg.solve_lower(upper.T, jnp.eye(len(modes)))
    return matmul(matmul(residual, basis[: len(residual)]), spread), spread


def _factors(modes: Float[Array, "r k"]) -> tuple[Float[Array, "k+r r"], Float[Array, "r r"]]:
    """Q and R of the least-squares problem for the weights, whose prior is its last r rows.

    Wide kernels are nearly alike, and the prior lets them far exceed the noise. A Cholesky factor
    of 1 + modes modes^T would then be NaN in float32.
    """
    basis, upper = linalg.qr(jnp.concatenate([modes.T, jnp.eye(len(modes), dtype=modes.dtype)]))
    signs = jnp.sign(jnp.diag(upper))  # LAPACK's choice of them jumps as the modes change
    return basis * signs, signs[:, None] * upper


def _kernels(offsets: Float[Any, "m k"], length: Any) -> Float[Array, "m k"]:
    """exp(-offset^2 / 2 length^2), scaled so that their squares add up to 1 in every bin."""
    return jnp.exp(0.5 * jax.nn.log_softmax(-((offsets / length) ** 2), axis=0))


def _kernel_offsets(
    given: Discrepancy, x: Float[np.ndarray, " k"], membership: Float[np.ndarray, "curves k"]
) -> Float[np.ndarray, "m k"]:
    """The distance from each kernel's centre to each bin, as a fraction of the range of x."""
    if not np.ptp(x):
        raise ValueError("The kernels need two different values of x. Give a `basis` instead.")
    if given.log_x and x.min() <= 0:
        raise ValueError(f"`log_x` needs a positive x; got {x.min():g}.")
    if is_logarithmic_axis(np.unique(x)) if given.log_x is None else given.log_x:
        x = np.log(x)
    longest_curve = max(len(np.unique(x[on_curve > 0])) for on_curve in membership)
    count = max(_FEWEST_KERNELS, min(longest_curve, _USUAL_KERNELS))
    if given.length is not None:
        count = max(count, math.ceil(1 / given.length) + 1)
    centres = np.linspace(0, 1, given.kernels or count)
    return (x - x.min()) / np.ptp(x) - centres[:, None]


def _checked_size(given: tuple[int, ...], shape: tuple[int, ...], label: str) -> int:
    """The size of an array of shape `given`, which is repeated to cover data of `shape`."""
    if given not in (shape, shape[-1:], (math.prod(shape),)):
        raise ValueError(
            f"{label} has shape {given}. It must match the data's {shape}, or their last axis, "
            "before any cut."
        )
    return math.prod(given)


def _joined_curves(x: Float[np.ndarray, " bins"]) -> Int[np.ndarray, " bins"] | None:
    """A label for each bin of a data vector that holds curves end to end, or else None."""
    labels = np.cumsum(np.diff(x, prepend=x[0]) < 0)
    return labels if np.bincount(labels).min() >= _SHORTEST_CURVE else None


def _membership(
    curves: Any, points: int, shape: tuple[int, ...], keep: Int[np.ndarray, " k"]
) -> Float[np.ndarray, "curves k"]:
    """Which kept bins are on each curve. Without labels, a curve is `points` successive bins."""
    if curves is None:
        labels = keep // points
    elif np.shape(curves) in (shape, (math.prod(shape),)):
        labels = np.ravel(curves)[keep]
    else:
        raise ValueError(
            f"`curves` needs a label for each of the data's {shape} bins, before any cut; got "
            f"shape {np.shape(curves)}."
        )
    _, index = np.unique(labels, return_inverse=True)
    return np.eye(index.max() + 1)[:, index]
