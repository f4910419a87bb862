"""Physical tails: beyond its range a spectrum follows Eisenstein-Hu, growth and Halofit.

With G the logarithm of that guide, ln P(x) = model(s) + G(x) - G(s). Inside the range s is x.
Outside, s comes smoothly to rest, so the value and the slope are continuous at the edge, and far
from it the spectrum is a constant multiple of the guide.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.cosmo.approximate import Recipe, linear_spectra, with_halofit
from jaxemu.cosmo.background import MAX_REDSHIFT
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.io.stored import Stored
from jaxemu.precision import matmul
from jaxemu.spline import Spline

K_LIMITS = (1e-9, 1e9)
Z_LIMITS = (0.0, MAX_REDSHIFT)
# How far past its edge the model's own slope still counts, in ln k and in ln(1 + z).
LN_K_REACH = 0.1
TIME_REACH = 0.05

# The guide is tabulated here, and is a power law in k and 1 + z beyond.
_LN_K_NODES = np.linspace(np.log(1e-5), np.log(1e5), 56)
_TIME_NODES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.8, 2.1, 2.4, 2.75, 3.2, 3.8, 4.6, 5.8, 7.4)
_HALOFIT_NODES = 11  # to z = 15; earlier, Halofit is far from its calibration


class Tails(Stored, kind="tails"):
    """The guide's grid. On it the fitting formulae cost the same for any number of points."""

    rows: Spline
    columns: Spline
    row_inverse: Float[np.ndarray, "rows rows"]  # from values to spline coefficients
    column_inverse: Float[np.ndarray, "columns columns"]

    def __init__(self) -> None:
        self.rows, self.columns = Spline(np.array(_TIME_NODES)), Spline(_LN_K_NODES)
        self.row_inverse = self.rows.coefficients(np.eye(len(_TIME_NODES)), 0)
        self.column_inverse = self.columns.coefficients(np.eye(len(_LN_K_NODES)), 1)

    def change(
        self,
        cosmology: Cosmology,
        nonlinear: bool,
        start: tuple[Array, Array],
        end: tuple[Array, Array],
    ) -> Float[Array, "nz nk"]:
        """G(end) - G(start), for pairs of ln(1 + z) and rows of ln k in 1/Mpc."""
        table = _guide(cosmology, self.columns.nodes[None], self.rows.nodes, nonlinear)
        coefficients = matmul(matmul(self.row_inverse, table), self.column_inverse)

        def guide(time: Array, ln_k: Array) -> Array:
            return self.columns(matmul(self.rows.matrix(time), coefficients), ln_k)

        return guide(*end) - guide(*start)


def _guide(cosmology: Cosmology, ln_k: Array, time: Array, nonlinear: bool) -> Array:
    k, z, recipe = jnp.exp(ln_k), jnp.expm1(time), Recipe(wiggles=False, nonlinear=nonlinear)
    linear = linear_spectra(cosmology, k, z, recipe)
    table = jnp.log(linear.total) - 3 * ln_k
    if not nonlinear:
        return table
    late, z = jax.tree.map(lambda rows: rows[:_HALOFIT_NODES], (linear, z))
    boost = jnp.log(with_halofit(cosmology, k, z, late, recipe)) - jnp.log(late.total)
    # The first nonlinear correction falls as the square of the scale factor.
    fading = jnp.exp(-2 * (time[_HALOFIT_NODES:, None] - time[_HALOFIT_NODES - 1]))
    return table + jnp.concatenate([boost, fading * boost[-1:]])


def come_to_rest(x: Array, low: float, high: float, reach: float) -> Array:
    """x itself in [low, high], and never more than `reach` outside; twice differentiable."""
    if low == high:  # one node has no slope to continue
        return jnp.full_like(x, low)
    edge = jnp.where(x < low, low, high)
    return jnp.where((x < low) | (x > high), edge + reach * jnp.tanh((x - edge) / reach), x)
