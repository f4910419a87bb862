"""The content of the report of an emulator, or of a model that is made of several."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from jaxemu import analysis
from jaxemu.analysis import Validation
from jaxemu.analysis.validation import FEWEST_TO_SUSPECT
from jaxemu.core.model import Model
from jaxemu.core.space import Space
from jaxemu.core.stored import nodes_in
from jaxemu.emulator.emulator import Emulator
from jaxemu.fitting.determination import why_undetermined
from jaxemu.report import figures, verdict
from jaxemu.report.canvas import Layout
from jaxemu.report.page import Content, Picture, Section, Table, ranges_table
from jaxemu.report.verdict import Finding

_SOBOL_SAMPLES = 1024
_SOBOL_OUTPUTS = 20_000  # more outputs than this are thinned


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
    if emulator.runs is not None:
        left_out = analysis.leave_one_out(emulator)
        checked = [*checked, Tested(left_out, layout)]
        worst = 100 * abs(left_out.error).reshape(len(theta), -1).max(axis=1)
        label = f"worst {figures.error_label(left_out)}"
        wrong, errors = each_run(space, theta, info, worst, label, analysis.suspect_runs(emulator))
        if len(theta) < FEWEST_TO_SUSPECT:
            too_few = "There are too few runs to check one by the others."
            wrong = verdict.unknown(verdict.RUNS, too_few)
    findings, sections = _errors(emulator, info, checked, errors)
    # `fit` refuses such a design, but an older file can hold one.
    has_test_set = any(tested.validation.method == "test set" for tested in checked)
    if not has_test_set and (reason := why_undetermined(space, theta)):
        findings = verdict.undetermined(reason)
    runs = Picture(figures.plot_runs(emulator, layout), "The outputs of the training runs.")
    sections += [
        sensitivity(emulator, space, layout, emulator.transform == "log"),
        training_runs(space, theta, derived, runs),
        _inside(emulator, layout),
    ]
    outputs = len(layout.x) * len(layout.slices)
    summary = f"Parameters: {len(space.names)}. Outputs: {outputs:,}. Runs: {len(theta):,}."
    chains = verdict.chains(emulator.info.get("diagnostics"))
    return Content(summary, [*findings, chains, wrong], sections)


def describe_parts(
    function: Model, layout: Layout, checked: list[Tested], info: Mapping[str, Any]
) -> Content:
    """The report of a model that is not one emulator, and so has no one set of training runs."""
    findings, sections = _errors(function, info, checked, Section("Errors"))
    sampled = [own.info.get("diagnostics") for own in nodes_in(function, Emulator)]
    worst = max(filter(None, sampled), key=itemgetter("r_hat"), default=None)
    findings += [verdict.chains(worst), verdict.RUNS_NOT_KEPT]
    sections += [
        sensitivity(function, function.space, layout, function.is_logarithmic),
        Section("Domain", [ranges_table(function.space)]),
    ]
    return Content(f"Parameters: {len(function.space.names)}.", findings, sections)


def each_run(
    space: Space,
    theta: np.ndarray,
    info: Mapping[str, Any],
    errors: np.ndarray,
    label: str,
    suspects: np.ndarray,
) -> tuple[Finding, Section]:
    """Whether any run looks wrong, and a section with each run's held-out error.

    Runs are numbered as in their campaign, if `info` records one.
    """
    campaign = info.get("data") or {}
    numbers = np.array(campaign.get("runs", ()))
    if len(numbers) != len(theta):
        numbers = np.arange(len(theta))
    finding = verdict.wrong_runs([*numbers[suspects]], campaign.get("left_out", ()), len(theta))
    rows = [[numbers[i], *(f"{value:.5g}" for value in theta[i])] for i in suspects]
    table = Table(["Run to check", *space.names], rows)
    figure = figures.plot_each_run(errors, label, suspects, numbers)
    caption = "Each run as the others predict it. One that looks wrong is orange."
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
    design = Picture(figures.plot_design(space, theta, derived), caption)
    return Section("Training runs", [ranges_table(space)], [design, *more])


def sensitivity(model: Any, space: Space, layout: Layout, log: bool) -> Section:
    """Sweeps and Sobol indices of the slices that the figures show."""
    stride = 1 + len(layout.shown) * len(layout.x) // _SOBOL_OUTPUTS
    slices = tuple(layout.slices[i] for i in layout.shown)
    shown = layout._replace(x=layout.x[::stride], slices=slices)

    def part(theta: np.ndarray) -> np.ndarray:
        return layout.curves(model(theta))[:, layout.shown, ::stride]

    indices = analysis.sobol_indices(part, space, n=_SOBOL_SAMPLES, log=log)
    first, total = (index.mean(axis=(1, 2)).clip(0, 1) for index in indices)
    shares = [[space.names[i], f"{first[i]:.1%}", f"{total[i]:.1%}"] for i in np.argsort(-total)]
    table = Table(["Share of the variance, on average", "Alone", "With interactions"], shares)
    ends = "(light to dark) " * (len(shown.x) > 1)
    caption = f"Each parameter from low to high {ends}while the others stay in mid-range."
    pictures = [Picture(figures.plot_sweeps(part, shown, space, log), caption)]
    if len(shown.x) > 1:
        caption = "Sobol indices: each parameter alone (dotted) and with its interactions (solid)."
        pictures.append(Picture(figures.plot_sobol(indices, space.names, shown), caption))
    return Section("What each parameter does", [table], pictures)


def _recorded(model: Any, info: Mapping[str, Any]) -> list[Finding] | None:
    """The first two answers from the scores that a shipped spectrum carries, if it has any."""
    scores = info.get("scores", {})
    if "nonlinear_10_fold" in scores:
        return verdict.recorded(scores["nonlinear_10_fold"], "its recorded 10-fold validation")
    without_feedback = "gravity_only" in scores and "log10_T_agn" not in model.space.names
    if (own := scores.get("gravity_only" if without_feedback else "nonlinear")) is None:
        return None
    return verdict.recorded(own, f"its recorded test on {scores['test_runs']} random cosmologies")


def _errors(
    model: Any, info: Mapping[str, Any], checked: list[Tested], more: Section
) -> tuple[list[Finding], list[Section]]:
    """The first two answers, and the section on errors, which ends with the content of `more`."""
    expected = analysis.over_domain(model)
    recorded = _recorded(model, info)
    if not checked:
        reason = "The model does not keep its training runs, so give a test set."
        bars = verdict.unknown(verdict.ERROR_BARS, reason)
        return recorded or [verdict.expected_accuracy(expected, reason), bars], []
    # Folds are the sterner test of error bars, but fit fewer runs and so overstate the error.
    best, layout, _ = min(checked, key=lambda tested: tested.validation.method.endswith("-fold"))
    validations = [tested.validation for tested in checked]
    rows = [
        [v.method, len(v.theta), *map(verdict.percent, v.summary().values())] for v in validations
    ]
    bands = Picture(figures.plot_errors(best, layout), f"Errors on held-out runs ({best.method}).")
    caption = "Coverage. A curve below the ideal one means that the error bars are too small."
    coverage = Picture(figures.plot_coverage(validations), caption)
    table = Table(["Held out", "Runs", *best.summary()], rows)
    section = Section(more.title, [table, *more.tables], [bands, coverage, *more.pictures])
    if recorded and validations[0].method == "leave-one-out":
        return recorded, [section]
    bars = verdict.error_bars(validations[0], expected)
    noisy = checked[0].if_noisy
    if noisy and bars.status == "warning" and verdict.error_bars(noisy).status == "good":
        bars = verdict.if_tests_are_noisy(noisy)
    return [verdict.accuracy(best, expected), bars], [section]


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
    if len(layout.x) > 1:
        what = "logarithm" if emulator.transform == "log" else "output"
        what += ", less its baseline" * (len(emulator.layers) > 1)
        caption = f"The mean and the leading principal components of the {what}."
        pictures.insert(0, Picture(figures.plot_basis(emulator, layout), caption))
    return Section("Inside the model", pictures=pictures)
