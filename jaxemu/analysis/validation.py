"""How well an emulator predicts runs that it has not seen, and whether its error bars hold."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxemu.core.checks import require_integer
from jaxemu.core.model import Fitted, Model, require_engine, require_model
from jaxemu.core.prediction import Prediction
from jaxemu.core.progress import progress as progress_bar
from jaxemu.core.space import Parameters
from jaxemu.core.stored import nodes_in
from jaxemu.emulator.emulator import Emulator, prediction_from_weights
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import (
    checked_noise,
    checked_outputs,
    in_closed_form,
    predicted_weights,
    runs_at,
    unseen_weights,
)
from jaxemu.fitting.fit import MIN_RUNS, fit_on_rows
from jaxemu.fitting.training import probes_of
from jaxemu.gp.hold_outs import NEVER, folds_of, hold_outs

# In error bars. A new fit without a sound corner of the design has missed it by as many as 21.
_WRONG_MISS, _WRONG_UNCONFIRMED_MISS = 20.0, 50.0
FEWEST_TO_SUSPECT = 7
# Among many runs a wrong one stands out in leave-one-out too, and a new fit is slow.
_MANY_RUNS, _QUIET_MISS = 400, 6.0
_PROBED_VALUES = 10_000_000  # the most that `over_domain` predicts


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """Predictions of held-out runs against the runs themselves.

    If `relative`, `error` is prediction / truth - 1. Otherwise, for outputs that come near zero,
    it is the difference as a fraction of that output's standard deviation over the training runs.
    """

    method: str
    theta: Float[np.ndarray, "n d"]
    error: Float[np.ndarray, "n *shape"]
    misses: Float[np.ndarray, "n *shape"]  # in error bars; NaN for an output that never varies
    relative: bool
    unexplained: float  # the rms error as a fraction of how much the training runs differ
    bars: float = float("nan")  # the rms of the model's own error bars here, in the unit of `error`
    dropped: int = 0  # training runs that were offered as tests, and left out

    @property
    def rms(self) -> float:
        return float(np.sqrt(np.mean(self.error**2)))

    @property
    def worst(self) -> float:
        return float(abs(self.error).max())

    def quantiles(self, levels: Sequence[float] = (0.5, 0.9, 0.99)) -> Float[np.ndarray, " levels"]:
        """Quantiles of the error's size, over all runs and outputs."""
        return np.quantile(abs(self.error), levels)

    def coverage(self, sigmas: float = 1.0) -> float:
        """The share of outputs within `sigmas` error bars: ideally 68% for 1 and 95% for 2."""
        return float(np.mean(self._miss_sizes <= sigmas))

    @property
    def bar_factor(self) -> float:
        """What the error bars must be multiplied by for two of them to cover 95%."""
        return float(np.quantile(self._miss_sizes, 0.9545) / 2)

    def summary(self) -> dict[str, float]:
        median, most, nearly_all = self.quantiles().tolist()
        return {
            "rms": self.rms,
            "median": median,
            "90%": most,
            "99%": nearly_all,
            "worst": self.worst,
            "within 1 sigma": self.coverage(1),
            "within 2 sigma": self.coverage(2),
        }

    def __repr__(self) -> str:
        scores = ", ".join(f"{name} {100 * value:.3g}%" for name, value in self.summary().items())
        return f"Validation({self.method}, {len(self.theta)} runs: {scores})"

    @property
    def _miss_sizes(self) -> np.ndarray:
        sizes = abs(self.misses[~np.isnan(self.misses)])
        return sizes if sizes.size else np.zeros(1)


class Expectation(NamedTuple):
    """The error that a model expects over its whole domain. The fields are a `Validation`'s."""

    rms: float
    relative: bool
    unexplained: float


def over_domain(model: Model) -> Expectation:
    """The rms of the error bars over the domain, which holds also where there are no runs."""
    points = probes_of(require_model(model).space)[
        : max(32, _PROBED_VALUES // np.prod(model.shape, dtype=int))
    ]
    prediction = model.predict(points)
    mean, std = _mean_and_std(prediction)
    found = _compare(
        "", points, mean, mean + std, std, _training_outputs(model, mean), prediction.relative
    )
    return Expectation(found.rms, found.relative, found.unexplained)


def leave_one_out(emulator: Fitted) -> Validation:
    """Predict each training run from the others; see `Emulator.leave_one_out`.

    It is instant. It measures the error where the runs are, and cannot check the error bars
    independently, since they were scaled to these very errors.
    """
    engine = require_engine(emulator, "Leave-one-out")
    return _on_runs("leave-one-out", engine, *_mean_and_std(engine.leave_one_out()))


def k_fold(
    emulator: Emulator, folds: int = 5, seed: int = 0, *, progress: bool = True
) -> Validation:
    """Predict each of `folds` random groups of runs from a new fit to the rest.

    Near copies, and the runs on one level of a grid, are in one group. A baseline's run at the
    same parameters is held out too. The new fits optimise their hyperparameters and have fewer
    runs, so they err on the high side.
    """
    emulator = require_engine(emulator, "Validation by folds")
    y, theta = emulator.y, emulator.theta
    require_integer("folds", folds, 2, len(y))
    fold_of = folds_of(hold_outs(emulator.space.to_unit(theta)), folds, seed)
    groups = [(fold_of == fold).any(0) for fold in range(fold_of.max() + 1)]
    fewest = min((~group).sum() for group in groups)
    if fewest < MIN_RUNS:
        raise ValueError(f"{folds} folds of {len(y)} runs leave too few to fit.")
    mean, std = np.zeros((2, *y.shape))
    with progress_bar("Fitting folds", len(groups), progress) as advance:
        for group in groups:
            others = np.random.default_rng(seed).permutation(np.flatnonzero(~group))
            # Fits of one size compile once, which is worth one run.
            fitted = fit_on_rows(emulator, np.sort(others[: max(fewest, len(others) - 1)]), "map")
            own_mean, own_std = _mean_and_std(_unseen(fitted, theta))
            # On a grid a run can be in several groups, and the one that leaves it hardest counts.
            harder = group & (own_std >= std).reshape(len(y), -1).any(1)
            mean[harder], std[harder] = own_mean[harder], own_std[harder]
            advance(1)
    return _on_runs(f"{folds}-fold", emulator, mean, _with_known_noise(emulator, mean, std))


def on_test_set(
    model: Model, theta: Parameters, y: ArrayLike, noise: ArrayLike = 0.0
) -> Validation:
    """Predict runs that played no part in the fit. `noise` is theirs, given as to `fit`.

    For a power spectrum, `model` is `pk.at(k, z)` on the runs' grid. Training runs
    among the tests are left out, and a set that is mostly training runs is refused. A baseline's
    run at a test's parameters is held out of the baseline.
    """
    rows = np.atleast_2d(np.asarray(require_model(model).stack(theta), dtype=float))
    if rows.ndim != 2 or not len(rows):
        raise ValueError(f"A test set has one row for each run; got shape {rows.shape}.")
    prediction = model.predict(rows) if model.engine is None else _unseen(model.engine, rows)
    log = prediction.relative
    truth = checked_outputs(y, "log" if log else None, (len(rows), *model.shape))
    known = _training_outputs(model, truth)
    mean, std = _mean_and_std(prediction)
    scatter = checked_noise(noise, truth, None)
    scatter = np.zeros_like(truth) if scatter is None else scatter
    new = _new_runs(model, rows)
    found = _compare(
        "test set", rows[new], truth[new], mean[new], std[new], known, log, scatter[new]
    )
    return dataclasses.replace(found, dropped=int((~new).sum()))


def _training_outputs(model: Model, otherwise: np.ndarray) -> np.ndarray:
    engine = model.engine
    return otherwise if engine is None or engine.runs is None else engine.y


def _new_runs(model: Model, rows: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, " n"]:
    """Which rows the model was not fitted to, or a ValueError if most of them were."""
    # A baseline's runs do not count, since `_unseen` holds them out.
    layers = nodes_in(model, Layer) if model.engine is None else model.engine.layers[:1]
    # A part in fewer parameters may well have met a new run's values of those.
    most = max((len(layer.space.names) for layer in layers), default=0)
    columns = dict(zip(model.space.names, rows.T, strict=True))
    seen = np.zeros(len(rows), bool)
    for layer in layers:
        names = layer.space.names
        if len(names) == most and set(names) <= set(columns):
            seen |= runs_at(layer, np.column_stack([columns[name] for name in names])) != NEVER
    if seen.mean() > 0.5:
        raise ValueError(
            f"{seen.sum()} of the {len(rows)} test runs, starting with run {seen.argmax()}, have "
            "the parameters of the model's training runs, so they cannot test it. Give runs at new "
            "parameters, or validate by folds."
        )
    return ~seen


def _unseen(emulator: Emulator, theta: Float[np.ndarray, "n d"]) -> Prediction:
    """The prediction as it would be if no baseline had a run at any of these points."""
    first, *others = emulator.layers
    if all((runs_at(layer, theta) == NEVER).all() for layer in others):
        return emulator.predict(theta)
    found = [predicted_weights(first, theta), *(unseen_weights(own, theta) for own in others)]
    return prediction_from_weights(emulator, found)


def suspect_runs(emulator: Emulator) -> Int[np.ndarray, " suspects"]:
    """The training runs that the others contradict, worst first.

    A wrong run hides from leave-one-out, because the fit widens its error bars to take it in. So
    the runs that miss most, up to a tenth, are left out of one new fit, and are suspect if that
    fit misses them by 20 error bars. A sound run in a corner of the design can be missed by as
    much, since no other run teaches what it does. So the limit is 50 error bars for a run that
    leave-one-out misses by under half as much as the new fit.
    """
    emulator = require_engine(emulator, "The search for wrong runs")
    left_out = _each_alone(emulator)
    n = len(emulator.theta)
    misses = _worst_misses(left_out, left_out, 1.0)
    if n < FEWEST_TO_SUSPECT or (n > _MANY_RUNS and misses.max() < _QUIET_MISS):
        return np.zeros(0, dtype=int)
    doubted = np.argsort(-misses)[: np.clip(n // 10, 1, 10)]
    cleaner = fit_on_rows(emulator, np.setdiff1d(range(n), doubted), "map")
    mean, std = _mean_and_std(cleaner.predict(emulator.theta))
    again = _on_runs("test set", emulator, mean, _with_known_noise(emulator, mean, std))
    confirmed = left_out.error * np.sign(again.error) > abs(again.error) / 2
    limits = np.where(confirmed, _WRONG_MISS, _WRONG_UNCONFIRMED_MISS)
    misses = _worst_misses(again, _each_alone(cleaner), limits)[doubted]
    return doubted[np.argsort(-misses)][: (misses > 1).sum()]


def _each_alone(emulator: Emulator) -> Validation:
    """Each run against all that the others know of it, which shows a wrong one most sharply."""
    (first, *others), runs, theta = emulator.layers, emulator.training_runs, emulator.theta
    found = [in_closed_form(first, runs, np.arange(len(theta))[None])]
    found += [predicted_weights(layer, theta) for layer in others]
    prediction = prediction_from_weights(emulator, found, runs.noise)
    return _on_runs("leave-one-out", emulator, *_mean_and_std(prediction))


def _worst_misses(found: Validation, usual: Validation, limit: Any) -> Float[np.ndarray, " n"]:
    """Each run's largest miss / `limit`, among errors larger than a typical run's worst."""
    errors, misses, typical = (
        abs(a).reshape(len(a), -1) for a in (found.error, found.misses / limit, usual.error)
    )
    return np.where(errors > np.median(typical.max(1)), np.nan_to_num(misses), 0).max(1)


def _mean_and_std(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(prediction.mean, float), np.asarray(prediction.std, float)


def _with_known_noise(emulator: Emulator, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """The error bars `std` of predictions of the training runs, widened by those runs' noise."""
    noise = emulator.training_runs.noise
    if noise is None:
        return std
    return np.hypot(std, noise * mean if emulator.transform == "log" else noise)


def _on_runs(method: str, emulator: Emulator, mean: np.ndarray, std: np.ndarray) -> Validation:
    """A validation on the training runs."""
    y = emulator.y
    return _compare(method, emulator.theta, y, mean, std, y, emulator.transform == "log")


def _compare(
    method: str,
    theta: np.ndarray,
    truth: np.ndarray,
    mean: np.ndarray,
    bars: np.ndarray,
    known: np.ndarray,
    log: bool,
    noise: np.ndarray | float = 0.0,
) -> Validation:
    """`known` are the runs whose spread sets the scale, and `noise` is that of `truth`."""
    std, spread = np.hypot(bars, noise), known.std(axis=0)
    varies = (spread > 1e-12 * abs(known).max(axis=0)) | (len(known) == 1)
    clear_of_zero = (np.sign(known[0]) * known).min(axis=0) > 0.1 * abs(known).max(axis=0)
    relative = log or bool(clear_of_zero.all() and truth.all())
    size = truth if relative else np.where(spread * varies > 0, spread, abs(known[0]).clip(1))
    error = (mean - truth) / size
    difference = mean * np.log(mean / truth) if log else mean - truth
    misses = np.divide(difference, std, out=np.full_like(mean, np.nan), where=varies & (std > 0))
    variation = np.mean((spread / abs(known.mean(axis=0) if relative else size)) ** 2)
    unexplained = np.sqrt(np.mean(error**2) / variation) if (spread * varies).any() else 0.0
    rms_bar = float(np.sqrt(np.mean((bars / size) ** 2)))
    return Validation(method, theta, error, misses, relative, float(unexplained), rms_bar)
