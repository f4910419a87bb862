import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxemu import design
from jaxemu.design.arrays import orthogonal_array
from jaxemu.design.hypercubes import hypercube_from_array, latin_hypercube, symmetric_hypercube


def rows(text):
    return np.array([list(map(int, row)) for row in text.split()])


# Heitmann et al. (2009)
EQUATION_1 = rows("111 213 312 122 221 323 133 232 331")
EQUATION_3 = rows("123 419 735 256 541 867 378 694 982")
EQUATION_4 = rows("123 876 412 587 735 264 341 658")


def test_the_papers_designs_have_their_structure_and_no_other():
    assert design.is_orthogonal_array(EQUATION_1, strength=2)
    assert not design.is_orthogonal_array(EQUATION_1, strength=3)
    assert not design.is_latin_hypercube(EQUATION_1)

    assert design.is_latin_hypercube(EQUATION_3)
    assert design.is_orthogonal_array(EQUATION_3, strength=2, levels=3)
    assert not design.is_symmetric(EQUATION_3)

    assert design.is_latin_hypercube(EQUATION_4)
    assert design.is_symmetric(EQUATION_4)


def test_one_wrong_exchange_breaks_each_structure():
    def exchanged(array, i, j):
        array = array.copy()
        array[[i, j], 0] = array[[j, i], 0]
        return array

    assert not design.is_orthogonal_array(exchanged(EQUATION_1, 0, 1), 2)
    assert not design.is_orthogonal_array(exchanged(EQUATION_3, 0, 1), 2, levels=3)
    assert not design.is_symmetric(exchanged(EQUATION_4, 0, 2))


@given(st.integers(2, 60), st.integers(1, 8), st.integers(0, 99))
def test_random_hypercubes_of_any_size(n, d, seed):
    rng = np.random.default_rng(seed)
    assert design.is_latin_hypercube(latin_hypercube(n, d, rng))
    symmetric = symmetric_hypercube(n, d, rng)
    assert design.is_latin_hypercube(symmetric)
    assert design.is_symmetric(symmetric)


@pytest.mark.parametrize(
    ("n", "d", "s", "strength"),
    [
        *[(s * s, s + 1, s, 2) for s in (2, 3, 4, 5, 7, 8, 9, 16)],
        *[(2 * s * s, 2 * s + 1, s, 2) for s in (3, 5, 7, 9)],
        *[(n, n - 1, 2, 2) for n in (8, 12, 20, 28)],
        *[(s**3, s + 1, s, 3) for s in (2, 3, 5, 7)],
        (27, 13, 3, 2),
        (36, 3, 6, 2),
        (48, 5, 4, 2),
        (144, 4, 12, 2),
        (16, 8, 2, 3),
        (24, 12, 2, 3),
        (64, 6, 4, 3),
        (81, 8, 3, 3),
        (216, 4, 6, 3),
    ],
)
def test_orthogonal_arrays_of_the_known_sizes(n, d, s, strength):
    rng = np.random.default_rng(0)
    array = orthogonal_array(n, d, strength, rng)
    assert array.shape == (n, d)
    assert array.max() + 1 == s
    assert design.is_orthogonal_array(array, strength)
    hypercube = hypercube_from_array(array, rng)
    assert design.is_latin_hypercube(hypercube)
    np.testing.assert_array_equal(hypercube // (n // s), array)


@given(st.integers(4, 200), st.integers(3, 9), st.sampled_from([2, 3]))
def test_every_size_is_built_or_names_sizes_that_are(n, d, strength):
    rng = np.random.default_rng(0)
    try:
        sizes = [len(orthogonal_array(n, d, strength, rng))]
    except ValueError as error:
        words = str(error).split("sizes are")[1].split()
        sizes = [int(word) for word in words if word.isdigit()]
    assert sizes
    for size in sizes:
        assert design.is_orthogonal_array(orthogonal_array(size, d, strength, rng), strength)


def test_an_impossible_size_names_its_neighbours():
    with pytest.raises(ValueError, match=r"36 \(3 levels\) and 40 \(2 levels\)"):
        orthogonal_array(37, 5, 2, np.random.default_rng(0))
