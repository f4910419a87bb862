"""Run a simulator over a design, keep each result as it ends, and resume after any stop."""

from jaxemu.campaign.driver import JobArray, export, run
from jaxemu.campaign.files import gather
from jaxemu.campaign.results import FailedRunsWarning, Results, collect

__all__ = ["FailedRunsWarning", "JobArray", "Results", "collect", "export", "gather", "run"]
