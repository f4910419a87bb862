"""Names, units, derivatives and tails, on the shipped models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemu
from jaxemu.cosmo import CambSimulator, hubble_from_cmb

POINT = {"omega_m": 0.14, "omega_b": 0.0224, "sigma_8": 0.8, "h": 0.68, "n_s": 0.96}


@pytest.fixture(scope="module")
def pk():
    return jaxemu.load("mira-titan")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"omega_b": 0.049}, r"omega_b = 0.049 is outside the range \[0.0215, 0.0235\].*h\^2"),
        ({"h": 67}, r"h = 67 is outside.*100"),
        ({"N_eff": 4.04}, "Unknown parameter 'N_eff'"),
        ({"Omega_k": 0.05}, "Unknown parameter 'Omega_k'"),
        ({"sigma8": 0.8}, "Did you mean 'sigma_8'"),
        ({"Omega_m": 0.3}, r"multiply Omega_m by h\^2"),
        ({"log10_T_agn": 7.8}, "Unknown parameter 'log10_T_agn'"),
        ({"A_s": 2e-9}, "not both"),
        ({"w_0": -0.8, "w_a": 0.9}, r"w_0 \+ w_a = 0.1 is outside"),
        ({"n_s": np.nan}, "n_s = nan"),
    ],
)
def test_refuses_parameters(pk, change, message):
    with pytest.raises(ValueError, match=message):
        pk(POINT | change, 0.1, 0.0)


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


@pytest.mark.parametrize(("name", "units"), [("mira-titan", "1/Mpc"), ("camb", "h/Mpc")])
def test_gradients_and_hessians_match_differences_at_corners(name, units, x64):
    model, rng = jaxemu.load(name), np.random.default_rng(0)
    d, ranges = len(model.space.names), np.array([np.log(model.k_range), model.z_range])
    hubble = model.space.names.index("h")

    def ln_power(unit):
        theta, (ln_k, z) = (
            model.space.from_unit(unit[:d]),
            ranges[:, 0] + unit[d:] * np.ptp(ranges, 1),
        )
        k = jnp.exp(ln_k) / (theta[hubble] if units == "h/Mpc" else 1)
        return jnp.log(model(theta, k, z, units))

    both = jax.value_and_grad(ln_power)
    along = jax.jit(jax.vmap(lambda x, direction: jax.jvp(both, (x,), (direction,))))
    corners = rng.integers(2, size=(12, d + 2)).astype(float)
    corners[:4, d:] = rng.uniform(0.3, 0.9, (4, 2))
    points = np.repeat(corners, d + 2, axis=0)
    inward = np.tile(np.eye(d + 2), (len(corners), 1)) * np.sign(0.5 - points)
    step = 1e-4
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


def test_tails_keep_value_and_slope_at_each_edge(pk, x64):
    (k_low, k_high), z_high, step = pk.k_range, pk.z_range[1], 1e-5
    around = 1 + step * np.array([-1, 0, 1])
    k, z = np.r_[k_low * around, k_high * around], np.r_[z_high * around, 0.5, 4.0]
    ln_power = np.log(pk.extended()(POINT, k, z))
    np.testing.assert_allclose(
        ln_power[[0, 3], 2:4], np.log(pk(POINT, k[2:4], z[[0, 3]])), atol=1e-10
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
    assert ((p.std / p.mean > 1e-4) & (p.std / p.mean < 0.1)).all()
