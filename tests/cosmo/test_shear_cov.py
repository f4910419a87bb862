import jax
import jax.numpy as jnp
import numpy as np
import pyccl as ccl
import pytest

from jaxemu.cosmo import shear_covariance
from jaxemu.cosmo.probes import hankel

PARAMS = {"omega_m": 0.15, "omega_b": 0.022, "h": 0.68, "n_s": 0.97, "sigma_8": 0.8, "w_0": -0.9}
EDGES = np.geomspace(1, 200, 21)
Z = np.linspace(0.005, 2.5, 250)
NZ = np.exp(-0.5 * ((Z - np.array([[0.4], [0.7], [1.1]])) / 0.15) ** 2)


@pytest.mark.reference
def test_the_defaults_reproduce_the_reference_matrices(reference, by_ccl):
    data = np.load(reference / "shear_covariance" / "shear_covariance.npz")
    params = dict(zip(data["names"].tolist(), data["theta_test"].T, strict=True))
    ours = shear_covariance(params, data["theta_edges_arcmin"])
    for key, term in ("cov_gauss_test", ours.gaussian), ("cov_1h_test", ours.one_halo):
        assert max(map(by_ccl.worst_sigma_error, data[key], term)) < 0.005
    assert max(map(by_ccl.divergence, data["cov_test"], ours.total)) < 1e-3
    np.testing.assert_allclose(ours.xi, data["xi_test"], rtol=1e-3)


def test_tomography_with_shape_noise_matches_brute_force(by_ccl):
    edges, sigma_e, density = np.geomspace(2, 200, 5), 0.26, np.array([5.0, 10.0, 20.0])
    noise = sigma_e**2 / density * np.radians(1 / 60) ** 2
    oracle = by_ccl.CclCovariance(edges, minus=True, nodes=200, fine=2**15)
    gaussian, one_halo = oracle(PARAMS, Z, NZ / NZ.sum(1, keepdims=True), 500.0, noise)
    ours = shear_covariance(
        PARAMS, edges, area_deg2=500, z=Z, nz=NZ, sigma_e=sigma_e, density_arcmin2=density
    )
    assert ours.total.shape == (48, 48) and (ours.total == ours.total.T).all()
    for expected, term in (gaussian, ours.gaussian), (one_halo, ours.one_halo):
        scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
        np.testing.assert_allclose(term / scale, expected / scale, atol=0.01)
    assert by_ccl.divergence(gaussian + one_halo, ours.total) < 1e-3


def test_the_halo_models_own_spectrum_matches_pyccl(by_ccl, x64):
    oracle = by_ccl.ccl_cosmology(PARAMS, Omega_g=0.0, Neff=0.0)
    loose = {"mass_def": "200m", "mass_def_strict": False}
    calculator = ccl.halos.HMCalculator(
        mass_function=ccl.halos.MassFuncSheth99(**loose),
        halo_bias=ccl.halos.HaloBiasSheth99(**loose),
        mass_def="200m", log10M_min=7, log10M_max=17,
    )  # fmt: skip
    profile = ccl.halos.HaloProfileNFW(mass_def="200m", concentration="Duffy08")
    grid = {"lk_arr": np.linspace(-9, 9, 200), "a_arr": np.linspace(0.45, 1, 12)}
    power = ccl.halos.halomod_Pk2D(oracle, calculator, profile, **grid)
    kernels = hankel.annulus_kernels(tuple(EDGES), minus=False)
    ell, lens = np.geomspace(1, 3e5, 300), ccl.CMBLensingTracer(oracle, z_source=1.0)
    c_ell = oracle.angular_cl(lens, lens, ell - 0.5, p_of_k_a=power) / (1 - 0.25 / ell**2) ** 2
    xi = kernels.kernel @ (
        kernels.weight * np.exp(np.interp(*map(np.log, (kernels.ell, ell, c_ell))))
    )
    ours = shear_covariance(PARAMS, EDGES, spectrum="halo-model")
    np.testing.assert_allclose(ours.xi, xi, rtol=5e-3)
    assert np.linalg.eigvalsh(ours.total)[0] > 0


def test_a_near_plane_is_the_same_beside_a_far_one_and_with_massless_neutrinos():
    alone = shear_covariance(PARAMS, EDGES, z_source=0.3)
    both = shear_covariance(PARAMS | {"omega_nu": [0.0, 0.005]}, EDGES, z_source=[0.3, 3.0])
    for expected, term in zip(alone[:3], both[:3], strict=True):
        np.testing.assert_allclose(term[0].diagonal()[:20], expected.diagonal(), rtol=5e-3)
    assert abs(both.xi[1] / both.xi[0] - 1).max() > 0.01


def test_each_row_of_a_long_batch_is_its_own_call():
    h = np.linspace(0.6, 0.8, 300)
    batch = shear_covariance(PARAMS | {"h": h}, EDGES)
    for row in 70, 299:
        single = shear_covariance(PARAMS | {"h": h[row]}, EDGES)
        np.testing.assert_allclose(batch.total[row], single.total, rtol=1e-4)


def test_the_gradient_matches_differences():
    @jax.jit
    @jax.value_and_grad
    def size(t):
        params = {name: value * (1 + t) for name, value in PARAMS.items()}
        terms = shear_covariance(params, EDGES, area_deg2=1000 * (1 - t))
        return jnp.log(1e12 * jnp.stack([terms.gaussian, terms.one_halo]).diagonal(0, 1, 2)).mean()

    np.testing.assert_allclose(size(0.0)[1], (size(0.005)[0] - size(-0.005)[0]) / 0.01, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_source": 0.0}, "z_source = .* is outside"),
        ({"area_deg2": 50_000}, "area_deg2 = 50000"),
        ({"area_deg2": [1, 2]}, "one number"),
        ({"nz": NZ}, "both z and nz"),
        ({"z": Z, "nz": NZ, "z_source": 1.0}, "either"),
        ({"z": Z, "nz": NZ.T}, r"\(bins, len\(z\)\)"),
        ({"z": Z[::-1], "nz": NZ}, "increase"),
        ({"z": Z, "nz": NZ * [[1], [0], [1]]}, r"nz\[1\] is empty"),
        ({"z": Z, "nz": np.where(Z > 2, np.nan, NZ)}, r"nz\[0\] is not finite at z = 2"),
        ({"sigma_e": 0.3}, "needs both"),
        ({"sigma_e": [0.3, 0.3], "density_arcmin2": 10}, "1 source bins"),
        ({"spectrum": "linear"}, "halo-model"),
        ({"z_source": np.linspace(0.1, 3, 30), "xi_minus": True}, "18,600 rows; the limit"),
    ],
)
def test_bad_surveys_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        shear_covariance(PARAMS, EDGES, **options)
