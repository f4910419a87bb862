"""Carrying the errors of models through any differentiable function that calls them.

A model's error is a set of standard normal numbers, each of which moves its prediction along one
mode. While a function is traced here, every model inside it adds its error for one shared draw of
those numbers. The derivatives of the function's result by the draw are then the result's own modes.
Two calls of one model meet the same numbers, so their errors cancel in a ratio as they should.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.dispatch import ERROR_DRAW
from jaxemu._jax.tracing import is_traced
from jaxemu.core.prediction import Prediction, std_of_modes

# The error that is independent between outputs has a number for each output, which would be too
# many derivatives. Outputs this far apart share one, each with a random sign. That is exact for a
# function that mixes only nearer outputs, and otherwise gives that part of the error to about 10%.
_SHARED_NUMBERS = 64
# Inside a model's own `predict`, the models that it is made of must not add the draw again.
_NO_DRAW = "no draw"

_Prediction = TypeVar("_Prediction", bound=Prediction)


class _Draw:
    """The numbers for each source of error. A source that is not yet listed gets zeros."""

    def __init__(self, numbers: dict[tuple[Hashable, int], Any], for_outputs: Any) -> None:
        self.numbers = numbers
        self.for_outputs = for_outputs
        self.calls: dict[Hashable, int] = {}

    def displace(self, prediction: Prediction, which_outputs: Hashable) -> Array:
        for_vectors = [
            self.numbers.setdefault(source, np.zeros(source[1])) for source in prediction.sources
        ]
        index = self.calls.setdefault(which_outputs, len(self.calls))
        outputs = math.prod(prediction.shape)
        signs = np.random.default_rng(index).choice([-1.0, 1.0], outputs)
        for_outputs = signs * self.for_outputs[(index + np.arange(outputs)) % _SHARED_NUMBERS]
        return prediction.displaced(
            jnp.concatenate([jnp.zeros(0), *for_vectors]), for_outputs.reshape(prediction.shape)
        )


def is_propagating() -> bool:
    """Whether a model's value must now carry a draw of its error, which `drawn` adds."""
    return isinstance(ERROR_DRAW.value, _Draw)


def drawn(predict: Callable[[], _Prediction], model: Hashable, *grid: Any) -> _Prediction:
    """`predict()`, whose mean carries the draw if errors are being propagated.

    Calls of one `model` on one `grid` also share the error that is independent between outputs.
    """
    draw = ERROR_DRAW.value
    if not isinstance(draw, _Draw):
        return predict()
    with ERROR_DRAW(_NO_DRAW):
        prediction = predict()
        place = object() if is_traced(grid) else tuple(np.asarray(axis).tobytes() for axis in grid)
        return dataclasses.replace(prediction, mean=draw.displace(prediction, (model, place)))


def propagated(function: Callable[[], Any]) -> Prediction:
    """The result of `function()`, with the linearised error of every model that it calls."""
    listing = _Draw({}, np.zeros(_SHARED_NUMBERS))
    with ERROR_DRAW(listing):
        jax.eval_shape(lambda: function())
    sources = tuple(listing.numbers)
    ends = np.cumsum([count for _, count in sources], dtype=int)

    def result(for_vectors: Array, for_outputs: Array) -> Array:
        numbers = dict(zip(sources, jnp.split(for_vectors, ends), strict=False))
        with ERROR_DRAW(_Draw(numbers, for_outputs)):
            return jnp.asarray(function(), float)

    origin = jnp.zeros(ends.max(initial=0)), jnp.zeros(_SHARED_NUMBERS if listing.calls else 0)
    mean, (modes, patterns) = _value_and_derivatives(result, origin)
    independent = std_of_modes(jnp.ones(len(patterns)), patterns)
    error = Prediction.of_error(jnp.ones(len(modes)), modes, independent, sources)
    return error.about(mean, relative=False)


def _value_and_derivatives(
    function: Callable[[Array, Array], Array], origin: tuple[Array, Array]
) -> tuple[Array, tuple[Float[Array, "first *shape"], Float[Array, "second *shape"]]]:
    """The derivatives by the two arguments are kept apart, so that XLA can skip an unused one."""
    first, second = origin
    value, linear = jax.linearize(function, first, second)
    try:
        by_first = jax.vmap(linear, (0, None))(jnp.eye(len(first)), second)
        by_second = jax.vmap(linear, (None, 0))(first, jnp.eye(len(second)))
    except (TypeError, NotImplementedError):
        # A function with a custom_vjp, such as an ODE solver's, has only reverse-mode derivatives.
        jacobians = jax.jacrev(function, (0, 1))(first, second)
        by_first, by_second = (jnp.moveaxis(jacobian, -1, 0) for jacobian in jacobians)
    return value, (by_first, by_second)
