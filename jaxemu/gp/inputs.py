"""From the unit cube to the coordinates in which a kernel measures distance."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray, namespace
from jaxemu.core.stored import Stored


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

    @property
    def nonzero_bend(self) -> Float[AnyArray, " d"]:
        """`bend`, safe to divide by."""
        xp = namespace(self)
        return xp.where(xp.abs(self.bend) < 1e-9, 1e-9, self.bend)

    @property
    def matrix(self) -> Float[AnyArray, "d d+r"]:
        """The map from the bent cube to the kernel's coordinates."""
        return namespace(self).hstack([np.eye(len(self.bend)), self.directions])

    def __call__(self, unit: Float[AnyArray, "*batch d"]) -> Float[Array, "*batch d+r"]:
        bend = self.nonzero_bend
        return matmul(jnp.log1p(unit * jnp.expm1(bend)) / bend - 0.5, self.matrix)

    def of_runs(self, unit: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d+r"]:
        """The coordinates of a design, on the host."""
        return np.asarray(_apply(self, unit))


_apply = jax.jit(InputMap.__call__)
