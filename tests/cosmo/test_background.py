import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import hyp2f1

from jaxemu.cosmo import background, coyote, hubble_from_cmb
from jaxemu.cosmo.parameters import Cosmology

Z = np.array([0.01, 0.5, 2.0, 5.0, 30.0])
# Heitmann et al. (2009), Table 2, models 0 to 37
TABLE_2_H = """
    .7200 .5977 .5970 .6763 .7204 .7669 .7040 .6189 .7218 .6127 .6695 .7177 .7396 .6107 .6688 .7737
    .7929 .6305 .7136 .8120 .6442 .7601 .6736 .8694 .8380 .5724 .6931 .6387 .6189 .7067 .6626 .6394
    .7901 .7286 .6510 .6100 .6421 .7313"""
TABLE_2_GPC = """
    14.24 13.59 13.80 14.10 13.99 14.11 13.66 14.31 13.84 13.93 13.98 13.82 14.43 13.77 13.74 13.89
    14.40 13.94 14.22 14.24 14.27 14.14 13.70 14.48 14.21 13.76 14.05 14.04 13.66 14.32 14.37 13.62
    14.47 13.96 13.71 13.77 14.41 13.71"""


@given(
    omega_m=st.floats(0.08, 0.28), h=st.floats(0.55, 0.9), w_0=st.floats(-1.5, -0.6),
    early_w=st.floats(-2.5, -0.01),
)  # fmt: skip
def test_distances_and_growth_match_pyccl(by_ccl, omega_m, h, w_0, early_w):
    params = {"omega_m": omega_m, "h": h, "w_0": w_0, "w_a": early_w - w_0}
    oracle = by_ccl.ccl_cosmology(params | {"omega_b": 0.02, "n_s": 1, "sigma_8": 0.8})
    a = 1 / (1 + Z)
    for ours, theirs in [
        (background.comoving_distance, oracle.comoving_radial_distance(a)),
        (background.angular_diameter_distance, oracle.angular_diameter_distance(a)),
        (background.luminosity_distance, oracle.luminosity_distance(a)),
        (background.hubble_rate, 100 * h * oracle.h_over_h0(a)),
        (background.growth_factor, oracle.growth_factor(a)),
        (background.growth_rate, oracle.growth_rate(a)),
    ]:
        np.testing.assert_allclose(ours(params, Z), theirs, rtol=1e-3, err_msg=ours.__name__)


def test_growth_has_its_closed_form_without_radiation(x64):
    a = 1 / (1 + Z)
    growth = jax.jit(background.growth_of)(Cosmology(0.14, 0.7, omega_r=0.0), Z)
    np.testing.assert_allclose(growth, a * hyp2f1(1 / 3, 1, 11 / 6, -2.5 * a**3), rtol=1e-5)


def test_table_2():
    omega_m, omega_b, _, w_0, _ = np.vstack([coyote.MODEL_0, coyote.DESIGN]).T
    h, distance = (np.array(table.split(), float) for table in (TABLE_2_H, TABLE_2_GPC))
    np.testing.assert_allclose(hubble_from_cmb(omega_m, omega_b, w_0), h, atol=0.002)
    ours = background.last_scattering_distance(omega_m, omega_b) / 1000
    np.testing.assert_allclose(ours, distance, atol=0.015)


def test_the_root_carries_two_derivatives(check_derivatives):
    point = {"omega_m": 0.13, "omega_b": 0.022, "w_0": -1.0}
    direction = {"omega_m": -0.02, "omega_b": 0.002, "w_0": -0.3}
    check_derivatives(lambda params: hubble_from_cmb(**params), point, direction, step=0.1)


def test_no_h_fits_a_dense_universe():
    with pytest.raises(ValueError, match=r"No h .* omega_m = 0.3,"):
        hubble_from_cmb(0.3, 0.022)
    assert np.isnan(jax.jit(hubble_from_cmb)(0.3, 0.022))


def test_the_future_is_refused():
    with pytest.raises(ValueError, match=r"z = -0\.5 is outside"):
        background.comoving_distance({"omega_m": 0.14, "h": 0.7}, [0, -0.5])
