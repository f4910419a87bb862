"""conftest.py lets most tests compile quickly. Those that need the users' compiler must get it."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax._src import compiler


@jax.jit
def double(x):
    return 2 * x


@pytest.fixture
def overridden(monkeypatch):
    """The names of the options with which a thread, such as a sampler's, compiles `double`."""

    def find():
        found = []
        usual = compiler.compile_or_get_cached

        def spy(backend, computation, devices, options, *others):
            found.append([name for name, _ in options.env_option_overrides])
            return usual(backend, computation, devices, options, *others)

        monkeypatch.setattr(compiler, "compile_or_get_cached", spy)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(double, np.ones(3)).result()
        (names,) = found
        return names

    return find


def test_an_ordinary_test_compiles_quickly(overridden):
    assert "xla_backend_optimization_level" in overridden()


def test_a_test_of_float32_compiles_the_same_program_again_as_users_do(overridden):
    assert overridden() == []
