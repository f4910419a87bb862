import jax
import jax.numpy as jnp
import numpy as np
import pyccl as ccl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxemu
from jaxemu.cosmo import Shear, read_two_point

PARAMS = {"omega_m": 0.14, "omega_b": 0.022, "h": 0.7, "n_s": 0.96, "sigma_8": 0.8}
PARAMS |= {"w_0": -0.9, "w_a": -0.2, "log10_T_agn": 7.8}
NUISANCE = {"A_IA": 0.8, "eta_IA": 0.5, "delta_z_0": -0.02, "delta_z_2": 0.03}
ELL, EDGES = np.geomspace(20, 5000, 24), np.geomspace(0.5, 300, 10)
Z = np.linspace(0, 3, 301)
NZ = np.exp(-0.5 * ((Z - np.array([[0.35], [0.6], [1.2]])) / np.array([[0.1], [0.05], [0.3]])) ** 2)


@pytest.fixture(scope="module")
def pk():
    return jaxemu.load("camb")


@pytest.fixture(scope="module")
def shear(pk):
    return Shear(pk, Z, 7 * NZ)


@pytest.fixture(scope="module")
def oracle(by_ccl, pk):
    cosmology, table = by_ccl.ccl_cosmology(PARAMS), by_ccl.tabulated(pk, PARAMS)

    def spectra(nuisance, ell, z=Z, nz=NZ, power=table, samples=1000):
        tracers = by_ccl.shear_tracers(cosmology, nuisance, z, nz, samples)
        return by_ccl.pair_spectra(cosmology, tracers, ell, p_of_k_a=power)

    spectra.cosmology, spectra.table = cosmology, table
    return spectra


@pytest.mark.parametrize("nuisance", [{}, NUISANCE])
def test_spectra_match_pyccl(shear, oracle, nuisance):
    np.testing.assert_allclose(
        shear.c_ell(PARAMS | nuisance, ELL), oracle(nuisance, ELL), rtol=2e-3
    )


def test_histograms_match_pyccl_at_all_multipoles_in_a_corner_of_the_domain(by_ccl):
    pk, ell = jaxemu.load("mira-titan"), np.geomspace(2, 1e5, 8)
    corner = {"omega_m": 0.155, "omega_b": 0.0215, "sigma_8": 0.9, "h": 0.55, "n_s": 0.85}
    corner |= {"w_0": -1.3, "w_a": 1.29}
    counts = np.random.default_rng(0).poisson(20 * NZ[2]) * (Z > 0.1)
    nz, nuisance = np.array([abs(Z - 0.3) < 0.1, counts]), {"A_IA": 0.5, "delta_z_0": 0.013}
    cosmology = by_ccl.ccl_cosmology(corner)
    tracers = by_ccl.shear_tracers(cosmology, nuisance, Z, nz, samples=2000)
    expected = by_ccl.pair_spectra(cosmology, tracers, ell, p_of_k_a=by_ccl.tabulated(pk, corner))
    ours = Shear(pk, Z, nz).c_ell(corner | nuisance, ell)
    scale = np.sqrt(expected[[0, 0, 2]] * expected[[0, 2, 2]])
    np.testing.assert_allclose(ours / scale, expected / scale, atol=3e-3)


def test_a_table_of_parameters_may_hold_nuisances(shear):
    point = PARAMS | NUISANCE
    table = np.array(tuple(point.values()), [(name, float) for name in point])
    np.testing.assert_array_equal(shear.c_ell(table, ELL), shear.c_ell(point, ELL))


@pytest.mark.reference
def test_xi_matches_pyccl_within_a_twentieth_of_the_kids_errors(pk, oracle, by_ccl, reference):
    kids = read_two_point(reference / "kids1000" / "xipm_KIDS1000.fits")
    ell = np.geomspace(1, 2e5, 200)
    spectra = oracle(NUISANCE, ell, kids.z, kids.nz)
    expected = by_ccl.binned_xi(oracle.cosmology, ell, spectra, kids.edges_arcmin)
    ours = Shear(pk, kids.z, kids.nz).xi(PARAMS | NUISANCE, kids.edges_arcmin)
    assert abs((np.array(ours) - expected).ravel() / np.sqrt(np.diag(kids.covariance))).max() < 0.05


@given(m=st.lists(st.floats(-0.5, 0.5), min_size=3, max_size=3))
def test_multiplicative_bias_scales_each_pair(shear, m):
    biased = shear.c_ell(PARAMS | {f"m_{i}": value for i, value in enumerate(m)}, ELL)
    factors = np.array([[(1 + m[i]) * (1 + m[j])] for i, j in shear.pairs])
    np.testing.assert_allclose(biased, factors * shear.c_ell(PARAMS, ELL), rtol=1e-5)


@pytest.mark.thorough
def test_the_error_modes_are_the_spectrums_projected(shear, oracle, by_ccl):
    keep = [3, 50, 60, 107]
    model = shear.data_vector(EDGES, keep, nuisance=["A_IA", "delta_z"])
    assert model.space.names[-4:] == ("A_IA", "delta_z_0", "delta_z_1", "delta_z_2")
    prediction = model.predict(np.append(shear.pk.stack(PARAMS), np.zeros(4)))

    a, ln_k, power = oracle.table.get_spline_arrays()
    error = shear.pk.predict(PARAMS, np.exp(ln_k), np.maximum(1 / a - 1, 0))
    ell = np.geomspace(1, 2e5, 120)

    def vector(power):
        table = ccl.Pk2D(a_arr=a, lk_arr=ln_k, pk_arr=np.log(power), is_logp=True)
        spectra = oracle({}, ell, power=table, samples=None)
        return by_ccl.binned_xi(oracle.cosmology, ell, spectra, EDGES).ravel()[keep]

    mean = vector(power)
    np.testing.assert_allclose(prediction.mean, mean, rtol=0.01)
    largest = np.abs(prediction.modes[1:] / prediction.mean).sum(1).argmax()
    change = (vector(power + 10 * np.asarray(error.modes[largest], float)) - mean) / 10 / mean
    ours = prediction.modes[1 + largest] / prediction.mean
    np.testing.assert_allclose(ours, change, atol=0.03 * abs(change).max())
    assert (prediction.std < 0.01 * prediction.mean).all()


def test_the_extrapolated_share_is_what_a_cut_spectrum_loses(by_ccl):
    pk = jaxemu.load("coyote")
    params = {"omega_m": 0.1296, "omega_b": 0.0224, "n_s": 0.97, "sigma_8": 0.8, "h": 0.7204}
    cosmology, ell = by_ccl.ccl_cosmology(params), np.geomspace(1, 2e5, 150)
    z = np.linspace(0.002, 3, 1500)
    chi = cosmology.comoving_radial_distance(1 / (1 + z))
    efficiency = np.maximum(1 - chi[:, None] / chi, 0) @ np.interp(z, Z, NZ[2])
    k = (ell + 0.5) / chi[:, None]
    power = np.asarray(pk.extended().along(params, k, z), float)
    terms = (np.gradient(chi) * (efficiency * (1 + z)) ** 2)[:, None] * power
    beyond = (k < pk.k_range[0]) | (k > pk.k_range[1]) | (z[:, None] > pk.z_range[1])
    spectra = np.array([terms.sum(0), (terms * beyond).sum(0)])
    shear = Shear(pk, Z, NZ[2])
    ours = shear.extrapolated_c_ell(params, ell)[0]
    np.testing.assert_allclose(ours, spectra[1] / spectra[0], atol=0.01)
    xi = by_ccl.binned_xi(cosmology, ell, spectra, EDGES)
    ours = np.array(shear.extrapolated_xi(params, EDGES))[:, 0]
    np.testing.assert_allclose(ours, xi[:, 1] / xi[:, 0], atol=0.02)


def test_gradients_match_differences_and_are_nan_outside(shear):
    model, point = shear.data_vector(EDGES), PARAMS | NUISANCE | {"omega_nu": 0.001, "m_1": 0.02}

    @jax.jit
    @jax.value_and_grad
    def size(params):
        return jnp.log(1e5 * model(params)).mean()

    _, gradient = size(point)
    steps = {name: 0.02 * abs(value) for name, value in PARAMS.items()}
    steps |= {"omega_nu": 5e-4, "A_IA": 0.05, "eta_IA": 0.1, "log10_T_agn": 0.03}
    for name, value in point.items():
        step = steps.get(name, 0.003)
        up, down = (size(point | {name: value + s})[0] for s in (step, -step))
        np.testing.assert_allclose(gradient[name] * 2 * step, up - down, 0.01, 3e-6, err_msg=name)
    for change in {"h": 0.3}, {"delta_z_0": 0.5}:
        value, gradient = size(point | change)
        assert np.isnan([value, *gradient.values()]).all()


def test_leading_axes_broadcast_in_float64(shear, x64):
    spectra = shear.c_ell(PARAMS | {"h": np.full((2, 1), 0.7), "A_IA": [0.0, 1.0, 2.0]}, ELL[5])
    assert spectra.shape == (2, 3, 6) and spectra.dtype == np.float64
    with jax.enable_x64(False):
        single = np.asarray(shear.c_ell(shear.pk.stack(PARAMS), ELL))
    np.testing.assert_allclose(spectra[1, 0], single[:, 5], rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.c_ell(PARAMS | {"AIA": 1}, ELL), "Did you mean 'A_IA'"),
        (lambda s: s.c_ell(PARAMS | {"delta_z_3": 0}, ELL), "Unknown parameter 'delta_z_3'"),
        (lambda s: s.c_ell(PARAMS | {"m_0": 1.01}, ELL), r"m_0 = 1.01 .* 1 \+ m"),
        (lambda s: s.c_ell(PARAMS | {"h": 67}, ELL), "h = 67"),
        (lambda s: s.c_ell({"A_IA": 1}, ELL), "Missing parameters: omega_m"),
        (lambda s: s.c_ell(PARAMS | {"h": [0.7] * 2, "A_IA": [0] * 3}, ELL), "broadcast"),
        (lambda s: s.c_ell(PARAMS, [-1.0]), "ell = -1"),
        (lambda s: s.c_ell(PARAMS, np.ones((2, 2))), "vector"),
        (lambda s: jax.jit(s.xi)(PARAMS, EDGES), "cannot be traced"),
        (lambda s: s.data_vector(EDGES, nuisance=["shift"]), "Unknown parameter 'shift'"),
        (lambda s: s.data_vector(EDGES, keep=[108]), "outside the 108"),
        (lambda s: Shear("camb", Z, NZ), "PowerSpectrum"),
        (lambda s: Shear(jaxemu.load("mira-titan-cb").extended(), Z, NZ), "cold matter"),
    ],
)
def test_bad_input_is_refused(shear, call, message):
    with pytest.raises(ValueError, match=message):
        call(shear)
