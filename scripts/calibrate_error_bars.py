"""Derive the constants in jaxemu/fitting/calibration.py, and check them on fresh problems.

    python scripts/calibrate_error_bars.py FOLDER

Each of the four batteries takes about ten minutes of one core. The fits are kept in FOLDER, so the
script can be stopped and started again, and `--only SEED` lets processes share the work.
"""

import argparse
import pickle
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from error_bar_problems import battery
from scipy.optimize import minimize

from jaxemu import analysis
from jaxemu.fitting import calibration
from jaxemu.fitting.calibration import WIDENING, Evidence, Widening, variance_scale

# Each battery's seed and method
TUNING = {1: "auto", 2: "map"}
CHECKING = {4: "auto", 5: "map"}
LEAST_WITHIN_TWO = 0.88  # the fraction of every problem's errors that must lie within two bars
MOST_WITHIN_ONE = 0.78  # for the median problem among those on even designs
# Bars that are 10% too narrow on one problem cost as much as 10% more width on this many problems.
SHORTFALL_PRICE = 20.0
CROWDED_PRICE = 40.0  # on a crowded design, where held-out runs would not show the shortfall
# The kinds of problem whose runs are spread evenly over the domain
EVEN = (
    "hypercube",
    "large hypercube",
    "random",
    "many runs",
    "suite",
    "unknown noise",
    "known noise",
)


class Fitted(NamedTuple):
    """A fit's test errors, and their variance in parts that can be scaled again."""

    kind: str
    name: str
    errors: np.ndarray  # (tests, outputs)
    unscaled: np.ndarray  # (tests, components): the processes' variance before calibration
    squared_vectors: np.ndarray  # (components, outputs)
    rest: np.ndarray  # (tests, outputs): the variance from draws, truncation and baselines
    evidence: Evidence
    reported: float  # the rms error that a report would state, over the true one

    def misses(self, widening):
        """The test errors in units of the error bars that these constants would give."""
        scale = variance_scale(self.evidence, widening)
        variance = (self.unscaled * scale) @ self.squared_vectors + self.rest
        return abs(self.errors) / np.sqrt(variance + 1e-300)


def fitted(kind, name, problem, method):
    """Fit one problem. If its design is refused, return its kind, its name and the reason."""
    with mock.patch.object(calibration, "variance_scale", wraps=variance_scale) as spy:
        try:
            emulator = problem.fit(method=method)
        except ValueError as refusal:
            return kind, name, str(refusal)
    (evidence,) = spy.call_args.args  # the last call is that for the first layer
    layer = emulator.layers[0]
    with jax.enable_x64():
        prediction = emulator.predict(problem.tests)
        points = layer.input_map.on_host(emulator.space.to_unit(problem.tests))
        uncertainty = layer.uncertainty.value
        variance = uncertainty.unscaled(layer.process, points) * uncertainty.scale
        true_rms = analysis.on_test_set(emulator, problem.tests, problem.truth).rms
        reported = analysis.over_domain(emulator).rms / true_rms
    mean, std, truth = (
        np.reshape(np.asarray(values), (len(points), -1))
        for values in (prediction.mean, prediction.std, problem.truth)
    )
    errors = np.log(mean / truth) if prediction.relative else mean - truth
    std = std / mean if prediction.relative else std
    varies = np.ptp(truth, axis=0) > 0
    squared_vectors = layer.basis.vectors[:, varies] ** 2
    rest = np.maximum(std[:, varies] ** 2 - variance @ squared_vectors, 0)
    unscaled = variance / (variance_scale(evidence) + 1e-300)
    return Fitted(
        kind, name, errors[:, varies], unscaled, squared_vectors, rest, evidence, reported
    )


def results(folder, batteries):
    """The result of `fitted` for every problem, from the folder if it is there already."""
    for seed, method in batteries.items():
        for index, (kind, name, make) in enumerate(battery(seed)):
            path = folder / f"{seed}-{index:03d}.pickle"
            if not path.exists():
                path.write_bytes(pickle.dumps(fitted(kind, name, make(), method)))
                if index % 25 == 0:
                    jax.clear_caches()
            yield pickle.loads(path.read_bytes())


def derive(fits):
    """The constants that give the narrowest bars, with a high price on each problem that they fail.

    Hard problems must not make the bars of ordinary ones too wide. So there is also a price if the
    median problem on an even design has more than MOST_WITHIN_ONE of its errors within one bar.
    """
    ordinary = [
        [fit.kind in EVEN and fit.evidence.sampled == sampled for fit in fits]
        for sampled in (False, True)
    ]

    price = np.where([fit.evidence.crowding > 1.1 for fit in fits], CROWDED_PRICE, SHORTFALL_PRICE)

    def cost(logs):
        widening = Widening(*np.exp(logs))
        levels = [MOST_WITHIN_ONE, LEAST_WITHIN_TWO]
        one, two = np.log([np.quantile(fit.misses(widening), levels) for fit in fits]).T
        # The logarithm of the factor by which each problem's bars would have to grow
        needed = (two - np.log(2)).clip(-3)
        too_wide = sum(max(0, -np.median(one[own])) for own in ordinary)
        return np.mean(price * needed.clip(0) - needed) + 100 * too_wide

    logs = np.log([0.5, 0.3, 1.0, 10.0, 1.0, 1.0, 0.5, 0.1])
    for step in (0.5, 0.3):  # a simplex stalls on the kinks of this cost, so it starts twice
        simplex = np.r_[[logs], logs + step * np.eye(len(logs))]
        options = {"initial_simplex": simplex, "xatol": 0.02, "fatol": 1e-3}
        logs = minimize(cost, logs, method="Nelder-Mead", options=options).x
    return Widening(*np.exp(logs).tolist())


def show(title, found):
    """The shipped constants' coverage, for each kind of problem."""
    refused = [own for own in found if not isinstance(own, Fitted)]
    rows = defaultdict(list)
    for fit in (own for own in found if isinstance(own, Fitted)):
        misses = fit.misses(WIDENING)
        row = np.mean(misses < 1), np.mean(misses < 2), fit.reported
        rows[fit.kind].append(row)
        rows["all"].append(row)
        rows["all even" if fit.kind in EVEN else "all others"].append(row)
        if row[1] < LEAST_WITHIN_TWO:
            print(f"  short: {fit.kind}; {fit.name}: {row[1]:.0%} within two bars")
    print(f"{title}: {len(refused)} refused ({', '.join(sorted({own[0] for own in refused}))})")
    print(f"{'':32}problems  median in 1  least in 2  short  stated / true rms")
    for kind, own in sorted(rows.items()):
        one, two, reported = np.transpose(own)
        low, middle, high = np.quantile(reported, [0.1, 0.5, 0.9])
        print(
            f"{kind:32}{len(own):8}{np.median(one):13.0%}{two.min():12.0%}"
            f"{(two < LEAST_WITHIN_TWO).sum():7}  {middle:.1f} ({low:.1f} to {high:.1f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", type=int, choices=[*TUNING, *CHECKING], help="fit one battery")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.only:
        method = (TUNING | CHECKING)[options.only]
        show("Battery", [*results(options.folder, {options.only: method})])
        return
    tuning = [*results(options.folder, TUNING)]
    derived = derive([own for own in tuning if isinstance(own, Fitted)])
    for name, value, shipped in zip(Widening._fields, derived, WIDENING, strict=True):
        print(f"{name} = {value:.2g} (shipped: {shipped})")
    show("Tuning", tuning)
    show("Checking", [*results(options.folder, CHECKING)])


if __name__ == "__main__":
    main()
