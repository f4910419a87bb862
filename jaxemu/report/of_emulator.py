"""The content of the report of an emulator, or of a model that is made of several."""

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from jaxemu import analysis
from jaxemu.analysis import Validation, gaps
from jaxemu.analysis.scores import flat
from jaxemu.analysis.validation import FEWEST_TO_SUSPECT, given_rows
from jaxemu.core.model import Model
from jaxemu.core.space import Space
from jaxemu.core.stored import nodes_in
from jaxemu.emulator.emulator import Emulator
from jaxemu.fitting.determination import why_undetermined
from jaxemu.report import error_figures, figures, verdict
from jaxemu.report.layout import MOST_POINTS, Curve, Layout
from jaxemu.report.of_outputs import missing_values, scored_label, worst_outputs
from jaxemu.report.page import Content, Picture, Section, Table, ranges_table
from jaxemu.report.verdict import Finding

_SOBOL_SAMPLES = 1024
_MOST_RUNS_UNCHECKED = 10_000  # in a file from before `fit` checked its design


class Tested(NamedTuple):
    """A validation, and how to draw it.

    `if_noisy` scores the same test runs as if they had the noise of the training runs.
    """

    validation: Validation
    layout: Layout
    if_noisy: Validation | None = None


def describe(
    emulator: Emulator,
    layout: Layout,
    derived: Mapping[str, Any],
    checked: list[Tested],
    info: Mapping[str, Any],
) -> Content:
    """The report of one emulator. `checked` holds the test set and the folds, if there are any."""
    space = emulator.space
    theta = emulator.theta
    wrong = verdict.RUNS_NOT_KEPT
    errors = Section("Errors")
    numbers = run_numbers(info, given_rows(emulator))
    summary = f"Parameters: {len(space.names)}. Outputs: {layout.size:,}. Runs: {len(theta):,}."
    gap_sections = []
    if emulator.runs is not None:
        left_out = analysis.leave_one_out(emulator)
        checked = [*checked, Tested(left_out, layout)]
        worst = 100 * gaps.largest(flat(left_out.own_error), 1)
        label = f"worst {error_figures.error_label(left_out)}"
        label += ",\nwithout noise" * (left_out.net_error is not None)
        suspects = analysis.suspect_runs(emulator)
        wrong, errors = each_run(space, theta, info, numbers, worst, label, suspects)
        if len(theta) < FEWEST_TO_SUSPECT:
            too_few = "There are too few runs to check one by the others."
            wrong = verdict.unknown(verdict.RUNS, too_few)
        gap_sections = missing_values(emulator, emulator.y, layout, numbers)
        summary += f" Missing values: {left_out.missing:,}." * bool(left_out.missing)
    findings, sections = _errors(emulator, info, checked, errors, numbers)
    # `fit` refuses such a design, but an older file can hold one.
    has_test_set = any(tested.validation.method == "test set" for tested in checked)
    may_be_old = len(theta) <= _MOST_RUNS_UNCHECKED
    if may_be_old and not has_test_set and (reason := why_undetermined(space, theta)):
        findings = verdict.undetermined(reason)
    if checked and layout.is_apart and _best(checked).layout is layout:
        layout = _worst_first(layout, _best(checked).validation)
    caption = "The outputs of the training runs."
    most = figures.MOST_DOTS if layout.is_apart else figures.MOST_CURVES
    caption += f" A random {most:,} are drawn." * (len(theta) > most)
    runs = Picture(figures.plot_runs(emulator, layout), caption)
    sections += [
        *gap_sections,
        sensitivity(emulator, space, layout, emulator.transform == "log"),
        training_runs(space, theta, derived, runs),
        _inside(emulator, layout),
    ]
    chains = verdict.chains(emulator.info.get("diagnostics"))
    return Content(summary, [*findings, chains, wrong], sections)


def describe_parts(
    function: Model, layout: Layout, checked: list[Tested], info: Mapping[str, Any]
) -> Content:
    """The report of a model that is not one emulator, and so has no one set of training runs."""
    findings, sections = _errors(function, info, checked, Section("Errors"), None)
    sampled = [own.info.get("diagnostics") for own in nodes_in(function, Emulator)]
    worst = max(filter(None, sampled), key=itemgetter("r_hat"), default=None)
    findings += [verdict.chains(worst), verdict.RUNS_NOT_KEPT]
    sections += [
        sensitivity(function, function.space, layout, function.is_logarithmic),
        Section("Domain", [ranges_table(function.space)]),
    ]
    return Content(f"Parameters: {len(function.space.names)}.", findings, sections)


def run_numbers(info: Mapping[str, Any], rows: np.ndarray) -> np.ndarray:
    """The numbers of the runs in these `rows` of a fit's input: its campaign's, if it had one."""
    numbers = np.array((info.get("data") or {}).get("runs", ()))
    given = len(rows) + len(info.get("empty_runs") or ())
    return numbers[rows] if len(numbers) == given else rows


def each_run(
    space: Space,
    theta: np.ndarray,
    info: Mapping[str, Any],
    numbers: np.ndarray,
    errors: np.ndarray,
    label: str,
    suspects: np.ndarray,
) -> tuple[Finding, Section]:
    """Whether any run looks wrong, and a section with each run's held-out error."""
    campaign = info.get("data") or {}
    finding = verdict.wrong_runs([*numbers[suspects]], campaign.get("left_out", ()), len(theta))
    rows = [[numbers[i], *(f"{value:.5g}" for value in theta[i])] for i in suspects]
    table = Table(["Run to check", *space.names], rows)
    figure = error_figures.plot_each_run(errors, label, suspects, numbers)
    caption = "Each run as the others predict it. One that looks wrong is orange."
    caption += " Only the worst of each stretch of runs is drawn." * (len(theta) > MOST_POINTS)
    return finding, Section("Errors", [table], [Picture(figure, caption)])


def training_runs(
    space: Space, theta: np.ndarray, derived: Mapping[str, Any], *more: Picture
) -> Section:
    """The ranges and the design, followed by `more`."""
    caption = "The design, in each pair of parameters."
    if derived:
        caption += " Derived ones are orange."
    if len(space.names) > figures.MOST_PARAMETERS:
        caption += f" Only the first {figures.MOST_PARAMETERS} are drawn."
    if len(theta) > figures.MOST_DOTS:
        caption += f" A random {figures.MOST_DOTS:,} of the runs are drawn."
    design = Picture(figures.plot_design(space, theta, derived), caption)
    return Section("Training runs", [ranges_table(space)], [design, *more])


def sensitivity(model: Any, space: Space, layout: Layout, log: bool) -> Section:
    """Sweeps and Sobol indices of the outputs that the figures show."""
    outputs = np.concatenate([curve.outputs for curve in layout.curves])
    ends = np.cumsum([len(curve.x) for curve in layout.curves])
    curves = [
        Curve(curve.title, curve.x, np.arange(end - len(curve.x), end))
        for curve, end in zip(layout.curves, ends, strict=True)
    ]

    def part(theta: np.ndarray) -> np.ndarray:
        return flat(np.asarray(model(theta)))[:, outputs]

    indices = analysis.sobol_indices(part, space, n=_SOBOL_SAMPLES, log=log)
    first, total = (gaps.mean(index, 1).clip(0, 1) for index in indices)
    shares = [[space.names[i], f"{first[i]:.1%}", f"{total[i]:.1%}"] for i in np.argsort(-total)]
    table = Table(["Share of the variance, on average", "Alone", "With interactions"], shares)
    shading = "" if layout.is_apart else "(light to dark) "
    caption = f"Each parameter from low to high {shading}while the others stay in mid-range."
    swept = figures.draw_sweeps(analysis.sweeps(part, space), space, layout, curves, log)
    pictures = [Picture(swept, caption)]
    if len(outputs) > 1:
        caption = "Sobol indices: each parameter alone (dotted) and with its interactions (solid)."
        if layout.is_apart:
            caption = "Sobol indices: each parameter's share of each output's variance."
        pictures.append(Picture(figures.draw_sobol(indices, space.names, layout, curves), caption))
    text = ""
    if layout.is_apart and len(curves) < layout.size:
        text = f"This section and the next ones show {len(curves)} of the {layout.size:,} outputs."
    return Section("What each parameter does", [table], pictures, text)


def _recorded(model: Any, info: Mapping[str, Any]) -> list[Finding] | None:
    """The first two answers from the scores that a shipped spectrum carries, if it has any."""
    scores = info.get("scores", {})
    if "nonlinear_10_fold" in scores:
        return verdict.recorded(scores["nonlinear_10_fold"], "its recorded 10-fold validation")
    if "held_out" in scores:
        return verdict.recorded(scores["held_out"], "its recorded test on held-out simulations")
    without_feedback = "gravity_only" in scores and "log10_T_agn" not in model.space.names
    if (own := scores.get("gravity_only" if without_feedback else "nonlinear")) is None:
        return None
    return verdict.recorded(own, f"its recorded test on {scores['test_runs']} random cosmologies")


def _best(checked: list[Tested]) -> Tested:
    """The validation that measures the error best."""
    # Folds are the sterner test of error bars, but fit fewer runs and so overstate the error.
    return min(checked, key=lambda tested: tested.validation.method.endswith("-fold"))


def _worst_first(layout: Layout, found: Validation) -> Layout:
    """The layout that draws the worst outputs, where there is not room for all."""
    return layout._replace(wanted=found.by_output.ranking)


def _errors(
    model: Any,
    info: Mapping[str, Any],
    checked: list[Tested],
    more: Section,
    numbers: np.ndarray | None,
) -> tuple[list[Finding], list[Section]]:
    """The first two answers, and the sections on errors.

    The first section ends with the content of `more`. `numbers` are those of the training runs.
    """
    expected = analysis.over_domain(model)
    recorded = _recorded(model, info)
    if not checked:
        reason = "The model does not keep its training runs, so give a test set."
        bars = verdict.unknown(verdict.ERROR_BARS, reason)
        return recorded or [verdict.expected_accuracy(expected, reason), bars], []
    best, layout, noisy = _best(checked)
    layout = _worst_first(layout, best)
    validations = [tested.validation for tested in checked]
    caption = f"Errors on held-out runs ({best.method})."
    caption += " They include the runs' noise." * (best.net_error is not None)
    bands = Picture(error_figures.plot_errors(best, layout), caption)
    caption = "Coverage. A curve below the ideal one means that the error bars are too small."
    coverage = Picture(error_figures.plot_coverage(validations), caption)
    tables = [_score_table(validations), *more.tables]
    runs: Any = best.rows if best.method == "test set" else numbers
    sections = [
        Section(more.title, tables, [bands, coverage, *more.pictures]),
        worst_outputs(best, layout, runs),
    ]
    if recorded and validations[0].method == "leave-one-out":
        return recorded, sections

    accuracy = verdict.accuracy(best, expected)
    if len(ranking := best.by_output.ranking) > 1:
        name = scored_label(best, layout, ranking[0])
        rms = verdict.percent(best.by_output.net_rms[ranking[0]])
        accuracy = accuracy.adding(f"The worst output, with {rms} rms, is {name}.")
    if empty := info.get("empty_outputs"):
        accuracy = accuracy.adding(f"It gives NaN for {verdict.counted(len(empty), 'output')}.")
    bars = verdict.error_bars(validations[0], expected, partial(scored_label, best, layout))
    if noisy and bars.status == "warning" and verdict.error_bars(noisy).status == "good":
        bars = verdict.if_tests_are_noisy(noisy)
        own = verdict.percent(noisy.net_rms)
        accuracy = accuracy.adding(f"With the training runs' noise taken out, the rms is {own}.")
    return [accuracy, bars], sections


def _score_table(validations: list[Validation]) -> Table:
    """One row for each validation."""
    summaries = [found.summary() for found in validations]
    scores = max((list(summary) for summary in summaries), key=len)
    rows = [
        [
            found.method,
            f"{len(found.theta):,}",
            f"{found.count:,}",
            # Where no noise is declared, the rms without it is the rms.
            *(verdict.percent(summary.get(score, found.rms)) for score in scores),
        ]
        for found, summary in zip(validations, summaries, strict=True)
    ]
    return Table(["Held out", "Runs", "Values", *scores], rows)


def _inside(emulator: Emulator, layout: Layout) -> Section:
    """The basis, the weights and the kernels."""
    pictures = [
        Picture(
            figures.plot_weights(emulator),
            "The components' weights over the most active parameters. Smooth is easy to learn.",
        ),
        Picture(
            figures.plot_correlations(emulator),
            "Each kernel's correlation across half a range. Near 1, the weights are nearly linear "
            "or flat that way; near 0, they are hard to predict.",
        ),
    ]
    if layout.size > 1:
        what = "logarithm" if emulator.transform == "log" else "output"
        what += ", less its baseline" * bool(emulator.info.get("baseline"))
        caption = f"The mean and the leading principal components of the {what}."
        if not figures.in_own_units(emulator, layout):
            unit = "" if emulator.is_logarithmic else ", in units of each output's spread"
            caption = f"The leading principal components of the {what}{unit}."
        pictures.insert(0, Picture(figures.plot_basis(emulator, layout), caption))
    return Section("Inside the model", pictures=pictures)
