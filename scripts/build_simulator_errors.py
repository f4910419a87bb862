"""Estimate the simulators' own errors: python scripts/build_simulator_errors.py KUN_FILE

KUN_FILE holds Kun's runs as arrays: names, theta, k, z, spectra and linear. The estimates are added
to the shipped `goku`, `mira-titan` and `camb`, unless --dry-run only prints their coverage.

Two suites are compared at one cosmology by their nonlinear boosts, P / P_linear, so that their
conventions for neutrinos cancel. A suite gives its runs or, where too few overlap, its emulator.
The size of the differences is a smooth function of k and z, found by maximum likelihood. Their
correlation is fitted too. The error is the whole difference between two suites, not a share of it.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax
import mira_titan_tables
import numpy as np
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit

import jaxemu
from jaxemu.cosmo.power.simulator_error import SimulatorError
from jaxemu.cosmo.power.tails import remoteness
from jaxemu.cosmo.quantities import with_defaults
from jaxemu.loading import SHIPPED
from jaxemu.numerics.spline import Spline

K = np.geomspace(0.01, 8, 40)  # in h/Mpc; the suites are compared on this grid
Z = np.array([0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3])
LN_K_NODES = np.linspace(np.log(1e-3), np.log(50), 28)
TIME_NODES = np.linspace(0, np.log(5), 6)
LINEAR_ERROR = 1e-3  # that of a Boltzmann code, which is all that is left on the largest scales
MODES = 12
POINTS = 128  # at which two emulators are compared

# The constants of `size`, and the widths of normal priors about them. The priors only matter where
# a single pair of suites is left, and then keep the shape from following that pair's crossings.
START = np.array([np.log(0.007), np.log(0.012), 0.0, np.log(0.015), 1.0, 1.0])
WIDTHS = np.array([0.5, 0.5, 0.5, 0.7, 0.3, 0.5])
PATCHES = 10  # about how many independent patches of k and z one pair of suites has


class Pair(NamedTuple):
    """The differences in ln P, (cosmologies, Z, K), with NaN where a suite does not reach."""

    suites: tuple[str, str]
    differences: np.ndarray
    remote: np.ndarray  # each cosmology's remoteness


def size(constants, time, ln_k):
    """The rms difference: sample variance, then nonlinear growth, and at last resolution."""
    ln_variance, ln_growth, growth_with_z, ln_resolution, with_k, with_z = constants
    time = time[:, None]
    parts = [
        np.exp(ln_variance) * expit(3 * (ln_k - np.log(0.008))),
        np.exp(ln_growth + growth_with_z * time) * expit(2 * (ln_k - np.log(0.2) - time)),
        # No suite reaches much past 10 h/Mpc, and the rise is not continued far beyond it.
        np.exp(ln_resolution + with_z * time - with_k * np.logaddexp(ln_k - np.log(15), 0))
        * np.exp(with_k * (ln_k - np.log(5))),
    ]
    return np.sqrt(LINEAR_ERROR**2 + sum(part**2 for part in parts))


def sizes_of(pair, constants, when_remote):
    on_grid = size(constants, np.log1p(Z), np.log(K))
    return on_grid * (1 + (when_remote - 1) * pair.remote[:, None, None])


def fitted_size(pairs):
    """The constants of `size`, and the factor for a remote cosmology. Each pair counts equally."""

    def cost(point):
        total = (((point[:-1] - START) / WIDTHS) ** 2).sum() + point[-1] ** 2
        for pair in pairs:
            std = sizes_of(pair, point[:-1], np.exp(point[-1]))
            total += PATCHES * np.nanmean((pair.differences / std) ** 2 + 2 * np.log(std))
        return total

    *constants, ln_remote = minimize(cost, np.r_[START, 0.0]).x
    return np.array(constants), max(1.0, float(np.exp(ln_remote)))


def correlation_length(pairs, constants, when_remote, axis):
    """The length of the Gaussian correlation along one axis that best follows the measured one."""
    x = np.log1p(Z) if axis == 1 else np.log(K)
    products = []
    for pair in pairs:
        scaled = np.moveaxis(pair.differences / sizes_of(pair, constants, when_remote), axis, -1)
        scaled = np.ma.masked_invalid(scaled.reshape(-1, len(x)))
        products.append((scaled[:, :, None] * scaled[:, None]).mean(0))
    covariance = np.ma.stack(products).mean(0)
    measured = covariance / np.ma.sqrt(np.ma.outer(*[covariance.diagonal()] * 2))

    def misfit(length):
        return ((measured - gaussian(x, length)) ** 2).sum()

    return minimize_scalar(misfit, bounds=(0.2, 5), method="bounded").x


def gaussian(x, length):
    return np.exp(-(((x[:, None] - x) / length) ** 2) / 2)


def estimate(pairs, source):
    constants, when_remote = fitted_size(pairs)
    in_time, in_k = (correlation_length(pairs, constants, when_remote, axis) for axis in (1, 2))
    print(source, np.exp(constants).round(4), f"lengths {in_time:.2f} and {in_k:.2f}", when_remote)
    std = size(constants, TIME_NODES, LN_K_NODES).ravel()
    correlation = np.kron(gaussian(TIME_NODES, in_time), gaussian(LN_K_NODES, in_k))
    # The modes are spent where the error is more than a Boltzmann code's.
    weight = np.minimum(std / np.median(std), 1)
    variances, shapes = np.linalg.eigh(weight[:, None] * correlation * weight)
    modes = (correlation @ (weight[:, None] * shapes / variances.clip(1e-9) ** 0.5)).T[::-1][:MODES]
    modes = (std * modes / np.hypot.reduce(modes)).reshape(MODES, len(TIME_NODES), -1)
    times, wavenumbers = Spline(TIME_NODES), Spline(LN_K_NODES)
    coefficients = times.coefficients(wavenumbers.coefficients(modes), 1)
    limits = tuple(tuple(nodes[[0, -1]].tolist()) for nodes in (TIME_NODES, LN_K_NODES))
    return SimulatorError(coefficients, times, wavenumbers, limits, source, when_remote)


def coverage(pairs, constants, when_remote):
    misses = [abs(own.differences) / sizes_of(own, constants, when_remote) for own in pairs]
    within = [np.mean([(own[~np.isnan(own)] < bars).mean() for own in misses]) for bars in (1, 2)]
    return "{:.0%} within one sigma and {:.0%} within two".format(*within)


def tabulated(k, z, ln_boost):
    """One run's boost on the grid."""
    points = np.stack(np.meshgrid(np.log1p(Z), np.log(K), indexing="ij"), -1)
    return RegularGridInterpolator((np.log1p(z), np.log(k)), ln_boost, bounds_error=False)(points)


def emulated(pk, params):
    """A model's boost on the grid, for each cosmology, and NaN where it does not reach."""

    @jax.jit  # under jit, what is out of range gives NaN and is not refused
    def boost(points, k, z):
        return pk(points, k, z, "h/Mpc") / pk.linear(points, k, z, "h/Mpc")

    return np.log(boost(params, K, Z))


def compared(suites, ln_boost, pk, params):
    differences = ln_boost - emulated(pk, params)
    inside = ~np.isnan(differences).all((1, 2))
    params = {name: values[inside] for name, values in params.items()}
    values = {name: params[name] for name in params if name != "A_s"}
    values["sigma_8"] = np.asarray(pk.sigma_8(params))
    remote = np.asarray(jax.vmap(lambda point: remoteness(with_defaults(point)))(values))
    print(suites, f"{inside.sum()} cosmologies, {np.sqrt(np.nanmean(differences**2)):.2%} rms")
    return Pair(suites, differences[inside], remote)


def kun_runs(path):
    with np.load(path) as data:
        params = dict(zip(map(str, data["names"]), data["theta"].T.astype(float), strict=True))
        boosts = np.log(data["spectra"] / data["linear"], dtype=float)
        ln_boost = np.array([tabulated(data["k"], data["z"], own) for own in boosts])
    params["Omega_c"] = params.pop("Omega_cb") - params["Omega_b"]
    return params, ln_boost


def space_of(params):
    return jaxemu.Space({name: (values.min(), values.max()) for name, values in params.items()})


def kun_emulator(params, ln_boost):
    options = {"method": "map", "same_units": True, "networks": False, "one_basis": True}
    return jaxemu.fit(space_of(params), params, ln_boost, **options)


def common_points(mira_titan, goku, of_kun):
    """Random cosmologies that all three suites cover, in Kun's parameters."""
    space = space_of(of_kun)
    points = dict(zip(space.names, space.sample(64 * POINTS).T, strict=True))
    inside = [
        jax.jit(lambda p, pk=pk: pk.space.contains(pk.stack(p)))(points)
        for pk in (mira_titan, goku)
    ]
    rows = np.flatnonzero(np.all(inside, axis=0))[:POINTS]
    return {name: values[rows] for name, values in points.items()}


def mira_titan_runs(pk):
    theta, k, z, power = mira_titan_tables.read()
    params = dict(zip(mira_titan_tables.SPACE.names, theta.T, strict=True))
    boosts = np.log(power / pk.linear(theta, k, z))
    runs = zip(params["h"], boosts, strict=True)
    return params, np.array([tabulated(k / h, z, own) for h, own in runs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kun", type=Path)
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    models = {name: jaxemu.load(name) for name in ("goku", "mira-titan", "camb")}
    goku, mira_titan, camb = models["goku"], models["mira-titan"], models["camb"].gravity_only()
    of_kun, kun = kun_runs(options.kun)
    of_mira_titan, mira_titans = mira_titan_runs(mira_titan)
    of_goku = dict(zip(goku.space.names[:-2], goku.space.sample(POINTS).T, strict=False))
    # Few runs lie in Mira-Titan's narrow range of omega_b, so its pairs meet at other points.
    common = common_points(mira_titan, goku, of_kun)
    of_mira_titan_there = emulated(mira_titan, common)
    kun_there = kun_emulator(of_kun, kun)(common)

    suites = [
        compared(("Kun", "Goku"), kun, goku, of_kun),
        compared(("Kun", "Mira-Titan"), np.asarray(kun_there), mira_titan, common),
        compared(("Mira-Titan", "Goku"), of_mira_titan_there, goku, common),
    ]
    hmcode = [
        compared(("Kun", "HMcode"), kun, camb, of_kun),
        compared(("Mira-Titan", "HMcode"), mira_titans, camb, of_mira_titan),
        compared(("Goku", "HMcode"), emulated(goku, of_goku), camb, of_goku),
    ]
    for label, pairs in (("N-body", suites), ("HMcode", hmcode)):
        print(f"{label}, with every suite:", coverage(pairs, *fitted_size(pairs)))
        for suite in ("Goku", "Mira-Titan", "Kun"):
            unseen = [pair for pair in pairs if suite in pair.suites]
            others = [pair for pair in pairs if suite not in pair.suites]
            print(f"{label}, without {suite}:", coverage(unseen, *fitted_size(others)))

    of_suites = estimate(suites, "goku")
    errors = {
        "goku": of_suites,
        "mira-titan": dataclasses.replace(of_suites, source="mira-titan"),
        "camb": estimate(hmcode, "hmcode"),
    }
    for name, error in {} if options.dry_run else errors.items():
        dataclasses.replace(models[name], simulator_error=error).save(SHIPPED / f"{name}.npz")


if __name__ == "__main__":
    with jax.enable_x64():
        main()
