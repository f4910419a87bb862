import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

from jaxemu import Range, Space
from jaxemu.inference import ConvergenceWarning, Likelihood, Posterior, fisher, maximize, sample
from jaxemu.numerics import nuts


@pytest.mark.parametrize("library", ["numpyro", "blackjax"])
def test_chains_match_the_closed_form(linear, library):
    chain = sample(linear.posterior, library, draws=1990)
    assert chain.samples["a"].shape == (4, 1990)
    assert max(chain.r_hat.values()) < 1.01
    assert min(chain.ess.values()) > 4000
    assert chain.divergences == 0
    draws = np.stack(list(chain.values()), axis=1)
    white = (draws - linear.mean) @ np.linalg.cholesky(linear.precision)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.05)
    np.testing.assert_allclose(np.cov(white.T), np.eye(3), atol=0.08)
    assert np.ptp(chain.log_prob.ravel() + 0.5 * (white**2).sum(1)) < 1e-2


def test_the_seed_fixes_the_chain(linear):
    first, again, other = (sample(linear.posterior, seed=seed)["a"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_short_chains_warn(linear):
    with pytest.warns(ConvergenceWarning, match="R-hat"):
        sample(linear.posterior, draws=8)


@pytest.mark.parametrize("options", [{"library": "stan"}, {"chains": 0}, {"draws": 1.5}])
def test_bad_options_are_refused(linear, options):
    with pytest.raises(ValueError, match="must be"):
        sample(linear.posterior, **options)


@pytest.mark.parametrize("function", [sample, maximize, lambda given: fisher(given, {})])
def test_a_likelihood_is_not_taken_for_a_posterior(linear, function):
    with pytest.raises(ValueError, match=r"Posterior\(likelihood, priors\)"):
        function(linear.posterior.likelihood)


DOMAIN = Space({"w_0": (-1.3, -0.7), "w_a": Range(-2.5, -0.4, plus={"w_0": 1})})
SCALE_FACTORS = np.linspace(0.3, 1, 8)


def density_history(w_0, w_a, xp):
    a = xp.array(SCALE_FACTORS.tolist())
    return a ** (-1 - w_0 - w_a) * xp.exp(-w_a * (1 - a))


@pytest.fixture(scope="module")
def curved():
    """A nonlinear mean and a varying covariance, on a domain that is not a box."""
    traces = []

    def model(params):
        traces.append(1)
        return density_history(params["w_0"], params["w_a"], jnp)

    def covariance(params):
        return (0.05 * params["w_0"]) ** 2 * jnp.eye(8)

    data = density_history(-0.9, 0.45, np)
    return Posterior(Likelihood(model, data, covariance, domain=DOMAIN)), traces


@pytest.mark.thorough
def test_one_call_and_the_numpyro_model_agree_with_importance_sampling(curved):
    posterior, _ = curved
    points = DOMAIN.sample(200_000)
    w_0, w_a = points.T[..., None]
    residuals = density_history(w_0, w_a, np) - posterior.likelihood.data
    weights = np.exp(stats.norm.logpdf(residuals, scale=0.05 * abs(w_0)).sum(1))
    mean, std = np.average(points, 0, weights), np.sqrt(np.diag(np.cov(points.T, aweights=weights)))

    by_hand = MCMC(
        NUTS(posterior.numpyro_model), num_warmup=300, num_samples=20_000, progress_bar=False
    )
    by_hand.run(jax.random.key(0))
    for draws in (
        sample(posterior, "blackjax", draws=5000, target_acceptance=0.9),
        by_hand.get_samples(),
    ):
        theta = DOMAIN.stack({name: np.asarray(draws[name]) for name in DOMAIN.names})
        np.testing.assert_allclose((theta.mean(0) - mean) / std, 0, atol=0.1)
        np.testing.assert_allclose(theta.std(0), std, rtol=0.07)


@pytest.mark.filterwarnings("ignore::jaxemu.inference.ConvergenceWarning")
@pytest.mark.thorough
def test_intervals_cover_the_truth_at_the_right_rate_without_recompiling(curved):
    posterior, traces = curved
    rng, ranks = np.random.default_rng(0), []
    for seed, truth in enumerate(DOMAIN.sample(100, seed=1)):
        data = density_history(*truth, np) + 0.05 * truth[0] * rng.normal(size=8)
        options = {"chains": 1, "draws": 1000, "warmup": 100, "seed": seed, "progress": False}
        chain = sample(posterior.with_data(data), "blackjax", **options)
        ranks.append([np.mean(chain[n] < x) for n, x in zip(DOMAIN.names, truth, strict=True)])
        compiled = len(traces) if seed == 0 else compiled
    assert len(traces) == compiled
    for level in (0.68, 0.95):
        low, high = stats.binom(100, level).interval(0.99)
        covered = (abs(np.array(ranks) - 0.5) < level / 2).sum(0)
        assert ((low <= covered) & (covered <= high)).all(), covered


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.filterwarnings("ignore::jaxemu.inference.ConvergenceWarning")
def test_chains_run_at_once_unless_the_model_factorises_a_batch(batched, monkeypatch):
    def model(params):
        matrices = params["a"] * jnp.ones((2, 1, 1) if batched else (1, 1))
        return jax.jit(jnp.linalg.cholesky)(matrices).sum()[None]

    advance = nuts.advance
    meeting = threading.Barrier(2, timeout=3)

    def advance_after_meeting(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait()  # a chain that runs alone waits in vain, which breaks the barrier
        return advance(*arguments)

    monkeypatch.setattr(nuts, "advance", advance_after_meeting)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    posterior = Posterior(Likelihood(model, [2.0], np.eye(1)), {"a": (1, 2)})
    sample(posterior, "blackjax", chains=2, warmup=50, draws=50)
    assert meeting.broken == (batched and jax.default_backend() == "cpu")


def test_ctrl_c_stops_the_chains(linear, monkeypatch, ctrl_c):
    advance = nuts.advance
    calls = itertools.count()

    def interrupted(*arguments):
        if next(calls) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return advance(*arguments)

    monkeypatch.setattr(nuts, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sample(linear.posterior, chains=4)
    assert next(calls) <= 4  # no chain began a second block


ON_TWO_DEVICES = """
import threading
import jax
from jaxemu.inference import Likelihood, Posterior, sample
from jaxemu.numerics import nuts

used, advance, together = set(), nuts.advance, threading.Barrier(2, timeout=120)
def spy(*arguments):
    together.wait()  # chains that took turns would never both get here
    block, step_size = advance(*arguments)
    used.update(step_size.devices())
    return block, step_size
nuts.advance = spy

with jax.enable_x64():
    likelihood = Likelihood(lambda p: p["a"][None], [1e6], [[1e-6]])
    chain = sample(Posterior(likelihood, {"a": (1e6 - 1, 1e6 + 1)}), "blackjax", chains=2)
assert used == set(jax.devices()) and len(used) == 2
assert abs(chain["a"].std() / 1e-3 - 1) < 0.1
"""


@pytest.mark.thorough
def test_chains_run_at_once_on_two_devices_in_the_callers_precision():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=environment, check=True)
