import importlib.util

import numpy as np
import pytest

pytestmark = pytest.mark.cosmosis

COSMOLOGY = "cosmological_parameters"
VALUES = {"omega_m": 0.1435 / 0.68**2, "omega_b": 0.0225 / 0.68**2, "h0": 0.68, "mnu": 0.09314}
VALUES |= {"n_s": 0.96, "sigma_8": "0.3 0.8 1.5", "w": -0.9, "wa": -0.2, "tau": 0.05}


def pipeline(options=None, before=(), after=(), sections=None, others=None, **changes):
    """The module in a real pipeline, loaded from its file as a user's ini file loads it."""
    from cosmosis import FunctionModule, Inifile, LikelihoodPipeline, Module

    path = importlib.util.find_spec("jaxemu.adapters.cosmosis_module").origin
    ours = {"file": path, "model": "camb", "zmax": 2, "nz": 5, "nk": 300} | (options or {})
    values = {name: value for name, value in (VALUES | changes).items() if value is not None}
    values = {COSMOLOGY: values, "halo_model_parameters": {"logT_AGN": 7.9}} | (sections or {})

    def ini(content):
        texts = {s: {key: str(value) for key, value in d.items()} for s, d in content.items()}
        return Inifile(texts)

    def wrapped(functions):
        return [FunctionModule(f.__name__, lambda options: None, f) for f in functions]

    config = {"runtime": {"root": "."}, "pipeline": {"debug": "T"}, "jaxemu": ours}
    config = ini(config | (others or {}))
    config.set("DEFAULT", "run_name", "first")
    modules = [*wrapped(before), Module.from_options("jaxemu", config), *wrapped(after)]
    return LikelihoodPipeline(config, modules=modules, values=ini(values))


def test_the_block_holds_both_spectra_in_h_units(camb, point):
    def earlier_spectrum(block):
        block.put_grid("matter_power_nl", "k_h", [1.0, 2.0], "z", [0.0], "p_k", np.ones((2, 1)))
        return 0

    block = pipeline(before=[earlier_spectrum]).run_parameters([0.8])
    for section, model in {"nl": camb.extended(), "lin": camb.extended().linear}.items():
        z, k_h, power = block.get_grid(f"matter_power_{section}", "z", "k_h", "p_k")
        np.testing.assert_allclose(power, 0.68**3 * model(point, 0.68 * k_h, z), rtol=1e-4)
    # In these units, the linear spectrum gives sigma_8 with a radius of 8.
    window = 3 * (np.sin(8 * k_h) - 8 * k_h * np.cos(8 * k_h)) / (8 * k_h) ** 3
    variance = np.trapezoid(k_h**3 * power[0] * window**2, np.log(k_h)) / (2 * np.pi**2)
    assert np.sqrt(variance) == pytest.approx(0.8, rel=1e-3)
    assert block[COSMOLOGY, "A_s"] == pytest.approx(float(camb.A_s(point)), rel=1e-5, abs=0)


def test_the_posterior_peaks_at_the_truth_and_is_zero_outside_the_domain():
    truth = pipeline().run_parameters([0.8])["matter_power_nl", "p_k"]

    def likelihood(block):
        residual = np.log(block["matter_power_nl", "p_k"] / truth)
        block["likelihoods", "power_like"] = -0.5 * float(np.sum(residual**2))
        return 0

    fit = pipeline(after=[likelihood])
    posterior = [fit.posterior([sigma_8])[0] for sigma_8 in (0.78, 0.8, 0.82, 1.45)]
    assert np.argmax(posterior) == 1 and np.isfinite(posterior[:3]).all()
    assert posterior[3] == -np.inf


def test_what_the_standard_library_derives_is_accepted():
    derived = {"ombh2": 0.0225, "omch2": 0.12, "ommh2": 0.1435, "omnuh2": 0.001, "hubble": 68.0}
    derived |= {"omega_k": 0.0, "K": 0.0, "omega_lambda": 0.69, "nnu": 3.046, "YHe": 0.245}
    derived |= {"num_massive_neutrinos": 3, "massless_nu": 0.046, "S_8": 0.8137}

    def consistency_and_camb(block):
        block[COSMOLOGY, "consistency_module_was_used"] = True
        block[COSMOLOGY, "A_s"] = 2.1e-9  # whatever sigma_8 is, in the background mode
        return 0

    plain = pipeline().run_parameters([0.8])
    full = pipeline(before=[consistency_and_camb], **derived).run_parameters([0.8])
    for key in ("matter_power_nl", "p_k"), (COSMOLOGY, "A_s"):
        np.testing.assert_allclose(full[key], plain[key], rtol=1e-5)


def test_cold_matter_has_its_own_contrast():
    def linear(model, section):
        options = {"model": model, "kmax": 3, "ignore": "logT_AGN"}
        return pipeline(options, mnu=0.5).run_parameters([0.8])[section, "p_k"][0, -1]

    # Far below their free-streaming scale, neutrinos only dilute the total's contrast.
    ratio = linear("mira-titan", "matter_power_lin") / linear(
        "mira-titan-cb", "cdm_baryon_power_lin"
    )
    assert ratio == pytest.approx((1 - 0.5 / 93.14 / 0.1435) ** 2, rel=5e-3)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"omega_k": 0.01}, "omega_k"),
        ({"massless_nu": 3.5}, "nnu"),
        ({"A_s": 4e-9}, "a_s"),
        ({"f_R0": 1e-5}, "f_r0"),
        ({"sections": {"modified_gravity": {"mu0": 0.1}}}, "mu0"),
        ({"sections": {"halo_model_parameters": {"logT_AGN": 7.9, "eta": 0.6}}}, "eta"),
    ],
)
def test_what_the_model_cannot_honour_is_an_error_unless_ignored(changes, name):
    with pytest.raises(ValueError, match=name):
        pipeline(**changes).run_parameters([0.8])
    assert pipeline({"ignore": name}, **changes).run_parameters([0.8]) is not None


@pytest.mark.parametrize("options", [{"zmax": 2000.0}, {"kmax": 1e-6}, {"model": "nothing"}])
def test_bad_options_fail_at_set_up(options):
    with pytest.raises(ValueError, match=r"outside the range|kmin < kmax|No file"):
        pipeline(options)


@pytest.mark.parametrize(
    "others",
    [
        {"camb": {"mode": "background", "pivot_scalar": 0.002, "AccuracyBoost": 1.1, "nz": 50}},
        {
            "pipeline": {"debug": "T", "modules": "distances jaxemu"},
            "distances": {"file": "boltzmann/camb/camb_interface.py", "pivot_scalar": 0.002},
            "camb": {"pivot_scalar": 0.01},  # not in the pipeline
        },
        {
            "pipeline": {"debug": "T", "modules": "class jaxemu"},
            "class": {"file": "boltzmann/class/class_interface.py", "class_k_pivot": 0.002},
        },
    ],
)
def test_a_s_is_at_the_boltzmann_modules_pivot(others):
    plain = pipeline().run_parameters([0.8])
    at_pivot = plain[COSMOLOGY, "A_s"] * (0.002 / 0.05) ** (VALUES["n_s"] - 1)
    written = pipeline(others=others).run_parameters([0.8])[COSMOLOGY, "A_s"]
    assert written == pytest.approx(at_pivot, rel=1e-10, abs=0)
    block = pipeline(others=others, sigma_8=None, A_s=at_pivot).run_parameters([])
    np.testing.assert_allclose(block["matter_power_nl", "p_k"], plain["matter_power_nl", "p_k"])


@pytest.mark.parametrize("option", [{"initial": "iso_CDM"}, {"use_tabulated_w": "T"}, {"xi": 0.1}])
def test_other_physics_in_the_camb_section_fails_at_set_up_unless_ignored(option):
    (name,) = option
    with pytest.raises(ValueError, match=name):
        pipeline(others={"camb": option})
    assert pipeline({"ignore": name}, others={"camb": option}).run_parameters([0.8]) is not None


def test_a_minimisers_step_gives_the_slope():
    step = 1e-8
    low, high = (pipeline().run_parameters([0.8 * (1 + s)]) for s in (0, step))
    slope = np.log(high["matter_power_lin", "p_k"] / low["matter_power_lin", "p_k"]) / step
    np.testing.assert_allclose(slope, 2, rtol=0.01)
