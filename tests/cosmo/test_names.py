"""A name that a model lacks gets its spelling or its conversion, and never another quantity."""

import numpy as np
import pytest

import jaxemu
from jaxemu.cosmo import CambSimulator, Shear
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.quantities import RULES, TABLE, Quantities

PARAMS = {"omega_m": 0.143, "omega_b": 0.0224, "h": 0.674, "n_s": 0.965, "sigma_8": 0.81}


@pytest.fixture(scope="module")
def shear():
    z = np.linspace(0, 2, 21)
    return Shear(jaxemu.load("mira-titan"), z, [z * np.exp(-z), z**2 * np.exp(-z)])


@pytest.fixture(scope="module")
def entrances(shear):
    """Each way in for a cosmology."""
    return [
        lambda params: shear.pk(params, 0.1, 0.0),
        shear.pk.at(0.1, 0.0),
        lambda params: shear.c_ell(params, 100.0),
        Cosmology.of,
        CambSimulator([0.1], [0.0]),
    ]


def message(call, params):
    with pytest.raises(ValueError, match="Unknown parameter") as error:
        call(params)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("omch2", "Did you mean 'omega_c'"),
        ("Omega_cdm", "Did you mean 'Omega_c'"),
        ("omegam", "Did you mean 'Omega_m'"),
        ("S8", "Did you mean 'S_8'"),
        ("mnu", "Did you mean 'm_nu'"),
        ("Omega_cb", "omega_m = Omega_cb h^2 + omega_nu"),
        ("Omega_k", "flat only"),
        ("sigma_12", "8 Mpc/h"),
        ("ombh2", "Did you mean 'omega_b'"),
        ("As", "Did you mean 'A_s'"),
        ("w", "Did you mean 'w_0'"),
    ],
)
def test_every_entrance_explains_a_common_name(entrances, name, advice):
    for call in entrances:
        text = message(call, PARAMS | {name: 0.1})
        assert advice in text
        assert ("Did you mean" in text) == advice.startswith("Did you mean")


def test_the_advice_leads_to_a_users_own_names():
    space = jaxemu.Space({"Om": (0.2, 0.4), "S_8": (0.7, 0.9), "Neff": (2, 4)})
    stack = PowerParameters(space, {"H0": 70}, {"Om": "Omega_m"}).stack
    assert "Did you mean 'Om'" in message(stack, {"omegam": 0.3})
    assert "Did you mean 'Neff'" in message(stack, {"N_eff": 3})
    converted = stack({"omega_m": 0.147, "sigma_8": 0.8, "h": 0.7, "Neff": 3})
    np.testing.assert_allclose(converted, [0.3, 0.8, 3])


@pytest.mark.parametrize("name", ["m1", "m_2", "delta_z1", "dz_1"])
def test_a_bin_counted_from_one_is_not_taken_for_its_neighbour(shear, name):
    for text in (
        message(lambda params: shear.c_ell(params, 100.0), PARAMS | {name: 0.0}),
        message(lambda wanted: shear.data_vector([1, 2], nuisance=wanted), name),
    ):
        assert "count from 0 to 1" in text and "Did you mean" not in text


@pytest.mark.parametrize("host", ["camb", "classy", "cosmosis", "ccl", "jax_cosmo", "spellings"])
def test_no_name_in_the_table_stands_for_two_quantities(host):
    names = [name for row in TABLE.values() for name in getattr(row, host).split()]
    assert len(names) == len(set(names))


def test_every_formula_in_the_table_agrees_with_the_others():
    values = Quantities(PARAMS | {"A_s": 2.1e-9, "omega_nu": 0.001, "w_0": -0.9, "w_a": 0.1})
    for result, needs, formula in RULES:
        computed = formula(*(values[name] for name in needs))
        np.testing.assert_allclose(computed, values[result], rtol=1e-12, err_msg=result)
