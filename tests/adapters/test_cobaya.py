import dataclasses

import jax
import numpy as np
import pytest
from cobaya import LoggedError, get_model, run

from jaxemu.core.stored import Info
from jaxemu.cosmo import hubble_from_cmb

NAME = "jaxemu.adapters.cobaya.JaxemuPk"
K = np.geomspace(2e-3, 1, 30)
REQUEST = {"z": [0.5, 1.5], "k_max": 1.0}
PARAMS = {"ombh2": 0.0225, "omch2": 0.12, "H0": 68.0, "As": 2.1e-9, "ns": 0.96, "w": -0.9}
OURS = {"model": "camb", "gravity_only": True}
BESIDE = OURS | {"provides": ["Pk_interpolator", "sigma8"]}
NEEDS = {"Pk_interpolator": REQUEST, "sigma8": None, "H0": None}
DISTANCES = {"omegam": None, "comoving_radial_distance": {"z": [1.0]}}

pytestmark = pytest.mark.filterwarnings("ignore:The model knows only the sum")


def model(theory, requires=NEEDS, **changes):
    params = {name: value for name, value in (PARAMS | changes).items() if value is not None}
    likelihood = {"flat": {"external": lambda _self=None: 0.0, "requires": requires}}
    return get_model({"theory": theory, "likelihood": likelihood, "params": params})


def provider(*arguments, **changes):
    made = model(*arguments, **changes)
    assert made.loglike({}, return_derived=False) == 0
    return made.provider


def test_it_stands_in_for_camb_with_that_codes_default_neutrinos():
    linear = NEEDS | DISTANCES | {"Pk_interpolator": REQUEST | {"nonlinear": False}}
    settings = {"extra_args": {"num_massive_neutrinos": 3}}
    theirs = provider({"camb": settings}, linear)
    ours = provider({"camb": settings, NAME: BESIDE}, linear)
    assert not ours.model.theory["camb"].needs_perts
    assert ours.get_param("sigma8") == pytest.approx(theirs.get_param("sigma8"), rel=1e-3)
    assert ours.get_param("omegam") == theirs.get_param("omegam")
    # With two redshifts CAMB cannot make an interpolator, so its grid is the reference.
    k, z, grid = theirs.model.theory["camb"].get_Pk_grid(nonlinear=False)
    inside = (k > 2e-3) & (k < 1)
    found = ours.get_Pk_interpolator(nonlinear=False).P(z, k[inside])
    np.testing.assert_allclose(found, grid[:, inside], rtol=3e-3)


def test_cold_matter_is_cambs_delta_nonu():
    pair = ("delta_nonu", "delta_nonu")
    requires = {"Pk_grid": {"z": 0.0, "k_max": 1.0, "nonlinear": False, "vars_pairs": [pair]}}
    theirs = provider({"camb": {"extra_args": {"num_massive_neutrinos": 3}}}, requires, mnu=0.4)
    k, _, grid = theirs.get_Pk_grid(pair, nonlinear=False)
    ours = provider({NAME: {"model": "mira-titan-cb"}}, requires, mnu=0.4)
    nodes, _, power = ours.get_Pk_grid(pair, nonlinear=False)
    inside = (k > 2e-3) & (k < 1)
    found = np.exp(np.interp(np.log(k[inside]), np.log(nodes), np.log(power[0])))
    np.testing.assert_allclose(found, grid[0, inside], rtol=0.01)


def test_goku_serves_cold_matter_beside_the_total():
    pairs = [("delta_tot", "delta_tot"), ("delta_nonu", "delta_nonu"), ("delta_tot", "delta_nonu")]
    requires = {"Pk_grid": {"z": 0.0, "k_max": 1.0, "nonlinear": False, "vars_pairs": pairs}}
    physics = {"mnu": 0.4, "nnu": 3.5, "nrun": 0.02}
    theirs = provider(
        {"camb": {"extra_args": {"neutrino_hierarchy": "normal"}}}, requires, **physics
    )
    ours = provider({NAME: {"model": "goku"}}, requires, **physics)
    for pair in pairs:
        k, _, grid = theirs.get_Pk_grid(pair, nonlinear=False)
        nodes, _, power = ours.get_Pk_grid(pair, nonlinear=False)
        inside = (k > 2e-3) & (k < 1)
        found = np.exp(np.interp(np.log(k[inside]), np.log(nodes), np.log(power[0])))
        np.testing.assert_allclose(found, grid[0, inside], rtol=0.005)


def test_alone_it_gives_the_model_between_the_nodes_too(camb, point):
    requires = NEEDS | {"Pk_grid": {"z": 0.77, "k_max": 2.0}, "omegam": None, "As": None}
    changes = {"As": None, "sigma8": 0.8, "wa": -0.2, "mnu": 0.09314, "HMCode_logT_AGN": 7.9}
    found = provider({NAME: {"model": camb}}, requires, **changes)
    z = np.array([0.0, 0.31, 1.42])
    np.testing.assert_allclose(found.get_Pk_interpolator().P(z, K), camb(point, K, z), rtol=2e-4)
    k, nodes, grid = found.get_Pk_grid()
    assert {0.5, 0.77, 1.5} <= set(nodes) and k[-1] >= 2 and grid.shape == (len(nodes), len(k))
    assert found.get_param("omegam") == pytest.approx(0.1435 / 0.68**2)
    assert found.get_param("As") == pytest.approx(float(camb.A_s(point)), rel=1e-5, abs=0)
    with pytest.raises(LoggedError, match="not requested"):
        found.get_Pk_grid(nonlinear=False)


def test_a_chain_recovers_the_truth_and_stays_in_the_domain(camb, point, tmp_path):
    point |= {"w_a": 0.0, "omega_nu": 0.0, "omega_m": 0.1425}
    truth = provider({NAME: OURS}, As=None, sigma8=0.8).get_Pk_interpolator().logP(0.5, K[:10])

    def loglike(_self=None):
        residual = _self.provider.get_Pk_interpolator().logP(0.5, K[:10]) - truth
        return -0.5 * np.sum((residual / 0.1) ** 2)

    sampled = {"sigma8": {"prior": {"min": 0.3, "max": 1.5}, "ref": 0.8, "proposal": 0.02}}
    info = {
        "theory": {NAME: OURS},
        "likelihood": {"power": {"external": loglike, "requires": NEEDS}},
        "params": PARAMS | sampled | {"As": {"derived": True}},
        "sampler": {"mcmc": {"max_samples": 400, "seed": 1, "Rminus1_stop": 1e-9}},
        "output": str(tmp_path / "chain"),
    }
    _, sampler = run(info)
    chain = sampler.products()["sample"]
    mean, std = chain.mean()[0], np.sqrt(chain.cov()[0, 0])
    # On linear scales P goes as sigma_8^2, so ten points of 10% give sigma_8 to 5% / sqrt(10).
    assert std == pytest.approx(0.8 * 0.05 / np.sqrt(10), rel=0.2)
    assert mean == pytest.approx(0.8, abs=0.3 * std)
    ratio = chain["As"] / chain["sigma8"] ** 2
    np.testing.assert_allclose(ratio, float(camb.A_s(point)) / 0.64, rtol=1e-5)
    assert sampler.model.loglike({"sigma8": 1.45}, return_derived=False) == -np.inf


def test_h0_comes_from_camb_where_theta_is_sampled():
    by_theta = provider({"camb": None, NAME: BESIDE}, H0=None, cosmomc_theta=0.0104, tau=0.05)
    by_h0 = provider({NAME: OURS}, H0=by_theta.get_param("H0"), mnu=0.06)
    assert by_theta.get_Pk_interpolator().P(1, 0.1) == by_h0.get_Pk_interpolator().P(1, 0.1)


def test_h0_goes_to_camb_from_a_model_that_derives_it():
    ours = {"model": "coyote", "provides": ["Pk_interpolator", "H0"]}
    requires = {"Pk_interpolator": {"z": 0.0, "k_max": 1.0}, "Hubble": {"z": [0.0]}}
    found = provider({"camb": {"requires": ["H0"]}, NAME: ours}, requires, H0=None, mnu=0.0)
    h = float(hubble_from_cmb(0.1425, 0.0225, -0.9))
    assert found.get_Hubble(0.0)[0] == pytest.approx(100 * h, rel=1e-5)
    assert found.get_Pk_interpolator().P(0.0, 0.1) > 0


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"omk": 0.01}, "omk = 0.01"),
        ({"nnu": 3.5}, {}, "nnu = 3.5"),
        ({}, {"nrun": 0.01}, "nrun = 0.01"),
        ({}, {"HMCode_A_baryon": 3.0}, "does not know HMCode_A_baryon"),
        ({}, {"HMCode_logT_AGN": 7.8}, "does not know HMCode_logT_AGN"),
        ({"dark_energy_model": "EarlyQuintessence"}, {"w": None}, "dark_energy_model"),
        ({"nrun": 0.05}, {}, "nrun = 0.05"),
        ({"HMCode_A_baryon": 3.0}, {}, "does not know HMCode_A_baryon"),
        ({"halofit_version": "mead2020_feedback"}, {}, "no baryonic feedback"),
        ({"scalar_initial_condition": "initial_iso_CDM"}, {}, "scalar_initial_condition"),
        ({"use_tabulated_w": True, "wde_w_array": np.ones(3)}, {}, "use_tabulated_w, wde_w_array"),
        ({"Recomb.RECFAST_fudge": 2.0}, {}, "RECFAST_fudge"),
        ({}, {"mnu": 0.3}, "0.3 eV in 1 species"),
        ({}, {"w": None, "w_0": -0.9}, "camb would run without w_0"),
        ({}, {"ns": None}, "needs n_s"),
    ],
)
def test_what_the_model_cannot_honour_stops_the_run(settings, changes, message):
    theory = {NAME: BESIDE, "camb": {"extra_args": settings}}
    with pytest.raises(LoggedError, match=message):
        provider(theory, **changes)


def test_requests_that_it_cannot_meet_are_named(camb):
    cold = dataclasses.replace(camb, info=Info(matter="cold"))
    with pytest.raises(LoggedError, match="only the spectrum of delta_nonu"):
        model({NAME: OURS | {"model": cold}})
    with pytest.raises(LoggedError, match="requested for Weyl"):
        model({NAME: OURS}, {"Pk_grid": REQUEST | {"vars_pairs": [("Weyl", "Weyl")]}})
    with pytest.raises(LoggedError, match="Set the option `model`"):
        model({NAME: None})
    with pytest.warns(UserWarning, match="z up to 9 are asked of a model trained to"):
        model({NAME: OURS}, {"Pk_grid": {"z": 9.0, "k_max": 1.0}})


def test_the_pivot_and_the_feedback_in_extra_args_are_honoured():
    physics = {"pivot_scalar": 0.002, "HMCode_logT_AGN": 8.2, "num_massive_neutrinos": 3}
    camb = {"camb": {"extra_args": physics | {"halofit_version": "mead2020_feedback"}}}
    requires = {"Pk_grid": {"z": 0.5, "k_max": 5.0}, "sigma8": None} | DISTANCES
    theirs = provider(camb, requires)
    theory = camb | {NAME: {"model": "camb", "provides": ["Pk_grid", "sigma8", "As"]}}
    ours = provider(theory, requires)
    k, _, grid = theirs.get_Pk_grid()
    nodes, _, power = ours.get_Pk_grid()
    inside = (k > 2e-3) & (k < 5)
    found = np.exp(np.interp(np.log(k[inside]), np.log(nodes), np.log(power[0])))
    np.testing.assert_allclose(found, grid[-1, inside], rtol=0.01)

    sigma_8 = theirs.get_param("sigma8")
    by_sigma_8 = provider(theory, requires | {"As": None}, As=None, sigma_8=sigma_8)
    assert by_sigma_8.get_param("As") == pytest.approx(PARAMS["As"], rel=2e-3, abs=0)


def test_settings_that_leave_the_spectrum_alone_are_accepted():
    settings = {"lens_potential_accuracy": 4, "lmax": 9000, "AccuracyBoost": 1.1, "kmax": 20}
    settings |= {"halofit_version": "mead2020", "dark_energy_model": "ppf", "nt": None}
    settings |= {"pivot_tensor": 0.002, "Accuracy.LensingBoost": 2, "theta_H0_range": [40, 100]}
    requires = NEEDS | DISTANCES
    plain = provider({"camb": None, NAME: BESIDE}, requires).get_Pk_interpolator()
    found = provider(
        {"camb": {"extra_args": settings}, NAME: BESIDE}, requires
    ).get_Pk_interpolator()
    np.testing.assert_allclose(found.P(0.5, K), plain.P(0.5, K), rtol=1e-4)
    assert found.kmax >= 20


def test_camb_solves_the_perturbations_once_a_later_requirement_needs_them():
    theory = {"camb": {"extra_args": {"kmax": 1.0, "WantTransfer": True}}, NAME: BESIDE}
    made = provider(theory, NEEDS | DISTANCES).model
    made.add_requirements({"sigma8_z": {"z": [0.0]}})
    made.loglike({}, cached=False)
    ours = made.provider.get_param("sigma8")
    assert made.provider.get_sigma8_z(0.0)[0] == pytest.approx(ours, rel=3e-3)


def test_requests_take_the_forms_that_camb_accepts():
    forms = {"hubble_units": False, "k_hunit": False, "nonlinear": {True, False}}
    forms["vars_pairs"] = {("delta_tot", "delta_tot")}
    found = provider({NAME: OURS}, {"Pk_grid": REQUEST | forms})
    assert found.get_Pk_grid()[2][0, -1] > 2 * found.get_Pk_grid(nonlinear=False)[2][0, -1]
    with pytest.raises(LoggedError, match="must be False"):
        model({NAME: OURS}, {"Pk_grid": REQUEST | {"hubble_units": True}})


def test_only_a_nonlinear_spectrum_needs_the_feedback():
    made = model({NAME: {"model": "camb"}}, {"Pk_grid": REQUEST | {"nonlinear": False}})
    assert made.loglike({}, return_derived=False) == 0
    with pytest.raises(LoggedError, match="needs log10_T_agn"):
        made.add_requirements({"Pk_grid": REQUEST})


def test_a_minimisers_step_gives_the_slope():
    requires = {"Pk_grid": REQUEST | {"nonlinear": False}, "sigma8": None}
    step = 1e-8
    low = provider({NAME: OURS}, requires)
    high = provider({NAME: OURS}, requires, As=PARAMS["As"] * (1 + step))
    slope = np.log(high.get_Pk_grid(nonlinear=False)[2] / low.get_Pk_grid(nonlinear=False)[2])
    # The linear spectrum is proportional to A_s.
    np.testing.assert_allclose(slope / step, 1, rtol=0.01)
    ratio = high.get_param("sigma8") / low.get_param("sigma8")
    assert np.log(ratio) / step == pytest.approx(0.5, rel=1e-4)
    assert not jax.enable_x64.value
