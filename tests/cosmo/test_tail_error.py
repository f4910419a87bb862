"""The error bars of `extended()`, against CAMB and the `camb` model, which reach further."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxemu
from jaxemu.cosmo import CambSimulator, Shear, fit_power

POINT = {"omega_m": 0.143, "omega_b": 0.0224, "sigma_8": 0.8, "h": 0.674, "n_s": 0.965}
HEATED = POINT | {"log10_T_agn": 7.8}
K = np.geomspace(5e-5, 50, 25)
Z = np.array([0.0, 1.0, 2.5, 4.0, 5.0, 10.0, 100.0])


@pytest.fixture(scope="module")
def camb():
    return jaxemu.load("camb")


def beyond(model, k, z, margin=1.0):
    (k_low, k_high), z_high = model.k_range, model.z_range[1]
    return (k < k_low / margin) | (k > k_high * margin) | (1 + z[:, None] > (1 + z_high) * margin)


def assert_covers(prediction, truth, where):
    """Nearly every miss is within two bars, and the bars are not idly wide."""
    misses = np.asarray(abs(truth - prediction.mean) / prediction.std)[..., where]
    assert (misses < 2).mean() > 0.95
    assert np.percentile(misses, 90) > 0.25


def test_the_bars_cover_camb_in_every_tail(camb):
    transfer = CambSimulator(K, Z, "hmcode").transfer(POINT)
    gravity = transfer.spectra(POINT["n_s"], POINT["sigma_8"])
    feedback = transfer.spectra(POINT["n_s"], POINT["sigma_8"], log10_T_agn=7.8)["power"]
    nbody, factor = jaxemu.load("mira-titan").extended(), camb.baryon_factor.extended()
    # Close to its edges the simulations' own difference from HMcode would count as a miss.
    far = beyond(nbody, K, Z, margin=1.1)
    assert_covers(nbody.predict(POINT, K, Z), gravity["power"], far)
    assert_covers(nbody.predict(POINT, K, Z, linear=True), gravity["linear"], far)
    assert_covers(factor.predict(HEATED, K, Z), feedback / gravity["power"], beyond(camb, K, Z))


@pytest.mark.thorough
def test_a_users_narrow_model_with_feedback_is_covered_in_its_own_units(camb):
    theta, tests = np.split(camb.space.sample(60), [40])
    k, z = np.geomspace(0.05, 0.5, 16), [0.5, 1.0]
    power = np.asarray(camb(theta, k, z, "h/Mpc"))
    options = {"units": "h/Mpc", "baseline": None, "method": "map", "components": 4}
    own = fit_power(camb.space, theta, k, z, power, **options).extended()
    k, z = np.geomspace(1e-3, 25, 12), np.array([0.0, 0.7, 3.0])
    assert_covers(own.predict(tests, k, z), camb(tests, k, z), np.ones((3, 12), bool))


def test_the_bar_is_unchanged_inside_and_grows_smoothly_outside():
    pk = jaxemu.load("coyote")
    point = {name: value for name, value in POINT.items() if name != "h"}
    k = np.r_[0.01, np.geomspace(pk.k_range[1], 1e4, 200)]
    z = np.r_[0.5, np.geomspace(2, 1501, 60) - 1]
    wide, narrow = pk.extended().predict(point, k, z), pk.predict(point, k[:2], z[:2])
    np.testing.assert_allclose(wide.std[:2, :2], narrow.std, rtol=1e-3)
    bar = np.asarray(wide.std / wide.mean)
    for outwards in bar[0, 1:], bar[1:, 0]:
        assert (np.diff(outwards) > 0).all() and outwards[-1] > 100 * outwards[0]
    modes = np.asarray(wide.modes / wide.mean)[:, 0, 2:]
    np.testing.assert_allclose(np.linalg.norm(modes, axis=0), bar[0, 2:], rtol=0.01)
    unit = modes / np.linalg.norm(modes, axis=0)
    assert (unit[:, 1:] * unit[:, :-1]).sum(0).min() > 0.9
    fixed = pk.extended().at(k[::50], z[::20]).predict(point)
    np.testing.assert_allclose(fixed.std, wide.std[::20, ::50], rtol=1e-3)


def test_shear_carries_the_error_of_the_tails(camb):
    whole = camb.gravity_only()
    (term,) = whole.terms
    short = dataclasses.replace(term, k_range=(1e-3, 1.0), z_range=(0.0, 0.5))
    z, edges = np.linspace(0, 3, 61), np.geomspace(1, 300, 8)
    cut, truth = (
        Shear(pk, z, [z**2 * np.exp(-(z**2))]).data_vector(edges)
        for pk in (dataclasses.replace(whole, terms=(short,)), whole)
    )
    assert_covers(cut.predict(POINT), truth(POINT), np.ones(14, bool))


def test_the_bar_has_a_finite_gradient_on_both_sides_of_an_edge():
    wide = jaxemu.load("mira-titan").extended()

    def size(h):
        return wide.predict(POINT | {"h": h}, [1e-5, 1.0, 50.0], [0.0, 3.0], "h/Mpc").std.sum()

    assert np.isfinite(jax.jit(jax.grad(size))(0.7))
