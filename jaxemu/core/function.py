"""Users' own functions, where a model is wanted."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.core.checks import as_floats
from jaxemu.core.model import Fitted, Model, require_model
from jaxemu.core.prediction import Prediction
from jaxemu.core.propagation import propagated
from jaxemu.core.space import DOMAIN_LOG, Parameters, Space

Named = Mapping[str, Any]

_RANDOM_PROBES = 128


@jax.tree_util.register_static
class Opaque:
    """Any object as a constant of a jitted function, which is compiled once for that object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value


def from_function(function: Callable[[Named], Any], space: Space) -> Model:
    """A Model made from a differentiable function, which carries the errors of the models it calls.

    Args:
        function: From a dict with one value for each name in `space` to one array. It may be
            jitted, and call any number of models with any parameters that follow from those.
        space: The parameters and their domain, over which those models must be defined.

    Example:
        boost = jaxemu.from_function(lambda p: pk(p, k, 0.5) / pk.linear(p, k, 0.5), pk.space)
        boost.predict(params).std
    """
    if not callable(function) or not isinstance(space, Space):
        raise ValueError("Give a function of a dict of parameters, and then their Space.")
    point = dict.fromkeys(space.names, jax.ShapeDtypeStruct((), jnp.result_type(float)))
    try:
        shape = jax.eval_shape(lambda params: jnp.asarray(function(params)), point).shape
    except KeyError as error:
        raise ValueError(f"The function asks for {error}, which the space lacks.") from error
    probes = np.r_[space.corners(), space.sample(_RANDOM_PROBES)]
    try:
        DomainSurvey(function, space.names).require_inside(probes)
    except ValueError as error:
        raise ValueError(
            f"The function calls a model that does not cover the space: {error} Narrow the space."
        ) from None
    return Function(Opaque(function), space, shape)


class Function(Model):
    """What `from_function` returns."""

    function: Opaque
    space: Space = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def value(self, row: Float[Array, " d"], *shared: Any) -> Array:
        guard = self.space.guard(row)
        params = dict(zip(self.space.names, row * guard, strict=True))
        return jnp.asarray(self.function.value(params), float) * guard

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        return propagated(partial(self.value, row))


@dataclasses.dataclass(frozen=True)
class Plain:
    """A plain function that stands in for a Model. It takes whatever its caller passes on."""

    function: Callable[[Any], Any]
    space: Any  # a Space, or None if the domain is not known
    own_predict: Callable[[Any], Prediction] | None = None

    is_logarithmic = False
    x = None
    output_names = None
    shape = None  # unlike a Model's, it is not known until the function is called

    def __call__(self, params: Parameters) -> Any:
        return self.function(params)

    def predict(self, params: Parameters) -> Prediction:
        if self.own_predict is not None:
            return self.own_predict(params)
        return propagated(partial(self.function, params))

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        return as_floats(params, "Parameters") if self.space is None else self.space.stack(params)

    def accepts(self, name: str) -> bool:
        return True


def as_model(given: Any, space: Space | None = None) -> Model | Plain:
    """A Model as it is, and a function with the same calls. `space` replaces a function's own."""
    if isinstance(given, Fitted):
        return require_model(given)
    if not callable(given):
        raise ValueError(f"The model must be an emulator or a function; got {type(given)}.")
    # A user's callable object may state its own domain, and its own error.
    stated = getattr(given, "space", None)
    return Plain(given, space or stated, stated and getattr(given, "predict", None))


def own_parameters(model: Model | Plain, params: Named) -> dict[str, Any]:
    """The model's share of a mapping that serves several."""
    return {name: value for name, value in params.items() if model.accepts(name)}


class Visit(NamedTuple):
    """The parameters that one call of a model received, and that model's domain."""

    space: Space
    theta: Float[np.ndarray, "*batch d"]


class DomainSurvey:
    """Finds where a function of named parameters calls the models inside it.

    The function's result is not asked for, so XLA compiles only the way to those parameters.
    """

    def __init__(self, function: Callable[[Named], Any], names: Sequence[str]) -> None:
        self._visits: list[Visit] = []

        def note(space: Space, theta: Array) -> None:
            self._visits.append(Visit(space, np.asarray(theta, float)))

        @jax.jit
        def run(row: Array) -> None:
            with DOMAIN_LOG(note):
                function(dict(zip(names, row, strict=True)))

        self._run = run

    def __call__(self, points: Float[np.ndarray, "n d"]) -> list[list[Visit]]:
        """The visits that the function makes at each point, in order."""
        found = []
        for point in points:
            self._visits = []
            self._run(point)
            jax.effects_barrier()
            found.append(self._visits)
        return found

    def require_inside(self, points: Float[np.ndarray, "n d"]) -> None:
        """Raise a model's own ValueError if, at any point, it is called outside its domain."""
        for visit in itertools.chain(*self(points)):
            visit.space.stack(visit.theta)
