"""Physical tails: beyond its range a spectrum follows Eisenstein-Hu, growth and Halofit.

With G the logarithm of that guide, ln P(x) = model(s) + G(x) - G(s). Inside the range s is x.
Outside, s comes smoothly to rest, so the value and the slope are continuous at the edge, and far
from it the spectrum is a constant multiple of the guide.

The guide is itself emulated, by scripts/build_tails.py: the gradient of the formulae takes many
times longer to compile and to run.
"""

from functools import cache
from pathlib import Path

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemu.core.archive import read_archive
from jaxemu.core.model import Fitted
from jaxemu.core.space import Space
from jaxemu.core.stored import decode
from jaxemu.cosmo.approximate import sigma
from jaxemu.cosmo.background import MAX_REDSHIFT
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.emulator.surface import Surface, Values

FILE = Path(__file__).with_name("tails.npz")
K_LIMITS = (1e-9, 1e9)
Z_LIMITS = (0.0, MAX_REDSHIFT)
# How far past its edge the model's own slope still counts, in ln k and in ln(1 + z).
LN_K_REACH = 0.1
TIME_REACH = 0.05


class Tails(Fitted, kind="tails"):
    """The guide in ln(1 + z) and ln k, up to a constant: a linear spectrum, and its boost."""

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
        return both[:nz] - both[nz:]


@cache
def shipped_tails() -> Tails:
    """The guides that every extended model shares."""
    header, arrays = read_archive(FILE)
    return decode(header["model"], arrays)


def _input(values: Values, name: str) -> Array:
    if name == "sigma_8" and name not in values:
        names = ("omega_m", "omega_b", "omega_nu", "h", "n_s", "A_s", "w_0", "w_a")
        return sigma(Cosmology(**{n: values[n] for n in names}), 8 / values["h"], wiggles=False)
    return values[name]


def come_to_rest(x: Array, limits: list[float], reach: float) -> Array:
    """x itself between its limits, and never more than `reach` outside; twice differentiable."""
    low, high = limits
    if low == high:  # one node has no slope to continue
        return jnp.full_like(x, low)
    edge = jnp.where(x < low, low, high)
    return jnp.where((x < low) | (x > high), edge + reach * jnp.tanh((x - edge) / reach), x)
