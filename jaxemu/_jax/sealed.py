"""Functions that JAX's transformations treat as one operation, under this module's rules.

Any float64 inside one survives `grad` and `vmap`, which would trace a bare `jax.enable_x64` block
again in float32. And a user's own `vmap` of one runs in cache-sized chunks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxemu._jax.chunks import vmap_in_chunks

_primitive = Primitive("sealed")
_primitive.multiple_results = True


def sealed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one operation. It must take all that is traced as an argument."""

    def operation(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        callers = jax.enable_x64.value

        def flat(*leaves: jax.Array) -> Any:
            with jax.enable_x64(callers):
                return function(*jax.tree.unflatten(structure, leaves))

        return _bind(flat, [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves])

    return operation


def _bind(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    with jax.enable_x64():
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), _primitive.bind(*operands, program=program)
    )


def _evaluate(*operands: jax.Array, program: Any) -> list[jax.Array]:
    with jax.enable_x64():
        return jaxpr_as_fun(program)(*operands)


def _lower(context: Any, *operands: Any, program: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(jaxpr_as_fun(program), multiple_results=True)(context, *operands)


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[int | None], *, program: Any) -> Any:
    mapped = {i: axis for i, axis in enumerate(axes) if axis is not None}
    if not mapped:
        results = _primitive.bind(*operands, program=program)
        return results, [None] * len(results)

    def in_chunks(*operands: Any) -> Any:
        rows = (jnp.moveaxis(operands[i], axis, 0) for i, axis in mapped.items())
        return vmap_in_chunks(_of_some(program, operands, list(mapped)), *rows)

    results = _bind(in_chunks, operands)
    return results, [0] * len(results)


def _of_some(program: Any, operands: Sequence[Any], varied: Sequence[int]) -> Callable[..., Any]:
    """The program as a function of the operands at the places `varied`."""

    def partial_program(*values: Any) -> Any:
        replaced = dict(zip(varied, values, strict=True))
        return jaxpr_as_fun(program)(*(replaced.get(i, x) for i, x in enumerate(operands)))

    return partial_program


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, program: Any) -> Any:
    varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def push_forward(*operands: Any) -> Any:
        point, direction = operands[: len(primals)], operands[len(primals) :]
        function = _of_some(program, point, varied)
        return jax.jvp(function, tuple(point[i] for i in varied), direction)[1]

    # Two calls, so that only the second is linear; XLA merges the work that they share.
    results = _primitive.bind(*primals, program=program)
    return results, _bind(push_forward, [*primals, *(tangents[i] for i in varied)])


def _transpose(cotangents: Sequence[Any], *operands: Any, program: Any) -> list[Any]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    filled = [ad.zeros_like_aval(x.aval) if i in linear else x for i, x in enumerate(operands)]

    def pull_back(*values: Any) -> Any:
        point, weights = values[: len(operands)], values[len(operands) :]
        _, vjp = jax.vjp(_of_some(program, point, linear), *(point[i] for i in linear))
        return vjp(list(weights))

    results = _bind(pull_back, [*filled, *map(ad.instantiate_zeros, cotangents)])
    by_place = dict(zip(linear, results, strict=True))
    return [by_place.get(i) for i in range(len(operands))]


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_primitive, _lower)
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
