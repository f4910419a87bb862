"""Errors with default settings, in float32, on runs that played no part in any fit.

The studies on mfbox and on the 40 random tests read the folder in JAXEMU_REFERENCE_DATA.
"""

import os
from pathlib import Path

import numpy as np

import jaxemu
from benchmarks._peers import scikit_learn
from benchmarks.harness import Row
from jaxemu import cosmo
from jaxemu.cosmo import coyote
from scripts import mira_titan_tables as tables


def scored(name, mean, std, truth, target=""):
    error, misses = np.asarray(mean) / truth - 1, abs(np.asarray(mean) - truth) / np.asarray(std)
    detail = (
        f"worst {abs(error).max():.3%}; {(misses < 1).mean():.0%} and {(misses < 2).mean():.0%}"
    )
    return Row(
        f"{name} ({detail} within 1 and 2 sigma)",
        100 * np.sqrt(np.mean(error**2)),
        "% rms",
        target=target,
    )


def tested(name, prediction, truth, target=""):
    return scored(name, prediction.mean, prediction.std, truth, target)


def halofit(folder):
    data = np.load(folder / "coyote_halofit/coyote_halofit.npz")
    k, z, theta, power = (data[name] for name in ("k", "z", "theta", "pk"))
    models = {
        "the paper's recipe": jaxemu.fit(coyote.SPACE, theta, power, "log", preset="paper"),
        "fit": jaxemu.fit(coyote.SPACE, theta, power, "log"),
        "fit_power": cosmo.fit_power(coyote.SPACE, theta, k, z, power, {"h": "cmb"}).at(k, z),
        "coyote": jaxemu.load("coyote").at(k, z),
    }
    for name, model in models.items():
        for label, key in (("Table 3", "table3"), ("40 random tests", "test")):
            yield tested(f"{name}, {label}", model.predict(data[f"theta_{key}"]), data[f"pk_{key}"])
    ln_mean, relative = scikit_learn(theta, np.log(power).reshape(len(theta), -1))(
        data["theta_test"]
    )
    mean, std = np.exp(ln_mean), np.exp(ln_mean) * relative
    yield scored("scikit-learn, 40 random tests", mean, std, data["pk_test"].reshape(mean.shape))


def mfbox(folder):
    data = np.load(folder / "mfbox/mfbox.npz")
    space = jaxemu.Space(dict(zip(data["names"], data["bounds"], strict=True)))
    k, power, truth = (data[name][..., data["k"] <= 6.3] for name in ("k", "y", "y_test"))
    plain = jaxemu.fit(space, data["theta"], power, "log")
    yield tested("fit, mfbox", plain.predict(data["theta_test"]), truth, "0.8%")
    pk = cosmo.fit_power(space, data["theta"], k, data["z"], power, units="h/Mpc")
    prediction = pk.predict(data["theta_test"], k, data["z"], "h/Mpc")
    yield tested("fit_power, mfbox", prediction, truth, "0.6%")


def run():
    if folder := os.environ.get("JAXEMU_REFERENCE_DATA"):
        yield from halofit(Path(folder))
        yield from mfbox(Path(folder))
    else:
        yield Row("not run: JAXEMU_REFERENCE_DATA is not set", float("nan"), "")


def run_long():
    theta, k, z, power = tables.read()
    mean, std = np.empty((2, *power.shape))
    for fold in np.array_split(np.random.default_rng(1).permutation(len(theta)), 10):
        rest = np.setdiff1d(np.arange(len(theta)), fold)
        prediction = cosmo.fit_power(tables.SPACE, theta[rest], k, z, power[rest]).predict(
            theta, k, z
        )
        mean[fold], std[fold] = prediction.mean[fold], prediction.std[fold]
    yield scored("fit_power, Mira-Titan, 10 folds", mean, std, power, "0.9%")
