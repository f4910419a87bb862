import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxemu import Range, Space

SPACE = Space(
    {
        "omega_b": Range(0.0215, 0.0235, "log", hint="Multiply by h^2."),
        "w_0": (-1.3, -0.7),
        "w_a": Range(-2.5, -0.1, 0.25, plus={"w_0": 1}),
    }
)
POINT = {"omega_b": 0.022, "w_0": -1.0, "w_a": 0.0}


@st.composite
def spaces(draw):
    ranges = {}
    for name in "abc"[: draw(st.integers(1, 3))]:
        low = 10 ** draw(st.floats(-9, 9))
        limits = sorted(
            draw(st.sampled_from([1, -1])) * low * np.array([1, draw(st.floats(1.1, 1e3))])
        )
        ranges[name] = Range(*limits, draw(st.sampled_from([None, "log", 0.25, -1.0, 2.0])))
    return Space(ranges)


@given(spaces(), st.integers(0, 99))
def test_the_unit_cube_maps_onto_the_domain_and_back(space, seed):
    unit = np.random.default_rng(seed).random((20, len(space.names)))
    assert space.contains(space.from_unit(unit)).all()
    np.testing.assert_allclose(space.to_unit(space.from_unit(unit)), unit, atol=1e-8)
    assert space.contains(space.corners().astype(np.float32)).all()
    assert space.contains(space.sample(20, seed)).all()


def test_transforms_follow_their_formulas():
    expected = [
        np.log(0.022 / 0.0215) / np.log(0.0235 / 0.0215),
        0.5,
        (2.5**0.25 - 1) / (2.5**0.25 - 0.1**0.25),
    ]
    np.testing.assert_allclose(SPACE.to_unit(POINT), expected)
    np.testing.assert_allclose(jax.jit(SPACE.to_unit)(POINT), expected, atol=1e-5)


def test_a_domain_that_is_no_box_is_sampled_uniformly_under_a_normalised_prior():
    np.testing.assert_allclose(SPACE.bounds[2], [-1.8, 1.2])
    theta = SPACE.sample(2000)
    assert stats.kstest(theta[:, 1] + theta[:, 2], stats.uniform(-2.5, 2.4).cdf).pvalue > 0.01
    box = np.random.default_rng(0).uniform(*SPACE.bounds.T, (40_000, 3))
    mass = np.exp(SPACE.log_prior(box)).mean() * np.ptp(SPACE.bounds, axis=1).prod()
    assert mass == pytest.approx(1, abs=0.01)


def test_corners_stay_inside_when_traced_in_float32():
    assert (jax.jit(SPACE.guard)(SPACE.corners()) == 1).all()


def test_columns_are_matched_by_name():
    table = np.array([(0.0, 0.022, -1.0)], dtype=[("w_a", "f8"), ("omega_b", "f8"), ("w_0", "f8")])
    np.testing.assert_array_equal(SPACE.stack(table), [[0.022, -1, 0]])
    assert SPACE.stack(POINT | {"w_0": np.full((4, 1), -1), "w_a": [0, 0.1]}).shape == (4, 2, 3)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (POINT | {"omega_b": 0.049}, r"omega_b = 0.049 is outside .*0.0215, 0.0235.*h\^2"),
        (POINT | {"w_a": 1.1}, r"w_0 \+ w_a = 0.1 is outside"),
        (POINT | {"w_a": np.nan}, "w_a = nan"),
        (POINT | {"w_0": [-1, -2]}, r"w_0 = -2 \(row 1\)"),
        (POINT | {"w0": 1}, "Unknown parameter 'w0'. Did you mean 'w_0'"),
        ({"w_0": -1}, "Missing parameters: omega_b, w_a"),
        (POINT | {"w_0": "-1"}, "real numbers"),
        (POINT | {"w_0": [-1, -1], "w_a": [0, 0, 0]}, "do not broadcast"),
        ([0.022, -1], r"shape \(..., 3\)"),
        ([[0.022, -1, 0], [0.022]], "equal length"),
    ],
)
def test_bad_parameters_are_refused_with_the_cause(params, message):
    with pytest.raises(ValueError, match=message):
        SPACE.stack(params)


def test_a_concrete_value_beside_traced_ones_is_still_checked():
    with pytest.raises(ValueError, match=r"omega_b = 0\.049"):
        jax.jit(lambda w: SPACE.stack(POINT | {"omega_b": 0.049, "w_0": w}))(-1.0)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({}, "mapping"),
        ({"a": (1, 1)}, "Parameter a: the limits"),
        ({"a": (0, np.inf)}, "finite"),
        ({"a": 3}, r"give \(low, high\)"),
        ({"a": (0, 1, "log")}, "exclude zero"),
        ({"a": (1, 2, "cube")}, "transform"),
        ({"a": Range(0, 1, plus={"b": 1})}, "`plus` names 'b'"),
        ({" ": (0, 1)}, "blank"),
        ({str(i): (0, 1) for i in range(101)}, "1 to 100"),
    ],
)
def test_bad_spaces_are_refused(ranges, message):
    with pytest.raises(ValueError, match=message):
        Space(ranges)


@pytest.mark.parametrize(
    ("given", "known", "meant"),
    [
        ("x_1", "x1", True),
        ("omgea_m", "omega_m", True),
        ("sigam_8", "sigma_8", True),
        ("temmperature", "temperature", True),
        ("x2", "x1", False),
        ("bin_12", "bin_1_2", False),
        ("omega_c", "omega_m", False),
        ("Omega_m", "omega_m", False),
        ("omegabh2", "omegah2", False),
        ("beta_IA", "eta_IA", False),
        ("log_mass", "mass", False),
        ("radius_max", "radius_min", False),
        ("stressxy", "stressyx", False),
    ],
)
def test_only_another_spelling_of_the_same_name_is_suggested(given, known, meant):
    with pytest.raises(ValueError, match=f"The parameters are {known}") as error:
        Space({known: (0, 1)}).stack({given: 0.5})
    assert ("Did you mean" in str(error.value)) == meant


# Goku's dark energy: a box, less the triangle where w_0 + w_a > -0.2
CUT = Space(
    {"w_0": (-1.3, 0.25), "w_a": Range(-4.3, -0.2, 0.25, plus={"w_0": 1}, alone=(-3.0, 0.5))}
)


def test_a_box_with_a_corner_cut_off_has_both_limits():
    points = np.random.default_rng(0).uniform([-1.5, -5], [0.5, 2], (4000, 2))
    w_0, w_a = points.T
    inside = (abs(w_0 + 0.525) <= 0.775) & (abs(w_a + 1.25) <= 1.75) & (w_0 + w_a <= -0.2)
    np.testing.assert_array_equal(CUT.contains(points), inside)
    np.testing.assert_array_equal(np.isfinite(jax.jit(CUT.guard)(points)), inside)
    np.testing.assert_allclose(CUT.bounds, [[-1.3, 0.25], [-3, 0.5]])
    with pytest.raises(ValueError, match=r"^w_a = 0.8 .*\[-3, 0.5\]"):
        CUT.stack({"w_0": -1.2, "w_a": 0.8})
    with pytest.raises(ValueError, match=r"^w_0 \+ w_a = 0.3 "):
        CUT.stack({"w_0": 0.0, "w_a": 0.3})


def test_a_cut_box_is_sampled_evenly():
    area = 1.55 * 3.5 - 0.95**2 / 2
    assert CUT.log_prior([-1.0, 0.0]) == pytest.approx(-np.log(area), abs=1e-5)
    points = CUT.sample(20_000)
    assert CUT.contains(points).all()
    assert (points[:, 1] < -1).mean() == pytest.approx(1.55 * 2 / area, abs=0.01)


def test_the_cube_is_spread_over_a_cut_box():
    unit = np.random.default_rng(0).random((500, 2))
    assert CUT.contains(np.r_[CUT.from_unit(unit), CUT.corners()]).all()
    spread = CUT.spread(unit)
    np.testing.assert_allclose(CUT.to_unit(CUT.from_unit(spread)), spread, atol=1e-12)
    assert len(np.unique(CUT.from_unit(spread)[:, 1])) == 500  # none is piled up on an edge


def test_limits_that_leave_no_room_are_refused():
    with pytest.raises(ValueError, match="Narrow that range"):
        Space({"a": (0, 5), "b": Range(0, 1, plus={"a": 1}, alone=(-1, 1))})
    with pytest.raises(ValueError, match="has `plus`"):
        Range(0, 1, alone=(0, 1))
