"""Each kind of model through each interface, at its usual size and at ten times it."""

import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxemu
from benchmarks.harness import Row, best_time, peak_memory, time_once
from jaxemu.cosmo import coyote

ROWS = 256


def features(scale):
    """Functions of one row of parameters; `scale` multiplies the number of outputs."""
    titan, camb = jaxemu.load("mira-titan"), jaxemu.load("camb")
    k, z = np.geomspace(0.01, 1, 200 * scale), np.array([0.1, 0.5, 0.9])
    engine = jaxemu.load("coyote").emulator.mapped(lambda y: np.tile(y[:, 0], scale))
    extended = titan.extended()
    return {
        "emulator": (engine, coyote.SPACE),
        "emulator's error": (lambda theta: engine.predict(theta).std, coyote.SPACE),
        "mira-titan": (lambda theta: titan(theta, k, z), titan.space),
        "mira-titan, extended": (lambda theta: extended(theta, 100 * k, 4 * z), titan.space),
        "camb": (lambda theta: camb(theta, k, z), camb.space),
        "camb's error": (lambda theta: camb.predict(theta, k, z).std, camb.space),
    }


def doors(function, space):
    theta = space.sample(ROWS)
    rows = jnp.asarray(theta)
    gradient = jax.grad(lambda row: function(row).sum())
    yield "first call", 1e3 * time_once(function, theta[0])[1], "ms"
    yield "plain call", 1e6 * best_time(function, theta[0], budget=0.1), "µs"
    yield "jit", 1e6 * best_time(jax.jit(function), rows[0], budget=0.1), "µs"
    yield "vmap, each", 1e6 * best_time(jax.jit(jax.vmap(function)), rows, budget=0.1) / ROWS, "µs"
    yield "gradient", 1e6 * best_time(jax.jit(gradient), rows[0], budget=0.1), "µs"


def run():
    usual, large = features(1), features(10)
    for name in usual:
        for (door, value, unit), (_, tenfold, _) in zip(
            doors(*usual[name]), doors(*large[name]), strict=True
        ):
            yield Row(
                f"{name}, {door}",
                value,
                unit,
                target=f"ten times the size: {tenfold / value:.1f}x the time",
            )
    for rows in (10**4, 10**5):
        yield from command_line(rows, 200)


def run_long():
    yield from command_line(10**7, 32, target="2000")


def command_line(rows, points, target=""):
    space = jaxemu.load("mira-titan").space
    with tempfile.TemporaryDirectory() as folder:
        table, out = Path(folder) / "points.npz", Path(folder) / "spectra.h5"
        np.savez(table, **dict(zip(space.names, space.sample(rows).T, strict=True)))
        command = [sys.executable, "-m", "jaxemu", "predict", "mira-titan", "--table", table]
        seconds, megabytes = peak_memory(
            [*command, "--k", f"0.01:1:{points}", "--z", "0", "-o", out]
        )
    label = f"jaxemu predict, {rows:,} rows of {points} k to HDF5"
    yield Row(label, seconds, "s")
    yield Row(f"{label}: peak memory", megabytes, "MB", target=target)
