"""Covariance matrices that depend on parameters (Morrison & Schneider 2013)."""

# Importing `polynomial` and `surfaces` declares the parts that a model file may hold.
from jaxemu.core.lazy import lazy_names
from jaxemu.covariance import components as surfaces
from jaxemu.covariance import fisher, gcd, polynomial
from jaxemu.covariance.emulator import CovarianceEmulator, CovariancePrediction
from jaxemu.covariance.matrices import kl_divergence
from jaxemu.covariance.scores import Scores, score

__all__ = [
    "CovarianceEmulator",
    "CovariancePrediction",
    "Plan",
    "Scores",
    "Split",
    "fisher",
    "fit_covariance",
    "gcd",
    "kl_divergence",
    "plan",
    "polynomial",
    "score",
    "surfaces",
]
# Fitting needs optax, which evaluating a model must not import.
__getattr__ = lazy_names(
    __name__, {"fit_covariance": "fitting"} | dict.fromkeys(["plan", "Plan", "Split"], "planner")
)
