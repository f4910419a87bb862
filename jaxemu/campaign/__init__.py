"""Run a simulator over a design, keep each result as it ends, and resume after any stop."""

from jaxemu.campaign.driver import run
from jaxemu.campaign.results import Results, collect

__all__ = ["Results", "collect", "run"]
