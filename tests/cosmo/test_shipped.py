"""The shipped `coyote` and Mira-Titan models against their sources."""

import numpy as np
import pyccl
import pytest

import jaxemu
from jaxemu.cosmo import CambSimulator, coyote
from jaxemu.loading import SHIPPED

NAMES = ("coyote", "mira-titan", "mira-titan-cb")


def test_they_are_small_and_carry_scores_credits_and_licence():
    assert sum((SHIPPED / f"{name}.npz").stat().st_size for name in NAMES) < 10e6
    records = {name: jaxemu.load(name).info for name in NAMES}
    assert all(record["scores"] and record["credits"] for record in records.values())
    assert "Halofit" in records["coyote"]["description"]
    assert "Los Alamos" in (SHIPPED / "MIRA-TITAN-LICENSE").read_text(encoding="utf-8")


def test_coyote_is_within_a_tenth_of_a_percent_on_table_3():
    k, z, _, truth = coyote.spectra()
    assert abs(jaxemu.load("coyote")(coyote.TESTS, k, z) / truth - 1).max() < 1e-3


@pytest.mark.reference
def test_coyote_on_random_cosmologies(reference):
    data, pk = np.load(reference / "coyote_halofit/coyote_halofit.npz"), jaxemu.load("coyote")
    for function, name in ((pk, "pk_test"), (pk.linear, "linear_test")):
        error = function(data["theta_test"], data["k"], data["z"]) / data[name] - 1
        assert np.sqrt(np.mean(error**2)) < 2e-4


@pytest.mark.parametrize(("name", "table"), [("mira-titan", "tot"), ("mira-titan-cb", "cb")])
def test_mira_titan_agrees_with_the_published_emulator_within_both_errors(name, table, by_ccl):
    pk, published = jaxemu.load(name), pyccl.CosmicemuMTIVPk(table)
    theta, z = pk.space.sample(60, seed=5), np.array([0.0, 0.5, 2.0])
    rows = [dict(zip(pk.space.names, row, strict=True)) for row in theta]
    cosmologies = map(by_ccl.ccl_cosmology, rows)
    theirs = np.array([published.get_pk_at_a(own, 1 / (1 + z))[1] for own in cosmologies])
    ours = pk.predict(theta, published.ks, z)
    # The published method's error in cross-validation is 1.3% rms.
    misses = (ours.mean - theirs) / np.hypot(ours.std, 0.013 * theirs)
    assert np.sqrt(np.mean(misses**2)) < 1
    assert (abs(misses) < 2).mean() > 0.95


@pytest.mark.parametrize(
    ("change", "amplitude", "linear"),
    [
        ({}, 1e-3, 2e-3),
        ({"omega_nu": 3e-4, "h": 0.55}, 2e-3, 3e-3),  # CAMB's own sigma_8 integral errs by 0.13%
        ({"w_0": -0.75, "w_a": 0.74, "h": 0.8}, 4e-3, 0.015),  # much dark energy at recombination
    ],
)
def test_mira_titan_is_cambs_at_the_defaults_and_at_edges(change, amplitude, linear):
    p = {"omega_m": 0.14, "omega_b": 0.022, "sigma_8": 0.82, "h": 0.7, "n_s": 0.97} | change
    # This recipe samples the baryon wiggles coarsely, so k stays clear of them.
    k, z = np.array([0.002, 0.01, 0.03, 0.5, 5]), np.array([0.0, 2.0])
    run = CambSimulator(k, z, "hmcode")(p)
    for name in ("mira-titan", "mira-titan-cb"):
        np.testing.assert_allclose(jaxemu.load(name).A_s(p), run["A_s"], rtol=amplitude)
    np.testing.assert_allclose(
        jaxemu.load("mira-titan").linear(p, k, z), run["linear"], rtol=linear
    )


def test_mira_titans_linear_spectra_and_amplitude_are_cambs():
    p = {"omega_m": 0.13, "omega_b": 0.022, "sigma_8": 0.75, "h": 0.72, "n_s": 0.99}
    p |= {"w_0": -0.9, "w_a": -0.3, "omega_nu": 0.006}
    k, z = np.geomspace(1e-3, 5, 60), np.array([0.0, 0.8, 2.0])
    cold_share = 1 - p["omega_nu"] / p["omega_m"]
    for name, matter, weight in (("mira-titan", "total", 1), ("mira-titan-cb", "cold", cold_share)):
        pk, run = jaxemu.load(name), CambSimulator(k, z, matter=matter)(p)
        np.testing.assert_allclose(pk.linear(p, k, z), weight**2 * run["linear"], rtol=5e-3)
        np.testing.assert_allclose(pk.A_s(p), run["A_s"], rtol=2e-3)
