"""What the recipes of the shipped models share."""

import argparse
import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

import jaxemu
from jaxemu.basis import Basis
from jaxemu.core.stored import Info
from jaxemu.cosmo.background import growth_of
from jaxemu.cosmo.parameters import Cosmology, for_each
from jaxemu.cosmo.quantities import DEFAULTS, NEUTRINO_EV_PER_OMEGA
from jaxemu.loading import SHIPPED

TAIL_MODES = 12
LARGEST_KEPT_DESIGN = 600
PLANCK = {"omega_m": 0.143, "omega_b": 0.0224, "sigma_8": 0.8, "h": 0.674, "n_s": 0.965}
MINIMAL_OMEGA_NU = 0.06 / NEUTRINO_EV_PER_OMEGA
DEFAULT_TESTS = 6
CORNER_TESTS = 12
CAMB_CREDIT = "CAMB: Lewis, Challinor & Lasenby (2000), ApJ 538, 473"
HMCODE_CREDIT = "HMcode-2020: Mead, Brieden, Troester & Heymans (2021), MNRAS 502, 1401"


def options(description, keep=None, clone=None):
    """The command line. `keep` and `clone` describe those options, in a script that has them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where the CAMB runs are kept between calls")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=SHIPPED, help="the folder to write to")
    if keep:
        parser.add_argument("--keep", action="store_true", help=keep)
    if clone:
        parser.add_argument("--clone", type=Path, required=True, help=clone)
    return parser.parse_args()


def defaults_and_corners(space):
    """Test points that random ones never hit, though users and samplers do.

    They are Planck's cosmology with no and with minimal neutrino mass, random points with the
    defaults of w_0, w_a and omega_nu, and corners of the domain.
    """
    points = space.sample(DEFAULT_TESTS + 2, seed=7)
    for name, column in zip(space.names, points.T, strict=True):
        column[:2] = PLANCK.get(name, column[0])
        column[:] = DEFAULTS.get(name, column)
        if name == "omega_nu":
            column[1] = MINIMAL_OMEGA_NU
    corners = np.random.default_rng(7).permutation(space.corners())[:CORNER_TESTS]
    return np.r_[points, corners]


def summary(mean, std, truth):
    """Relative errors, and how often the error bars hold."""
    error, std = np.asarray(mean) / truth - 1, np.asarray(std) / truth
    return {
        "mean_absolute": abs(error).mean(),
        "rms": np.sqrt(np.mean(error**2)),
        "p99": np.percentile(abs(error), 99),
        "worst": abs(error).max(),
        "within_1_sigma": np.mean(abs(error) < std),
        "within_2_sigma": np.mean(abs(error) < 2 * std),
    }


def tested(prediction, truth):
    return summary(prediction.mean, prediction.std, truth)


def worst_amplitude(pk, theta, a_s):
    return abs(pk.A_s(theta) / a_s - 1).max()


def ln_growth(values):
    """ln D(0) at a reference omega_m, which leaves it a function of Omega_m, w_0 and w_a."""
    h = np.sqrt(0.14 / values["Omega_m"])
    with jax.enable_x64():
        cosmology = Cosmology(0.14, h, w_0=values["w_0"], w_a=values["w_a"])
        return np.log(for_each(growth_of, cosmology, 0.0))


def amplitude(space, theta, a_s):
    """The emulator of A_s / sigma_8^2, which does not depend on sigma_8."""
    columns = dict(zip(space.names, theta.T, strict=True))
    ratio = a_s / columns.pop("sigma_8") ** 2
    others = jaxemu.Space({n: r for n, r in space.limits.items() if n in columns})
    return jaxemu.fit(others, columns, ratio, "log", method="map").without_runs()


def compact(emulator, keep_runs=False):
    """A smaller emulator: its basis of ln P rounded to 1e-6, and fewer modes of its truncation."""

    def rounded(array):
        return np.float32(np.round(array * 2.0**20) / 2**20)

    layers = tuple(
        dataclasses.replace(
            layer,
            basis=Basis(layer.basis.mean, layer.basis.scale, rounded(layer.basis.vectors)),
            tail=rounded(layer.tail[:TAIL_MODES]),
            rest=np.hypot.reduce([layer.rest, *layer.tail[TAIL_MODES:]]),
        )
        for layer in emulator.layers
    )
    if not keep_runs:
        layers = tuple(dataclasses.replace(own, held_out=None, design=None) for own in layers)
        theta = emulator.theta[:0] if len(emulator.theta) > LARGEST_KEPT_DESIGN else emulator.theta
        return dataclasses.replace(emulator, layers=layers, runs=None, theta=theta)
    vectors = tuple(map(rounded, emulator.runs.baseline_vectors))
    runs = dataclasses.replace(emulator.runs, y=np.float32(emulator.y), baseline_vectors=vectors)
    return dataclasses.replace(emulator, layers=layers, runs=runs)


def save(pk, path, edge_scores):
    """Write the model with its scores at `defaults_and_corners`, which count for the worst A_s."""
    worst = max(pk.info["scores"]["A_s_worst"], edge_scores["A_s_worst"])
    pk = with_record(pk, scores={**pk.info["scores"], "A_s_worst": worst}, edge_scores=edge_scores)
    write(pk, path)


def write(pk, path):
    pk.save(path)
    scores = {name: value for name, value in pk.info.items() if name.endswith("scores")}
    print(path.name, f"{path.stat().st_size / 1e6:.2f} MB", json.dumps(scores, indent=2))


def with_record(pk, **record):
    return dataclasses.replace(pk, info=Info(pk.info, **record))
