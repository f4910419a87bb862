"""The figures in docs/inference.md on model discrepancy: coverage, its price in width, and time."""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxemu.inference import ConvergenceWarning, Discrepancy, Likelihood, Posterior, sample

MOCKS = 40
SIGMA = 0.01
RATE = 1.5


def decay_likelihood(bins, discrepancy):
    x = np.linspace(0, 1, bins)

    def model(params):
        return params["amplitude"] * jnp.exp(-params["rate"] * x)

    term = Discrepancy(x) if discrepancy else None
    return Likelihood(model, 2 * np.exp(-RATE * x), SIGMA**2 * np.eye(bins), discrepancy=term)


def coverage(discrepancy):
    ranges = {"amplitude": (1, 3), "rate": (0.5, 3)}
    posterior = Posterior(decay_likelihood(20, discrepancy), ranges)
    bump = np.exp(-0.5 * ((np.linspace(0, 1, 20) - 0.6) / 0.15) ** 2)
    noise = SIGMA * np.random.default_rng(1).normal(size=(MOCKS, 20))
    for height in (0, 2, 10):
        mocks = posterior.likelihood.data + height * SIGMA * bump + noise
        chains = [
            sample(posterior.with_data(mock), draws=250, seed=seed, progress=False)
            for seed, mock in enumerate(mocks)
        ]
        low, high = np.transpose([chain.interval("rate", 0.95) for chain in chains])
        print(
            f"discrepancy={discrepancy}, bump of {height} sigma:",
            f"{((low < RATE) & (high > RATE)).sum()} of {MOCKS} cover the rate,",
            f"median half-width {np.median(high - low) / 2:.3f},",
            f"{sum(chain.divergences for chain in chains)} divergences",
        )


def microseconds(bins, discrepancy, repeats=300):
    """The time of a value and its gradient, in a compiled loop as in a sampler."""
    likelihood = decay_likelihood(bins, discrepancy)
    point = {"amplitude": 2.0, "rate": RATE} | dict.fromkeys(likelihood.names, -1.0)
    points = {name: np.linspace(value, value + 0.1, repeats) for name, value in point.items()}
    run = jax.jit(lambda points: jax.lax.map(jax.value_and_grad(likelihood), points))
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(run(points))
        seconds.append(time.perf_counter() - start)
    return 1e6 * min(seconds) / repeats


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)  # the chains are short
    for discrepancy in (False, True):
        coverage(discrepancy)
        for bins in (20, 100, 500):
            print(f"{bins} bins: {microseconds(bins, discrepancy):.1f} microseconds", flush=True)
