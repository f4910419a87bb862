"""Predicting a run's gaps from its other outputs, through the patterns that other runs show.

This is probabilistic principal-component analysis (Tipping & Bishop 1999). The runs are dealt into
folds, and each fold takes its patterns from the others. So no gap is ever explained by the guess
that stands in it.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.fitting.estimate import TINY

SWEEPS = 8  # each improves the patterns with the last one's guesses
_SMALL = 48  # up to this many runs each is a fold of its own
_FOLDS = 8
_PATTERNS = 64
_TRIALS = 64  # the runs in which known values are hidden, to choose the ridge and to test it
_RIDGES = 10.0 ** np.arange(-14, 1)  # the white variance, over that of the leading pattern


def completed(
    start: Float[np.ndarray, "n m"],
    missing: Bool[np.ndarray, "n m"],
    unit: Float[np.ndarray, "n m"],
) -> tuple[Float[np.ndarray, "n m"], Float[np.ndarray, "n m"]]:
    """The values with better guesses in the gaps, and the variance of those over that at `start`.

    `unit` is the variance of each guess in `start`. Outputs should have like errors there.
    """
    values = start.copy()
    left = np.ones_like(values)
    hidden = _trial_gaps(missing)
    if not hidden.any():
        return values, left
    for _ in range(SWEEPS):
        folds = list(_folds(values))
        ridge, scale = _best_ridge(folds, values, missing, hidden)
        for rows, centre, patterns in folds:
            for run in rows[missing[rows].any(1)]:
                gaps = missing[run]
                (guess,), (variance,) = _posterior(
                    patterns, values[run] - centre, gaps, gaps, ridge
                )
                # The two guesses are averaged by their precisions.
                variance = scale * variance
                kept = variance / (variance + unit[run, gaps] + TINY)
                values[run, gaps] = kept * start[run, gaps] + (1 - kept) * (centre[gaps] + guess)
                left[run, gaps] = kept
    return values, left


def _trial_gaps(missing: Bool[np.ndarray, "n m"]) -> Bool[np.ndarray, "n m"]:
    """Known values to hide. A run borrows another's gaps, so that the trial is like the task."""
    rng = np.random.default_rng(0)
    donors = np.flatnonzero(missing.any(1) & ~missing.all(1))
    if not len(donors):
        return np.zeros_like(missing)
    hidden = missing[rng.choice(donors, len(missing))] & ~missing
    hidden[rng.permutation(np.flatnonzero(hidden.any(1)))[_TRIALS:]] = False
    return hidden


Fold = tuple[np.ndarray, Float[np.ndarray, " m"], Float[np.ndarray, "patterns m"]]


def _folds(values: Float[np.ndarray, "n m"]) -> Iterator[Fold]:
    """Each fold's runs, and the mean and the patterns of the others, at their rms sizes."""
    runs = len(values)
    mean = values.mean(0)
    # The rows span at most n dimensions, so each fold's decomposition can be small.
    axes, coordinates = np.linalg.qr((values - mean).T)
    count = runs if runs <= _SMALL else _FOLDS
    for fold in range(count):
        own = np.arange(runs) % count == fold
        others = coordinates.T[~own]
        _, sizes, directions = np.linalg.svd(others - others.mean(0), full_matrices=False)
        patterns = (sizes[:, None] * directions)[:_PATTERNS] @ axes.T / np.sqrt(len(others))
        yield np.flatnonzero(own), mean + axes @ others.mean(0), patterns


def _posterior(
    patterns: np.ndarray,
    row: np.ndarray,
    unknown: np.ndarray,
    asked: np.ndarray,
    ridges: np.ndarray,
) -> tuple[Float[np.ndarray, "ridges asked"], Float[np.ndarray, "ridges asked"]]:
    """The mean and variance of the `asked` values of a centred row, given all but the `unknown`."""
    seen = patterns[:, ~unknown]
    eigenvalues, axes = np.linalg.eigh(seen @ seen.T)
    white = ridges[:, None] * (patterns[0] @ patterns[0] + 1e-30)
    shrinkage = 1 / (eigenvalues.clip(0) + white)
    rotated = axes.T @ patterns[:, asked]
    mean = (shrinkage * (axes.T @ (seen @ row[~unknown]))) @ rotated
    return mean, white * (1 + shrinkage @ rotated**2)


def _best_ridge(
    folds: list[Fold], values: np.ndarray, missing: np.ndarray, hidden: np.ndarray
) -> tuple[Float[np.ndarray, " 1"], float]:
    """The ridge that best recovers the `hidden` values, and the factor that its variances need."""
    errors, variances = [], []
    for rows, centre, patterns in folds:
        for run in rows[hidden[rows].any(1)]:
            row = values[run] - centre
            mean, variance = _posterior(
                patterns, row, missing[run] | hidden[run], hidden[run], _RIDGES
            )
            errors.append((mean - row[hidden[run]]) ** 2)
            variances.append(variance)
    squares = np.hstack(errors)
    variance = np.hstack(variances)
    scales = (squares / variance).mean(1) + TINY
    best = (np.log(scales) + np.log(variance).mean(1)).argmin()  # the greatest likelihood
    return _RIDGES[best, None], float(scales[best])
