"""A model that is the sum of several parts; `jaxemu.combine` and `jaxemu.fit_aligned` make one."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.core.model import Model
from jaxemu.core.prediction import Prediction
from jaxemu.core.space import Space
from jaxemu.emulator.emulator import Emulator
from jaxemu.emulator.surface import Surface


class Composite(Model, kind="composite"):
    """The sum of several parts, or their product under a log transform.

    The parts' errors are independent of each other.
    """

    surfaces: tuple[Surface, ...]
    points: tuple[Float[np.ndarray, "1 columns"], ...]  # where each surface is evaluated
    space: Space = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    transform: str | None = eqx.field(static=True)

    def value(self, row: Float[Array, " d"], *shared: Any) -> Float[Array, "*shape"]:
        total = sum((surface(*place) for surface, place in self._places(row)), jnp.zeros(()))
        flat = (jnp.exp(total) if self.is_logarithmic else total).ravel()
        for emulator in (own for surface in self.surfaces for own in surface.emulators):
            flat = flat if emulator.empty is None else jnp.where(emulator.empty, jnp.nan, flat)
        return flat.reshape(self.shape)

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        errors = [surface.error(*place) for surface, place in self._places(row)]
        return Prediction.sum_of_errors(errors).about(self.value(row), self.is_logarithmic)

    @property
    def engine(self) -> Emulator | None:
        """The one emulator, if this model is no more than that."""
        first, *others = (own for surface in self.surfaces for own in surface.emulators)
        is_whole = not others and self.surfaces[0].columns is None and first.space == self.space
        return first if is_whole else None

    @property
    def fits_float32(self) -> bool:
        return all(own.fits_float32 for surface in self.surfaces for own in surface.emulators)

    @property
    def is_logarithmic(self) -> bool:
        return self.transform == "log"

    def _places(self, row: Array) -> list[tuple[Surface, tuple[Any, ...]]]:
        """Each surface with its arguments. t is empty, since no rows are interpolated."""
        values = dict(zip(self.space.names, row * self.space.guard(row), strict=True))
        pairs = zip(self.surfaces, self.points, strict=True)
        return [(surface, (values, jnp.zeros(0), x)) for surface, x in pairs]
