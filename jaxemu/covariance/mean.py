"""The mean of mocks, as `fit_covariance` finds it where design points have one mock each.

In shapes, k is the number of bins, and q the number of modes in which the mean changes.
"""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import namespace
from jaxemu.core.model import Model
from jaxemu.core.prediction import Prediction
from jaxemu.core.space import Space
from jaxemu.emulator.emulator import Emulator

_FLOAT32_RANGE = 1e30  # for a bin's typical size, which leaves room for its changes


class MockMean(Model, kind="mock-mean"):
    """The expectation of a mock at given parameters, in the mocks' units: `cov.mean`.

    The error of `predict` is that of the fit alone. It leaves out the mocks' scatter, which the
    covariance holds, so a likelihood that takes both counts that scatter once.
    """

    output_name: ClassVar[str] = "mean"

    emulator: Emulator  # of the amplitudes of `vectors`
    offset: Float[np.ndarray, " k"]
    vectors: Float[np.ndarray, "q k"]
    error_modes: Float[np.ndarray, "r k"]
    error_trend: Float[np.ndarray, " f"]  # ln of their variance, in `trend_features`
    transform: str | None = eqx.field(static=True)  # under "log", all of these describe ln y

    @property
    def space(self) -> Space:
        return self.emulator.space

    @property
    def shape(self) -> tuple[int]:
        return (len(self.offset),)

    @property
    def is_logarithmic(self) -> bool:
        return self.transform == "log"

    @property
    def fits_float32(self) -> bool:
        if not isinstance(self.offset, np.ndarray):
            return True
        sizes = np.exp(self.offset) if self.is_logarithmic else abs(self.vectors).max(0)
        in_range = sizes.min() > 1 / _FLOAT32_RANGE and sizes.max() < _FLOAT32_RANGE
        return bool(in_range and self.emulator.fits_float32)

    def change(self, row: Float[Array, " d"]) -> Float[Array, " k"]:
        """The mean at one point, or under "log" its logarithm, less the `offset`."""
        return matmul(self.emulator.value(row), self.vectors)

    def value(self, row: Float[Array, " d"], *shared: Any) -> Float[Array, " k"]:
        total = self.offset + self.change(row)
        return jnp.exp(total) if self.is_logarithmic else total

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        features = trend_features(self.space.to_unit(self.space.nan_outside(row)))
        amplitudes = jnp.full(
            len(self.error_modes), jnp.exp(matmul(features, self.error_trend) / 2)
        )
        source = (("mock mean", self.info), len(self.error_modes))
        modes = jnp.asarray(self.error_modes)
        error = Prediction.of_error(amplitudes, modes, jnp.zeros(self.shape), (source,))
        return error.about(self.value(row), self.is_logarithmic)

    def of_bins(self, bins: Int[np.ndarray, " kept"]) -> "MockMean":
        """The mean of these bins alone."""
        return dataclasses.replace(
            self,
            offset=self.offset[bins],
            vectors=self.vectors[:, bins],
            error_modes=self.error_modes[:, bins],
        )


def trend_features(unit: Float[Any, "*batch d"]) -> Float[Any, "*batch f"]:
    """A constant, and a slope and a curvature along each axis of the unit cube."""
    xp = namespace(unit)
    x = 2 * unit - 1
    return xp.concatenate([xp.ones_like(x[..., :1]), x, x**2], axis=-1)
