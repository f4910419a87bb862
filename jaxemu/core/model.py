"""`Model`: whatever maps named parameters to an array, with an error."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu.core.archive import write_archive
from jaxemu.core.prediction import Prediction, predict_rows
from jaxemu.core.propagation import drawn, is_propagating
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info, Stored, encode


class Fitted(Stored):
    """What `jaxemu.load` returns. `info` says how it was fitted and how well it scored."""

    info: Info = eqx.field(static=True, default_factory=Info, kw_only=True)

    if TYPE_CHECKING:  # a subclass has it as a field or as a property

        @property
        def space(self) -> Space: ...

    @property
    def engine(self) -> Any:
        """The one `Emulator` that gives all of this model's values, or None if there is none."""
        return None

    @property
    def needs_float64(self) -> bool:
        return self.space.needs_float64

    @property
    def fits_float32(self) -> bool:
        """Whether the outputs and the parameters lie within the range of float32."""
        return True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model for `jaxemu.load`. If that fails, a file already at `path` is whole."""
        arrays: dict[str, np.ndarray] = {}
        description = encode(self, "model", arrays)
        write_archive(path, {"kind": description["kind"], "model": description}, arrays)


class Model(Fitted):
    """A function from named parameters to an array of one `shape`, which knows its error.

    Emulators, `combine`, `fit_aligned`, `pk.at`, data vectors, covariance emulators and
    `from_function` all give one. It is an immutable pytree, for `jit`, `vmap` and `grad`.

    `params` is a mapping from names to values, or an array (..., d) in the order of `space.names`.
    Leading axes broadcast. Outside the domain, concrete input raises ValueError and traced input
    gives NaN.

    A subclass has a `space` and a `shape`, and writes `value` and `error` for one point. Names,
    checks, precision, batches and compilation are done here.
    """

    output_name: ClassVar[str] = "output"  # its heading in a table

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...

    def value(self, row: Float[Array, " d"], *shared: Any) -> Float[Array, "*shape"]:
        """The value at one point, under jit. It and its gradient are NaN outside the domain."""
        raise NotImplementedError

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        """The value at one point with its error, under jit."""
        raise NotImplementedError

    def __call__(self, params: Parameters) -> Float[Array, "*batch_shape"]:
        """The values, of shape (..., *shape), in the outputs' own units."""
        if is_propagating():
            return self.predict(params).mean
        return self.values_at(*self.inputs(params))

    def predict(self, params: Parameters) -> Prediction:
        """The values and their error against the simulator that the model was fitted to."""
        prediction = drawn(lambda: self.predictions_at(*self.inputs(params)), self)
        names = self.output_names
        return prediction if names is None else dataclasses.replace(prediction, names=names)

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        """The parameters as one array in the order of `space.names`, after every check."""
        return self.space.stack(params)

    def accepts(self, name: str) -> bool:
        """Whether `name` is this model's to take or to refuse, when several share one mapping."""
        return name in self.space.names

    def stands_for(self, name: str) -> str:
        """The model's own parameter that `name` sets, as H0 sets h. By default that is itself."""
        return name

    @property
    def is_logarithmic(self) -> bool:
        """Whether the outputs are positive, and it is their logarithm that is emulated."""
        return False

    @property
    def x(self) -> Float[np.ndarray, " points"] | None:
        """The coordinate of the output's last axis, if the model was given one."""
        return None

    @property
    def output_names(self) -> tuple[str, ...] | None:
        """The name of each flat output, if the model was given them."""
        return None

    def inputs(self, params: Parameters) -> tuple[Any, ...]:
        """The checked rows for `value` and `error`, and then whatever all the rows share."""
        self.require_precision()
        return (self.stack(params),)

    def require_precision(self) -> None:
        """Raise ValueError if the caller's precision cannot hold the model's numbers."""
        if not (jax.enable_x64.value or self.fits_float32):
            raise ValueError(
                "This model's outputs or parameters lie beyond the range of float32 (1e-38 to "
                "1e38). Call it inside jax.enable_x64(), or fit it in other units."
            )

    def values_at(self, theta: Float[Any, "*batch d"], *shared: Any) -> Array:
        """`value` for each row of checked `inputs`."""
        return call(_values, self, theta, *shared)

    def predictions_at(self, theta: Float[Any, "*batch d"], *shared: Any) -> Prediction:
        """`error` for each row of checked `inputs`."""
        return predict_rows(type(self).error, self, theta, *shared)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.space.names)} -> shape {self.shape})"


def _values(model: Model, theta: Array, *shared: Any) -> Array:
    return over_rows(lambda row: model.value(row, *shared), theta)


def require_model(model: Any) -> Model:
    """`model` itself, or a ValueError that says how to make a Model of it."""
    if not isinstance(model, Model):
        raise ValueError(
            f"This takes a Model, not a {type(model).__name__}. For a power spectrum pass "
            "pk.at(k, z), and for a function jaxemu.from_function(function, space)."
        )
    return model


def require_engine(model: Any, purpose: str) -> Any:
    """The one Emulator behind `model`, or a ValueError that says why `purpose` cannot be served."""
    if not isinstance(model, Fitted) or model.engine is None:
        raise ValueError(
            f"{purpose} takes an emulator with one set of training runs, which a "
            f"{type(model).__name__} does not have here. Validate it against test runs, or for a "
            "covariance use jaxemu.covariance.score."
        )
    return model.engine
