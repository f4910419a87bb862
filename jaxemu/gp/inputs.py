"""From the unit cube to the coordinates in which a kernel measures distance."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.io.stored import Stored
from jaxemu.precision import matmul
from jaxemu.tracing import AnyArray


class InputMap(Stored, kind="input-map"):
    """Bend each axis, centre the cube, and append its projections on a few directions.

    A bend of 0 leaves an axis as it is, and ln(high / low) makes it logarithmic. A simulator
    often varies fastest along a mixture of its parameters, which a direction gives a length
    scale of its own.
    """

    bend: Float[AnyArray, " d"]
    directions: Float[AnyArray, "d r"]

    @classmethod
    def bending(cls, bend: Float[np.ndarray, " d"]) -> "InputMap":
        """The map with these bends and no directions."""
        return cls(bend, np.zeros((len(bend), 0)))

    def __call__(self, unit: Float[AnyArray, "*batch d"]) -> Float[Array, "*batch d+r"]:
        bend = jnp.where(jnp.abs(self.bend) < 1e-9, 1e-9, self.bend)
        x = jnp.log1p(unit * jnp.expm1(bend)) / bend - 0.5
        return matmul(x, jnp.hstack([jnp.eye(len(bend), dtype=x.dtype), self.directions]))

    def of_runs(self, unit: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d+r"]:
        """The coordinates of a design, on the host."""
        return np.asarray(_apply(self, unit))


_apply = jax.jit(InputMap.__call__)
