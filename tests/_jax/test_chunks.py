import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.sealed import sealed


def wide(row):
    """A megabyte on the way from 512 numbers to 512."""
    return jnp.sort(jnp.outer(row, row), axis=0)[-1]


@pytest.mark.parametrize("batched", [lambda rows: over_rows(wide, rows), jax.vmap(sealed(wide))])
@pytest.mark.users_compiler
def test_a_batch_of_wide_rows_is_right_to_its_last_row_in_bounded_memory(batched):
    rows = np.random.default_rng(0).random((43, 512), np.float32)
    program = jax.jit(batched).lower(rows).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20 * 2**20
    np.testing.assert_allclose(program(rows), rows * rows.max(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("rows", [9, 129, 2049, 20_011])
def test_overlapping_blocks_count_each_row_once(rows):
    x = np.random.default_rng(0).random((rows, 2), np.float32)
    squares, pull_back = jax.vjp(lambda x: over_rows(jnp.square, x), x)
    np.testing.assert_array_equal(squares, x * x)
    np.testing.assert_array_equal(pull_back(np.ones_like(x))[0], 2 * x)
