"""Every feature that is done once, from Python and from the command line, at two sizes.

Each has a process of its own. A command's time is that of its whole process.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import jaxemu
from benchmarks import _peers, _problems
from benchmarks._problems import SPACE, curves
from benchmarks.harness import (
    Row,
    Table,
    duration,
    in_new_process,
    peak_memory,
    tenfold,
    time_once,
)
from jaxemu import analysis, campaign, cosmo, covariance, design, inference, report
from jaxemu.cosmo import coyote


class Task(NamedTuple):
    """A call, the command that does the same on the files that the task wrote, and a peer."""

    call: Callable
    command: str = ""
    peer_name: str = ""
    peer: Callable | None = None


def write_runs(theta, **arrays):
    np.savez("runs.npz", theta=theta, names=SPACE.names, bounds=SPACE.bounds, **arrays)


def write_ranges():
    limits = zip(SPACE.names, SPACE.bounds.tolist(), strict=True)
    Path("ranges.toml").write_text("".join(f"{name} = {own}\n" for name, own in limits))


def make_design(scale):
    write_ranges()
    runs, command = 37 * scale, f"design ranges.toml --runs {37 * scale}"
    return Task(partial(design.generate, SPACE, runs), command, "SMT", partial(_peers.ese, runs, 5))


def augment(scale):
    write_ranges()
    (model := _problems.emulator()).save("model.npz")
    command = f"design ranges.toml --runs {10 * scale} --augment model.npz"
    return Task(partial(design.augment, model, 10 * scale), command)


def run_campaign(scale):
    write_ranges()
    np.savez("design.npz", theta=(theta := _problems.design(37 * scale)), names=SPACE.names)

    def call():
        shutil.rmtree("own", ignore_errors=True)
        return campaign.run(_problems.simulate, SPACE, theta, "own").y

    return Task(call, f"run ranges.toml design.npz --function {_problems.__file__}:simulate")


def fit(scale):
    write_runs(theta := _problems.design(37 * scale), y=(y := curves(theta)))
    call, peer = (
        partial(jaxemu.fit, SPACE, theta, y, "log"),
        partial(_peers.scikit_learn, theta, np.log(y)),
    )
    return Task(call, "fit runs.npz --log", "scikit-learn", peer)


def fit_power(scale):
    k, z = np.geomspace(0.002, 1, 100 * scale), np.array([0.0, 0.5, 1.0])
    space, power = coyote.SPACE, np.asarray(jaxemu.load("coyote")(coyote.DESIGN, k, z))
    return Task(partial(cosmo.fit_power, space, coyote.DESIGN, k, z, power, {"h": "cmb"}))


def fit_matrices(scale):
    write_runs(theta := _problems.design(), covariance=(y := _problems.matrices(theta, 27 * scale)))
    return Task(partial(jaxemu.fit_covariance, SPACE, theta, y), "fit runs.npz")


def fit_realizations(scale):
    y = _problems.mocks(_problems.matrices(theta := _problems.design(), 27 * scale), 16)
    write_runs(theta, realizations=y)
    return Task(partial(jaxemu.fit_covariance, SPACE, theta, realizations=y), "fit runs.npz")


def plan(scale):
    (model := _problems.covariance(20)).save("model.npz")
    call = partial(covariance.plan, model, points=[16], realizations=[8 * scale])
    return Task(call, f"plan model.npz --points 16 --realizations {8 * scale}")


def k_fold(scale):
    return Task(partial(analysis.k_fold, _problems.emulator(points=200 * scale)))


def sobol(scale):
    model = _problems.emulator(points=200 * scale)
    uniform = [stats.uniform(low, high - low) for low, high in SPACE.bounds]

    def peer():
        return stats.sobol_indices(func=lambda x: np.array(model(x.T)).T, n=4096, dists=uniform)

    return Task(partial(analysis.sobol_indices, model), "", "SciPy", peer)


def write_report(scale):
    (model := _problems.emulator(points=200 * scale)).save("model.npz")
    return Task(partial(report.write_report, model, "own.html"), "validate model.npz")


def load(scale):
    _problems.emulator(points=2000 * scale).save("model.npz")
    return Task(partial(jaxemu.load, "model.npz"), "info model.npz")


def predict(scale, rows=10_000, points=200):
    pk = jaxemu.load("mira-titan")
    theta = pk.space.sample(rows * scale)
    np.savez("points.npz", **dict(zip(pk.space.names, theta.T, strict=True)))
    call = partial(jaxemu.batch.predict, pk.at(np.geomspace(0.01, 1, points), 0.0), theta)
    return Task(call, f"predict mira-titan --table points.npz --k 0.01:1:{points} --z 0 -o out.h5")


def maximize(scale):
    return Task(partial(inference.maximize, _problems.posterior(27 * scale)))


def sample(scale):
    return Task(partial(inference.sample, _problems.posterior(27 * scale)))


TASKS = {
    "Design, 37 runs": make_design,
    "`augment`, 10 runs": augment,
    "Campaign, 37 instant runs": run_campaign,
    "`fit`, 37 runs": fit,
    "`fit_power`, 100 k": fit_power,
    "Covariance from matrices, 27 bins": fit_matrices,
    "From realizations, 27 bins": fit_realizations,
    "`plan`, 8 realizations": plan,
    "`k_fold`, 200 outputs": k_fold,
    "Sobol indices, 200 outputs": sobol,
    "Report, 200 outputs": write_report,
    "`load`, 2,000 outputs": load,
    "Batch, 10,000 spectra": predict,
    "`maximize`, 27 bins": maximize,
    "`sample`, 27 bins": sample,
}


def in_a_shell(command):
    return peak_memory([sys.executable, "-m", "jaxemu", *command.split()])


def measure(name, scale):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        call, command, peer_name, peer = TASKS[name](scale)
        seconds = [time_once(call)[1] for _ in range(2)]
        seconds.append(in_a_shell(command)[0] if command else None)
        theirs = min(time_once(peer)[1] for _ in range(2)) if peer and scale == 1 else None
    return seconds, peer_name, theirs


def run():
    yield Table("", "First call", "Second call", "Command", "Memory", "Peer")
    for name in TASKS:
        (usual, peer_name, peer), memory = in_new_process(measure, name, 1)
        (large, *_), more = in_new_process(measure, name, 10)
        cells = [
            tenfold(duration(a), b / a) if a else "" for a, b in zip(usual, large, strict=True)
        ]
        beside = f"{peer_name}: {duration(peer)}, {peer / usual[1]:,.2g}x" if peer else ""
        yield name, *cells, tenfold(f"{memory:,.0f} MB", more / memory), beside


def run_long():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        seconds, megabytes = in_a_shell(predict(1, 10**7, 32).command)
    label = "jaxemu predict, ten million rows of 32 k to HDF5"
    yield Row(label, seconds, "s")
    yield Row(f"{label}: peak memory", megabytes, "MB", target="2000")
