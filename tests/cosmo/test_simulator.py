import pickle

import numpy as np
import pytest

from jaxemu.cosmo import CambSimulator

K, Z = np.geomspace(1e-3, 3, 30), np.array([1.0, 0.5])
BASE = {"omega_m": 0.14, "omega_b": 0.0224, "n_s": 0.96, "sigma_8": 0.8, "h": 0.7}


@pytest.mark.reference
@pytest.mark.parametrize(
    ("folder", "recipe"), [("coyote_halofit", "halofit"), ("camb_wide", "hmcode")]
)
def test_reproduces_the_reference_runs(reference, folder, recipe, monkeypatch):
    # pyccl leaves this setting behind when it runs CAMB, and it must make no difference.
    monkeypatch.setattr("camb.config.AccuracyTarget", 0)
    data = np.load(reference / folder / f"{folder}.npz")
    params = dict(zip(data["names"].tolist(), data["theta"][3], strict=True))
    simulator = pickle.loads(pickle.dumps(CambSimulator(data["k"], data["z"], recipe)))
    run = simulator(params)  # for Coyote, h comes from the acoustic scale
    np.testing.assert_allclose(run["linear"], data["linear"][3], rtol=3e-4)
    np.testing.assert_allclose(run["power"], data["pk"][3], rtol=3e-4)


def test_cold_matter_amplitudes_and_the_order_of_redshifts():
    transfer = CambSimulator(K, Z, matter="cold", fixed={"omega_nu": 0.004}).transfer(BASE)
    cold = transfer.spectra(0.96, sigma_8=0.8)
    total = type(transfer)(CambSimulator(K, Z), transfer.results).spectra(0.96, A_s=cold["A_s"])
    assert total["sigma_8"] == pytest.approx(0.8)
    assert (cold["power"][0] < cold["power"][1]).all()
    # Neutrinos cluster with cold matter on large scales, and not at all on small ones.
    share = total["linear"] / cold["linear"]
    np.testing.assert_allclose(share[:, -1], (1 - 0.004 / 0.14) ** 2, rtol=1e-3)
    np.testing.assert_allclose(share[:, 0], 1, rtol=5e-3)
    with pytest.raises(ValueError, match="hmcode"):
        transfer.spectra(0.96, 0.8, log10_T_agn=7.8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma8": 0.8}, "Did you mean 'sigma_8'"),
        ({"A_s": 2e-9}, "not both"),
        ({"h": 67.0}, "divided by 100"),
        ({"omega_b": 0.049}, r"h\^2"),
        ({"w_a": 1.5}, r"w_0 \+ w_a"),
        ({"n_s": np.nan}, "n_s"),
        ({"n_s": [0.9, 1.0]}, "n_s must be one number"),
        ({"log10_T_agn": 7.8}, "hmcode"),
        ({"h": "cmb", "w_a": -0.2}, "give h itself"),
        ({"w_0": -0.9}, "both varied and fixed"),
    ],
)
def test_refuses_bad_parameters(change, message):
    with pytest.raises(ValueError, match=message):
        CambSimulator(K, Z, fixed={"w_0": -1.0})(BASE | change)


@pytest.mark.parametrize(
    "change",
    [{"k": [0.0]}, {"k": [1e4]}, {"z": [-1.0]}, {"z": []}, {"recipe": "x"}, {"matter": "x"}],
)
def test_refuses_bad_settings(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        CambSimulator(**{"k": K, "z": Z} | change)


def test_a_misspelt_fixed_parameter_is_refused_before_any_run():
    with pytest.raises(ValueError, match="Did you mean 'w_0'"):
        CambSimulator(K, Z, fixed={"w0": -1.0})
