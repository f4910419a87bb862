"""Check an emulator against held-out runs, and see which parameters matter to which outputs."""

from jaxemu.analysis.scores import OutputScores as OutputScores
from jaxemu.analysis.scores import Validation as Validation
from jaxemu.analysis.sensitivity import SobolIndices as SobolIndices
from jaxemu.analysis.sensitivity import Sweeps as Sweeps
from jaxemu.analysis.sensitivity import derivatives as derivatives
from jaxemu.analysis.sensitivity import sobol_indices as sobol_indices
from jaxemu.analysis.sensitivity import sweeps as sweeps
from jaxemu.analysis.validation import Expectation as Expectation
from jaxemu.analysis.validation import k_fold as k_fold
from jaxemu.analysis.validation import leave_one_out as leave_one_out
from jaxemu.analysis.validation import on_test_set as on_test_set
from jaxemu.analysis.validation import over_domain as over_domain
from jaxemu.analysis.validation import suspect_runs as suspect_runs
