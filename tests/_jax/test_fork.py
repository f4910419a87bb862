"""A forked pool works if JAX had not started, and else fails at once with the remedy."""

import json
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="This system cannot fork."
)

PRELUDE = """
import json, multiprocessing
import jax, numpy as np

def in_fork(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(function).get(timeout=60)
        except RuntimeError as error:
            return str(error)
"""
REMEDY = 'get_context("spawn")'


def outcomes(program, *arguments):
    """What a program prints, in a process in which JAX has not started."""
    command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_a_pool_works_before_the_first_call_and_names_the_remedy_after(toy, toy_emulator, tmp_path):
    toy_emulator.save(tmp_path / "toy.npz")
    program = """
import sys, jaxemu
model, point = jaxemu.load(sys.argv[1]), np.array([1.0, 0.0, 1.0])
jitted = jax.jit(model)
def call(): return model(point).tolist()
def call_jitted(): return jitted(point).tolist()
def fit(): jaxemu.fit(model.space, model.space.sample(12), np.sin(model.space.sample(12)))
def no_jax(): return "done"

before = in_fork(call)
call(), call_jitted()
after = [in_fork(function) for function in (call, call_jitted, fit)]
print(json.dumps([before, after, in_fork(no_jax), call()]))
"""
    before, after, without_jax, in_parent = outcomes(program, tmp_path / "toy.npz")
    np.testing.assert_allclose(before, toy.run([1.0, 0.0, 1.0]), rtol=0.01)
    assert all(REMEDY in message for message in after)
    assert without_jax == "done"
    assert in_parent == before


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's threads.")
def test_a_fork_is_found_where_only_the_child_imports_jaxemu():
    program = """
def call():
    import jaxemu
    model = jaxemu.load("coyote")
    return model(model.space.bounds.mean(1), 0.1, 0.0)

jax.numpy.ones(3).block_until_ready()
print(json.dumps(in_fork(call)))
"""
    assert REMEDY in outcomes(program)
