import camb as boltzmann
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxemu
from jaxemu.adapters.boltzmann_settings import class_physics, with_standard_neutrinos
from jaxemu.adapters.translation import MASS_EXCESS_LIMIT, Translator, Unsupported, spectrum
from jaxemu.cosmo import hubble_from_cmb
from jaxemu.cosmo.quantities import ASSUMED, EQUAL_MASSES, MEANINGS

NAMES = {name: name for name in (*MEANINGS, *ASSUMED)} | {"tau": None}


@given(seed=st.integers(0, 10**6))
def test_other_names_give_the_same_point(camb, seed):
    theta = camb.space.sample(1, seed)[0]
    p = dict(zip(camb.space.names, theta, strict=True))
    h, matter, baryons, neutrinos = (p.pop(n) for n in ("h", "omega_m", "omega_b", "omega_nu"))
    p |= {"H0": 100 * h, "Omega_b": baryons / h**2, "m_nu": 93.14 * neutrinos, "tau": 0.05}
    p["Omega_c"] = (matter - baryons - neutrinos) / h**2
    p["S_8"] = p.pop("sigma_8") * np.sqrt(matter / h**2 / 0.3)
    np.testing.assert_allclose(Translator(camb, NAMES).parameters(p), theta, rtol=1e-12)


def test_a_users_own_names_are_filled_and_held_values_checked(relabelled, point):
    ranges = {"cdm": (0.1, 0.14), "hubble": (60, 80), "lnA": (2, 4), "N_eff": (2, 4)}
    names = {"cdm": "omega_c", "hubble": "H0", "lnA": "ln10^10A_s"}
    pk = relabelled(ranges, names=names, fixed={"omega_b": 0.0225, "n_s": 0.96, "m_nu": 0.09314})
    translator = Translator(pk, NAMES)
    host = {"omega_m": 0.1435, "h": 0.68, "A_s": 2e-9, "N_eff": 3.5}
    np.testing.assert_allclose(translator.parameters(host), [0.12, 68, np.log(20), 3.5])
    translator.parameters(host | {"Omega_b": 0.0225 / 0.68**2, "omega_nu": 0.001, "w_0": -1})
    for name, value in {"Omega_b": 0.05, "omega_nu": 0, "w_a": 0.1, "n_s": 0.97}.items():
        with pytest.raises(Unsupported, match=f"{name} gives .* holds it at"):
            translator.parameters(host | {name: value})
    with pytest.raises(Unsupported, match="does not know log10_T_agn"):
        translator.parameters(host | {"log10_T_agn": 7.8})


def test_a_derived_h_is_checked():
    translator = Translator(jaxemu.load("coyote"), NAMES)
    host = {"omega_m": 0.14, "omega_b": 0.0225, "n_s": 0.96, "sigma_8": 0.8}
    h = float(hubble_from_cmb(0.14, 0.0225))
    theta = translator.parameters(host)
    np.testing.assert_array_equal(translator.parameters(host | {"H0": 100 * h + 0.1}), theta)
    with pytest.raises(Unsupported, match="acoustic scale"):
        translator.parameters(host | {"H0": 100 * h + 0.3})


@pytest.mark.parametrize("name", [*(name for name in ASSUMED if name != "k_pivot"), "f_R0"])
def test_other_physics_is_refused_unless_ignored(camb, point, name):
    host = point | {name: 0.5}
    with pytest.raises(Unsupported, match=name):
        Translator(camb, NAMES).parameters(host)
    np.testing.assert_array_equal(Translator(camb, NAMES, name).parameters(host), camb.stack(point))


def test_the_usual_conventions_pass(camb, point):
    usual = {"N_eff": 3.046, "T_cmb": 2.726, "Y_He": 0.24, "Omega_k": 1e-16, "m_nu": 0.09407}
    Translator(camb, NAMES).parameters(point | usual)
    # CAMB's density for so light a neutrino is mostly kinetic.
    Translator(camb, NAMES).parameters(point | {"omega_nu": 2e-5, "m_nu": 0.001})


def test_two_names_for_one_thing_must_agree(camb, point):
    translator, A_s = Translator(camb, NAMES), float(camb.A_s(point))
    translator.parameters(point | {"A_s": A_s, "H0": 68.0, "ln10^10A_s": np.log(1e10 * A_s)})
    for name, value in {"A_s": 1.05 * A_s, "H0": 68.1}.items():
        with pytest.raises(Unsupported, match=f"{name} = .*, but .* gives"):
            translator.parameters(point | {name: value})


def test_the_domain_is_told_from_the_set_up(camb, point):
    translator = Translator(camb, NAMES)
    with pytest.raises(ValueError, match="n_s = 2 is outside") as caught:
        translator.parameters(point | {"n_s": 2.0})
    assert not isinstance(caught.value, Unsupported)
    del point["log10_T_agn"]
    with pytest.raises(Unsupported, match=r"needs log10_T_agn.*gravity_only"):
        translator.check(point)


def test_a_spectrum_comes_from_a_name_a_file_or_a_model(camb, tmp_path):
    camb.save(tmp_path / "pk.npz")
    for source in ("camb", tmp_path / "pk.npz", str(tmp_path / "pk.npz"), camb):
        assert spectrum(source).space == camb.space
        assert spectrum(source, gravity_only=True).space == camb.gravity_only().space
    with pytest.raises(ValueError, match="got a BaryonFactor"):
        spectrum(camb.baryon_factor)


def test_another_pivot_gives_the_same_primordial_spectrum(relabelled):
    ranges = {"A_s": (1e-9, 4e-9), "n_s": (0.7, 1.2), "alpha_s": (-0.1, 0.1), "beta_s": (-0.1, 0.1)}
    pk = relabelled(ranges, fixed={"omega_m": 0.14, "omega_b": 0.022, "h": 0.7})
    translator = Translator(pk, NAMES)
    host = {"A_s": 2.1e-9, "n_s": 0.96, "alpha_s": -0.02, "beta_s": 0.01, "k_pivot": 0.002}
    theta = translator.parameters(host)

    def primordial(As, ns, nrun, nrunrun, pivot_scalar=0.05):
        settings = boltzmann.CAMBparams()
        settings.InitPower.set_params(As, ns, nrun, nrunrun, pivot_scalar=pivot_scalar)
        return settings.scalar_power(np.geomspace(1e-4, 10, 6))

    np.testing.assert_allclose(primordial(*theta), primordial(*host.values()), rtol=1e-10)
    assert translator.derived(host, theta, "A_s") == pytest.approx(2.1e-9, rel=1e-12, abs=0)
    del host["A_s"]
    np.testing.assert_allclose(translator.parameters(host | {"ln10^10A_s": np.log(21)}), theta)
    with pytest.raises(Unsupported, match="a pivot must be above 0"):
        translator.parameters(host | {"A_s": 2.1e-9, "k_pivot": 0.0})


@pytest.mark.parametrize("species", [1, 2])
def test_a_split_of_the_neutrino_mass_is_refused_before_it_costs_a_percent(camb, point, species):
    def linear(mass, count):
        neutrinos = {"mnu": mass, "num_massive_neutrinos": count}
        settings = boltzmann.set_params(H0=68, redshifts=[0], kmax=2, WantCls=False, **neutrinos)
        return boltzmann.get_results(settings).get_matter_power_spectrum(1e-3, 2, 50)[2]

    heaviest = MASS_EXCESS_LIMIT / (1 / species - 1 / 3)
    assert 0.003 < abs(linear(heaviest, species) / linear(heaviest, 3) - 1).max() < 0.01
    translator = Translator(camb, NAMES | {"species": EQUAL_MASSES})
    point["species"] = species
    with pytest.warns(UserWarning, match="less than 1%"):
        translator.parameters(point | {"omega_nu": 0.99 * heaviest / 93.14})
    with pytest.raises(Unsupported, match="more than 1%"):
        translator.parameters(point | {"omega_nu": 1.01 * heaviest / 93.14})


@pytest.mark.parametrize(
    ("neutrinos", "mass", "species"),
    [  # CLASS's own recipes for N_eff = 3.044
        ({"N_ncdm": 0}, 0.0, 3),
        ({"N_ncdm": 1, "m_ncdm": 0.06, "N_ur": 2.0308}, 0.06, 1),
        ({"N_ncdm": "1", "m_ncdm": "0.1", "deg_ncdm": 3, "N_ur": 0.00441}, 0.3, 3),
        ({"N_ncdm": 2, "m_ncdm": "0.05, 0.05", "N_ur": 1.0176}, 0.1, 2),
    ],
)
def test_class_settings_come_down_to_their_physics(neutrinos, mass, species):
    harmless = {"output": "tCl", "non_linear": "hmcode", "l_max_scalars": 3000, "YHe": "BBN"}
    found = with_standard_neutrinos(class_physics(harmless | neutrinos | {"ic": "cdi"}))
    expected = {"ic": "cdi", "N_eff": 3.044, "m_nu": mass, "num_massive_neutrinos": species}
    assert found == pytest.approx(expected, abs=1e-4)
