"""The CAMB runs behind `coyote`, `mira-titan`, the tails' error bars and the demo's spectra."""

import dataclasses

import camb_runs
import goku_runs
import mira_titan_tables as tables
import numpy as np
import shipping
from scipy.stats import qmc

from jaxemu import Space, campaign
from jaxemu.cosmo import CambSimulator, coyote
from jaxemu.cosmo.power import camb as simulator
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.quantities import T_CMB

COYOTE_K = np.logspace(-3, 0.12, 200)
COYOTE_Z = np.linspace(0, 1, 11)
COYOTE_TESTS = 30
LINEAR_EXTRA = 81
LINEAR_EDGES = 32
LINEAR_EARLY = 32
RANDOM_TESTS = 20
TAIL_K = np.geomspace(5e-5, 100, 190)
# With feedback HMcode overflows by z = 1000.
TAIL_Z = np.r_[np.arange(0, 4, 0.25), 4, 4.5, 5, 6, 7, 8, 10, 12, 15, 20, 30, 50, 100, 200, 500]
TAIL_RUNS = {"core": 12, "mira-titan": 8, "camb": 8, "goku": 8}

# The CMB temperature that published values of A_s assume, and sampling that resolves the wiggles.
simulator.RECIPES["linear"] = dataclasses.replace(simulator.RECIPES["halofit"], T_cmb=T_CMB)


def checked_run(function, space, theta, folder, workers):
    results = campaign.run(function, space, theta, folder, workers=workers)
    if results.failed:
        raise SystemExit(str(results))
    return results


def coyote_runs(folder, workers=1):
    """Table 1's 37 cosmologies, Table 3's 10, and then random tests."""
    theta = np.r_[coyote.DESIGN, coyote.TESTS, coyote.SPACE.sample(COYOTE_TESTS, seed=2009)]
    return checked_run(
        CambSimulator(COYOTE_K, COYOTE_Z), coyote.SPACE, theta, folder / "coyote", workers
    )


def coyote_edge_runs(folder, workers=1):
    """Further tests, at the default w_0 and at corners."""
    theta = shipping.defaults_and_corners(coyote.SPACE)
    function = CambSimulator(COYOTE_K, COYOTE_Z)
    return checked_run(function, coyote.SPACE, theta, folder / "coyote-edges", workers)


def _linear_spectra(params):
    _, k, z, _ = tables.read()
    transfer = CambSimulator(k, z, "linear").transfer(params)
    total = transfer.spectra(params["n_s"], params["sigma_8"])
    cold = camb_runs.recast(transfer, matter="cold").spectra(params["n_s"], params["sigma_8"])
    return {"tot": total["linear"], "cb": cold["linear"], "A_s": total["A_s"]}


def early_dark_energy_design(n, seed):
    """Points of Mira-Titan's domain with dark energy at recombination, evenly up to its largest.

    Hardly any point of an even design is there.
    """
    unit = np.random.default_rng(seed).uniform(-0.3, 1.3, (20_000, len(tables.SPACE.names)))
    theta = tables.SPACE.from_unit(unit.clip(0, 1))
    share = PowerParameters(tables.SPACE).values(theta)["Omega_de_early"]
    targets = np.linspace(0.05, 0.98 * share.max(), n)
    return theta[np.unique(abs(share - targets[:, None]).argmin(1))]


def mira_titan_linear_runs(folder, workers=1):
    """Linear spectra on Mira-Titan's design, between its points and at the domain's faces."""
    rng = np.random.default_rng(0)
    dimensions = len(tables.SPACE.names)
    between = rng.beta(0.8, 0.8, (LINEAR_EXTRA, dimensions))
    faces = rng.uniform(-1, 2, (LINEAR_EDGES, dimensions)).clip(0, 1)
    between[:, -1] **= 2  # free streaming changes fastest at low mass
    designs = {
        "linear": np.r_[tables.read()[0], tables.SPACE.from_unit(np.r_[between, faces])],
        "early": early_dark_energy_design(LINEAR_EARLY, seed=0),
    }
    groups = [
        checked_run(_linear_spectra, tables.SPACE, theta, folder / f"mira-titan-{name}", workers)
        for name, theta in designs.items()
    ]
    runs = {name: np.concatenate([own[name] for own in groups]) for name in ("tot", "cb", "A_s")}
    return runs | {"theta": np.concatenate([own.theta for own in groups])}


def mira_titan_linear_tests(folder, workers=1):
    """The same at random points, at the defaults and at corners, which no fit sees."""
    random = tables.SPACE.sample(RANDOM_TESTS, seed=2023)
    theta = np.r_[random, shipping.defaults_and_corners(tables.SPACE)]
    return checked_run(_linear_spectra, tables.SPACE, theta, folder / "mira-titan-tests", workers)


def _wide_spectra(params):
    transfer = CambSimulator(TAIL_K, TAIL_Z, "hmcode").transfer(params)
    primordial = {
        name: params[name] for name in ("n_s", "sigma_8", "A_s", "alpha_s") if name in params
    }
    total = transfer.spectra(**primordial)
    cold = camb_runs.recast(transfer, matter="cold").spectra(**primordial)
    return {
        "sigma_8": total["sigma_8"],
        "linear": total["linear"],
        "hmcode": total["power"],
        "cold_linear": cold["linear"],
        "cold_hmcode": cold["power"],
        "halofit": camb_runs.recast(transfer, recipe="halofit").spectra(**primordial)["power"],
        "feedback": transfer.spectra(**primordial, log10_T_agn=params["log10_T_agn"])["power"],
    }


def tail_runs(folder, workers=1):
    """Spectra far beyond any model's k and z, over the domains of the shipped models."""
    heating = {"log10_T_agn": camb_runs.SPACE.limits["log10_T_agn"]}
    spaces = {
        "core": camb_runs.CORE,
        "mira-titan": Space(tables.SPACE.limits | heating),
        "camb": camb_runs.SPACE,
        "goku": goku_runs.SPACE,
    }
    results = []
    for name, space in spaces.items():
        unit = qmc.LatinHypercube(len(space.names), seed=0).random(TAIL_RUNS[name])
        theta = space.from_unit(space.spread(camb_runs.toward_edges(unit)))
        results.append(checked_run(_wide_spectra, space, theta, folder / f"tails-{name}", workers))
    return results
