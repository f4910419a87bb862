import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxemu.cosmo.background import hubble_rate
from jaxemu.cosmo.parameters import Cosmology

GOOD = {"omega_m": 0.14, "omega_b": 0.022, "h": 0.7, "n_s": 0.96, "sigma_8": 0.8}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"omega_b": 0.049}, r"omega_b = 0.049 is outside.*h\^2"),
        ({"h": 67}, "h = 67 is outside.*100"),
        ({"sigma8": 0.8}, "'sigma8'. Did you mean 'sigma_8'"),
        ({"Omega_m": 0.3}, "Give either omega_m or Omega_m, not both"),
        ({"N_eff": 9}, "N_eff = 9 is outside"),
        ({"A_s": 2e-9}, "not both"),
        ({"w_0": -0.8, "w_a": 0.9}, r"w_0 \+ w_a = 0.1 is outside"),
        ({"n_s": np.nan}, "n_s = nan"),
        ({"n_s": "blue"}, "n_s must be real"),
        ({"omega_m": 0.022}, r"\(omega_b \+ omega_nu\) / omega_m = 1 is outside"),
        ({"h": [0.6, 0.7], "n_s": [0.9, 1.0, 1.1]}, "do not broadcast"),
    ],
)
def test_bad_parameters_are_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        Cosmology.of(GOOD | change)


def test_only_what_is_needed_is_required():
    background = Cosmology.of({"omega_m": 0.14, "h": 0.7})
    assert (background.w_0, background.w_a, background.omega_nu) == (-1, 0, 0)
    with pytest.raises(ValueError, match=r"Missing parameters: omega_b, n_s, sigma_8 \(or A_s\)"):
        Cosmology.of(background, spectrum=True)
    with pytest.raises(ValueError, match="must map names"):
        Cosmology.of(np.array([0.14, 0.7]))


def test_a_traced_row_outside_the_limits_is_nan_in_value_and_gradient():
    def rate(h):
        return hubble_rate({"omega_m": 0.14, "h": h}, 0.0)

    value, slope = jax.jit(jax.vmap(jax.value_and_grad(rate)))(jnp.array([1.5, 67.0]))
    np.testing.assert_allclose([value, slope], [[150, np.nan], [100, np.nan]], rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (4, 7), (0,)])
def test_leading_axes_come_before_those_of_z(shape):
    rate = hubble_rate({"omega_m": np.full(shape, 0.14), "h": 1}, [0, 1])
    np.testing.assert_allclose(rate, np.broadcast_to([100, 140.73], (*shape, 2)), rtol=1e-4)
