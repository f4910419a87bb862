from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from jaxemu.inference import Likelihood, Posterior


@pytest.fixture(scope="package")
def linear():
    """A linear model with Gaussian priors, whose posterior is known in closed form."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(12, 3)) * [1.0, 30.0, 0.5] + [1.0, 30.0, 0.0]
    root = rng.normal(size=(12, 24))
    covariance = root @ root.T / 24
    prior_mean = np.array([0.5, -0.1, 2.0])
    prior_covariance = np.array([[0.25, 0.02, 0.0], [0.02, 0.01, 0.0], [0.0, 0.0, 0.09]])
    data = design @ prior_mean + rng.multivariate_normal(np.zeros(12), covariance)

    def model(params):
        return jnp.array(design.tolist()) @ jnp.stack([params[name] for name in "abc"])

    priors = {
        ("a", "b"): dist.MultivariateNormal(prior_mean[:2], prior_covariance[:2, :2]),
        "c": dist.Normal(2.0, 0.3),
    }
    weighted = np.linalg.solve(covariance, design)
    precision = design.T @ weighted + np.linalg.inv(prior_covariance)
    pull = weighted.T @ data + np.linalg.solve(prior_covariance, prior_mean)
    return SimpleNamespace(
        model=model,
        design=design,
        data=data,
        covariance=covariance,
        posterior=Posterior(Likelihood(model, data, covariance), priors),
        mean=np.linalg.solve(precision, pull),
        precision=precision,
        std=np.sqrt(np.diag(np.linalg.inv(precision))),
    )
