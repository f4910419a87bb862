"""What the recipes of the shipped models share."""

import argparse
import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

import jaxemu
from jaxemu.basis import Basis
from jaxemu.io.stored import Info
from jaxemu.loading import SHIPPED

CAMB_CREDIT = "CAMB: Lewis, Challinor & Lasenby (2000), ApJ 538, 473"


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where the CAMB runs are kept between calls")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=SHIPPED, help="the folder to write to")
    return parser.parse_args()


def summary(mean, std, truth):
    """Relative errors, and how often the error bars hold."""
    error, std = np.asarray(mean) / truth - 1, np.asarray(std) / truth
    return {
        "rms": np.sqrt(np.mean(error**2)),
        "p99": np.percentile(abs(error), 99),
        "worst": abs(error).max(),
        "within_1_sigma": np.mean(abs(error) < std),
        "within_2_sigma": np.mean(abs(error) < 2 * std),
    }


def tested(prediction, truth):
    return summary(prediction.mean, prediction.std, truth)


def amplitude(space, theta, a_s):
    """The emulator of A_s / sigma_8^2, which does not depend on sigma_8."""
    columns = dict(zip(space.names, theta.T, strict=True))
    ratio = a_s / columns.pop("sigma_8") ** 2
    others = {n: r for n, r in zip(space.names, space.ranges, strict=True) if n in columns}
    return jaxemu.fit(jaxemu.Space(others), columns, ratio, "log", method="map").without_runs()


def compact(emulator, keep_runs=False):
    """The emulator with its arrays of outputs in float32, which is finer than any of its errors."""

    def narrow(array):
        return np.asarray(array, np.float32)

    layers = tuple(
        dataclasses.replace(
            layer,
            basis=Basis(layer.basis.mean, layer.basis.scale, narrow(layer.basis.vectors)),
            tail=narrow(layer.tail),
        )
        for layer in emulator.layers
    )
    runs = dataclasses.replace(emulator.runs, y=narrow(emulator.y)) if keep_runs else None
    return jax.device_get(dataclasses.replace(emulator, layers=layers, runs=runs))


def save(pk, path, **record):
    dataclasses.replace(pk, info=Info(pk.info, **record)).save(path)
    print(
        path.name,
        f"{path.stat().st_size / 1e6:.2f} MB",
        json.dumps(Info(record)["scores"], indent=2),
    )
