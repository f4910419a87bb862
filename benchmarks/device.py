"""The default device, a GPU if there is one: its accuracy in float32, and its rate."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxemu
from benchmarks.harness import Row, best_time, time_once
from benchmarks.power import cosmopower_times

POINTS = 351


def run():
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    name, rows = device.device_kind, 2**14 if device == cpu else 2**20
    pk = jaxemu.load("mira-titan")
    k, theta = np.geomspace(*pk.k_range, POINTS), pk.space.sample(rows)
    spectrum, few = pk.at(k, 0.5), theta[:1024]
    single = jax.device_get(spectrum.predict(few))
    with jax.default_device(cpu), jax.enable_x64():
        double = jax.device_get(jaxemu.load("mira-titan").at(k, 0.5).predict(few))
    gap = abs(single.mean - double.mean)
    label = f"{name}: float32 against float64 on the CPU"
    yield Row(f"{label}, worst", 100 * (gap / double.mean).max(), "%", target="0.02%")
    yield Row(f"{label}, of the error bar", 100 * (gap / double.std).max(), "%", target="10%")

    seconds = best_time(jax.jit(spectrum), jnp.asarray(theta)) / rows
    yield Row(f"{name}: rate", 1e-6 / seconds, "million spectra/s", target="300 on an H100")
    peer = cosmopower_times(rows)[f"batch of {rows}"]
    yield Row(f"{name}: each of {rows} spectra", 1e6 * seconds, "µs", "cosmopower-jax", peer, "5x")
    block = jnp.ones((rows, POINTS))
    bandwidth = 2 * block.nbytes / best_time(jax.jit(jnp.negative), block)
    yield Row(f"{name}: memory bandwidth, by a copy", bandwidth / 1e9, "GB/s")
    yield Row(
        f"{name}: share of it spent writing spectra", 100 * 4 * POINTS / seconds / bandwidth, "%"
    )

    def streamed():
        return sum(map(len, jaxemu.batch.stream(spectrum, theta, progress=False)))

    streamed()
    yield Row(
        f"{name}: streamed to the host", 1e-6 * rows / time_once(streamed)[1], "million spectra/s"
    )
