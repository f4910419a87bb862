"""Several baselines, and corrections that depend on a baseline's prediction."""

import numpy as np
import pytest

import jaxemu

SPACE = jaxemu.Space(dict.fromkeys("ab", (0, 1)))
CHEAP, FEW, NEW = (SPACE.sample(runs, seed=runs) for runs in (40, 8, 200))
X = np.linspace(0, 1, 20)


def truth(theta):
    a, b = theta.T[..., None]
    return np.sin(3 * a + 2 * X) * np.cos(3 * b * X)


def fit(theta, y, **options):
    return jaxemu.fit(SPACE, theta, y, method="map", networks=False, **options)


def rms(model):
    return np.sqrt(np.mean((model(NEW) - truth(NEW)) ** 2))


@pytest.fixture(scope="module")
def boxes():
    """One is wrong at large x. The other is wrong at small x, and does not reach the smallest."""
    flaw = np.sin(4 * CHEAP.prod(1, keepdims=True) + 2 * CHEAP[:, 1:])
    coarse = truth(CHEAP) + flaw * (X - 0.6).clip(0)
    small = truth(CHEAP) + flaw * (0.4 - X).clip(0)
    return fit(CHEAP, coarse, x=X), fit(CHEAP, small[:, 4:], x=X[4:])


def test_each_baseline_serves_the_outputs_that_it_gets_right(boxes):
    both = fit(FEW, truth(FEW), x=X, baseline=list(boxes))
    assert rms(both) < 0.2 * rms(fit(FEW, truth(FEW), x=X, baseline=boxes[0]))
    found = both.predict(NEW)
    assert (abs(found.mean - truth(NEW)) < 2 * found.std).mean() > 0.88
    assert all(0.3 < own["share"] < 0.7 for own in both.info["baseline"]["parts"])
    assert rms(jaxemu.refit(both, np.arange(8))) == pytest.approx(rms(both), rel=0.05)


def test_a_baseline_on_other_points_needs_a_coordinate_that_overlaps(boxes):
    with pytest.raises(ValueError, match=r"Baseline 1 has the output shape \(16,\).*their `x`"):
        fit(FEW, truth(FEW), baseline=list(boxes))
    with pytest.raises(ValueError, match="has x from 0 to 1, but the runs have it from 2 to 3"):
        fit(FEW, truth(FEW), x=X + 2, baseline=boxes[0])


@pytest.mark.thorough
def test_a_correction_may_be_a_curved_function_of_the_baseline():
    def cheap(theta):
        return np.sin(9 * theta[..., :1] + 5 * theta[..., 1:] ** 2)

    def costly(theta):  # after Perdikaris et al. (2017)
        return (theta[:, :1] - 1.4) * cheap(theta) ** 2

    theta = SPACE.sample(25, seed=1)
    emulator = jaxemu.fit(SPACE, theta, costly(theta), baseline=cheap, method="map")
    assert np.std(emulator(NEW) - costly(NEW)) < 0.1 * costly(NEW).std()
