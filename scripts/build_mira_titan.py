"""Rebuild the shipped `mira-titan` and `mira-titan-cb` models: 296 CAMB runs, about 30 minutes.

Then run scripts/build_simulator_errors.py.
"""

import dataclasses
from importlib.metadata import version

import camb_runs
import jax
import mira_titan_linear
import mira_titan_tables as tables
import numpy as np
import shipping
from mira_titan_linear import PARAMETERS, as_tabulated, formula
from shipped_runs import RANDOM_TESTS, mira_titan_linear_runs, mira_titan_linear_tests
from spectrum_parts import COLD_INPUTS, COLD_NODES, SIMPLE_RUNS, Family

import jaxemu
from jaxemu.cosmo import PowerSpectrum, fit_power
from jaxemu.cosmo.power.parameters import PowerParameters

MODELS = {"tot": ("mira-titan", "total"), "cb": ("mira-titan-cb", "cold")}
DESCRIPTIONS = {
    "tot": "The total matter spectrum of the 111 Mira-Titan IV N-body simulations, gravity only.",
    "cb": "The spectrum of dark matter and baryons in the 111 Mira-Titan IV N-body simulations, "
    "gravity only. As in CosmicEmu it is relative to the total mean density, so it is "
    "(1 - omega_nu / omega_m)^2 times that of their own contrast; so is the linear spectrum.",
}
CREDITS = [
    "Simulations: Moran et al. (2023), MNRAS 520, 3443, from the CosmicEmu tables in pyccl",
    "Copyright 2017 Los Alamos National Security, LLC. A modified work, not LANL's emulator: see "
    "MIRA-TITAN-LICENSE beside this file",
    shipping.CAMB_CREDIT,
]
FOLDS = 10
RANDOM = slice(RANDOM_TESTS)
EDGES = slice(RANDOM_TESTS, None)


def cross_validate(emulator):
    """Each fold fits the basis, the kernels and the error bars again, on the same baseline.

    That baseline was emulated with the held-out cosmologies among its free runs.
    """
    mean, std = np.empty((2, *emulator.y.shape))
    for fold in np.array_split(np.random.default_rng(0).permutation(len(mean)), FOLDS):
        rest = jaxemu.refit(emulator, np.setdiff1d(np.arange(len(mean)), fold), "map")
        prediction = rest.predict(emulator.theta)
        mean[fold], std[fold] = prediction.mean[fold], prediction.std[fold]
    return shipping.summary(mean, std, emulator.y)


def fit_simulations(table, linear):
    """The nonlinear spectrum, over a baseline of the `linear` term with Halofit's boost."""
    theta, k, z, power = tables.read(table)
    camb = PowerSpectrum(PARAMETERS, (linear,))

    def boosted_camb(points):
        return camb(points, k, z) * formula(table, points, True) / formula(table, points)

    fitted = fit_power(
        tables.SPACE, theta, k, z, power, matter=MODELS[table][1], baseline=boosted_camb
    )
    pk = PowerSpectrum.from_emulators(shipping.compact(fitted.emulator), k, z, info=fitted.info)
    source = f"pyccl {version('pyccl')}; linear spectra from CAMB {version('camb')}"
    record = {"description": DESCRIPTIONS[table], "source": source, "credits": CREDITS}
    record |= {"mean_density": "total"} if table == "cb" else {}
    scores = {"nonlinear_10_fold": cross_validate(fitted.emulator)}
    return shipping.with_record(pk, scores=scores, **record)


def linear_scores(pk, table, tests, rows):
    _, k, z, _ = tables.read(table)
    theta = tests.theta[rows]
    truth = as_tabulated(table, theta, tests[table][rows])
    return {
        "linear": shipping.tested(pk.predict(theta, k, z, linear=True), truth),
        "A_s_worst": shipping.worst_amplitude(pk, theta, tests["A_s"][rows]),
        "test_runs": len(theta),
    }


def with_cold(total, cold):
    """`total` with its cold matter, by the ratio of the two models' linear spectra."""
    _, k, z, _ = tables.read()
    family = Family(tables.SPACE, {}, k, z, total.k_range)
    columns = family.fixed_axis(np.r_[k[0], COLD_NODES[1.2 * k[0] < COLD_NODES]])
    theta = camb_runs.sobol_design(tables.SPACE, SIMPLE_RUNS, [])
    values = family.named(theta)
    with jax.enable_x64():
        both = [pk.linear(theta, np.exp(columns.spline.nodes), z) for pk in (cold, total)]
        ratio = np.log(both[0] / both[1]) - 2 * np.log1p(-values["f_nu"])[:, None, None]
    emulator = family.cold_emulator({name: values[name] for name in COLD_INPUTS}, ratio)
    return dataclasses.replace(total, cold_part=family.term("cold", [emulator], columns))


def main():
    options = shipping.options(__doc__, keep="keep the shipped nonlinear spectra")
    runs = mira_titan_linear_runs(options.folder, options.workers)
    tests = mira_titan_linear_tests(options.folder, options.workers)
    parameters = PowerParameters(tables.SPACE, amplitude=mira_titan_linear.amplitude(runs))
    for table, (name, _) in MODELS.items():
        linear = mira_titan_linear.linear_term(table, runs)
        pk = jaxemu.load(name) if options.keep else fit_simulations(table, linear)
        pk = dataclasses.replace(pk, parameters=parameters, linear_part=linear)
        scores = {**pk.info["scores"], **linear_scores(pk, table, tests, RANDOM)}
        pk = shipping.with_record(pk, scores=scores)
        shipping.save(pk, options.out / f"{name}.npz", linear_scores(pk, table, tests, EDGES))
    total, cold = (options.out / f"{name}.npz" for name, _ in MODELS.values())
    with_cold(jaxemu.load(total), jaxemu.load(cold)).save(total)


if __name__ == "__main__":
    main()
