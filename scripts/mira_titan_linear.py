"""The linear spectra and A_s of the Mira-Titan models: fitting formulae, times CAMB over those.

The domain reaches w_0 + w_a = -0.008, where dark energy is up to 40% of the density at
recombination. The transfer function changes by tens of percent in that thin layer. An emulator
in w_0 and w_a spends its runs on that change and rings elsewhere, so here the early share of dark
energy is an input of its own.
"""

import jax
import mira_titan_tables as tables
import numpy as np
import shipping
from camb_runs import toward_edges
from scipy.stats import qmc
from shipped_runs import early_dark_energy_design

import jaxemu
from jaxemu import Range, Space
from jaxemu.cosmo.approximate import FormulaOptions, approximate_power
from jaxemu.cosmo.power.fit import physics_baseline
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.terms import Term
from jaxemu.emulator.alignment import Axis
from jaxemu.emulator.surface import Surface
from jaxemu.numerics.spline import Spline

PARAMETERS = PowerParameters(tables.SPACE)
# Boxes around the domain.
INPUTS = {
    "omega_m": Range(0.1199, 0.1551),
    "omega_b": Range(0.02149, 0.02351),
    "h": Range(0.549, 0.851),
    "n_s": Range(0.849, 1.051),
    "softened_omega_nu": Range(4.9e-4, 0.01051, 0.5),
    "w_0": Range(-1.301, -0.699),
    "w_early": Range(-2.771, -0.008, 0.25),
    "Omega_de_early": Range(-1e-6, 0.43),
    "sigma_8": Range(0.699, 0.901, "log"),
    "Omega_m": Range(0.166, 0.513, "log"),
}
SHAPE = tuple(INPUTS)[:8]
GROWTH = ("Omega_m", "w_0", "w_early", "Omega_de_early")
FORMULA_RUNS = 720
AMPLITUDE_RUNS = 384


def inputs(names, theta):
    """The space of `names`, and their values at `theta`."""
    values = PARAMETERS.values(theta)
    return Space({name: INPUTS[name] for name in names}), {name: values[name] for name in names}


def fit(names, theta, y, **options):
    emulator = jaxemu.fit(*inputs(names, theta), y, "log", method="map", **options)
    print(emulator, emulator.info["scores"], flush=True)
    return shipping.compact(emulator)


def free_design(n):
    """Points for the formulae, which cost nothing; denser at the faces and at low mass."""
    unit = toward_edges(qmc.Sobol(len(tables.SPACE.names), seed=0).random(1024)[:n])
    unit[:, -1] **= 1.5
    return np.r_[tables.SPACE.from_unit(unit), early_dark_energy_design(n // 12, seed=1)]


def formula(table, theta, nonlinear=False):
    _, k, z, _ = tables.read(table)
    formulae = FormulaOptions(True, nonlinear, table == "cb", dynamic_dark_energy=True)
    return physics_baseline(PARAMETERS, theta, k, z, "1/Mpc", formulae)


def as_tabulated(table, theta, power):
    cold_share = 1 - theta[:, -1] / theta[:, 0] if table == "cb" else np.ones(len(theta))
    return power * cold_share[:, None, None] ** 2


def linear_term(table, runs):
    """The linear spectrum on the simulations' grid, in the convention of their `table`."""
    _, k, z, _ = tables.read(table)
    free = free_design(FORMULA_RUNS)
    known = as_tabulated(table, free, formula(table, free))
    smooth = {"kernel": "squared_exponential", "kernels": 4, "components": 30}
    parts = [
        fit((*SHAPE, "sigma_8"), free, known, **smooth),
        fit(SHAPE, runs["theta"], runs[table] / formula(table, runs["theta"]), kernels=6),
    ]
    surface = Surface.of(parts, Axis(Spline(np.log1p(z))), Axis(Spline(np.log(k))))
    return Term(surface, "linear", (float(k[0]), float(k[-1])), (float(z[0]), float(z[-1])))


def formula_amplitude(theta):
    """A_s / sigma_8^2 by the fitting formulae."""
    params = dict(zip(tables.SPACE.names, theta.T, strict=True))
    del params["sigma_8"]
    with jax.enable_x64():
        unit_sigma, unit_a_s = (
            np.asarray(approximate_power(params | amplitude, 0.1, nonlinear=False))
            for amplitude in ({"sigma_8": 1.0}, {"A_s": 1e-9})
        )
    return 1e-9 * unit_sigma / unit_a_s


def amplitude(runs):
    """A_s / sigma_8^2: growth, the rest of the formulae, and CAMB over those."""
    free = free_design(AMPLITUDE_RUNS)
    growth = np.exp(-2 * shipping.ln_growth(PARAMETERS.values(free)))
    ratio = runs["A_s"] / PARAMETERS.values(runs["theta"])["sigma_8"] ** 2
    parts = [
        fit(GROWTH, free, growth, kernel="squared_exponential"),
        fit(SHAPE, free, formula_amplitude(free) / growth, kernel="squared_exponential"),
        fit(SHAPE, runs["theta"], ratio / formula_amplitude(runs["theta"])),
    ]
    return jaxemu.combine(inputs((*SHAPE, "Omega_m"), free)[0], parts)
