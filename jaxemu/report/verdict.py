"""The four plain answers that open a report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import bdtr, erf, ndtri

from jaxemu.analysis import Expectation, Validation
from jaxemu.numerics.nuts import REPORT_R_HAT

Status = Literal["good", "warning", "neutral"]

ACCURACY = "How accurate is it?"
ERROR_BARS = "Do the error bars hold?"
CHAINS = "Did the chains converge?"
RUNS = "Does any run look wrong?"

# What counts as converged, besides an R-hat of at most REPORT_R_HAT.
_LEAST_ESS = 50
_MOST_DIVERGENT = 0.01  # as a share of the draws

_NARROW_BARS = 1.4  # errors this many times the bars leave about 85% within two bars
_WIDE_BARS = 0.5  # and errors this many times the bars leave room to spare
_POOR = 0.3  # an rms error above this share of the outputs' own spread gets a warning
_FAR = 3.0  # held-out runs are not typical if the domain's error bars are this many times theirs
_FEWEST_TO_CHECK = 10  # runs, for leave-one-out to say anything about the error bars
_BY_CHANCE = 0.01  # how often sound error bars may seem to fail for one of the outputs
_LISTED = 8  # runs or outputs that an answer names


class Finding(NamedTuple):
    """The answer to one question of a report, with the evidence in `detail`."""

    question: str
    status: Status
    answer: str
    detail: str = ""

    def adding(self, sentence: str) -> "Finding":
        return self._replace(detail=f"{self.detail} {sentence}")

    def __str__(self) -> str:
        return f"{self.question} {self.answer} {self.detail}".strip()


RUNS_NOT_KEPT = Finding(RUNS, "neutral", "The model does not keep its training runs.")


def percent(fraction: float) -> str:
    """Two significant figures. A score that does not exist is a dash."""
    if np.isnan(fraction):
        return "-"
    if 0 < abs(fraction) < 1e-7 or abs(fraction) > 1e4:
        return f"{100 * fraction:.1e}%"
    return np.format_float_positional(100 * fraction, 2, fractional=False, trim="-") + "%"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: Sequence[Any], name: Callable[[Any], str] = str) -> str:
    """The first few `items`, and how many more there are."""
    names = [name(item) for item in items[:_LISTED]]
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ("; " if any(" " in own for own in names) else ", ").join(names) + more


def accuracy(validation: Validation, expected: Expectation | None = None) -> Finding:
    """The error over the domain.

    It is measured on a test set if that is typical of the domain. Otherwise it is the error that
    the model `expected`, and the held-out runs only support it.
    """
    (most,) = validation.quantiles([0.9])
    dropped = f", after leaving out {validation.dropped} training runs" * bool(validation.dropped)
    detail = (
        f"90% of the errors are below {percent(most)} and the worst is {percent(validation.worst)} "
        f"({validation.method}, {validation.extent}{dropped})."
    )
    if validation.unpredicted:
        detail += f" The model has no prediction for {validation.unpredicted:,} of their values."
    is_noisy = validation.net_error is not None
    if is_noisy:
        detail = f"With the runs' declared noise the rms is {percent(validation.rms)}; {detail}"
    typical = _is_typical(validation, expected)
    if expected is None or (validation.method == "test set" and typical):
        detail = "That is the model's own error. " * is_noisy + detail
        return _accuracy(validation.net_rms, validation.relative, validation.unexplained, detail)
    rms = percent(validation.net_rms)
    detail = f"On held-out runs the rms is {rms}{'.' if is_noisy else ';'} {detail}"
    finding = expected_accuracy(expected, detail)
    if typical:
        return finding
    advice = " Much of the domain is far from those runs: add runs there, or narrow the ranges."
    return finding._replace(status="warning", detail=finding.detail + advice)


def expected_accuracy(expected: Expectation, detail: str) -> Finding:
    """The accuracy by the model's own error bars."""
    return _accuracy(*expected, f"That is the size of the error bars over the domain. {detail}")


def undetermined(reason: str) -> list[Finding]:
    """The first two answers, for a model whose design leaves much of the domain unknown."""
    return [
        Finding(ACCURACY, "warning", "Not known over the domain.", reason),
        unknown(ERROR_BARS, "This needs test runs from all over the domain."),
    ]


def recorded(scores: Mapping[str, float], source: str) -> list[Finding]:
    """The first two answers, from the scores that a model was shipped with."""
    detail = (
        f"99% of the errors are below {percent(scores['p99'])} and the worst is "
        f"{percent(scores['worst'])} ({source})."
    )
    two = scores["within_2_sigma"]
    factor = 2 / ndtri((1 + two) / 2)  # that of a normal error with this coverage
    bars = bars_by_factor(factor, _coverage(scores["within_1_sigma"], two, source))
    return [_accuracy(scores["rms"], True, 0.0, detail), bars]


def _is_typical(validation: Validation, expected: Expectation | None) -> bool:
    """False if the rest of the domain is known to be much harder to predict than these runs."""
    if expected is None or validation.relative != expected.relative:
        return True
    return not expected.rms > _FAR * validation.bars


def _accuracy(rms: float, relative: bool, unexplained: float, detail: str) -> Finding:
    poor = unexplained > _POOR
    if poor:
        detail += (
            f" The error is {percent(unexplained)} of how much the runs differ: "
            "add runs, narrow the ranges, or check for noise."
        )
    unit = "" if relative else " of each output's spread"
    return Finding(ACCURACY, "warning" if poor else "neutral", f"{percent(rms)} rms{unit}.", detail)


def error_bars(
    validation: Validation,
    expected: Expectation | None = None,
    name: Callable[[int], str] | None = None,
) -> Finding:
    """Whether the error bars cover the held-out errors, and whether those runs can tell.

    `name` gives the name of a flat output.
    """
    detail = _coverage(validation.coverage(1), validation.coverage(2), validation.method)
    finding = bars_by_factor(validation.bar_factor, detail)
    if finding.status == "warning":
        return finding
    if failing := _undercovered(validation):
        names = listed(failing, name or validation.by_output.names.__getitem__)
        lowest = validation.by_output.within_2_sigma[failing[0]]
        own = f"Two error bars cover as little as {lowest:.0%} of {names}. Over all, {detail}"
        return Finding(ERROR_BARS, "warning", f"Not for {counted(len(failing), 'output')}.", own)
    if not _is_typical(validation, expected):
        far = "Much of the domain is far from the held-out runs, so give a test set that fills it."
        return unknown(ERROR_BARS, f"{far} {detail}")
    if validation.method != "leave-one-out":
        return finding
    if len(validation.theta) < _FEWEST_TO_CHECK:
        return unknown(ERROR_BARS, "So few runs cannot check one another. Give a test set.")
    sterner = " The bars were scaled to these errors, so folds or a test set are a sterner check."
    return Finding(ERROR_BARS, "good", "Yes.", detail + sterner)


def _undercovered(validation: Validation) -> list[int]:
    """The outputs whose own error bars are surely too narrow, the worst first."""
    scores = validation.by_output
    (checked,) = np.nonzero(~np.isnan(scores.within_2_sigma))
    checked = checked[np.argsort(scores.within_2_sigma[checked], kind="stable")]
    count = scores.count[checked]
    least = erf(2 / _NARROW_BARS / 2**0.5)
    chance = bdtr(np.round(count * scores.within_2_sigma[checked]), count, least)
    return checked[chance * len(checked) < _BY_CHANCE].tolist()


def if_tests_are_noisy(noisy: Validation) -> Finding:
    """The answer when the bars hold only if the test runs are as noisy as the training runs."""
    detail = _coverage(noisy.coverage(1), noisy.coverage(2), "test set, with that noise")
    advice = " Declare the test runs' noise, or that it is 0, to settle this."
    answer = "Yes, if the test runs are as noisy as the training runs."
    return Finding(ERROR_BARS, "neutral", answer, detail + advice)


def _coverage(one: float, two: float, source: str) -> str:
    return (
        f"{one:.0%} of outputs lie within one error bar and {two:.0%} within two; "
        f"68% and 95% are ideal ({source})."
    )


def bars_by_factor(factor: float, detail: str) -> Finding:
    """`factor` is how many times larger the errors are than the bars say."""
    if factor > _NARROW_BARS:
        return Finding(ERROR_BARS, "warning", f"No: multiply them by {factor:.1f}.", detail)
    answer = "Yes, with room to spare." if factor < _WIDE_BARS else "Yes."
    return Finding(ERROR_BARS, "good", answer, detail)


def chains(diagnostics: Mapping[str, Any] | None) -> Finding:
    """Whether the sampler of the hyperparameters converged, from a model's `info`."""
    if not diagnostics:
        detail = "The hyperparameters were optimised, not sampled."
        return Finding(CHAINS, "neutral", "No chains were run.", detail)
    r_hat, ess, divergences = (diagnostics[key] for key in ("r_hat", "ess", "divergences"))
    draws = diagnostics["chains"] * diagnostics["draws"]
    detail = (
        f"The largest R-hat is {r_hat:.3f} and the smallest effective sample size {ess:.0f}; "
        f"{divergences} of {draws} draws diverged."
    )
    if r_hat <= REPORT_R_HAT and ess >= _LEAST_ESS and divergences <= _MOST_DIVERGENT * draws:
        return Finding(CHAINS, "good", "Yes.", detail)
    advice = " Held-out errors still stand; fit with another seed to compare."
    return Finding(CHAINS, "warning", "Not fully.", detail + advice)


def wrong_runs(suspects: Sequence[int], left_out: Sequence[int], checked: int) -> Finding:
    """Name the `suspects` among the `checked` runs, and the runs `left_out` of the fit."""
    absent = f" Failed or unfinished, and so not fitted: {_runs(left_out)}." if left_out else ""
    if not len(suspects):
        detail = f"None of the {checked:,} stands out from the others."
        return Finding(RUNS, "good", "No.", detail + absent)
    advice = "The other runs predict something else there. Check the simulation and its parameters."
    return Finding(RUNS, "warning", f"Yes: {_runs(suspects)}.", advice + absent)


def unknown(question: str, reason: str) -> Finding:
    """The answer to a question that could not be checked."""
    return Finding(question, "neutral", "Not checked.", reason)


def _runs(numbers: Sequence[int]) -> str:
    return f"run{'s' * (len(numbers) > 1)} {listed(numbers)}"
