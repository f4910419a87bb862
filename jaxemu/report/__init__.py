"""Figures, and the HTML report that `jaxemu validate` writes."""

from jaxemu.report.canvas import Layout
from jaxemu.report.checks import plot_coverage, plot_sobol
from jaxemu.report.figures import (
    plot_basis,
    plot_correlations,
    plot_design,
    plot_errors,
    plot_runs,
    plot_sweeps,
    plot_weights,
)
from jaxemu.report.verdict import Finding
from jaxemu.report.writing import power_layout, write_report

__all__ = [
    "Finding",
    "Layout",
    "plot_basis",
    "plot_correlations",
    "plot_coverage",
    "plot_design",
    "plot_errors",
    "plot_runs",
    "plot_sobol",
    "plot_sweeps",
    "plot_weights",
    "power_layout",
    "write_report",
]
