import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings
from scipy.stats import qmc

import jaxemu

SWITCHES = {"reference": "JAXEMU_REFERENCE_DATA", "cosmosis": "JAXEMU_TEST_COSMOSIS"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    off = [marker for marker, variable in SWITCHES.items() if not os.environ.get(variable)]
    needing = [item for item in items if any(map(item.get_closest_marker, off))]
    config.hook.pytest_deselected(items=needing)
    items[:] = [item for item in items if item not in needing]


@pytest.fixture(scope="session")
def reference():
    return Path(os.environ[SWITCHES["reference"]])


@pytest.fixture(scope="module", autouse=True)
def _few_enough_programs():
    """Each compiled program holds memory maps, and Linux allows a process only 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture
def ctrl_c():
    """A process that was started in the background inherits a SIGINT that is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def assert_error_bars_hold():
    """The one window for every test. Normal errors fail it if their bars are 1.3 times too narrow
    or 1.45 times too wide."""

    def check(prediction, truth):
        misses = abs(prediction.mean - truth) / prediction.std
        assert 0.55 <= (misses < 1).mean() <= 0.85
        assert (misses < 2).mean() >= 0.88

    return check


class Toy:
    """A smooth, positive simulator of three parameters, with outputs of shape (2, 15)."""

    space = jaxemu.Space({"a": (0.5, 2.0), "b": (-1.0, 1.0), "c": (0.0, 3.0)})
    theta = space.from_unit(qmc.LatinHypercube(3, optimization="random-cd", rng=0).random(24))
    tests = space.sample(200, seed=1)

    @staticmethod
    def run(theta):
        a, b, c = (np.asarray(theta)[..., i, None, None] for i in range(3))
        t, row = np.linspace(0, 1, 15), np.array([[1.0], [2.0]])
        return a**row * np.exp(0.5 * np.sin(2 * t + 0.5 * b) - 0.2 * c * t * row / (1 + a * t))


@pytest.fixture(scope="session")
def toy():
    return Toy


@pytest.fixture(scope="session")
def toy_emulator():
    """Fitted with the defaults, so by HMC."""
    return jaxemu.fit(Toy.space, Toy.theta, Toy.run(Toy.theta), transform="log")
