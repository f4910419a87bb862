"""The engine beside cosmopower-jax, HMC beside plain NumPyro, and the cost of fits."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy.interpolate import CubicSpline

import jaxemu
from benchmarks.harness import Row, best_time, peak_memory, time_once
from benchmarks.power import BATCH, beside_peer, cosmopower_times, plain_call, times
from jaxemu.basis import principal_components
from jaxemu.cosmo import coyote
from jaxemu.cosmo.approximate import approximate_power
from jaxemu.numerics import nuts as hmc
from scripts import mira_titan_tables as tables

STREAM = """
import sys, jaxemu
model = jaxemu.load(sys.argv[1])
theta = model.space.sample(10**6)
assert sum(len(block) for block in jaxemu.batch.stream(model, theta)) == 10**6
"""


def run():
    theta, _, _, power = tables.read()
    emulator, seconds = time_once(jaxemu.fit, tables.SPACE, theta, power[:, 0], "log")
    yield Row("fit by HMC, 111 runs x 351 outputs", seconds, "s")
    point = emulator.space.sample(1)[0]
    yield Row("first call, with compilation", time_once(emulator, point)[1], "s")
    rows, peer = jnp.asarray(emulator.space.sample(BATCH)), cosmopower_times()
    own = times(emulator, rows)
    yield from beside_peer("engine", own, peer, (5, 8, 10))
    yield plain_call("engine", emulator, emulator, peer)
    mapped = 1e6 * best_time(jax.jit(jax.vmap(emulator)), rows) / BATCH
    yield Row(
        "engine, the user's vmap", mapped, "µs", "batch call", own[f"batch of {BATCH}"], "0.5x"
    )
    with_error = jax.jit(lambda theta: emulator.predict(theta).std)
    yield Row("engine with error bars, jitted", 1e6 * best_time(with_error, jnp.array(point)), "µs")
    with tempfile.TemporaryDirectory() as folder:
        emulator.save(path := Path(folder) / "model.npz")
        seconds, megabytes = peak_memory([sys.executable, "-c", STREAM, path])
    yield Row("a million spectra streamed, whole process", seconds, "s")
    yield Row("its peak memory", megabytes, "MB", target="1000")
    yield from hmc_beside_numpyro()


def straightforward_model(x, weights, power, shape, rate):
    """Appendix B of Heitmann et al. (2009), as one would first write it."""
    lambda_p = numpyro.sample("lambda_p", dist.Gamma(shape, rate))
    lambda_w = numpyro.sample("lambda_w", dist.Gamma(5.0, 5.0).expand([len(power)]))
    rho = numpyro.sample("rho", dist.Beta(1.0, 0.1).expand([len(power), x.shape[1]]))
    correlation = jnp.exp(jnp.einsum("ql,ijl->qij", jnp.log(rho), 4 * (x[:, None] - x) ** 2))
    nugget = jnp.eye(len(x)) / (lambda_p * power[:, None, None])
    covariance = correlation / lambda_w[:, None, None] + nugget
    numpyro.sample("w", dist.MultivariateNormal(0.0, covariance), obs=weights.T)


def hmc_beside_numpyro():
    """The smallest effective sample size per second, compilation included on both sides."""
    training = coyote.spectra()[2]
    emulator, ours = time_once(
        jaxemu.fit, coyote.SPACE, coyote.DESIGN, training, "log", preset="paper"
    )
    with jax.enable_x64():
        basis, weights = principal_components(np.log(training).reshape(len(training), -1))
        power = ((basis.vectors / basis.scale) ** 2).sum(1)
        prior = 1 + 37 * (basis.mean.size - 5) / 2, 1e-4 + 37 * power[5:].sum() / 2
        sampler = MCMC(
            NUTS(straightforward_model),
            num_warmup=200,
            num_samples=400,
            num_chains=2,
            chain_method="sequential",
            progress_bar=False,
        )

        def sample():
            x = coyote.SPACE.to_unit(coyote.DESIGN)
            sampler.run(jax.random.key(0), x, weights[:, :5], power[:5], *prior)
            return sampler.get_samples(group_by_chain=True)

        draws, theirs = time_once(sample)
    flat = np.concatenate([np.reshape(part, (2, 400, -1)) for part in draws.values()], axis=-1)
    their_ess = min(hmc.r_hat_and_ess(x)[1] for x in np.moveaxis(flat, -1, 0))
    yield Row(
        "the paper's model: time for 100 effective samples",
        100 * ours / emulator.info["diagnostics"]["ess"],
        "s",
        "plain NumPyro",
        100 * theirs / their_ess,
        "2x",
    )


def run_long():
    k, z, training, _ = coyote.spectra()
    full = np.exp(CubicSpline(z, np.log(training), axis=1)(np.linspace(0, 1, 100)))
    seconds = time_once(jaxemu.fit, coyote.SPACE, coyote.DESIGN, full, "log")[1]
    yield Row("fit by HMC, 37 runs x (100 x 200) outputs", seconds, "s")
    for runs in (370, 2000):
        theta = coyote.SPACE.sample(runs)
        named = dict(zip(coyote.SPACE.names, theta.T, strict=True))
        with jax.enable_x64():
            y = np.asarray(approximate_power(named | {"h": 0.7}, k, z))
        seconds = time_once(jaxemu.fit, coyote.SPACE, theta, y, "log")[1]
        yield Row(f"fit by MAP, {runs} runs x 2200 outputs", seconds, "s")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxemu", "demo", "--out", folder]
        quiet = {"check": True, "capture_output": True}
        seconds = time_once(lambda: subprocess.run(command, **quiet).returncode)[1]
    yield Row("jaxemu demo, whole process", seconds, "s", target="about 60 on two cores")
