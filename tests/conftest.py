import os
import signal
import warnings
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings
from scipy.stats import qmc

import jaxemu

SWITCHES = {"reference": "JAXEMU_REFERENCE_DATA", "cosmosis": "JAXEMU_TEST_COSMOSIS"}

# Most programs here run for far less time than XLA takes to optimise them. Level 0 compiles faster
# still, but loses that gain again in the samplers.
QUICK_OPTIONS = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# JAX keeps the programs of each value apart, so no test is handed one of the other kind.
COMPILE_QUICKLY = jax.make_user_context(False)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    off = [marker for marker, variable in SWITCHES.items() if not os.environ.get(variable)]
    needing = [item for item in items if any(map(item.get_closest_marker, off))]
    config.hook.pytest_deselected(items=needing)
    items[:] = [item for item in items if item not in needing]


@pytest.fixture(scope="session", autouse=True)
def _quick_compiler():
    """Add `QUICK_OPTIONS` to whatever is compiled while `COMPILE_QUICKLY` is set.

    XLA_FLAGS would bind every test and subprocess, and XLA aborts on a flag that it has dropped.
    """
    from jax._src import compiler

    usual = compiler.get_compile_options
    known = {name: value for name, value in QUICK_OPTIONS.items() if xla_accepts(name, value)}

    def options(*arguments, env_options_overrides=None, **others):
        overrides = (known if COMPILE_QUICKLY.value else {}) | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=overrides, **others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", options)
        yield


def xla_accepts(name, value):
    try:
        jax.jit(lambda x: x, compiler_options={name: value}).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        warnings.warn(f"XLA has no option {name}, so the tests may be slower.", stacklevel=1)
        return False
    return True


@contextmanager
def compiling(quickly):
    before = COMPILE_QUICKLY.get_global()
    COMPILE_QUICKLY.set_global(quickly)  # the samplers compile in threads of their own
    try:
        yield
    finally:
        COMPILE_QUICKLY.set_global(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The tests that a plain run leaves out have the users' compiler, for their fixtures too."""
    with compiling(quickly=not any(map(item.get_closest_marker, ["slow", "thorough", *SWITCHES]))):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """So have tests of rounding and of XLA itself, but not the fixtures that they share."""
    as_users = "float32" in item.name or item.get_closest_marker("users_compiler")
    with compiling(quickly=COMPILE_QUICKLY.value and not as_users):
        return (yield)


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
