"""Names, units, derivatives and tails, on the shipped models."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemu
from jaxemu.cosmo import CambSimulator, hubble_from_cmb

POINT = {"omega_m": 0.14, "omega_b": 0.0224, "sigma_8": 0.8, "h": 0.68, "n_s": 0.96}
NAMES = ("mira-titan", "mira-titan-cb", "camb", "coyote")
load = cache(jaxemu.load)


@pytest.fixture(scope="module")
def pk():
    return load("mira-titan")


def point_of(model):
    centre = dict(zip(model.space.names, model.space.bounds.mean(1), strict=True))
    return centre | {name: x for name, x in (POINT | {"w_a": 0.0}).items() if name in centre}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("change", "k", "z", "message"),
    [
        ({"omega_b": 0.049}, 0.1, 0, r"omega_b = 0.049 is outside the range \[0.0.*h\^2"),
        ({"h": 67}, 0.1, 0, "h = 67.*100"),
        ({"N_eff": 4.04}, 0.1, 0, "N_eff = 4.04, but this model holds it at 3.044"),
        ({"Omega_k": 0.05}, 0.1, 0, "Unknown parameter 'Omega_k'"),
        ({"sigma8": 0.8}, 0.1, 0, "Did you mean 'sigma_8'"),
        ({"Omega_m": 0.3}, 0.1, 0, "Give either omega_m or Omega_m, not both"),
        ({"A_s": 2e-9}, 0.1, 0, "not both"),
        ({"w_0": -0.8, "w_a": 0.9}, 0.1, 0, "w_a = 0.[19]"),
        ({"n_s": np.nan}, 0.1, 0, "n_s = nan"),
        ({}, 1e-5, 0, "k = 1e-05 1/Mpc is outside the range.*extended"),
        ({}, 100, 0, "k = 100 1/Mpc is outside the range"),
        ({}, 0.1, 5, r"z = 5 is outside the range \[0, "),
    ],
)
def test_every_model_refuses(name, change, k, z, message):
    with pytest.raises(ValueError, match=message):
        load(name)(point_of(load(name)) | change, k, z)


def test_a_model_without_feedback_refuses_its_parameter(pk):
    with pytest.raises(ValueError, match="Unknown parameter 'log10_T_agn'"):
        pk(POINT | {"log10_T_agn": 7.8}, 0.1, 0.0)


def test_neutrinos_count_in_omega_m_and_only_the_total_spectrum_holds_them(pk):
    heavy, k = POINT | {"omega_nu": 0.01}, np.array([1e-3, 1.0])
    # CosmicEmu's convention: on small scales the cold matter is all that clusters.
    ratio = load("mira-titan-cb")(heavy, k, 0.0) / pk(heavy, k, 0.0)
    np.testing.assert_allclose(ratio, [(1 - 0.01 / 0.14) ** 2, 1], rtol=0.02)
    assert pk.cosmology(heavy).omega_m == pytest.approx(0.14)


def test_defaults(pk):
    explicit = POINT | {"w_0": -1, "w_a": 0, "omega_nu": 0}
    np.testing.assert_array_equal(pk.stack(POINT), pk.space.stack(explicit))


def test_coyote_derives_h():
    coyote, params = jaxemu.load("coyote"), {n: v for n, v in POINT.items() if n != "h"}
    h = float(hubble_from_cmb(0.14, 0.0224))
    in_mpc = coyote(params | {"h": h + 0.0015}, 0.2 * h, 0.0)
    assert coyote(params, 0.2, 0.0, "h/Mpc") == pytest.approx(float(in_mpc) * h**3, 1e-5)
    with pytest.raises(ValueError, match="derives it from the CMB"):
        coyote(params | {"h": h + 0.003}, 0.1, 0.0)


@pytest.mark.parametrize(
    ("name", "units"), [("mira-titan", "1/Mpc"), ("camb", "h/Mpc"), ("coyote", "h/Mpc")]
)
def test_gradients_and_hessians_match_differences_at_corners_and_runs(name, units, x64):
    model, rng = load(name), np.random.default_rng(0)
    d, ranges = len(model.space.names), np.array([np.log(model.k_range), model.z_range])

    def ln_power(unit):
        theta, (ln_k, z) = (
            model.space.from_unit(unit[:d]),
            ranges[:, 0] + unit[d:] * np.ptp(ranges, 1),
        )
        k = jnp.exp(ln_k) / (model.cosmology(theta).h if units == "h/Mpc" else 1)
        return jnp.log(model(theta, k, z, units))

    both = jax.value_and_grad(ln_power)
    along = jax.jit(jax.vmap(lambda x, direction: jax.jvp(both, (x,), (direction,))))
    corners = rng.integers(2, size=(12, d + 2)).astype(float)
    corners[:4, d:] = rng.uniform(0.3, 0.9, (4, 2))
    if name != "camb":  # whose runs are in other inputs
        corners[-3:, :d] = model.space.to_unit(model.terms[0].surface.emulators[0].theta[:3])
    points = np.repeat(corners, d + 2, axis=0)
    inward = np.tile(np.eye(d + 2), (len(corners), 1)) * np.where(points < 0.5, 1, -1)
    step = 2e-5
    (at_0, exact), (at_1, _), (at_2, _) = (
        along(points + i * step * inward, inward) for i in range(3)
    )
    for f_0, f_1, f_2, derivative in zip(at_0, at_1, at_2, exact, strict=True):
        difference = (4 * f_1 - f_2 - 3 * f_0) / (2 * step)
        np.testing.assert_allclose(derivative, difference, rtol=0.01, atol=5e-3, equal_nan=False)


def test_the_derivative_in_h_differs_between_the_units_as_it_must(pk):
    @jax.jit
    def slopes(h, ln_k):
        def ln_power(h, ln_k, units):
            return jnp.log(pk(POINT | {"h": h}, jnp.exp(ln_k), 0.5, units))

        in_h = jax.jacfwd(ln_power)(h, ln_k - jnp.log(h), "h/Mpc")
        return in_h, *jax.jacfwd(ln_power, (0, 1))(h, ln_k, "1/Mpc")

    in_h, in_mpc, tilt = slopes(0.68, 0.0)
    assert in_h == pytest.approx(float(in_mpc + (3 + tilt) / 0.68), 1e-3)


@pytest.mark.parametrize("name", ["mira-titan", "camb"])
def test_tails_keep_value_and_slope_at_each_edge(name, x64):
    pk, point = load(name), point_of(load(name))
    (k_low, k_high), z_high, step = pk.k_range, pk.z_range[1], 1e-5
    around = 1 + step * np.array([-1, 0, 1])
    k, z = np.r_[k_low * around, k_high * around], np.r_[z_high * around, 0.5, 4.0]
    ln_power = np.log(pk.extended()(point, k, z))
    np.testing.assert_allclose(
        ln_power[[0, 3], 2:4], np.log(pk(point, k[2:4], z[[0, 3]])), atol=1e-10
    )
    for across in (ln_power[:, :3], ln_power[:, 3:], ln_power[:3].T):
        before, after = np.diff(across).T / step
        np.testing.assert_allclose(after, before, atol=0.01)


def test_tails_follow_camb_and_stay_physical(pk):
    k, z = np.geomspace(1e-4, 10, 21), np.array([0.0, 2.0, 3.0, 5.0, 10.0])
    truth, wide = CambSimulator(k, z)(POINT), pk.extended()
    np.testing.assert_allclose(wide.linear(POINT, k, z), truth["linear"], rtol=0.03)
    power = wide(POINT, k, z)
    np.testing.assert_allclose(power[:-1], truth["power"][:-1], rtol=0.12)
    # CAMB turns Halofit off by z = 10, where the boost should be of the order of Delta^2.
    linear = truth["linear"][-1]
    assert (abs(power[-1] / linear - 1) < 0.04 + 3 * k**3 * linear / (2 * np.pi**2)).all()
    far = np.log(wide(pk.space.sample(32), np.geomspace(10, 1e5, 21), z))
    slope = np.diff(far) / np.log(1e4) * 20
    assert (slope < -1).all() and (slope > -3.3).all() and (np.diff(far, axis=1) < 0).all()
    with pytest.raises(ValueError, match="k = 0 "):
        wide(POINT, 0.0, 0.0)


def test_tails_have_a_finite_gradient_and_an_error_bar(pk):
    wide, z = pk.extended(), np.array([0.0, 3.0, 1100.0])
    k = np.geomspace(1e-7, 1e7, 12).reshape(4, 3).T
    gradient = jax.jit(jax.grad(lambda theta: jnp.log(wide.along(theta, k, z)).sum()))
    assert np.isfinite(gradient(pk.stack(POINT))).all()
    p = wide.predict_along(POINT, k, z)
    assert np.isfinite(p.std).all() and (p.std > 0.01 * p.mean)[:, [0, -1]].all()


@pytest.mark.parametrize(("name", "units"), [("mira-titan", "h/Mpc"), ("camb", "1/Mpc")])
def test_an_error_whose_modes_move_is_their_sum_in_quadrature(name, units):
    k, z = np.random.default_rng(0).permutation(np.geomspace(0.002, 5, 120)), [1.9, 0.3]
    p = load(name).predict(point_of(load(name)), k, z, units)
    modes, own = np.asarray(p.modes, float), np.asarray(p.independent_std, float)
    np.testing.assert_allclose(p.std, np.sqrt((modes**2).sum(0) + own**2), rtol=1e-4)


def test_a_batch_refuses_a_row_whose_h_carries_k_out_of_range(pk):
    fixed, rows = pk.at(7.0, 0.0, "h/Mpc"), pk.stack(POINT | {"h": np.array([0.6, 0.8])})
    with pytest.raises(ValueError, match=r"k = 5\.6 1/Mpc is outside"):
        jaxemu.batch.stream(fixed, rows)
    assert len(repr(fixed)) < 200  # jax.vmap and jax.jit ask for it at every call


@pytest.mark.parametrize("name", ["mira-titan", "camb"])
def test_rows_deep_in_a_batch_have_the_values_and_gradients_of_single_calls(name):
    k, theta = np.geomspace(0.01, 3, 200), load(name).space.sample(300)
    one = jax.value_and_grad(lambda row: jnp.log(load(name)(row, k, [0.2, 1.0], "h/Mpc")).mean())
    batch, single = jax.jit(jax.vmap(one))(theta), jax.jit(one)
    for row in (150, 299):
        for found, expected in zip(batch, single(theta[row]), strict=True):
            np.testing.assert_allclose(found[row], expected, rtol=1e-3, atol=1e-4)
