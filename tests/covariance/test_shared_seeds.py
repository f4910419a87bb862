"""Mocks that share seeds count once, and are scored on seeds that the fit never saw."""

import dataclasses

import numpy as np
import pytest

from jaxemu.covariance import fit_covariance, gcd
from jaxemu.covariance.realizations.mocks import read_suite
from jaxemu.report import write_report

POINTS, SEEDS, BINS = 16, 24, 8


def shuffled(noise):
    rng = np.random.default_rng(1)
    return [rng.permutation(group) for group in noise]


def flipped(noise):
    return np.concatenate([noise, -noise], axis=1)


def partly(own, same, rho):
    return rho**0.5 * same + (1 - rho) ** 0.5 * own


def partly_count(rho):
    return POINTS * SEEDS / (1 + (POINTS - 1) * rho**2)


# From independent and from shared unit normals: the suite's own, and how many are independent.
SUITES = {
    "all": (lambda own, same: same, 24),
    "in another order": (lambda own, same: shuffled(same), 24),
    "unequal counts": (lambda own, same: [z[: 24 - i] for i, z in enumerate(same)], 24),
    "more at a fiducial point": (
        lambda own, same: [np.r_[same[0, :5], *own[:8]], *same[1:, :5]],
        197,
    ),
    "some points": (lambda own, same: np.r_[same[:8], own[8:]], 9 * 24),
    "some seeds": (lambda own, same: np.hstack([same[:, :12], own[:, 12:]]), 17 * 12),
    "some seeds, in no order": (
        lambda own, same: shuffled(np.hstack([same[:, :12], own[:, 12:]])),
        17 * 12,
    ),
    "flipped pairs": (lambda own, same: flipped(own[:, :12]), 16 * 12),
    "shared flipped pairs": (lambda own, same: flipped(same), 24),
    "repeats": (lambda own, same: shuffled(own[:, :12].repeat(2, 1)), 16 * 12),
    "partly": (lambda own, same: partly(own, same, 0.7), partly_count(0.7)),
    "partly, in no order": (lambda own, same: shuffled(partly(own, same, 0.9)), partly_count(0.9)),
}


def mocks_of(toy, kind, seed=0, seeds=SEEDS):
    own, same = np.random.default_rng(seed).normal(size=(2, POINTS, seeds, BINS))
    noise = SUITES[kind][0](own, same[:1].repeat(POINTS, 0))
    return [z @ root.T for z, root in zip(noise, np.linalg.cholesky(toy.matrices), strict=True)]


@pytest.mark.parametrize("mean", [0, None])
@pytest.mark.parametrize("kind", SUITES)
def test_each_seed_counts_once(toy, kind, mean):
    counted = read_suite(toy.space, toy.theta, mocks_of(toy, kind), mean).mocks.counts.sum()
    independent = SUITES[kind][1]
    spent = 0 if mean == 0 or "flipped" in kind else independent / SEEDS
    assert counted == pytest.approx(independent - spent, rel=0.25 if "partly" in kind else 0.08)


@pytest.mark.parametrize("kind", SUITES)
def test_the_reported_chi2_is_the_true_one(toy, kind):
    model = fit_covariance(toy.space, toy.theta, realizations=mocks_of(toy, kind), progress=False)
    roots = gcd.roots_in_frame(model.frame.root, model.surface(toy.test))
    white = np.linalg.solve(roots, np.linalg.cholesky(toy.truth(toy.test)))
    true = (white**2).sum((1, 2)).mean() / BINS
    # The score is the mean of so many squares, each of variance 2.
    scatter = np.sqrt(2 / BINS / SUITES[kind][1])
    assert model.info["cross_validation"]["chi2_per_bin"] == pytest.approx(true, abs=3 * scatter)
    assert true == pytest.approx(1, abs=3 * scatter + 0.05)


@pytest.mark.parametrize(("seeds", "mean"), [(6, None), (11, 0), (1, 0)])
def test_too_few_seeds_are_refused(toy, seeds, mean):
    mocks = mocks_of(toy, "all", seeds=seeds)
    with pytest.raises(ValueError, match=f"share {seeds} random seed"):
        fit_covariance(toy.space, toy.theta, realizations=mocks, mean=mean, progress=False)


def test_a_report_does_not_vouch_for_a_fit_to_the_middle_of_the_domain(toy, tmp_path):
    theta = toy.space.from_unit(0.3 + 0.4 * toy.space.to_unit(toy.theta))
    mocks = toy.mocks(toy.truth(theta), 30)
    model = fit_covariance(toy.space, theta, realizations=mocks, progress=False)
    accuracy, bars, *_ = write_report(model, tmp_path / "report.html")
    assert (accuracy.answer, bars.answer) == ("Not known over the domain.", "Not checked.")
    assert "unexplored" in accuracy.detail


def test_a_design_that_the_fit_refuses_is_not_vouched_for_in_an_older_file(
    from_mocks, toy, tmp_path
):
    two_levels = toy.space.from_unit(np.c_[np.arange(16) % 2, np.linspace(0, 1, 16)])
    with pytest.raises(ValueError, match="two values of amplitude"):
        fit_covariance(toy.space, two_levels, toy.truth(two_levels))
    model = dataclasses.replace(from_mocks, theta=two_levels)
    accuracy, bars, *_ = write_report(model, tmp_path / "report.html")
    assert (accuracy.answer, bars.answer) == ("Not known over the domain.", "Not checked.")
    assert "two values of amplitude" in accuracy.detail


INDEPENDENT = {
    "Gaussian": lambda rng, shape: rng.normal(size=shape),
    "one mode": lambda rng, shape: rng.normal(size=shape) + 100 * rng.normal(size=(*shape[:2], 1)),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape) @ rng.normal(size=shape[2:] * 2),
    "skewed": lambda rng, shape: rng.lognormal(size=shape) - np.exp(0.5),
    "counts per volume": lambda rng, shape: (rng.poisson(2, shape) - 2) / rng.random((16, 1, 1)),
}


@pytest.mark.parametrize("family", INDEPENDENT)
def test_independent_mocks_raise_no_alarm(toy, family):
    rng = np.random.default_rng(0)
    for shape in [(16, 20, 1), (16, 20, 2), (16, 6, 10), (16, 3, 40)]:
        mocks = INDEPENDENT[family](rng, shape)
        for mean in (0, None):
            assert read_suite(toy.space, toy.theta, mocks, mean).seeds is None


def test_a_report_judges_shared_seeds_and_refuses_the_design_as_a_test_set(toy, tmp_path):
    model = fit_covariance(toy.space, toy.theta, realizations=mocks_of(toy, "all"), progress=False)
    _, bars, _, runs = write_report(model, tmp_path / "report.html")
    assert (bars.status, runs.status) == ("good", "good")
    assert "23 degrees of freedom" in bars.detail
    with pytest.raises(ValueError, match="design points"):
        write_report(model, tmp_path / "report.html", test=(toy.theta, toy.matrices))
    with pytest.raises(ValueError, match="Realizations are cross-validated"):
        mocks = toy.mocks(toy.truth(toy.test), BINS)
        write_report(model, tmp_path / "report.html", test=(toy.test, mocks))
