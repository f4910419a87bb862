import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from jaxemu import batch

SHARDED = """
import sys, jax, numpy as np
if len(sys.argv) > 2:
    address, rank = sys.argv[2], int(sys.argv[3])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
import jaxemu
model = jaxemu.load(sys.argv[1])
theta = model.space.sample(1001)
assert jax.device_count() == 4
np.testing.assert_allclose(jaxemu.batch.predict(model, theta), model(theta), rtol=2e-6)
"""
OWN_MESH = """
from jax.sharding import AxisType, NamedSharding, PartitionSpec
rows, theta = PartitionSpec("rows"), model.space.sample(1204).astype("f4")
slopes = jax.grad(lambda theta: model(theta).sum())
expected = slopes(theta)
for kind in AxisType.Auto, AxisType.Explicit:
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("rows",), (kind,))):
        shared = jax.device_put(theta, NamedSharding(mesh, rows))
        for function in slopes, jax.shard_map(slopes, in_specs=rows, out_specs=rows):
            program = jax.jit(function).lower(shared).compile()
            assert "all-gather" not in program.as_text()
            np.testing.assert_allclose(program(shared), expected, rtol=1e-3, atol=1e-4)
"""
CHAINS = """
from jaxemu.numerics import nuts as hmc
target = hmc.Target(np.ones(1), np.zeros(1), np.eye(1))
(chains,) = hmc.sample(lambda x, scale: (scale * x**2).sum() / 2, [target], 0, draws=1000)
assert abs(chains.draws.std() - 1) < 0.1 and (chains.draws[0] != chains.draws[1]).any()
"""


def start(program, devices, *arguments):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], env=environment)


def finish(*processes):
    try:
        return [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("rows", [0, 33, 200])
def test_blocks_of_any_count_equal_one_call(toy_emulator, toy, rows, monkeypatch, tmp_path):
    monkeypatch.setattr(batch, "CPU_BYTES", 32 * 64 * 4)
    theta = toy.tests[:rows]
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (rows, 2, 15))
    batch.predict(toy_emulator, dict(zip(toy.space.names, theta.T, strict=True)), out=out)
    np.testing.assert_allclose(out, toy_emulator(toy.tests)[:rows], rtol=2e-6)
    assert all(len(block) <= 32 for block in batch.stream(toy_emulator, theta))


def test_a_bad_row_is_refused_before_any_work(toy_emulator, toy):
    with pytest.raises(ValueError, match=r"a = 9 \(row 200\)"):
        batch.stream(toy_emulator, np.r_[toy.tests, [[9, 0, 0]]])
    with pytest.raises(ValueError, match="`out` must have shape"):
        batch.predict(toy_emulator, toy.tests, out=np.empty((200, 30)))


@pytest.mark.thorough
def test_several_devices_share_rows_and_chains(toy_emulator, tmp_path):
    toy_emulator.save(tmp_path / "model.npz")
    assert finish(start(SHARDED + OWN_MESH + CHAINS, 4, tmp_path / "model.npz")) == [0]


def test_two_processes_share_the_rows(toy_emulator, tmp_path):
    toy_emulator.save(tmp_path / "model.npz")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    assert finish(*(start(SHARDED, 2, tmp_path / "model.npz", address, i) for i in (0, 1))) == [
        0,
        0,
    ]
