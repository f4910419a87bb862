import jax
import numpy as np
import pytest
from scipy.stats import qmc, rankdata

from jaxemu import design
from jaxemu.cosmo import coyote
from jaxemu.design.hypercubes import on_edges, symmetric_hypercube
from jaxemu.design.search import _walk


def test_figure_13():
    diagonal = np.array([[0, 0], [1, 1], [2, 2], [3, 3]]) / 3
    exchanged = np.array([[1, 0], [0, 1], [3, 2], [2, 3]]) / 3
    assert design.AverageDistance()(diagonal) == pytest.approx(2.167, abs=5e-4)
    assert design.AverageDistance()(exchanged) == pytest.approx(1.947, abs=5e-4)


def test_table_1_however_its_ties_are_broken():
    """The table's rounding leaves ties in omega_b; each way to rank them scores differently."""
    rng = np.random.default_rng(0)
    untied = coyote.DESIGN + 1e-9 * rng.random((100, 37, 5))
    scores = [design.Projection()(unit) for unit in (rankdata(untied, axis=1) - 1) / 36]
    np.testing.assert_allclose(scores, 3.504, atol=0.025)


def test_the_projection_average_is_a_power_mean_of_its_projections():
    x = np.random.default_rng(0).random((9, 3))
    single = design.AverageDistance(p=1, power=3)
    cubes = [single(x[:, axes]) ** 3 for axes in [(0, 1), (0, 2), (1, 2), (0, 1, 2)]]
    assert design.Projection(1, 3, (2, 3))(x) == pytest.approx(np.mean(cubes) ** (1 / 3))


def test_the_kriging_criteria_match_brute_force():
    x, grid = np.random.default_rng(0).random((8, 2)), qmc.Sobol(2, rng=0).random(2**14)

    def correlation(a):
        return np.exp(-((a[:, None] - x) ** 2).sum(-1) / (2 * 0.3**2))

    matrix, cross = correlation(x) + 1e-4 * np.eye(8), correlation(grid)
    variance = 1 - np.sum(cross * np.linalg.solve(matrix, cross.T).T, axis=1)
    assert design.IntegratedError(0.3)(x) == pytest.approx(variance.mean(), rel=1e-3)
    assert design.Entropy(0.3)(x) == pytest.approx(-np.linalg.slogdet(matrix)[1])


PAIRS = 9 * 8 / 2


@pytest.mark.parametrize(
    ("criterion", "symmetric", "followed"),
    [
        (design.AverageDistance(1.5, 2), False, lambda score: PAIRS * score**2),
        (design.Projection(dimensions=(1, 2, 3)), True, lambda score: 7 * PAIRS * score),
        (design.Entropy(), False, lambda score: score),
        (design.IntegratedError(), True, lambda score: score),
    ],
)
def test_incremental_changes_add_up_to_the_change_in_the_score(criterion, symmetric, followed):
    rng = np.random.default_rng(1)
    start = symmetric_hypercube(9, 3, rng)
    steps = rng.integers(3, size=60), rng.integers(9, size=(60, 1, 2)), np.full((60, 1), np.inf)
    with jax.enable_x64():
        end, changes = map(np.asarray, _walk(criterion, symmetric, start.T, steps))
    before, after = (followed(criterion(on_edges(levels))) for levels in (start, end.T))
    assert changes.sum() == pytest.approx(after - before, rel=1e-6)
    assert design.is_symmetric(end.T) == symmetric


def test_criteria_refuse_physical_values_and_bad_settings():
    with pytest.raises(ValueError, match="to_unit"):
        design.smallest_distance([[0.0, 70.0], [1.0, 60.0]])
    with pytest.raises(ValueError, match="at least 1"):
        design.AverageDistance(p=0.5)
    assert design.AverageDistance()([[0.5, 0.5], [0.5, 0.5]]) == np.inf
