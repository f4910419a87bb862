import pickle

import numpy as np
import pyccl
import pytest

from jaxemu.adapters.ccl import JaxemuPk, pk2d

K, A = np.geomspace(2e-3, 4, 40), np.array([0.4, 0.63, 1.0])
BASE = {"Omega_c": 0.26, "Omega_b": 0.0485, "h": 0.68, "n_s": 0.96, "w0": -0.9, "wa": -0.2}
BASE |= {"sigma8": 0.8, "m_nu": 0.1, "mass_split": "equal"}


def cosmology(**changes):
    return pyccl.Cosmology(**BASE | changes)


def emulated(**changes):
    linear, nonlinear = JaxemuPk("camb", linear=True), JaxemuPk("camb", log10_T_agn=7.9)
    return cosmology(**{"transfer_function": linear, "matter_power_spectrum": nonlinear} | changes)


def test_both_spectra_match_pyccls_run_of_camb():
    options = {"halofit_version": "mead2020_feedback", "HMCode_logT_AGN": 7.9, "kmax": 10}
    shared = {"sigma8": None, "A_s": 2.1e-9, "extra_parameters": {"camb": options}}
    options["dark_energy_model"] = "ppf"
    theirs = cosmology(matter_power_spectrum="camb", **shared)
    ours = emulated(matter_power_spectrum=JaxemuPk("camb"), **shared)
    assert ours.sigma8() == pytest.approx(theirs.sigma8(), rel=1e-3)  # also fills cosmo["sigma8"]
    np.testing.assert_allclose(ours.linear_power(K, A), theirs.linear_power(K, A), rtol=3e-3)
    np.testing.assert_allclose(ours.nonlin_power(K, A), theirs.nonlin_power(K, A), rtol=1e-2)


def test_the_spline_holds_the_model_and_its_tails(camb, point):
    cosmo = emulated()
    point |= {f"omega_{n}": cosmo[f"Omega_{n}"] * 0.68**2 for n in "mb"}
    point["omega_nu"] = cosmo["Omega_nu_mass"] * 0.68**2
    a = pyccl.get_pk_spline_a(cosmo)
    k, power = cosmo.nl_pk_emu.get_pk_at_a(cosmo, a)
    assert k.max() > 10 * camb.k_range[1] and 1 / a.min() > 10 * camb.z_range[1]
    np.testing.assert_allclose(power, camb.extended()(point, k, 1 / a - 1), rtol=1e-4)
    np.testing.assert_allclose(pk2d("camb", cosmo, log10_T_agn=7.9)(k, a), power, rtol=1e-6)
    np.testing.assert_allclose(cosmo.nonlin_power(k, a), power, rtol=1e-6)


def test_mira_titan_matches_cosmic_emu():
    cosmo = cosmology()
    theirs = pyccl.CosmicemuMTIVPk("tot").get_pk2d(cosmo)
    np.testing.assert_allclose(pk2d("mira-titan", cosmo)(K, A), theirs(K, A), rtol=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Omega_k": 0.01}, "Omega_k = 0.01"),
        ({"Neff": 3.5}, "Neff = 3.5"),
        ({"T_CMB": 2.8}, "T_CMB = 2.8"),
        ({"Omega_g": 0.0}, "does not know Omega_g"),
        ({"mg_parametrization": pyccl.modified_gravity.MuSigmaMG(mu_0=0.1)}, "mu_0 = 0.1"),
        ({"extra_parameters": {"camb": {"HMCode_A_baryon": 3.0}}}, "HMCode_A_baryon"),
        ({"extra_parameters": {"camb": {"HMCode_logT_AGN": 7.8}}}, "HMCode_logT_AGN = 7.8"),
        ({"extra_parameters": {"camb": {"pivot_scalar": 0.002}}}, "does not know pivot_scalar"),
        ({"extra_parameters": {"fR": {"f_R0": 1e-5}}}, "does not know fR"),
        ({"m_nu": 0.3, "mass_split": "single"}, "0.3 eV in 1 species"),
        ({"baryonic_effects": pyccl.BaryonsSchneider15()}, "apply it again"),
        ({"matter_power_spectrum": JaxemuPk("camb")}, "needs log10_T_agn"),
        ({"matter_power_spectrum": JaxemuPk("camb", log10_T_agn=7.9, h=0.7)}, "h comes from"),
        ({"matter_power_spectrum": "halofit", "transfer_function": JaxemuPk("camb")}, "linear="),
        ({"sigma8": 1.5}, "sigma_8 = 1.5 is outside"),
    ],
)
def test_what_the_model_cannot_honour_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        emulated(**changes).compute_nonlin_power()


def test_unequal_masses_are_reported(recwarn):
    cosmo = cosmology(mass_split="normal")
    for quiet in (cosmology(), cosmology(m_nu=0.0, mass_split="normal")):
        pk2d("camb", quiet, linear=True)
    pk2d("camb", cosmo, linear=True, ignore=["mass_split"])
    assert not [warning for warning in recwarn if "neutrino" in str(warning.message)]
    with pytest.warns(UserWarning, match="sum of the neutrino masses"):
        pk2d("camb", cosmo, linear=True)


def test_a_cosmology_can_be_pickled_and_hashed():
    cosmo = emulated()
    copy = pickle.loads(pickle.dumps(cosmo))
    assert copy.nonlin_power(1.0, 1.0) == cosmo.nonlin_power(1.0, 1.0)
    assert hash(cosmo) != hash(emulated(matter_power_spectrum=JaxemuPk("camb", log10_T_agn=8)))


def test_cmb_lensing_matches_pyccls_run_of_camb():
    def c_ell(cosmo):
        tracer = pyccl.CMBLensingTracer(cosmo, z_source=1100)
        return pyccl.angular_cl(cosmo, tracer, tracer, np.array([10, 100, 1000]))

    # Neither code is given a temperature, so both take that recipe's default.
    options = {"halofit_version": "mead2020_feedback", "dark_energy_model": "ppf"}
    shared = {"m_nu": 0.0, "extra_parameters": {"camb": options}}
    theirs = cosmology(matter_power_spectrum="camb", **shared)
    ours = cosmology(matter_power_spectrum=JaxemuPk("camb"), **shared)
    np.testing.assert_allclose(c_ell(ours), c_ell(theirs), rtol=5e-3)
    np.testing.assert_allclose(ours.nonlin_power(K, A), theirs.nonlin_power(K, A), rtol=1e-2)


def test_gravity_only_is_an_option_and_a_misspelt_one_is_refused_at_once(camb):
    cosmo = cosmology(matter_power_spectrum=JaxemuPk("camb", gravity_only=True))
    np.testing.assert_allclose(cosmo.nonlin_power(K, A), pk2d(camb.gravity_only(), cosmo)(K, A))
    with pytest.raises(ValueError, match="does not know gravityonly"):
        JaxemuPk("camb", gravityonly=True)


def test_a_minimisers_step_gives_the_slope():
    step = 1e-8
    low, high = (emulated(sigma8=0.8 * (1 + s)).linear_power(K, A) for s in (0, step))
    np.testing.assert_allclose(np.log(high / low) / step, 2, rtol=0.01)


def test_cold_matter_is_served_only_by_name():
    cosmo = cosmology(m_nu=0.5)
    with pytest.raises(ValueError, match="cold matter"):
        pk2d("mira-titan-cb", cosmo)
    with pytest.raises(ValueError, match="with a cold spectrum"):
        pk2d("mira-titan", cosmo, matter="warm")
    adapter = JaxemuPk("mira-titan-cb", matter="cold")
    with pytest.raises(ValueError, match="cold matter"):
        cosmology(matter_power_spectrum=adapter).compute_nonlin_power()
    # CosmicEmu divides by the mean density of all matter.
    share = 1 - cosmo["Omega_nu_mass"] / cosmo["Omega_m"]
    theirs = pyccl.CosmicemuMTIVPk("cb").get_pk2d(cosmo)(K, A) / share**2
    for served in (adapter.get_pk2d(cosmo), pk2d("mira-titan", cosmo, matter="cold")):
        np.testing.assert_allclose(served(K, A), theirs, rtol=0.03)
