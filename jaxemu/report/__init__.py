"""Figures, and the HTML report that `jaxemu validate` writes."""

from jaxemu.report.error_figures import plot_coverage as plot_coverage
from jaxemu.report.error_figures import plot_errors as plot_errors
from jaxemu.report.error_figures import plot_output_coverage as plot_output_coverage
from jaxemu.report.error_figures import plot_predicted as plot_predicted
from jaxemu.report.figures import plot_basis as plot_basis
from jaxemu.report.figures import plot_correlations as plot_correlations
from jaxemu.report.figures import plot_design as plot_design
from jaxemu.report.figures import plot_runs as plot_runs
from jaxemu.report.figures import plot_sobol as plot_sobol
from jaxemu.report.figures import plot_sweeps as plot_sweeps
from jaxemu.report.figures import plot_weights as plot_weights
from jaxemu.report.layout import Layout as Layout
from jaxemu.report.verdict import Finding as Finding
from jaxemu.report.writing import power_layout as power_layout
from jaxemu.report.writing import write_report as write_report
