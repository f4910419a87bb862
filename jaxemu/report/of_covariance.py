"""What the report of a covariance emulator says."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from jaxemu.core.space import Space
from jaxemu.covariance import CovarianceEmulator, score
from jaxemu.gp.hold_outs import NEVER, same_runs
from jaxemu.report import checks, verdict
from jaxemu.report.canvas import Layout
from jaxemu.report.of_emulator import Numbering, design_picture, sensitivity
from jaxemu.report.page import Content, Grid, Picture, Section, ranges_table, runs_table
from jaxemu.report.verdict import ACCURACY, ERROR_BARS, Finding, percent

_CHI2_TOLERANCE = 0.05
_WRONG_SIGMAS = 6  # how far a point's chi-squared may stray, given its number of realizations
_WRONG_KL = 1000  # times the median; errors of 30 times the usual size
_MOST_UNSEEN = 30  # `scripts/check_covariance_designs.py` has the ratios of common designs
_NUGGET = 1e-5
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
    space, held_out = model.space, model.info["cross_validation"]
    numbering = Numbering.of(model.info, len(model.theta))
    judge = _from_matrices if model.info["source"] == "matrices" else _from_realizations
    findings, each, label, suspects = judge(model.info, model.bins)
    scores = _score_rows(held_out, "")
    if test is not None:
        findings, tested = _on_test_set(model, *test)
        scores += _score_rows(tested, ", test set")
    elif _unseen_ratio(space, model.theta) > _MOST_UNSEEN:
        findings = _not_over_the_domain(findings[0])
    numbers = numbering.fitted[suspects].tolist()
    findings += [
        verdict.chains(model.info.get("diagnostics")),
        verdict.wrong_runs(numbers, numbering.left_out, len(model.theta)),
    ]

    def sigma(theta: np.ndarray) -> np.ndarray:
        return np.hypot.reduce(np.asarray(model.cholesky(theta), float), axis=-1)

    layout = layout or Layout(np.arange(model.bins), "bin", ("sqrt(diag C)",))
    by_run = checks.plot_each_run(each, label, suspects, numbering.fitted)
    middle = checks.plot_correlation_matrix(model(space.from_unit(np.full(len(space.names), 0.5))))
    sections = [
        Section(
            "Errors",
            [
                Grid(["Held-out score", ""], scores),
                runs_table(space, numbers, model.theta[suspects]),
            ],
            [
                Picture(by_run, "Each point as the others predict it. A wrong one is orange."),
                Picture(middle, "The correlation matrix in the middle of the domain."),
            ],
        ),
        sensitivity(sigma, space, layout, log=True)._replace(title=_SENSITIVITY),
        Section("Training runs", [ranges_table(space)], [design_picture(space, model.theta, {})]),
    ]
    summary = (
        f"A covariance from {model.info['source']}. Parameters: {len(space.names)}. "
        f"Bins: {model.bins}. Design points: {len(model.theta)}."
    )
    return Content(summary, findings, sections)


_Judgement = tuple[list[Finding], np.ndarray, str, np.ndarray]


def _from_matrices(info: Mapping[str, Any], bins: int) -> _Judgement:
    scores = info["cross_validation"]
    kl, fixed = np.array(scores["kl"]), scores["mean_matrix_kl_median"]
    found = _kl_finding(scores, "leave-one-out")
    found = found._replace(
        status="warning" if scores["kl_median"] > fixed / 2 else "neutral",
        detail=f"{found.detail} One matrix for all parameters would have {fixed:.2g}.",
    )
    bars = verdict.unknown(ERROR_BARS, "This needs test matrices.")
    suspects = np.flatnonzero((kl > _WRONG_KL * np.median(kl)) & (kl > 0.01))
    return [found, bars], kl, "KL divergence [nats]", suspects


def _from_realizations(info: Mapping[str, Any], bins: int) -> _Judgement:
    scores = info["cross_validation"]
    chi2 = np.array(scores["chi2_by_point"], float)  # NaN where no seed could be held out
    counts = np.maximum(scores["realizations"], 1)
    freedom = info["degrees_of_freedom"]
    mean, pooled = scores["chi2_per_bin"], scores["pooled_log_likelihood"]
    if pooled is None:
        found = Finding(
            ACCURACY,
            "neutral",
            f"Log-likelihood {scores['log_likelihood']:.4g}.",
            "That is for one held-out realization. There are too few to pool into one matrix.",
        )
    else:
        gain = scores["log_likelihood"] - pooled
        found = Finding(
            ACCURACY,
            "neutral" if gain > 0 else "warning",
            f"{abs(gain):.2g} nats {'better' if gain > 0 else 'worse'} than one pooled matrix.",
            f"That is the log-likelihood of one held-out realization ({scores['folds']} folds).",
        )
    holds = abs(mean - 1) < _CHI2_TOLERANCE + 3 * np.sqrt(2 / (bins * freedom))
    detail = f"Held-out realizations have a chi-squared of {mean:.3f} for each bin; 1 is ideal."
    if info.get("shared_seeds"):
        detail += f" The mocks share seeds, which leaves {freedom} degrees of freedom."
    bars = Finding(ERROR_BARS, "good" if holds else "warning", "Yes." if holds else "No.", detail)
    scatter = np.hypot(np.sqrt(2 / (bins * counts)), 2 * _CHI2_TOLERANCE)
    suspects = np.flatnonzero(abs(np.log(chi2 / np.nanmedian(chi2))) > _WRONG_SIGMAS * scatter)
    return [found, bars], chi2, "chi-squared for each bin", suspects


def _unseen_ratio(space: Space, theta: np.ndarray) -> float:
    """How much less the design says of a typical point of the domain than of one left out of it.

    It is the ratio of the variances that a smooth Gaussian process leaves at the two.
    """

    def kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.exp(-2 * cdist(left, right, "sqeuclidean") / len(space.names))

    design = np.random.default_rng(0).permutation(np.unique(space.to_unit(theta), axis=0))[:1000]
    inverse = np.linalg.inv(kernel(design, design) + _NUGGET * np.eye(len(design)))
    cross = kernel(space.to_unit(space.sample(256)), design)
    anywhere = 1 + _NUGGET - ((cross @ inverse) * cross).sum(1)
    return float(np.mean(anywhere) / np.mean(1 / np.diag(inverse)))


def _not_over_the_domain(held_out: Finding) -> list[Finding]:
    cause = (
        "The design leaves most of the domain unexplored, as when parameters vary one at a time or "
        "together, and cross-validation sees only where it has points."
    )
    detail = f"{cause} There: {held_out.answer} Add points that fill the domain, or a test set."
    return [
        Finding(ACCURACY, "warning", "Not known over the domain.", detail),
        verdict.unknown(ERROR_BARS, "This needs test matrices from all over the domain."),
    ]


def _on_test_set(
    model: CovarianceEmulator, theta: Any, matrices: Any
) -> tuple[list[Finding], dict[str, float]]:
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
    """As many realizations as bins have a matrix's shape, but are nowhere near symmetric."""
    if np.shape(values)[-2:] != (bins, bins):
        return False
    values = np.asarray(values, float)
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
