"""The behaviour of `PowerSpectrum`, on a closed-form spectrum under a user's names and units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemu
from jaxemu import Space
from jaxemu.cosmo import PowerSpectrum
from jaxemu.cosmo.power.parameters import PowerParameters

SPACE = Space({"Om": (0.25, 0.35), "H0": (60.0, 80.0), "amp": (1.5e-9, 2.5e-9)})
NAMES = {"Om": "Omega_m", "amp": "A_s"}
FIXED = {"Omega_b": 0.049, "n_s": 0.96}
K, Z = np.geomspace(0.01, 10, 48), np.array([0.0, 0.3, 0.7, 1.2, 2.0])
POINT = {"Om": 0.3, "H0": 70.0, "amp": 2e-9}
THETA = SPACE.stack(POINT)


def exact(theta, k, z):
    """In (Mpc/h)^3, at k in h/Mpc: one row of k, or one for each z."""
    matter, hubble, amplitude = np.moveaxis(theta, -1, 0)[..., None, None]
    shape = k / (1 + (k * 300 / (matter * hubble)) ** 2) ** 1.5
    return 1e15 * amplitude * shape / (1 + np.reshape(z, (-1, 1))) ** (2 - matter)


@pytest.fixture(scope="module")
def emulator():
    theta = jaxemu.design.generate(SPACE, 24, kind="sobol")
    return jaxemu.fit(SPACE, theta, exact(theta, K, Z), "log", method="map", progress=False)


@pytest.fixture(scope="module")
def pk(emulator):
    linear = emulator.mapped(lambda grid: grid[..., :4, :40] / 2), K[:40], Z[:4]
    options = {"linear": linear, "fixed": FIXED, "names": NAMES, "units": "h/Mpc"}
    return PowerSpectrum.from_emulators(emulator, K, Z, **options)


def test_unsorted_k_and_redshifts_between_the_nodes(pk):
    k, z = np.exp(np.random.default_rng(0).uniform(-4.6, 2.3, 50)), [1.7, 0.1, 0.5]
    np.testing.assert_allclose(pk(POINT, k, z, "h/Mpc"), exact(THETA, k, z), rtol=3e-4)


def test_every_path_gives_the_same_values_and_errors(pk, emulator):
    theta, own = SPACE.sample(3), emulator.predict(SPACE.sample(3))
    fixed, rows = pk.at(K, Z, "h/Mpc"), np.tile(K, (len(Z), 1))
    paths = (
        pk.predict(theta, K, Z, "h/Mpc"),
        fixed.predict(theta),
        pk.predict_along(theta, rows, Z, "h/Mpc"),
    )
    for p in paths:
        np.testing.assert_allclose(p.mean, own.mean, rtol=1e-5)
        np.testing.assert_allclose(p.std, own.std, rtol=1e-2)
    np.testing.assert_allclose(fixed(theta), own.mean, rtol=1e-5)
    assert isinstance(fixed.engine, jaxemu.Emulator) and fixed.shape == (len(Z), len(K))


def test_along_takes_a_row_of_k_for_each_redshift(pk):
    k, z = np.array([[0.1, 1.0], [0.2, 2.0], [0.3, 3.0]]), np.array([0.2, 0.9, 1.5])
    np.testing.assert_allclose(pk.along(POINT, k, z, "h/Mpc"), exact(THETA, k, z), rtol=3e-4)


def test_k_scales_by_h_and_power_by_its_cube(pk):
    k = np.array([0.05, 0.5])
    expected = exact(THETA, k / 0.7, 0.5)[0] / 0.7**3
    np.testing.assert_allclose(pk(POINT, k, 0.5), expected, rtol=3e-4)
    np.testing.assert_allclose(pk.at(k, 0.5)(POINT), expected, rtol=3e-4)


def test_the_linear_spectrum_has_its_own_range(pk):
    assert pk.linear(POINT, 0.1, 1.0, "h/Mpc") == pytest.approx(
        exact(THETA, 0.1, 1.0).item() ** 0.5, 3e-4
    )
    with pytest.raises(ValueError, match=r"z = 2 is outside the range \[0, 1.2\]"):
        pk.linear(POINT, 0.1, 2.0)


@pytest.mark.parametrize("batch", [(), (1,), (4, 7), (0,)])
def test_leading_axes_broadcast(pk, batch):
    theta = np.broadcast_to(THETA, (*batch, 3))  # read-only
    assert jax.eval_shape(lambda: pk(theta, K[5:9], Z[:3])).shape == (*batch, 3, 4)
    assert jax.eval_shape(lambda: pk(theta, 1, [0, 1])).shape == (*batch, 2)
    assert jax.eval_shape(lambda: pk(theta, [], 0)).shape == (*batch, 0)
    assert jax.eval_shape(lambda: pk.predict(theta, 0.1, 0).std).shape == batch


@pytest.mark.parametrize(
    ("k", "z", "units", "message"),
    [
        (1e-5, 0, "h/Mpc", r"k = 1e-05 h/Mpc is outside the range \[0.01, 10\].*extended"),
        ([1, 100], 0, "h/Mpc", "k = 100 h/Mpc"),
        (8.0, 0, "1/Mpc", r"k = 11.4\d+ h/Mpc.*given in 1/Mpc"),
        (np.nan, 0, "1/Mpc", "k = nan"),
        (0.1, 5, "1/Mpc", r"z = 5 is outside the range \[0, 2\]"),
        (0.1, -0.1, "1/Mpc", "z = -0.1"),
        (np.ones((2, 2)), 0, "1/Mpc", "along"),
        ("0.1", 0, "1/Mpc", "k must be real numbers"),
        (0.1, 0, "Mpc", "units must be"),
    ],
)
def test_refuses_k_and_z(pk, k, z, units, message):
    with pytest.raises(ValueError, match=message):
        pk(POINT, k, z, units)
    with pytest.raises(ValueError, match=message):
        pk.at(k, z, units)(POINT)


def test_traced_input_outside_is_nan_and_edges_are_inside(pk):
    traces = []

    @jax.jit
    @jax.value_and_grad
    def f(x):
        traces.append(x)
        return pk(x[:3], x[3], x[4], "h/Mpc")

    for corner in ([0.25, 60, 1.5e-9, 0.01, 0], [0.35, 80, 2.5e-9, 10, 2]):
        assert all(np.isfinite(part).all() for part in f(jnp.array(corner)))
    for place, value in enumerate([0.4, np.nan, 1e-9, 11.0, 2.1]):
        assert all(
            np.isnan(part).all() for part in f(jnp.array([*THETA, 1, 1]).at[place].set(value))
        )
    assert len(traces) == 1


def test_held_parameters_are_accepted_only_at_their_values(pk):
    np.testing.assert_array_equal(pk.stack(POINT | {"n_s": 0.96, "w_0": -1, "omega_nu": 0}), THETA)
    with pytest.raises(ValueError, match=r"w_0 = -0\.9, but this model holds it at -1"):
        pk.stack(POINT | {"w_0": -0.9})
    traced = jax.jit(lambda n_s: pk.stack(POINT | {"n_s": n_s}))(jnp.array([0.96, 0.97]))
    assert np.isfinite(traced[0]).all() and np.isnan(traced[1]).all()
    with pytest.raises(ValueError, match="cannot convert sigma_8; give amp"):
        pk.stack({"Om": 0.3, "H0": 70.0, "sigma_8": 0.8})


def test_other_names_become_the_standard_ones(pk):
    cosmology = pk.cosmology(POINT)
    got = cosmology.omega_m, cosmology.omega_b, cosmology.h, cosmology.A_s, cosmology.w_0
    assert got == pytest.approx((0.147, 0.049 * 0.49, 0.7, 2e-9, -1))
    space = Space({"omega_c": (0.1, 0.13), "m_nu": (0, 0.3), "S_8": (0.7, 0.9)})
    values = PowerParameters(space, {"omega_b": 0.02, "h": 0.5}).values(
        np.array([0.12, 0.09314, 0.8])
    )
    assert (values["omega_m"], values["sigma_8"]) == pytest.approx(
        (0.141, 0.8 * (0.3 / 0.564) ** 0.5)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": {"Om": "Omega_matter"}}, "Did you mean 'Omega_m'"),
        ({"names": {"om": "Omega_m"}}, "Unknown parameter 'om'"),
        ({"fixed": {"h": 0.7}}, "Give either H0 or h, not both"),
        ({"fixed": {"n_s": "cmb"}}, "must be a number"),
        ({"fixed": {"omega_b": 0.049}}, r"h\^2"),
        ({"k": K[::-1]}, "k must increase"),
        ({"z": Z[:3]}, r"shape \(3, 48\)"),
    ],
)
def test_refuses_a_wrong_description(emulator, options, message):
    with pytest.raises(ValueError, match=message):
        PowerSpectrum.from_emulators(emulator, **{"k": K, "z": Z} | options)


def test_says_what_a_model_without_a_cosmology_cannot_do(emulator):
    bare = PowerSpectrum.from_emulators(emulator, K, Z)
    with pytest.raises(ValueError, match="Extending a spectrum needs omega_m"):
        bare.extended()
    with pytest.raises(ValueError, match="no linear spectrum"):
        bare.linear(POINT, 0.1, 0)
    with pytest.raises(ValueError, match="no baryonic feedback"):
        _ = bare.baryon_factor


def test_a_users_factor(pk, tmp_path):
    def damping(params, k, z):
        return jnp.exp(-params["damping"] * k * params["h"] / (1 + z))

    damped, k = pk.times(damping, {"damping": (0, 1)}), np.array([0.1, 2.0])
    ratio = damped(POINT | {"damping": 0.5}, k, 1.0, "h/Mpc") / exact(THETA, k, 1.0)[0]
    np.testing.assert_allclose(ratio, np.exp(-0.5 * k * 0.7**2 / 2), rtol=3e-4)
    assert damped.linear(POINT, 0.1, 1.0, "h/Mpc") == pk.linear(POINT, 0.1, 1.0, "h/Mpc")
    assert damped.gravity_only().space == pk.space
    with pytest.raises(ValueError, match="Cannot save"):
        damped.save(tmp_path / "model.npz")


def test_one_redshift_is_enough_and_its_tail_grows(emulator):
    first = emulator.mapped(lambda grid: grid[..., :1, :])
    options = {"fixed": FIXED, "names": NAMES, "units": "h/Mpc"}
    power = PowerSpectrum.from_emulators(first, K, [0.0], **options).extended()(POINT, 0.01, [0, 1])
    assert power[0] == pytest.approx(exact(THETA, 0.01 / 0.7, 0).item() / 0.7**3, 3e-4)
    assert power[1] / power[0] == pytest.approx(0.6118**2, 0.01)  # D(1) for Omega_m = 0.3


def test_saved_and_loaded(pk, tmp_path):
    pk.save(tmp_path / "model.npz")
    loaded = jaxemu.load(tmp_path / "model.npz")
    assert loaded(POINT, 0.1, 0.5) == pk(POINT, 0.1, 0.5)
    assert (loaded.space, loaded.k_range, loaded.units) == (pk.space, (0.01, 10), "h/Mpc")
