"""The checks of a call to a `PowerFunction`, and the pure functions that answer it."""

from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.tracing import is_traced
from jaxemu.core.checks import as_floats
from jaxemu.core.model import call
from jaxemu.core.moving_prediction import predict_rows
from jaxemu.core.prediction import Prediction
from jaxemu.core.space import Parameters
from jaxemu.cosmo.power.tails import K_LIMITS, Z_LIMITS
from jaxemu.cosmo.power.terms import UNITS, Query, Term, check_axis
from jaxemu.emulator.surface import combined

if TYPE_CHECKING:
    from jaxemu.cosmo.power.function import PowerFunction

_EXTEND = "`extended()` continues the spectrum beyond it."


class Request(NamedTuple):
    """The static options of a call. If `paired`, k has one row for each redshift."""

    units: str
    linear: bool = False
    paired: bool = False


def evaluate(model: "PowerFunction", params: Parameters, k: Any, z: Any, request: Request) -> Array:
    """Check the input, and compute the values under jit."""
    theta = _stack(model, params, request)
    k, z = checked_points(model, theta, k, z, request)
    return call(_with_request(rows_of_values, request), model, theta, k, z)


def predict(
    model: "PowerFunction", params: Parameters, k: Any, z: Any, request: Request
) -> Prediction:
    """Check the input, and compute the values and their error under jit."""
    theta = _stack(model, params, request)
    k, z = checked_points(model, theta, k, z, request)
    return predict_rows(_with_request(_prediction, request), model, theta, k, z)


def _stack(model: "PowerFunction", params: Parameters, request: Request) -> Any:
    return model.parameters.stack(params, model.spare_names(True) if request.linear else ())


def _terms(model: "PowerFunction", request: Request) -> tuple[Term, ...]:
    return model.terms_for(True) if request.linear else model.terms


def checked_points(model: "PowerFunction", theta: Any, k: Any, z: Any, request: Request) -> Any:
    """k and z as floats, refused if concrete and out of range. `theta` may be None."""
    if not isinstance(request.units, str) or request.units not in UNITS:
        raise ValueError(f'units must be "1/Mpc" or "h/Mpc"; got {request.units!r}.')
    k, z, terms = as_floats(k, "k"), as_floats(z, "z"), _terms(model, request)
    if request.paired and (k.ndim != 2 or z.shape != k.shape[:1]):
        raise ValueError(f"k must be (nz, nk) and z (nz,); got shapes {k.shape} and {z.shape}.")
    if not request.paired and max(k.ndim, z.ndim) > 1:
        raise ValueError(
            f"k and z must be numbers or vectors; got shapes {k.shape} and {z.shape}. `along` "
            "takes one row of k for each redshift."
        )
    for term in terms:
        k_range, z_range, advice = _limits(model, term)
        if not isinstance(z, jax.core.Tracer):
            check_axis("z", np.asarray(z), z_range, "", advice)
        if term.units != request.units:
            model.parameters.require(["h"], f"Converting from {term.units} to {request.units}")
        elif not isinstance(k, jax.core.Tracer):
            check_axis("k", np.asarray(k), k_range, f" {term.units}", advice)
    if theta is not None:
        check_cosmology(model, theta, k, request)
    return k, z


def check_cosmology(model: "PowerFunction", theta: Any, k: Any, request: Request) -> None:
    """The checks that depend on derived parameters: borrowed domains, and k in other units."""
    terms = [term for term in _terms(model, request) if term.domain or term.units != request.units]
    if not terms or isinstance(theta, jax.core.Tracer):
        return
    values = model.parameters.values(np.asarray(theta))
    for term in terms:
        if term.domain is not None:
            term.domain.stack({name: values[name] for name in term.domain.names})
        if (
            term.units != request.units
            and not is_traced((k, values["h"]))
            and theta.size
            and k.size
        ):
            scale = np.asarray(Query(values, k, k, request.units).k_unit(term.units))
            ends = np.outer([scale.min(), scale.max()], [np.min(k), np.max(k)])
            k_range, _, advice = _limits(model, term)
            advice = f"It was given in {request.units}. {advice}"
            check_axis("k", ends, k_range, f" {term.units}", advice)


def _limits(model: "PowerFunction", term: Term) -> tuple[Any, Any, str]:
    return (K_LIMITS, Z_LIMITS, "") if model.tails else (term.k_range, term.z_range, _EXTEND)


@cache
def _with_request(function: Any, request: Request) -> Any:
    return partial(function, request=request)


def _query(model: "PowerFunction", row: Array, k: Array, z: Array, request: Request) -> Query:
    rows = k if request.paired else k.reshape(1, k.size)
    return Query(model.parameters.values(row), rows, z.ravel(), request.units)


def _value(model: "PowerFunction", row: Array, k: Array, z: Array, request: Request) -> Array:
    query = _query(model, row, k, z, request)
    logs = [
        term.extended_log(query, model.tails) if model.tails else term.log(query)
        for term in _terms(model, request)
    ]
    logs += [] if request.linear else [factor.log(query) for factor in model.factors]
    value = jnp.exp(sum(logs[1:], logs[0])) * model.space.guard(row)
    return value.reshape(k.shape if request.paired else z.shape + k.shape)


def rows_of_values(model: "PowerFunction", theta: Array, k: Any, z: Any, request: Request) -> Array:
    """The values for each row of `theta`, unchecked and not jitted."""
    return over_rows(lambda row: _value(model, row, k, z, request), theta)


def _prediction(
    model: "PowerFunction", row: Array, k: Array, z: Array, request: Request
) -> Prediction:
    query = _query(model, row, k, z, request)
    terms = _terms(model, request)
    spreads = [term.spread(query, model.tails is not None) for term in terms]
    if model.tails:
        spreads += [term.tail_error(query, model.parameters) for term in terms]
    return combined(spreads).around(_value(model, row, k, z, request), relative=True)
