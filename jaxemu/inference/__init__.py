"""From data to a posterior, with gradients."""

from jaxemu.inference.chain import Chain
from jaxemu.inference.corner import corner
from jaxemu.inference.discrepancy import Discrepancy, DiscrepancyEstimate
from jaxemu.inference.forecast import Forecast, fisher
from jaxemu.inference.likelihood import Likelihood
from jaxemu.inference.optimize import ConvergenceWarning, Optimum, maximize
from jaxemu.inference.posterior import Posterior
from jaxemu.inference.sampling import sample

__all__ = [
    "Chain",
    "ConvergenceWarning",
    "Discrepancy",
    "DiscrepancyEstimate",
    "Forecast",
    "Likelihood",
    "Optimum",
    "Posterior",
    "corner",
    "fisher",
    "maximize",
    "sample",
]
