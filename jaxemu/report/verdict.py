"""The four plain answers that open a report."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxemu.analysis import Validation

Status = Literal["good", "warning", "neutral"]

ACCURACY = "How accurate is it?"
ERROR_BARS = "Do the error bars hold?"
CHAINS = "Did the chains converge?"
RUNS = "Does any run look wrong?"

_MOST_R_HAT, _LEAST_ESS, _MOST_DIVERGENT = 1.05, 50, 0.01
_BAR_FACTORS = (0.5, 1.4)  # between these, about 85% or more lie within two error bars
_POOR = 0.3  # an rms error this large a part of the outputs' own spread
_LISTED = 8


class Finding(NamedTuple):
    question: str
    status: Status
    answer: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.question} {self.answer} {self.detail}".strip()


def percent(fraction: float) -> str:
    """Two significant figures."""
    return np.format_float_positional(100 * fraction, 2, fractional=False, trim="-") + "%"


def accuracy(validation: Validation) -> Finding:
    unit = "" if validation.relative else " of each output's spread"
    (most,), poor = validation.quantiles([0.9]), validation.unexplained > _POOR
    detail = (
        f"90% of the errors are below {percent(most)} and the worst is "
        f"{percent(validation.worst)} ({validation.method}, {len(validation.theta)} runs)."
    )
    if poor:
        detail += (
            f" That is {percent(validation.unexplained)} of how much the runs differ: "
            "add runs, narrow the ranges, or check for noise."
        )
    answer = f"{percent(validation.rms)} rms{unit}."
    return Finding(ACCURACY, "warning" if poor else "neutral", answer, detail)


def error_bars(validation: Validation) -> Finding:
    detail = (
        f"{validation.coverage(1):.0%} of outputs lie within one error bar and "
        f"{validation.coverage(2):.0%} within two; 68% and 95% are ideal ({validation.method})."
    )
    if validation.method == "leave-one-out":
        detail += " The fit has seen these runs, so folds or a test set are a sterner check."
    return bars_by_factor(validation.bar_factor, detail)


def bars_by_factor(factor: float, detail: str) -> Finding:
    """`factor` is how many times larger the errors are than the bars say."""
    if factor > _BAR_FACTORS[1]:
        return Finding(ERROR_BARS, "warning", f"No: multiply them by {factor:.1f}.", detail)
    answer = "Yes, with room to spare." if factor < _BAR_FACTORS[0] else "Yes."
    return Finding(ERROR_BARS, "good", answer, detail)


def chains(diagnostics: Mapping[str, Any] | None) -> Finding:
    if not diagnostics:
        detail = "The hyperparameters were optimised, not sampled."
        return Finding(CHAINS, "neutral", "No chains were run.", detail)
    r_hat, ess, divergences = (diagnostics[key] for key in ("r_hat", "ess", "divergences"))
    draws = diagnostics["chains"] * diagnostics["draws"]
    detail = (
        f"The largest R-hat is {r_hat:.3f} and the smallest effective sample size {ess:.0f}; "
        f"{divergences} of {draws} draws diverged."
    )
    if r_hat <= _MOST_R_HAT and ess >= _LEAST_ESS and divergences <= _MOST_DIVERGENT * draws:
        return Finding(CHAINS, "good", "Yes.", detail)
    advice = " Held-out errors still stand; fit with another seed to compare."
    return Finding(CHAINS, "warning", "Not fully.", detail + advice)


def wrong_runs(suspects: Sequence[int], left_out: Sequence[int], checked: int) -> Finding:
    """`suspects` are in the fit; `left_out` failed or had not finished."""
    absent = f" Failed or unfinished, and so not fitted: {_runs(left_out)}." if left_out else ""
    if not len(suspects):
        return Finding(
            RUNS, "good", "No.", f"None of the {checked} stands out from the others.{absent}"
        )
    advice = "The other runs predict something else there. Check the simulation and its parameters."
    return Finding(RUNS, "warning", f"Yes: {_runs(suspects)}.", advice + absent)


def unknown(question: str, reason: str) -> Finding:
    return Finding(question, "neutral", "Not checked.", reason)


def _runs(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _LISTED} more" if len(numbers) > _LISTED else ""
    return f"run{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LISTED]))}{more}"
