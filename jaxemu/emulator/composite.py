"""A model that is the sum of several parts; `jaxemu.combine` and `jaxemu.fit_aligned` make one."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.chunks import over_rows
from jaxemu.core.model import Model, call
from jaxemu.core.moving_prediction import predict_rows
from jaxemu.core.prediction import Prediction
from jaxemu.core.space import Parameters, Space
from jaxemu.emulator.emulator import require_range
from jaxemu.emulator.surface import Surface, combined


class Composite(Model, kind="composite"):
    """The sum of several parts, or their product under a log transform; called as an `Emulator`."""

    surfaces: tuple[Surface, ...]
    points: tuple[Float[np.ndarray, "1 columns"], ...]  # where each surface is evaluated
    space: Space = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    transform: str | None = eqx.field(static=True)

    @property
    def fits_float32(self) -> bool:
        """Whether every part's numbers lie within the range of float32."""
        return all(own.fits_float32 for surface in self.surfaces for own in surface.emulators)

    def __call__(self, theta: Parameters) -> Float[Array, "*batch_shape"]:
        """The prediction, (..., *shape), in the training outputs' own units."""
        return call(_means, self, self._stack(theta))

    def predict(self, theta: Parameters) -> Prediction:
        """The prediction and its error, to which the parts add independently."""
        return predict_rows(_prediction, self, self._stack(theta))

    def __repr__(self) -> str:
        names = ", ".join(self.space.names)
        return f"Composite({names} -> shape {self.shape}, {len(self.surfaces)} parts)"

    def _stack(self, params: Parameters) -> Any:
        require_range(self.fits_float32)
        return self.space.stack(params)


def _terms(model: Composite, row: Array) -> list[tuple[Surface, tuple[Any, ...]]]:
    values = dict(zip(model.space.names, row * model.space.guard(row), strict=True))
    pairs = zip(model.surfaces, model.points, strict=True)
    return [(surface, (values, jnp.zeros(0), x)) for surface, x in pairs]


def _mean(model: Composite, row: Array) -> Array:
    total = sum((surface(*where) for surface, where in _terms(model, row)), jnp.zeros(()))
    return (jnp.exp(total) if model.transform == "log" else total).reshape(model.shape)


def _means(model: Composite, theta: Array) -> Array:
    return over_rows(lambda row: _mean(model, row), theta)


def _prediction(model: Composite, row: Array) -> Prediction:
    spread = combined([surface.spread(*where) for surface, where in _terms(model, row)])
    return spread.around(_mean(model, row), relative=model.transform == "log")
