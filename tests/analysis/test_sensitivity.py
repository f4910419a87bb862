import jax.numpy as jnp
import numpy as np
import pytest

from jaxemu import Range, Space, analysis

CUBE = Space(dict.fromkeys("xyz", (-np.pi, np.pi)))


def ishigami(theta):
    x, y, z = theta.T
    return np.sin(x) + 7 * np.sin(y) ** 2 + 0.1 * z**4 * np.sin(x)


@pytest.mark.parametrize("seed", range(5))
def test_sobol_indices_of_the_ishigami_function(seed):
    alone = np.array([(1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0])
    together = 0.01 * np.pi**8 * (1 / 18 - 1 / 50)
    variance = alone.sum() + together
    first, total = analysis.sobol_indices(ishigami, CUBE, seed=seed)
    np.testing.assert_allclose(first, alone / variance, atol=0.02)
    np.testing.assert_allclose(
        total, (alone + together * np.array([1, 0, 1])) / variance, atol=0.02
    )


def test_each_output_has_its_own_indices_whatever_its_offset():
    def outputs(theta):
        x, y, z = theta.T
        return np.stack([1e9 + x + 2 * y, 1e-20 * z, np.full_like(x, 0.1)], axis=-1)

    for indices in analysis.sobol_indices(outputs, CUBE, n=1000):
        np.testing.assert_allclose(indices.T, [[0.2, 0.8, 0], [0, 0, 1], [0, 0, 0]], atol=0.01)


def test_a_product_is_additive_in_its_logarithm():
    indices = analysis.sobol_indices(lambda theta: np.exp(theta.sum(1)), CUBE, log=True)
    np.testing.assert_allclose(indices, 1 / 3, atol=0.01)
    with pytest.raises(ValueError, match="positive"):
        analysis.sobol_indices(ishigami, CUBE, log=True)


def test_sweeps_move_one_parameter_across_its_range():
    found = analysis.sweeps(ishigami, CUBE, at={"x": 1, "y": 0, "z": 0}, points=5)
    steps = np.linspace(-np.pi, np.pi, 5)
    np.testing.assert_allclose(found.values, [steps] * 3, atol=1e-12)
    np.testing.assert_allclose(found.at_centre, np.sin(1))
    np.testing.assert_allclose(found.outputs[2], np.sin(1) * (1 + 0.1 * steps**4))


def test_sweeps_stay_inside_a_slanted_domain():
    space = Space({"w_0": (-1.3, -0.7), "w_a": Range(-2.5, -0.4, plus={"w_0": 1})})
    assert analysis.sweeps(space.contains, space).outputs.all()


def test_derivatives_match_the_closed_form():
    def powers(theta):
        return theta[:, :1] ** jnp.array([[1.0, 2.0]]) * theta[:, 1:] ** 3

    space = Space({"a": (1, 3), "b": (2, 6)})
    np.testing.assert_allclose(analysis.derivatives(powers, space), [[64, 256], [96, 192]], 1e-6)
    logarithmic = analysis.derivatives(powers, space, at=[1, 2], log=True)
    np.testing.assert_allclose(logarithmic, [[1, 2], [1.5, 1.5]], 1e-6)
    with pytest.raises(ValueError, match="Space"):
        analysis.derivatives(powers)


def test_an_empty_output_affects_no_other():
    def outputs(theta):
        return jnp.where(jnp.array([False, True]), jnp.nan, theta[:, :1] + 2 * theta[:, 1:2])

    expected = [[0.2, np.nan], [0.8, np.nan], [0, np.nan]]
    np.testing.assert_allclose(analysis.sobol_indices(outputs, CUBE).total, expected, atol=0.01)
    slopes = analysis.derivatives(outputs, CUBE)
    np.testing.assert_allclose(slopes, [[1, np.nan], [2, np.nan], [0, np.nan]])
    with pytest.raises(ValueError, match="finite"):
        analysis.sobol_indices(lambda theta: np.where(theta > 3, np.nan, theta), CUBE)
