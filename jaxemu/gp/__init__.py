"""Gaussian processes: pure, jitted functions that are differentiable in every array."""

from jaxemu.gp.algebra import Conditioned, condition, leave_one_out, log_marginal_likelihood
from jaxemu.gp.kernels import matern32, matern52, power_exponential, squared_exponential
from jaxemu.gp.process import GaussianProcess, Hyperparameters

__all__ = [
    "Conditioned",
    "GaussianProcess",
    "Hyperparameters",
    "condition",
    "leave_one_out",
    "log_marginal_likelihood",
    "matern32",
    "matern52",
    "power_exponential",
    "squared_exponential",
]
