"""The default fit beside scikit-learn's process and a plain network, from 30 to 20,000 runs.

Errors are over 1,000 fresh points, and are fractions of the outputs' spread. Goku's is the mean
absolute error in P, and it reads the folder in JAXEMU_REFERENCE_DATA. Use --cores 2 for the times.
"""

import os
import warnings
from pathlib import Path

import numpy as np

import jaxemu
from benchmarks import _suites
from benchmarks._peers import plain_network, scikit_learn
from benchmarks.harness import Table, duration, in_new_process, time_once

PEER_SIZES = ((10, 10), (40, 3))  # components in all, and in the search; the better one counts
TABLE = Table(
    "Problem",
    "Runs",
    "jaxemu",
    "Within one and two bars",
    "scikit-learn",
    "Network",
    "Fit",
    "Memory",
)


def fitted(suite, options):
    """The prediction at the tests, and the seconds that the fit took."""
    emulator, seconds = time_once(jaxemu.fit, suite.space, suite.theta, suite.y, **options)
    prediction = emulator.predict(suite.tests)
    return np.asarray(prediction.mean), np.asarray(prediction.std), seconds


def rms_over_spread(errors, truth):
    return np.sqrt(np.mean((errors / truth.std(0)) ** 2))


def mean_fraction(errors, _):
    return abs(np.expm1(errors)).mean()


def compared(name, suite, score=rms_over_spread, peers=True, **options):
    (mean, std, seconds), megabytes = in_new_process(fitted, suite, options)
    misses = abs(mean - suite.truth) / std
    # The peers get the scaling that suits the score, as the default fit does.
    scale = 1.0 if options.get("same_units") else suite.y.std(0)

    def error(predicted):
        return score(predicted - suite.truth, suite.truth)

    process = network = ""
    if peers:
        runs = suite.theta, suite.y / scale
        with warnings.catch_warnings(action="ignore"):  # of hyperparameters at their bounds
            each = [
                scikit_learn(*runs, *sizes, (1e-2, 1e-6))(suite.tests)[0] for sizes in PEER_SIZES
            ]
        process = f"{min(error(scale * own) for own in each):.3%}"
        network = f"{error(scale * plain_network(*runs)(suite.tests)):.3%}"
    within = f"{(misses < 1).mean():.0%}, {(misses < 2).mean():.0%}"
    costs = duration(seconds), f"{megabytes / 1e3:.1f} GB"
    return name, f"{len(suite.y):,}", f"{error(mean):.3%}", within, process, network, *costs


def run():
    yield TABLE
    for problem in _suites.PROBLEMS:
        yield compared(problem.__name__.replace("_", " "), problem())
    if folder := os.environ.get("JAXEMU_REFERENCE_DATA"):
        yield compared("Goku", _suites.goku(Path(folder)), mean_fraction, same_units=True)


def run_long():
    yield TABLE
    yield compared("ten parameters", _suites.ten_parameters())
    yield compared("ten parameters", _suites.ten_parameters(100_000), peers=False)
