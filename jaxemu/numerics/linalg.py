"""Factorisations and triangular solves that are safe in any batch. Leading axes broadcast.

On a CPU, jaxlib shares a stack of matrices among XLA's threads, and one of those same threads waits
for the results. If every thread is waiting in such a call, the program hangs for ever. With two
cores, two calls are enough. Here LAPACK gets one matrix at a time, also under `vmap` and in
derivatives of every order. An accelerator gets the whole stack.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.precision import matmul


def cholesky(matrix: Float[ArrayLike, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """The lower Cholesky factor; NaN where the matrix is not positive definite."""
    matrix = jnp.asarray(matrix, jnp.result_type(matrix, float))
    return _cholesky.bind((matrix + matrix.mT) / 2)[0]


def qr(
    matrix: Float[Array, "*batch m n"],
) -> tuple[Float[Array, "*batch m n"], Float[Array, "*batch n n"]]:
    """Q with orthonormal columns and upper triangular R, whose product is `matrix`; m >= n."""
    basis, upper = _qr.bind(matrix)
    return basis, upper


def qr_triangle(matrix: Float[Array, "*batch m n"]) -> Float[Array, "*batch n n"]:
    """The R of `qr` alone, in half the time."""
    return _triangle.bind(matrix)[0]


def solve_lower(
    lower: Float[ArrayLike, "*batch n n"],
    columns: Float[ArrayLike, "*batch n k"],
    *,
    transposed: bool = False,
    unit_diagonal: bool = False,
) -> Float[Array, "*batch n k"]:
    """L^-1 columns, or L^-T columns if `transposed`, where L is the lower triangle of `lower`."""
    dtype = jnp.result_type(lower, columns, float)
    operands = [jnp.asarray(x, dtype) for x in (lower, columns)]

    def solve(lower: Array, columns: Array) -> Array:
        return _solve.bind(lower, columns, transposed=transposed, unit_diagonal=unit_diagonal)[0]

    return jnp.vectorize(solve, signature="(n,n),(n,k)->(n,k)")(*operands)


def _stacked(name: str, operation: Callable[..., Sequence[Array]]) -> Primitive:
    """`operation` as a JAX primitive, on stacks of matrices that have the same leading axes."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def in_turn(*stacks: Array, **options: bool) -> Sequence[Array]:
        batch = stacks[0].shape[:-2]
        if math.prod(batch) <= 1:
            return operation(*stacks, **options)
        flat = [jax.lax.collapse(stack, 0, len(batch)) for stack in stacks]
        results = jax.lax.map(lambda matrices: operation(*matrices, **options), flat)
        return [result.reshape(batch + result.shape[1:]) for result in results]

    def types(*stacks: Any, **options: bool) -> Any:
        return jax.make_jaxpr(partial(_by_device, operation, **options))(*stacks).out_avals

    def eager(*stacks: Array, **options: bool) -> Any:
        with jax.disable_jit(False):
            return compiled(*stacks, **options)

    compiled = jax.jit(
        lambda *stacks, **options: primitive.bind(*stacks, **options),
        static_argnames=("transposed", "unit_diagonal"),
    )
    primitive.def_impl(eager)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(partial(_by_device, operation)))
    mlir.register_lowering(primitive, mlir.lower_fun(partial(_by_device, in_turn)), platform="cpu")
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    return primitive


def _by_device(function: Callable[..., Any], *stacks: Array, **options: bool) -> Any:
    """Where a stack is split over an explicit mesh, each device works on its own matrices."""
    for sharding in (jax.typeof(stack).sharding for stack in stacks):
        if any(leading := tuple(sharding.spec)[:-2]):
            spec = jax.P(*leading, None, None)
            with jax.sharding.use_abstract_mesh(sharding.mesh):
                local = jax.shard_map(partial(function, **options), out_specs=spec)
                return local(*(jax.reshard(stack, spec) for stack in stacks))
    return function(*stacks, **options)


def _batch(
    primitive: Primitive, axis: Any, stacks: Sequence[Array], places: Sequence[Any], **options: bool
) -> Any:
    """The rule for `vmap`: the mapped axis becomes the first axis of every stack."""
    if all(place is None for place in places):
        results = primitive.bind(*stacks, **options)
        return results, [None] * len(results)
    if places[0] is None:  # one matrix solves the whole batch, taken as further columns
        columns = jnp.moveaxis(stacks[1], places[1], -1)
        (solved,) = primitive.bind(stacks[0], jax.lax.collapse(columns, -2), **options)
        return [solved.reshape(columns.shape)], [columns.ndim - 1]
    stacks = [
        jnp.broadcast_to(x, (axis.size, *x.shape)) if place is None else jnp.moveaxis(x, place, 0)
        for x, place in zip(stacks, places, strict=True)
    ]
    results = primitive.bind(*stacks, **options)
    return results, [0] * len(results)


def _lapack_solve(lower: Array, columns: Array, transposed: bool, unit_diagonal: bool) -> Any:
    solved = jax.lax.linalg.triangular_solve(
        lower,
        columns,
        left_side=True,
        lower=True,
        transpose_a=transposed,
        unit_diagonal=unit_diagonal,
    )
    return [solved]


def _cholesky_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    # L^-1 dC L^-T is the sum of the lower triangular L^-1 dL and its transpose.
    (lower,) = _cholesky.bind(*primals)
    both = solve_lower(lower, solve_lower(lower, tangents[0]).mT)
    return [lower], [matmul(lower, (jnp.tril(both) + jnp.tril(both, -1)) / 2)]


def _qr_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    # Q^T dA R^-1 is the sum of the antisymmetric Q^T dQ and the upper triangular dR R^-1.
    basis, upper = qr(*primals)
    moved = solve_lower(upper.mT, tangents[0].mT).mT
    both = matmul(basis.mT, moved)
    triangle = jnp.triu(both) + jnp.tril(both, -1).mT
    return [basis, upper], [moved - matmul(basis, triangle), matmul(triangle, upper)]


def _triangle_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    values, changes = _qr_jvp(primals, tangents)
    return values[1:], changes[1:]


def _solve_jvp(primals: Sequence[Array], tangents: Sequence[Any], **options: bool) -> Any:
    (solved,) = _solve.bind(*primals, **options)
    of_lower, of_columns = tangents
    terms = [] if isinstance(of_columns, ad.Zero) else [of_columns]
    if not isinstance(of_lower, ad.Zero):
        change = jnp.tril(of_lower, -1 if options["unit_diagonal"] else 0)
        terms.append(-matmul(change.mT if options["transposed"] else change, solved))
    return [solved], _solve.bind(primals[0], sum(terms[1:], terms[0]), **options)


def _solve_transpose(
    cotangents: Sequence[Any], lower: Array, _: Any, *, transposed: bool, unit_diagonal: bool
) -> Any:
    weights = ad.instantiate_zeros(cotangents[0])
    pulled = solve_lower(lower, weights, transposed=not transposed, unit_diagonal=unit_diagonal)
    return [None, pulled]


_cholesky = _stacked(
    "safe_cholesky", lambda matrix: [jax.lax.linalg.cholesky(matrix, symmetrize_input=False)]
)
_qr = _stacked("safe_qr", partial(jax.lax.linalg.qr, full_matrices=False))
_triangle = _stacked("safe_triangle", lambda matrix: [jnp.linalg.qr(matrix, mode="r")])
_solve = _stacked("safe_solve", _lapack_solve)
ad.primitive_jvps[_cholesky] = _cholesky_jvp
ad.primitive_jvps[_qr] = _qr_jvp
ad.primitive_jvps[_triangle] = _triangle_jvp
ad.primitive_jvps[_solve] = _solve_jvp
ad.primitive_transposes[_solve] = _solve_transpose
