"""Any complete set of names gives one cosmology, wherever a cosmology is taken."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxemu
from jaxemu import cosmo
from jaxemu.cli import main
from jaxemu.cosmo.approximate import approximate_power
from jaxemu.inference import Likelihood, Posterior

H = 0.68
STANDARD = {"omega_m": 0.14, "omega_b": 0.0224, "omega_nu": 0.002, "h": H, "n_s": 0.96}
STANDARD |= {"sigma_8": 0.8}
OMEGA_C = 0.14 - 0.0224 - 0.002
FORMS = [
    {"omega_m": 0.14, "Omega_m": 0.14 / H**2, "omega_c": OMEGA_C, "Omega_c": OMEGA_C / H**2},
    {"omega_b": 0.0224, "Omega_b": 0.0224 / H**2},
    {"omega_nu": 0.002, "Omega_nu": 0.002 / H**2, "m_nu": 0.002 * 93.14},
    {"h": H, "H0": 68.0},
    {"n_s": 0.96},
    {"sigma_8": 0.8, "S_8": 0.8 * (0.14 / H**2 / 0.3) ** 0.5},
]
SURVEY = dict(max(form.items()) if "h" in form else min(form.items()) for form in FORMS)
SURVEY["H0"] = 100 * SURVEY.pop("h")
name_sets = st.tuples(*(st.sampled_from(sorted(form.items())) for form in FORMS)).map(dict)


@pytest.fixture(scope="module", params=["goku", "mira-titan"])
def pk(request):
    return jaxemu.load(request.param)


@given(name_sets)
def test_every_set_of_names_gives_the_same_parameters(pk, params):
    np.testing.assert_allclose(pk.stack(params), pk.stack(STANDARD), rtol=2e-6)


@given(name_sets)
def test_and_the_same_background(params):
    expected = float(cosmo.background.comoving_distance(STANDARD, 1.0))
    assert cosmo.background.comoving_distance(params, 1.0) == pytest.approx(expected, 1e-6)
    assert cosmo.CambSimulator(0.1, 0.0).complete(params)["omega_m"] == pytest.approx(0.14)


def test_all_four_amplitudes_agree_also_when_traced(pk):
    shape = {name: value for name, value in STANDARD.items() if name != "sigma_8"}
    A_s = float(pk.A_s(STANDARD))
    stack = jax.jit(pk.stack)
    for amplitude in ({"A_s": A_s}, {"ln10^10A_s": np.log(1e10 * A_s)}, {"S_8": SURVEY["S_8"]}):
        np.testing.assert_allclose(stack(shape | amplitude), pk.stack(STANDARD), rtol=1e-5)
    assert np.isnan(pk.space.guard(stack(shape | {"S_8": -0.8})))


def test_the_formulae_take_them_too():
    both = [approximate_power(own, 0.1, nonlinear=False) for own in (SURVEY, STANDARD)]
    np.testing.assert_allclose(*both, rtol=1e-5)


@pytest.mark.parametrize("second", ["Omega_m", "omega_c", "H0", "m_nu", "S_8", "A_s"])
def test_two_names_for_one_thing_are_refused(pk, second):
    for call in (pk.stack, cosmo.r_drag):
        with pytest.raises(ValueError, match=f"Give either .* or {second}, not both"):
            call(STANDARD | {second: 0.1})


def test_a_converted_value_is_refused_by_the_name_that_was_given():
    with pytest.raises(ValueError, match=r"Omega_c = 0.5 gives omega_m = 0.2556, which is outside"):
        jaxemu.load("mira-titan").stack(SURVEY | {"Omega_c": 0.5})


def test_a_model_takes_what_it_assumes_only_at_that_value():
    pk = jaxemu.load("mira-titan")
    assert (pk.stack(STANDARD | {"N_eff": 3.046, "alpha_s": 0}) == pk.stack(STANDARD)).all()
    with pytest.raises(ValueError, match=r"N_eff = 3.5, but this model holds it at 3.044"):
        pk.stack(STANDARD | {"N_eff": 3.5})
    massive = {"omega_m": 0.14, "omega_b": 0.0224, "n_s": 0.96, "sigma_8": 0.8, "m_nu": 0.06}
    with pytest.raises(ValueError, match=r"m_nu gives omega_nu = 0.000644"):
        jaxemu.load("coyote").stack(massive)


def test_a_prior_is_uniform_in_the_names_in_which_it_is_written():
    model = jaxemu.load("mira-titan").at(np.array([0.1, 1.0]), 0.0)
    data = np.asarray(model(STANDARD))
    likelihood = Likelihood(model, data, np.diag((0.1 * data) ** 2), model_error=False)
    free = {"Omega_m": (0.29, 0.31), "S_8": (0.75, 0.85), "H0": (67.0, 69.0)}
    held = {"omega_b": 0.0224, "n_s": 0.96, "m_nu": 0.1, "w_0": -1.0, "w_a": 0.0}
    posterior = Posterior(likelihood, free | held)
    assert posterior.names == tuple(free)
    point = {"Omega_m": 0.305, "S_8": 0.77, "H0": 68.5}
    prior = posterior.log_prob(point) - likelihood(point | held)
    assert prior == pytest.approx(-np.log(0.02 * 0.1 * 2), abs=1e-3)
    with pytest.raises(ValueError, match="wider than the model's domain"):
        Posterior(likelihood, free | held | {"Omega_m": (0.2, 0.4)})


def test_the_command_line_takes_them(tmp_path):
    pairs = [f"{name}={value}" for name, value in SURVEY.items()]
    out = str(tmp_path / "out.npz")
    assert main(["predict", "mira-titan", *pairs, "--k", "0.1,1", "--z", "0", "--out", out]) == 0
    expected = jaxemu.load("mira-titan")(STANDARD, np.array([0.1, 1]), 0.0)
    np.testing.assert_allclose(np.load(out)["power"], expected, rtol=1e-5)
