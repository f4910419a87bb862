import jax
import jax_cosmo
import numpy as np
import pyccl
import pytest
from jax_cosmo.power import nonlinear_matter_power

from jaxemu.adapters.ccl import pk2d
from jaxemu.adapters.jax_cosmo import nonlinear_fn

BASE = {"Omega_c": 0.26, "Omega_b": 0.0485, "h": 0.68, "n_s": 0.96, "sigma8": 0.8}
BASE |= {"Omega_k": 0.0, "w0": -0.9, "wa": -0.2}
K, A = np.geomspace(1e-3, 50, 7), np.linspace(0.4, 1, 7)


def power(values, k=K, a=A, **options):
    values = dict(values)
    function = nonlinear_fn("camb", log10_T_agn=values.pop("T", 7.9), **options)
    return nonlinear_matter_power(jax_cosmo.Cosmology(**values), k, a, nonlinear_fn=function)


def test_units_pairs_and_shapes_agree_with_pyccl():
    h, cosmo = BASE["h"], pyccl.Cosmology(**BASE, m_nu=0.1, mass_split="equal")
    grid = h**3 * pk2d("camb", cosmo, log10_T_agn=7.9)(K * h, A)
    values = BASE | {"Omega_c": cosmo["Omega_m"] - BASE["Omega_b"]}
    np.testing.assert_allclose(power(values, m_nu=0.1), np.diag(grid), rtol=5e-4)
    np.testing.assert_allclose(power(values, a=1.0, m_nu=0.1), grid[-1], rtol=5e-4)
    np.testing.assert_allclose(power(values, k=K[3], m_nu=0.1), grid[:, 3], rtol=5e-4)


def test_gradients_match_differences_and_are_nan_where_the_model_does_not_hold():
    function = jax.jit(jax.value_and_grad(lambda values: jax.numpy.log(power(values)).sum()))
    values = BASE | {"T": 7.9}
    gradient = function(values)[1]
    for name in set(values) - {"Omega_k"}:
        step = 1e-3 if name.startswith("Omega") else 1e-2
        up, down = (function(values | {name: values[name] + s})[0] for s in (step, -step))
        expected = (float(up) - float(down)) / (2 * step)
        np.testing.assert_allclose(gradient[name], expected, rtol=0.01, atol=2e-3, err_msg=name)
    for change in ({"Omega_k": 0.05}, {"sigma8": 1.5}):
        value, gradient = function(values | change)
        assert np.isnan([value, gradient["sigma8"], gradient["T"]]).all()


def test_angular_cl_and_its_slope_match_pyccl():
    ell, z = np.array([50.0, 300.0, 2000.0]), np.linspace(0, 10, 2000)
    probes = [jax_cosmo.probes.WeakLensing([jax_cosmo.redshift.smail_nz(2.0, 1.5, 0.5)])]

    def ours(sigma8):
        cosmo = jax_cosmo.Cosmology(**BASE | {"sigma8": sigma8})
        function = nonlinear_fn("camb", log10_T_agn=7.9)
        return jax_cosmo.angular_cl.angular_cl(cosmo, ell, probes, nonlinear_fn=function)[0]

    def theirs(sigma8):
        cosmo = pyccl.Cosmology(**BASE | {"sigma8": sigma8})
        tracer = pyccl.WeakLensingTracer(cosmo, dndz=(z, z**2 * np.exp(-((z / 0.5) ** 1.5))))
        return cosmo.angular_cl(tracer, tracer, ell, p_of_k_a=pk2d("camb", cosmo, log10_T_agn=7.9))

    value, slope = jax.jit(lambda x: jax.jvp(ours, (x,), (1.0,)))(0.8)
    np.testing.assert_allclose(value, theirs(0.8), rtol=5e-3)
    np.testing.assert_allclose(slope, (theirs(0.81) - theirs(0.79)) / 0.02, rtol=5e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"Omega_k": 0.05}, "Omega_k = 0.05"), ({"gamma": 0.6}, "gamma"), ({"h": 1.0}, "outside")],
)
def test_concrete_input_that_the_model_cannot_honour_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        power(BASE | changes)


@pytest.mark.parametrize("option", ["gravity_only", "linear"])
def test_the_options_are_those_of_the_pyccl_adapter(option):
    h = BASE["h"]
    grid = h**3 * pk2d("camb", pyccl.Cosmology(**BASE), **{option: True})(K * h, A)
    function = nonlinear_fn("camb", **{option: True})
    np.testing.assert_allclose(function(jax_cosmo.Cosmology(**BASE), K, A), np.diag(grid), 5e-4)


def test_cold_matter_is_refused():
    with pytest.raises(ValueError, match="cold matter"):
        nonlinear_fn("mira-titan-cb")
