"""Effective samples per second of NUTS, beside Cobaya's Metropolis sampler on one likelihood.

The problem is a mock of 270 shear correlations, with five cosmological parameters and five
multiplicative biases. Times are CPU seconds, since our chains run in threads and Cobaya's does not.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxemu
from benchmarks._shear_problem import SPACE, simulate, training_design
from benchmarks.harness import Row, best_time
from jaxemu.inference import Chain, Likelihood, Posterior, sample

BIASES = tuple(f"m_{i}" for i in range(5))
BIAS_STD = 0.02
TRUTH = dict(zip(SPACE.names, [0.8, 0.16, 0.0225, 0.96, -1.0], strict=True))
METROPOLIS_STEPS = 30_000  # accepted ones


def shear_posterior():
    theta = training_design()
    signal = jaxemu.fit(SPACE, theta, simulate(theta, True)[0], "log", method="map", progress=False)
    data, covariance = (part[0] for part in simulate(SPACE.stack(TRUTH)[None], True))
    first, second = (np.tile(np.repeat(index, 9), 2) for index in np.triu_indices(5))

    def model(params):
        bias = 1 + jnp.stack([params[name] for name in BIASES])
        return bias[first] * bias[second] * signal({name: params[name] for name in SPACE.names})

    likelihood = Likelihood(model, data, covariance, domain=SPACE)
    return Posterior(likelihood, {BIASES: dist.Normal(np.zeros(5), BIAS_STD)})


def metropolis_rate(posterior, chain):
    """Cobaya starts at the posterior mean, with its true covariance as its proposal."""
    import cobaya

    names = posterior.names
    evaluate = jax.jit(lambda theta: posterior.likelihood(dict(zip(names, theta, strict=True))))
    evaluate(np.array([chain[name].mean() for name in names]))

    def log_likelihood(**params):
        return float(evaluate(np.array([params[name] for name in names])))

    priors = {name: {"dist": "norm", "loc": 0, "scale": BIAS_STD} for name in BIASES}
    priors |= {n: {"min": a, "max": b} for n, (a, b) in zip(SPACE.names, SPACE.bounds, strict=True)}
    draws = np.array(list(chain.values()))
    options = {"covmat": np.cov(draws), "covmat_params": list(names), "learn_proposal": False}
    options |= {"max_samples": METROPOLIS_STEPS, "Rminus1_stop": 0, "seed": 0, "learn_every": 10**9}
    info = {
        "likelihood": {"shear": {"external": log_likelihood, "input_params": list(names)}},
        "params": {name: {"prior": priors[name], "ref": chain[name].mean()} for name in names},
        "sampler": {"mcmc": options},
        "debug": 50,
    }
    start = time.process_time()
    table = cobaya.run(info)[1].products()["sample"].data
    seconds = time.process_time() - start
    steps = {name: np.repeat(table[name].to_numpy(), table["weight"].astype(int)) for name in names}
    halves = {name: x[: len(x) // 2 * 2].reshape(2, -1) for name, x in steps.items()}
    return min(Chain(halves, np.empty(0), np.empty(0), {}, 0, seconds).ess.values()) / seconds


def run():
    posterior = shear_posterior()
    gradient = jax.jit(jax.value_and_grad(posterior.log_density))
    name = "inference, 10 parameters, 270 bins"
    yield Row(f"{name}: log-density and gradient", 1e6 * best_time(gradient, jnp.zeros(10)), "µs")
    rates = {}
    for library in ("numpyro", "blackjax"):
        first = sample(posterior, library, progress=False)
        yield Row(f"{name}: first `sample` with {library}", first.seconds, "s")
        start = time.process_time()
        chain = sample(posterior, library, seed=1, progress=False)
        rates[library] = min(chain.ess.values()) / (time.process_time() - start)
    peer = metropolis_rate(posterior, chain)
    for library, rate in rates.items():
        label = f"{name}: least effective samples, {library}, with warm-up"
        yield Row(label, rate, "per CPU second", "Cobaya Metropolis, tuned in advance", peer)
