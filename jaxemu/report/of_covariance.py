"""The content of the report of a covariance emulator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import chdtr

from jaxemu.core.space import Space
from jaxemu.covariance import CovarianceEmulator, score
from jaxemu.fitting.determination import why_undetermined
from jaxemu.gp.hold_outs import NEVER, same_runs
from jaxemu.report import figures, verdict
from jaxemu.report.layout import Layout
from jaxemu.report.of_emulator import each_run, run_numbers, sensitivity, training_runs
from jaxemu.report.page import Content, Picture, Section, Table
from jaxemu.report.verdict import ACCURACY, ERROR_BARS, Finding, percent

# The held-out chi-squared for each bin may differ from 1 by a tolerance, plus its own scatter.
_CHI2_TOLERANCE = 0.05
_CHI2_SIGMAS = 3
# A design point looks wrong if its chi-squared strays from the median by so many sigma,
_WRONG_SIGMAS = 6
_POINT_SCATTER = 0.1  # where sigma includes this fractional error of the model at one point,
_BY_CHANCE = 1e-3  # unless some point would stray as far by chance more often than this;
_WRONG_KL = 1000  # or if its KL is this many times the median, so its errors about 30 times,
_HARMLESS_KL = 0.01  # and is above this many nats.

_MOST_UNSEEN = 30  # `scripts/check_covariance_designs.py` has the ratios of common designs
_NUGGET = 1e-5  # of the Gaussian process in `_unseen_ratio`
_MOST_POINTS = 1000  # of the design, that it uses
_PROBES = 256  # points that stand for the domain
_UNEXPLORED = (
    "The design leaves most of the domain unexplored, and cross-validation sees only where it has "
    "points. Add points that fill the domain, or a test set."
)
_SENSITIVITY = "What each parameter does to the standard deviations"
_SCORES = {
    "kl_median": "Median KL divergence",
    "kl_worst": "Worst KL divergence",
    "sigma_error_worst": "Worst fractional error on sqrt(diag C)",
    "mean_matrix_kl_median": "Median KL divergence of one fixed matrix",
    "log_likelihood": "Log-likelihood of a realization",
    "pooled_log_likelihood": "The same under one pooled matrix",
    "chi2_per_bin": "Chi-squared for each bin",
}


def describe(
    model: CovarianceEmulator, layout: Layout | None, test: tuple[Any, ...] | None
) -> Content:
    """The report from the fit's own cross-validation, and from true matrices if there are any."""
    space = model.space
    judge = _from_matrices if model.info["source"] == "matrices" else _from_realizations
    findings, by_point, label, suspects = judge(model)
    scores = _score_rows(model.info["cross_validation"], "")
    if test is not None:
        findings, tested = _on_test_set(model, *test)
        scores += _score_rows(tested, ", test set")
    elif reason := _why_unchecked(space, model.theta):
        findings = verdict.undetermined(f"{reason} At the design points: {findings[0].answer}")
    skipped = list(model.info.get("skipped_rows", ()))
    numbers = np.delete(
        run_numbers(model.info, np.arange(len(model.theta) + len(skipped))), skipped
    )
    wrong, errors = each_run(space, model.theta, model.info, numbers, by_point, label, suspects)
    findings += [verdict.chains(model.info.get("diagnostics")), wrong]

    def sigma(theta: np.ndarray) -> np.ndarray:
        return np.hypot.reduce(np.asarray(model.cholesky(theta), float), axis=-1)

    layout = layout or Layout(np.arange(model.bins), "bin", ("sqrt(diag C)",))
    figure = figures.plot_correlation_matrix(model(space.from_unit(np.full(len(space.names), 0.5))))
    middle = Picture(figure, "The correlation matrix in the middle of the domain.")
    table = Table(["Held-out score", ""], scores)
    sections = [
        Section(errors.title, [table, *errors.tables], [*errors.pictures, middle]),
        sensitivity(sigma, space, layout, log=True)._replace(title=_SENSITIVITY),
        training_runs(space, model.theta, {}),
    ]
    summary = (
        f"A covariance from {model.info['source']}. Parameters: {len(space.names)}. "
        f"Bins: {model.bins}. Design points: {len(model.theta)}."
    )
    if model.info.get("single_mocks_unused"):
        summary += f" Points with one mock are left out. {model.info['single_mocks_unused']}"
    return Content(summary, findings, sections)


# The first two answers; each point's held-out score, and its label; the points that look wrong.
_Judgement = tuple[list[Finding], np.ndarray, str, np.ndarray]


def _from_matrices(model: CovarianceEmulator) -> _Judgement:
    scores = model.info["cross_validation"]
    kl = np.array(scores["kl"])
    fixed = scores["mean_matrix_kl_median"]
    found = _kl_finding(scores, "leave-one-out")
    found = found._replace(
        status="warning" if scores["kl_median"] > fixed / 2 else "neutral",
        detail=f"{found.detail} One matrix for all parameters would have {fixed:.2g}.",
    )
    bars = verdict.unknown(ERROR_BARS, "This needs test matrices.")
    suspects = np.flatnonzero((kl > _WRONG_KL * np.median(kl)) & (kl > _HARMLESS_KL))
    return [found, bars], kl, "KL divergence [nats]", suspects


def _from_realizations(model: CovarianceEmulator) -> _Judgement:
    scores = model.info["cross_validation"]
    chi2 = np.array(scores["chi2_by_point"], float)  # NaN where no seed could be held out
    counts = np.maximum(scores["realizations"], 1)
    freedom = model.info["degrees_of_freedom"]
    mean = scores["chi2_per_bin"]
    pooled = scores["pooled_log_likelihood"]
    if pooled is None:
        answer = f"Log-likelihood {scores['log_likelihood']:.4g}."
        detail = "That is for one held-out realization. There are too few to pool into one matrix."
        found = Finding(ACCURACY, "neutral", answer, detail)
    else:
        gain = scores["log_likelihood"] - pooled
        answer = f"{abs(gain):.2g} nats {'better' if gain > 0 else 'worse'} than one pooled matrix."
        detail = f"That is the log-likelihood of a held-out realization ({scores['folds']} folds)."
        if model.mean_power:
            detail += f" Both were first scaled by the mean to the power {model.mean_power:g}."
        found = Finding(ACCURACY, "neutral" if gain > 0 else "warning", answer, detail)
    holds = abs(mean - 1) < _CHI2_TOLERANCE + _CHI2_SIGMAS * np.sqrt(2 / (model.bins * freedom))
    detail = f"Held-out realizations have a chi-squared of {mean:.3f} for each bin; 1 is ideal."
    if model.info.get("shared_seeds"):
        detail += f" The mocks share seeds, which leaves {freedom} degrees of freedom."
    bars = Finding(ERROR_BARS, "good" if holds else "warning", "Yes." if holds else "No.", detail)
    if model.mean is not None:
        bars = _with_fitted_mean(bars, model.mean.info, model.bins)
    scatter = np.hypot(np.sqrt(2 / (model.bins * counts)), _POINT_SCATTER)
    strays = abs(np.log(chi2 / np.nanmedian(chi2))) > _WRONG_SIGMAS * scatter
    # With one mock of a few bins, a chi-squared near zero is not rare.
    lower = chdtr(model.bins * counts, model.bins * counts * chi2 / mean)
    suspects = np.flatnonzero(strays & (np.minimum(lower, 1 - lower) * len(chi2) < _BY_CHANCE))
    return [found, bars], chi2, "chi-squared for each bin", suspects


def _with_fitted_mean(bars: Finding, mean: Mapping[str, Any], bins: int) -> Finding:
    """The finding on the error bars, where the residuals are about a mean of the same mocks."""
    detail = (
        f"{bars.detail} The mean was fitted to the same mocks, and took "
        f"{mean['spent_degrees_of_freedom']:.0f} degrees of freedom. Its own error adds about "
        f"{mean['error_chi2'] / bins:.2g} for each bin, unless a likelihood includes that error."
    )
    if mean["doubt"]:
        return Finding(ERROR_BARS, "warning", "In doubt.", f"{mean['doubt']} {detail}")
    return bars._replace(detail=detail)


def _unseen_ratio(space: Space, theta: np.ndarray) -> float:
    """How much harder a typical point of the domain is to predict than a held-out design point.

    It is the ratio of the variances that a smooth Gaussian process has at the two.
    """

    def kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.exp(-2 * cdist(left, right, "sqeuclidean") / len(space.names))

    design = np.random.default_rng(0).permutation(np.unique(space.to_unit(theta), axis=0))[
        :_MOST_POINTS
    ]
    inverse = np.linalg.inv(kernel(design, design) + _NUGGET * np.eye(len(design)))
    cross = kernel(space.to_unit(space.sample(_PROBES)), design)
    anywhere = 1 + _NUGGET - ((cross @ inverse) * cross).sum(1)
    return float(np.mean(anywhere) / np.mean(1 / np.diag(inverse)))


def _why_unchecked(space: Space, theta: np.ndarray) -> str | None:
    """Why cross-validation on this design says little about the whole domain, if that is so."""
    # `fit_covariance` refuses an undetermined design, but an older file can hold one. It accepts
    # a design in clusters or in part of the domain, whose held-out points are too easy to predict.
    reason = why_undetermined(space, theta)
    return reason or (_UNEXPLORED if _unseen_ratio(space, theta) > _MOST_UNSEEN else None)


def _on_test_set(
    model: CovarianceEmulator, theta: Any, matrices: Any
) -> tuple[list[Finding], dict[str, float]]:
    """The first two answers, and the scores, on true matrices at new parameters."""
    _require_new_points(model, theta)
    if not _are_matrices(matrices, model.bins):
        raise ValueError(
            f"A covariance's test set is true matrices, of {model.bins} x {model.bins}. "
            "Realizations are cross-validated in the fit, so add them to it."
        )
    scores = score(model, theta, matrices)
    expected = float(np.median(model.predict(theta).kl))
    summary = scores.summary()
    factor = np.sqrt(summary["kl_median"] / expected)  # the divergence is quadratic in the error
    detail = f"The model expects a median KL of {expected:.2g} and has {summary['kl_median']:.2g}."
    return [_kl_finding(summary, "test set"), verdict.bars_by_factor(factor, detail)], summary


def _require_new_points(model: CovarianceEmulator, theta: Any) -> None:
    unit = np.asarray(model.space.to_unit(theta)).reshape(-1, len(model.space.names))
    if len(seen := np.flatnonzero(same_runs(unit, model.space.to_unit(model.theta)) != NEVER)):
        raise ValueError(
            f"{len(seen)} of the {len(unit)} test points, first row {seen[0]}, are design points "
            "of the fit, where it does better than elsewhere. Test on other parameters, or give no "
            "test set to get the cross-validation."
        )


def _are_matrices(values: Any, bins: int) -> bool:
    """Whether `values` are covariances, and not realizations.

    As many realizations as bins have the shape of a matrix, but are nowhere near symmetric.
    """
    if np.shape(values)[-2:] != (bins, bins):
        return False
    values = np.asarray(values, float)
    # A few asymmetric entries are left for `score`, which says where they are.
    return bool(np.mean(abs(values - values.mT) > 0.01 * abs(values)) < 0.25)


def _kl_finding(scores: Mapping[str, Any], method: str) -> Finding:
    detail = (
        f"That is the median; the worst is {scores['kl_worst']:.2g}, and the worst error on a "
        f"standard deviation {percent(scores['sigma_error_worst'])} ({method})."
    )
    return Finding(ACCURACY, "neutral", f"KL divergence {scores['kl_median']:.2g} nats.", detail)


def _score_rows(scores: Mapping[str, Any], where: str) -> list[list[str]]:
    known = ((label, scores.get(key)) for key, label in _SCORES.items())
    return [[label + where, f"{value:.4g}"] for label, value in known if value is not None]
