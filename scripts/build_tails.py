"""Rebuild the guides that `extended()` follows: python scripts/build_tails.py (about a minute)."""

import jax
import numpy as np
from scipy.stats import qmc

import jaxemu
from jaxemu import Range, Space
from jaxemu.core.stored import Info
from jaxemu.cosmo.approximate import approximate_power
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.tails import FILE, Tails
from jaxemu.emulator.alignment import Axis
from jaxemu.emulator.surface import Surface
from jaxemu.numerics.spline import Spline

RUNS, TESTS = 768, 64
DOMAIN = Space(
    {
        "omega_m": Range(0.07, 0.3, "log"),
        "omega_b": Range(0.016, 0.03, "log"),
        "h": Range(0.52, 0.92, "log"),
        "omega_nu": (0.0, 0.011),
        "w_0": Range(-1.7, -0.35, 0.5),
        "w_a": Range(-3.0, -0.004, 0.5, plus={"w_0": 1}),
        "n_s": (0.78, 1.2),
        "sigma_8": Range(0.45, 1.3, "log"),
    }
)
INPUTS = {
    "omega_m": Range(0.07, 0.3, "log"),
    "f_b": Range(0.053, 0.43, "log"),
    "Omega_m": Range(0.082, 1.11, "log"),
    "f_nu": Range(-1e-6, 0.158),
    "w_pivot": Range(-2.1, -0.24, "log"),
    "w_early": Range(-3.0, -0.004, 0.5),
    "n_s": Range(0.78, 1.2, "linear"),
    "sigma_8": Range(0.45, 1.3, "log"),
}
LN_K = np.linspace(np.log(1e-5), np.log(1e5), 52)
TIME = np.array([0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.8, 2.1, 2.4, 2.8, 3.4, 4.3, 5.6, 7.3])
SCORED_NODES = 10  # to z = 10
# Halofit fails once only scales this small are nonlinear, where the spectrum's slope nears -3.
LAST_NONLINEAR_K = 200.0
SMALL_SCALE_SLOPE = 0.4  # d ln Delta^2 / d ln k near there
HANDOVER = 0.1  # in ln(1 + z)


def guides(point):
    """ln P_linear less its value at z = 0 and k = 0.1 /Mpc, and the nonlinear boost."""
    params = dict(zip(DOMAIN.names, point, strict=True))

    def ln_delta(time, nonlinear):
        options = {"wiggles": False, "nonlinear": nonlinear}
        with jax.enable_x64():
            power = approximate_power(params, np.exp(LN_K), np.expm1(time), **options)
        return np.log(power) + 3 * LN_K - np.log(2 * np.pi**2)

    linear, columns = ln_delta(TIME, False), Spline(LN_K)
    smallest = columns.resample(linear, np.log([LAST_NONLINEAR_K]))[:, 0]
    last = np.interp(0.0, -smallest, TIME)
    late = np.maximum(-HANDOVER * np.logaddexp(-TIME / HANDOVER, -last / HANDOVER), 0)
    late_linear = ln_delta(late, False)
    late_boost = ln_delta(late, True) - late_linear
    # Earlier, the boost keeps its shape and slides to higher k, as in a scale-free universe.
    slide = (late_linear - linear)[:, -1:] / SMALL_SCALE_SLOPE
    points = np.maximum(LN_K - slide, LN_K[0])
    boost = [columns.resample(own, x) for own, x in zip(late_boost, points, strict=True)]
    linear -= 3 * LN_K
    return linear - linear[0, np.searchsorted(LN_K, np.log(0.1))], np.array(boost)


def main():
    theta = DOMAIN.from_unit(qmc.Sobol(len(DOMAIN.names), seed=0).random(1024))
    theta = theta[PowerParameters(DOMAIN).values(theta)["Omega_m"] < 0.95][: RUNS + TESTS]
    values, emulators, scores = PowerParameters(DOMAIN).values(theta), [], {}
    tables = np.array([guides(point) for point in theta]).swapaxes(0, 1)
    for name, table, components in zip(("linear", "boost"), tables, (16, 24), strict=True):
        space = Space({n: r for n, r in INPUTS.items() if name == "boost" or n != "sigma_8"})
        x = space.stack({n: values[n] for n in space.names})
        options = {
            "method": "map",
            "components": components,
            "kernels": 1,
            "kernel": "squared_exponential",
        }
        emulator = jaxemu.fit(space, x[:RUNS], np.exp(table[:RUNS]), "log", **options)
        error = (np.log(emulator(x[RUNS:])) - table[RUNS:])[:, :SCORED_NODES]
        scores[f"{name}_rms_to_z_10"] = np.sqrt(np.mean(error**2))
        emulators.append(emulator.without_runs())
    surface = Surface.of(emulators, Axis(Spline(TIME)), Axis(Spline(LN_K)))
    Tails(surface, info=Info(scores=scores)).save(FILE)
    print(scores)


if __name__ == "__main__":
    main()
