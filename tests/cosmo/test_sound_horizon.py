import camb
import jax
import numpy as np
import pytest

from jaxemu import cosmo
from jaxemu.cosmo import background

PLANCK = {"omega_c": 0.12, "omega_b": 0.0224, "H0": 67.4, "m_nu": 0.06}


def camb_background(params, species):
    settings = camb.set_params(
        H0=params["H0"],
        ombh2=params["omega_b"],
        omch2=params["omega_c"],
        mnu=params["m_nu"],
        num_massive_neutrinos=species,
        nnu=params.get("N_eff", 3.044),
        w=params.get("w_0", -1),
        wa=params.get("w_a", 0),
        dark_energy_model="ppf",
    )
    return camb.get_background(settings)


@pytest.mark.parametrize(
    ("change", "species"),
    [
        ({}, 1),
        ({}, 3),
        ({"m_nu": 0.0}, 3),
        ({"m_nu": 0.9, "omega_c": 0.07, "omega_b": 0.029, "H0": 88.0}, 3),
        ({"omega_c": 0.27, "omega_b": 0.015, "H0": 56.0, "N_eff": 4.4}, 3),
        ({"w_0": 1.0, "w_a": -3.0}, 3),  # corners of DESI's prior
        ({"w_0": 1.0, "w_a": -1.05}, 3),
        ({"w_0": -3.0, "w_a": 2.0}, 3),
    ],
)
def test_the_horizon_and_distances_are_cambs_in_float32(change, species):
    params = PLANCK | change
    results = camb_background(params, species)
    derived = results.get_derived_params()
    assert cosmo.r_drag(params, species) == pytest.approx(derived["rdrag"], 2e-4)
    assert 100 * cosmo.theta_star(params, species) == pytest.approx(derived["thetastar"], 5e-5)
    if species != 3:  # distances always have three equal masses
        return
    z = np.array([0.3, 2.5, 1090.0])
    distances = results.comoving_radial_distance(z)
    np.testing.assert_allclose(background.comoving_distance(params, z), distances, rtol=5e-5)
    rate = results.hubble_parameter(z)
    np.testing.assert_allclose(background.hubble_rate(params, z), rate, rtol=1e-4)


def test_the_gradient_is_that_of_camb_and_is_finite_without_mass():
    step = 1e-3
    up, down = (
        camb_background(PLANCK | {"omega_c": 0.12 + own}, 3).get_derived_params()["rdrag"]
        for own in (step, -step)
    )
    gradient = jax.grad(cosmo.r_drag)
    assert gradient(PLANCK)["omega_c"] == pytest.approx((up - down) / (2 * step), 0.01)
    assert np.isfinite(list(gradient(PLANCK | {"m_nu": 0.0}).values())).all()


def test_what_the_fit_does_not_cover_is_refused():
    with pytest.raises(ValueError, match=r"omega_b = 0.003 is outside"):
        cosmo.r_drag(PLANCK | {"omega_b": 0.003})
    with pytest.raises(ValueError, match="Missing parameters: omega_b"):
        cosmo.theta_star({"omega_m": 0.14, "h": 0.7})
    assert np.isnan(jax.jit(cosmo.r_drag)(PLANCK | {"omega_b": 0.003}))
