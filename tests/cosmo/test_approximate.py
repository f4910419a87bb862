import camb
import jax.numpy as jnp
import numpy as np
import pytest

from jaxemu.cosmo.approximate import approximate_power, sigma
from jaxemu.cosmo.eisenstein_hu import sound_horizon
from jaxemu.cosmo.halofit import halofit
from jaxemu.cosmo.variance import sigma_from_table

K, Z = np.geomspace(1e-4, 50, 300), np.array([0.0, 1.0, 3.0])
NAMES = ("omega_m", "omega_b", "h", "n_s", "sigma_8", "w_0", "w_a")
COSMOLOGIES = [
    dict(zip(NAMES, row, strict=True))
    for row in [
        (0.14, 0.022, 0.7, 0.96, 0.8, -1.0, 0.0),
        (0.12, 0.0235, 0.85, 0.85, 0.61, -1.3, 0.0),
        (0.155, 0.0215, 0.55, 1.05, 0.9, -0.7, -0.8),
        (0.25, 0.022, 0.7, 1.0, 1.0, -0.9, 0.8),
    ]
]
BY_AMPLITUDE = {"omega_m": 0.13, "omega_b": 0.023, "h": 0.72, "n_s": 0.97, "A_s": 2e-9}


def boltzmann(omega_nu=0.0, w_0=-1.0, w_a=0.0, kmax=2.0):
    settings = camb.set_params(
        H0=72, ombh2=0.023, omch2=0.107 - omega_nu, mnu=93.14 * omega_nu, ns=0.97, As=2e-9,
        num_massive_neutrinos=3 if omega_nu else 0, w=w_0, wa=w_a, dark_energy_model="ppf",
        halofit_version="takahashi", WantCls=False,
    )  # fmt: skip
    settings.set_matter_power(redshifts=Z[::-1], kmax=kmax, nonlinear=True, silent=True)
    results = camb.get_results(settings)

    def power(k, nonlinear=False, matter="delta_tot"):
        return results.get_matter_power_interpolator(
            nonlinear, matter, matter, hubble_units=False, k_hunit=False
        ).P(Z, k)

    return power, results


@pytest.fixture(scope="module")
def massless():
    return boltzmann()


@pytest.mark.parametrize("params", COSMOLOGIES)
def test_spectra_match_pyccl(by_ccl, params):
    oracle, a = by_ccl.ccl_cosmology(params), 1 / (1 + Z)
    smooth = by_ccl.ccl_cosmology(params, transfer_function="eisenstein_hu_nowiggles")
    for wiggles, expected in (True, oracle), (False, smooth):
        ours = approximate_power(params, K, Z, nonlinear=False, wiggles=wiggles)
        np.testing.assert_allclose(ours, expected.linear_matter_power(K, a), rtol=1e-3)
    nonlinear = oracle.nonlin_matter_power(K, a)
    np.testing.assert_allclose(approximate_power(params, K, Z), nonlinear, rtol=5e-3)
    radii = np.array([0.05, 1.0, 8 / params["h"], 100.0])
    np.testing.assert_allclose(sigma(params, radii), oracle.sigmaR(radii), rtol=1e-4)
    table = oracle.linear_matter_power(K, 1.0)
    np.testing.assert_allclose(sigma_from_table(K, table, radii), oracle.sigmaR(radii), rtol=2e-3)


def test_amplitude_and_sound_horizon_are_near_cambs(massless):
    power, results = massless
    ours = approximate_power(BY_AMPLITUDE, K[:200], Z, nonlinear=False, dynamic_dark_energy=True)
    np.testing.assert_allclose(ours[:, :40], power(K[:40]), rtol=0.01)
    np.testing.assert_allclose(ours, power(K[:200]), rtol=0.06)
    # Eisenstein & Hu's drag redshift is known to be about 4% early.
    assert sound_horizon(0.13, 0.023) == pytest.approx(results.get_derived_params()["rdrag"], 0.03)


def ratio_to_plain(change, **options):
    options |= {"nonlinear": False, "dynamic_dark_energy": True}
    changed, plain = (
        approximate_power(BY_AMPLITUDE | c, K[:200], Z, **options) for c in (change, {})
    )
    return changed / plain


def test_neutrinos_and_halofit_follow_camb(massless):
    change = {"omega_nu": 0.004, "w_0": -0.9, "w_a": -0.2}
    power, _ = boltzmann(**change, kmax=55.0)
    for ours, theirs in ("total", "delta_tot"), ("cold", "delta_nonu"):
        expected = power(K[:200], matter=theirs) / massless[0](K[:200])
        np.testing.assert_allclose(ratio_to_plain(change, matter=ours), expected, rtol=0.03)
    ours = halofit(BY_AMPLITUDE | change, K, Z, power(K), evolving_w=True)
    np.testing.assert_allclose(ours, power(K, nonlinear=True), rtol=5e-3)


def test_early_dark_energy_follows_camb(massless):
    change = {"w_0": -0.9, "w_a": 0.75}
    expected = boltzmann(**change)[0](K[:200]) / massless[0](K[:200])
    np.testing.assert_allclose(ratio_to_plain(change), expected, rtol=0.07)


@pytest.mark.slow
def test_two_derivatives_in_every_parameter_k_and_z(check_derivatives):
    def summary(params):
        k, z = K[::20] * params.pop("k"), Z + params.pop("z")
        return jnp.log(approximate_power(params, k, z, dynamic_dark_energy=True)).mean()

    point = COSMOLOGIES[2] | {"omega_nu": 0.002, "k": 1.0, "z": 0.1}
    check_derivatives(summary, point, {name: 0.2 * value for name, value in point.items()})


def test_a_spectrum_that_is_nowhere_nonlinear_stays_linear():
    params = COSMOLOGIES[0] | {"sigma_8": 0.1, "n_s": 0.6}
    linear, nonlinear = (approximate_power(params, K, Z + 20, nonlinear=x) for x in (False, True))
    np.testing.assert_allclose(nonlinear, linear, rtol=5e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: approximate_power(p, [0.0, 1.0]), "k = 0 is outside"),
        (lambda p: approximate_power(p, K, matter="cb"), "total"),
        (lambda p: sigma(p, 1000), "radius = 1000"),
        (lambda p: halofit(p, K[::-1], 0, K), "k must increase"),
        (lambda p: halofit(p, K, 0, -K), "positive"),
        (lambda p: halofit(p, K, Z, K), r"need \(3, 300\)"),
        (lambda p: halofit(p, K, 0, K[1:]), "last axis"),
        (lambda p: halofit(p | {"h": [0.6, 0.7]}, K, 0, K), "one cosmology"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(COSMOLOGIES[0])
