import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemu
from jaxemu.cosmo import CambSimulator
from jaxemu.loading import SHIPPED

SHAPE = {"omega_m": 0.143, "omega_b": 0.0224, "h": 0.674, "n_s": 0.965}
GRAVITY = SHAPE | {"sigma_8": 0.81}
POINT = GRAVITY | {"log10_T_agn": 7.8}
K, Z = np.geomspace(1e-3, 5, 60), np.array([0.0, 0.6, 1.3, 2.0])


@pytest.fixture(scope="module")
def pk():
    return jaxemu.load("camb")


@pytest.fixture(scope="module")
def truth():
    """A fresh run at the defaults, where omega_nu is on the edge of the domain."""
    transfer = CambSimulator(K, Z, "hmcode").transfer(POINT)
    return transfer.spectra(0.965, 0.81), transfer.spectra(0.965, 0.81, log10_T_agn=7.8)


def test_is_small_and_carries_its_record(pk):
    assert (SHIPPED / "camb.npz").stat().st_size < 10e6
    assert (pk.k_range, pk.z_range) == ((1e-4, 30), (0, 4))
    assert {"description", "credits", "scores"} <= set(pk.info)


def test_each_spectrum_agrees_with_a_fresh_run(pk, truth):
    gravity, feedback = truth
    np.testing.assert_allclose(pk.linear(GRAVITY, K, Z), gravity["linear"], rtol=4e-3)
    np.testing.assert_allclose(pk.gravity_only()(GRAVITY, K, Z), gravity["power"], rtol=4e-3)
    np.testing.assert_allclose(pk(POINT, K, Z), feedback["power"], rtol=8e-3)
    np.testing.assert_allclose(pk.at(K, Z[1])(POINT), pk(POINT, K, Z)[1], rtol=1e-5)
    assert pk.A_s(GRAVITY) == pytest.approx(gravity["A_s"], 2e-3)


@pytest.mark.reference
def test_meets_its_targets_on_the_reference_runs(pk, reference, assert_error_bars_hold):
    data = np.load(reference / "camb_wide" / "camb_wide.npz")
    params = dict(zip(data["names"].tolist(), data["theta"].T, strict=True))
    rows, columns = data["z"] <= 3, (data["k"] >= 1e-3) & (data["k"] <= 10)
    for name, linear, rms in (("linear", True, 0.0015), ("pk", False, 0.003)):
        p = pk.predict(params, data["k"][columns], data["z"][rows], linear=linear)
        exact = data[name][:, rows][..., columns]
        error = abs(p.mean / exact - 1)
        assert np.sqrt(np.mean(error**2)) < rms
        assert np.mean(error < 0.01) > 0.99
        assert_error_bars_hold(p, exact)
    np.testing.assert_allclose(pk.A_s(params), data["A_s"], rtol=2e-3)


def test_amplitudes_convert_both_ways_up_to_the_edges(pk):
    sigma_8 = np.array([0.4, 0.8, 1.4])
    A_s = pk.A_s(SHAPE | {"sigma_8": sigma_8})
    np.testing.assert_allclose(pk.sigma_8(SHAPE | {"A_s": A_s}), sigma_8, rtol=1e-6)

    @jax.jit
    def ln_power(A_s):
        return jax.jvp(lambda a: jnp.log(pk.linear(SHAPE | {"A_s": a}, 0.1, 0.0)), (A_s,), (A_s,))

    value, slope = ln_power(A_s)
    np.testing.assert_allclose(value - value[0], 2 * np.log(sigma_8 / 0.4), atol=5e-4)
    np.testing.assert_allclose(slope, 1, rtol=2e-3)
    assert np.isnan(ln_power(20 * A_s)).all()


@pytest.mark.parametrize("A_s", [2e-8, 3.04, -2e-9, np.nan])
def test_an_amplitude_out_of_range_is_refused_by_its_own_name(pk, A_s):
    with pytest.raises(ValueError, match=r"A_s = .* gives sigma_8 = .*\[0.4, 1.4\]"):
        pk.linear(SHAPE | {"A_s": A_s}, 0.1, 0.0)


def test_feedback_has_no_default_and_is_never_dropped(pk):
    with pytest.raises(ValueError, match="Missing parameters: log10_T_agn"):
        pk(GRAVITY, 0.1, 0.0)
    with pytest.raises(ValueError, match="Unknown parameter 'log10_T_agn'"):
        pk.gravity_only()(POINT, 0.1, 0.0)
    with pytest.raises(ValueError, match="has feedback already"):
        pk.times(pk.baryon_factor)


def test_the_baryon_factor_multiplies_another_model(pk, truth, tmp_path):
    gravity, feedback = truth
    factor, nbody = pk.baryon_factor(POINT, K, Z), jaxemu.load("mira-titan")
    np.testing.assert_allclose(factor, feedback["power"] / gravity["power"], rtol=6e-3)
    nbody.times(pk.baryon_factor).save(tmp_path / "model.npz")
    both = jaxemu.load(tmp_path / "model.npz")
    np.testing.assert_allclose(both(POINT, K, Z), nbody(GRAVITY, K, Z) * factor, rtol=1e-5)
    with pytest.raises(ValueError, match=r"w_0 \+ w_a = -0.1 is outside the range .*, -0.3\]"):
        both(POINT | {"w_a": 0.9}, K, Z)


def test_the_factors_domain_also_limits_derived_parameters(pk):
    both = jaxemu.load("goku").times(pk.baryon_factor)
    params = SHAPE | {"A_s": 1e-9, "w_0": -0.4, "log10_T_agn": 7.8}
    with pytest.raises(ValueError, match=r"sigma_8 = 0.3\d+ is outside"):
        both(params, 0.1, 0.0)


@pytest.mark.reference
def test_the_range_of_feedback_spans_flamingos_runs(pk, reference):
    runs = np.load(reference / "flamingo" / "flamingo.npz")
    rows, columns = runs["z"] <= 1, runs["k"] <= 10
    cosmology = {"Omega_m": 0.306, "Omega_b": 0.0486, "h": 0.681, "n_s": 0.967, "sigma_8": 0.807}
    heating = np.linspace(7.3, 8.3, 101)
    params = cosmology | {"m_nu": 0.06, "log10_T_agn": heating}
    factors = np.asarray(pk.baryon_factor(params, runs["k"][columns], runs["z"][rows], "h/Mpc"))
    errors = factors / runs["spectra"][:, None, rows][..., columns] - 1
    rms = np.sqrt((errors**2).mean((2, 3)))
    assert rms.min(1).max() < 0.02
    assert (abs(heating[rms.argmin(1)] - 7.8) < 0.3).all()
