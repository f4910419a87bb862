"""Check an emulator against held-out runs, and see which parameters matter to which outputs."""

from jaxemu.analysis.sensitivity import SobolIndices, Sweeps, derivatives, sobol_indices, sweeps
from jaxemu.analysis.validation import (
    Expectation,
    Validation,
    k_fold,
    leave_one_out,
    on_test_set,
    over_domain,
    suspect_runs,
)

__all__ = [
    "Expectation",
    "SobolIndices",
    "Sweeps",
    "Validation",
    "derivatives",
    "k_fold",
    "leave_one_out",
    "on_test_set",
    "over_domain",
    "sobol_indices",
    "suspect_runs",
    "sweeps",
]
