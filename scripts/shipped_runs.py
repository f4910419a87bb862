"""The CAMB runs behind the `coyote` and `mira-titan` models, and the demo's spectra."""

import dataclasses

import mira_titan_tables as tables
import numpy as np

from jaxemu import campaign
from jaxemu.cosmo import CambSimulator, coyote

COYOTE_K = np.logspace(-3, 0.12, 200)
COYOTE_Z = np.linspace(0, 1, 11)
COYOTE_TESTS = 30
LINEAR_EXTRA, LINEAR_TESTS = 81, 20


def _run(simulator, space, theta, folder, workers):
    results = campaign.run(simulator, space, theta, folder, workers=workers)
    if results.failed:
        raise SystemExit(str(results))
    return results


def coyote_runs(folder, workers=1):
    """Table 1's 37 cosmologies, Table 3's 10, and then random tests."""
    theta = np.r_[coyote.DESIGN, coyote.TESTS, coyote.SPACE.sample(COYOTE_TESTS, seed=2009)]
    return _run(CambSimulator(COYOTE_K, COYOTE_Z), coyote.SPACE, theta, folder / "coyote", workers)


def _linear_spectra(params):
    _, k, z, _ = tables.read()
    total = CambSimulator(k, z).transfer(params)
    cold = dataclasses.replace(total, simulator=CambSimulator(k, z, matter="cold"))
    spectra = [part.spectra(params["n_s"], params["sigma_8"]) for part in (total, cold)]
    return {"tot": spectra[0]["linear"], "cb": spectra[1]["linear"], "A_s": spectra[0]["A_s"]}


def mira_titan_linear_runs(folder, workers=1):
    """Linear spectra on Mira-Titan's design and further points, and then at random tests."""
    extra = np.random.default_rng(0).beta(0.8, 0.8, (LINEAR_EXTRA, len(tables.SPACE.names)))
    tests = tables.SPACE.sample(LINEAR_TESTS, seed=2023)
    theta = np.r_[tables.read()[0], tables.SPACE.from_unit(extra), tests]
    return _run(_linear_spectra, tables.SPACE, theta, folder / "mira-titan-linear", workers)
