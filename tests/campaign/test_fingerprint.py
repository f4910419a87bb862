import dataclasses
import functools
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.interpolate import CubicSpline

from jaxemu import campaign
from jaxemu.cosmo import CambSimulator


def scaled(params, factor=1):
    return factor * params["a"]


def closure(value):
    return lambda params: params["a"] * (value is not None)


@dataclasses.dataclass
class Box:
    size: float

    def __call__(self, params):
        return self.size * params["a"]


class Camb(CambSimulator):
    def __call__(self, params):
        return self.k


PAIRS = {
    "the function": lambda new: (lambda p: p["a"] + 1) if new else (lambda p: p["a"] - 1),
    "factor": lambda new: functools.partial(scaled, factor=1 + new),
    "size": lambda new: Box(100.0 + new),
    "size (a method)": lambda new: Box(100.0 + new).__call__,
    "value (an array)": lambda new: closure(np.arange(5000) == 2500 + new),
    "value (a dict)": lambda new: closure({"grid": {"n": 64 + new}}),
    "value (a spline)": lambda new: closure(CubicSpline([0, 1, 2], [0, 1, 4 + new])),
    "value (a NumPy function)": lambda new: closure(np.sin if new else np.cos),
    "recipe": lambda new: Camb([0.1], [0], recipe="hmcode" if new else "halofit"),
    "z": lambda new: Camb([0.1], [new]),
    "fixed": lambda new: Camb([0.1], [0], fixed={"h": 0.7 + new / 100}),
}


@pytest.mark.parametrize("part", PAIRS)
def test_an_equal_simulator_resumes_and_a_changed_one_is_named(space, theta, tmp_path, part):
    campaign.run(PAIRS[part](False), space, theta[:1], tmp_path, workers=0)
    campaign.run(PAIRS[part](False), space, theta[:2], tmp_path, workers=0)
    with pytest.raises(ValueError, match=rf"differs: (the value of )?{part.split(' (')[0]}\."):
        campaign.run(PAIRS[part](True), space, theta, tmp_path, workers=0)
    assert repr(campaign.collect(tmp_path)) == "2 of 2 runs finished."


def test_a_function_may_keep_a_count_and_draw_random_numbers(space, theta, tmp_path):
    calls = []
    rng = np.random.default_rng(0)

    def simulate(params, cache={}):  # noqa: B006
        calls.append(params["a"])
        return cache.setdefault(params["a"], rng.normal())

    for count in (2, 4, 6):
        campaign.run(simulate, space, theta[:count], tmp_path, workers=0)
    assert calls == list(range(6))


def test_a_simulator_that_has_finished_no_run_may_be_replaced(space, theta, tmp_path):
    with pytest.warns(campaign.FailedRunsWarning):
        campaign.run(lambda p: p["typo"], space, theta, tmp_path, workers=0)
    results = campaign.run(lambda p: p["a"], space, theta, tmp_path, workers=0)
    np.testing.assert_array_equal(results.y, theta[:, 0])


SIMULATOR = """
import logging, threading
import helper
from scipy.special import erf

LOG, LOCK, WORDS = logging.getLogger("sim"), threading.Lock(), {"x", "y", "z"}

def simulate(params):
    import late
    with LOCK:
        LOG.info(sorted(word for word in WORDS if word in {"x", "y"}))
    return helper.boost(erf(params["a"])) * late.FACTOR
"""
FILES = {
    "sim.py": SIMULATOR,
    "helper.py": "GAIN = 2\ndef boost(x):\n    return GAIN * x\n",
    "late.py": "FACTOR = 3\n",
}
# The edit comes after the import, as in a notebook; workers would run the edited files.
PROGRAM = """
import sys, pathlib, sim
from jaxemu.campaign.fingerprint import function_fingerprint
file = pathlib.Path(sys.argv[1])
file.write_text(file.read_text().replace(*sys.argv[2:]))
print(function_fingerprint(sim.simulate))
"""


def test_a_fingerprint_follows_the_users_modules_and_is_the_same_in_each_process(tmp_path):
    def after(*edit, seed):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        arguments = [sys.executable, "-B", "-c", PROGRAM, *edit]
        return subprocess.check_output(arguments, cwd=tmp_path, env=environment)

    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    note = "def plot(): ...\n# A comment.\ndef simulate(params):\n    'A docstring.'"
    first = after("sim.py", "def simulate(params):", note, seed=1)
    assert after("sim.py", "", "", seed=2) == first
    second = after("late.py", "3", "4", seed=1)
    assert second != first
    assert after("helper.py", "2", "5", seed=1) != second
