"""How well an emulator predicts runs that it has not seen, and whether its error bars hold."""

import dataclasses
import math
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

# The search for wrong runs; `suspect_runs` explains it. Misses are in error bars.
FEWEST_TO_SUSPECT = 7  # fewer runs cannot check one another
_RUNS_PER_DOUBT = 10  # one run in so many is left out of the new fit
_MOST_DOUBTED = 10
_WRONG_MISS = 20.0  # a run is wrong if the new fit misses it by more, and leave-one-out agrees
_WRONG_UNCONFIRMED_MISS = 50.0  # or by more than this, whatever leave-one-out says
# Among many runs a new fit is slow, and a wrong run stands out in leave-one-out too.
_MANY_RUNS = 400  # so above this number the new fit is skipped
_QUIET_MISS = 6.0  # if no leave-one-out miss reaches this

_PROBED_VALUES = 10_000_000  # the most outputs, over all points, that `over_domain` predicts
_FEWEST_PROBES = 32  # but it uses at least this many points
_TWO_SIGMA = 0.9545  # the share of a normal distribution within two standard deviations
_CONSTANT = 1e-12  # an output is constant if its spread is under this share of its size
_CLEAR_OF_ZERO = 0.1  # errors are relative if every output stays above this share of its largest


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """Predictions of held-out runs, compared with the runs themselves.

    If `relative`, `error` is prediction / truth - 1. That is not used for outputs that come near
    zero. Their `error` is the difference, divided by the output's standard deviation over the
    training runs.
    """

    method: str
    theta: Float[np.ndarray, "n d"]
    error: Float[np.ndarray, "n *shape"]
    misses: Float[np.ndarray, "n *shape"]  # the error in error bars; NaN for a constant output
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
        return float(np.quantile(self._miss_sizes, _TWO_SIGMA) / 2)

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
    """The rms of the model's error bars over its domain, including where there are no runs."""
    count = _PROBED_VALUES // math.prod(require_model(model).shape)
    points = probes_of(model.space)[: max(count, _FEWEST_PROBES)]
    prediction = model.predict(points)
    mean, std = _mean_and_std(prediction)
    known = _training_outputs(model, mean)
    # Score a prediction that is wrong by one error bar everywhere.
    found = _compare("", points, mean, mean + std, std, known, prediction.relative)
    return Expectation(found.rms, found.relative, found.unexplained)


def leave_one_out(emulator: Fitted) -> Validation:
    """Predict each training run from the others; see `Emulator.leave_one_out`.

    It needs no new fit. It measures the error only where the runs are. It is not an independent
    check of the error bars, because the fit scaled them to these same errors.
    """
    engine = require_engine(emulator, "Leave-one-out")
    return _on_runs("leave-one-out", engine, *_mean_and_std(engine.leave_one_out()))


def k_fold(
    emulator: Emulator, folds: int = 5, seed: int = 0, *, progress: bool = True
) -> Validation:
    """Predict each of `folds` random groups of runs from a new fit to the rest.

    Runs that nearly coincide are held out together, and so are the runs on one level of a grid.
    A baseline's run at the same parameters is held out too. The new fits have fewer runs, and
    optimise their hyperparameters without sampling, so they tend to overstate the error.
    """
    emulator = require_engine(emulator, "Validation by folds")
    y = emulator.y
    require_integer("folds", folds, 2, len(y))
    fold_of = folds_of(hold_outs(emulator.space.to_unit(emulator.theta)), folds, seed)
    groups = [(fold_of == fold).any(0) for fold in range(fold_of.max() + 1)]
    fewest = min((~group).sum() for group in groups)
    if fewest < MIN_RUNS:
        raise ValueError(f"{folds} folds of {len(y)} runs leave too few to fit.")
    mean, std = np.zeros((2, *y.shape))
    with progress_bar("Fitting folds", len(groups), progress) as advance:
        for group in groups:
            others = np.random.default_rng(seed).permutation(np.flatnonzero(~group))
            # Drop one more run if that makes the fits equal in size, so that they compile once.
            fitted = fit_on_rows(emulator, np.sort(others[: max(fewest, len(others) - 1)]), "map")
            own_mean, own_std = _mean_and_std(_unseen(fitted, emulator.theta))
            # On a grid a run can be in several groups. Keep its least certain prediction.
            harder = group & (own_std >= std).reshape(len(y), -1).any(1)
            mean[harder] = own_mean[harder]
            std[harder] = own_std[harder]
            advance(1)
    return _of_new_fit(f"{folds}-fold", emulator, mean, std)


def on_test_set(
    model: Model, theta: Parameters, y: ArrayLike, noise: ArrayLike = 0.0
) -> Validation:
    """Predict runs that played no part in the fit.

    Training runs among them are left out, and a set that is mostly training runs is refused.
    If a baseline has a run at a test's parameters, that run is held out of the baseline.

    Args:
        model: Any Model. For a power spectrum, give `pk.at(k, z)` on the runs' grid.
        theta: The parameters of the test runs, (n, d) or a mapping of columns.
        y: Their outputs, (n, *model.shape).
        noise: The standard deviations of those outputs, given as to `fit`.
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
    new = _new_runs(model, rows)
    noise = 0.0 if scatter is None else scatter[new]
    found = _compare("test set", rows[new], truth[new], mean[new], std[new], known, log, noise)
    return dataclasses.replace(found, dropped=int((~new).sum()))


def _training_outputs(model: Model, otherwise: np.ndarray) -> np.ndarray:
    engine = model.engine
    return otherwise if engine is None or engine.runs is None else engine.y


def _new_runs(model: Model, rows: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, " n"]:
    """Which rows the model was not fitted to, or a ValueError if most of them were."""
    # A baseline's runs do not count, since `_unseen` holds them out.
    layers = nodes_in(model, Layer) if model.engine is None else model.engine.layers[:1]
    # Only the parts with the most parameters count. A new run may repeat the values of a few.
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
    """The indices of the training runs that the other runs contradict, worst first.

    Leave-one-out alone can miss a wrong run, because the fit widens its error bars to cover it.
    So the runs with the largest misses, up to a tenth of all, are left out of one new fit.
    A run is suspect if that fit misses it by 20 error bars, and leave-one-out has an error of the
    same sign and at least half the size.

    A correct run in a corner of the design can also be missed by 20 error bars, since no other run
    is near it. So without that confirmation from leave-one-out, the limit is 50.
    """
    emulator = require_engine(emulator, "The search for wrong runs")
    left_out = _plain_leave_one_out(emulator)
    n = len(emulator.theta)
    misses = _worst_misses(left_out, left_out, 1.0)
    if n < FEWEST_TO_SUSPECT or (n > _MANY_RUNS and misses.max() < _QUIET_MISS):
        return np.zeros(0, dtype=int)
    doubted = np.argsort(-misses)[: np.clip(n // _RUNS_PER_DOUBT, 1, _MOST_DOUBTED)]
    refitted = fit_on_rows(emulator, np.setdiff1d(range(n), doubted), "map")
    again = _of_new_fit("test set", emulator, *_mean_and_std(refitted.predict(emulator.theta)))
    confirmed = left_out.error * np.sign(again.error) > abs(again.error) / 2
    limits = np.where(confirmed, _WRONG_MISS, _WRONG_UNCONFIRMED_MISS)
    misses = _worst_misses(again, _plain_leave_one_out(refitted), limits)[doubted]
    return doubted[np.argsort(-misses)][: (misses > 1).sum()]


def _plain_leave_one_out(emulator: Emulator) -> Validation:
    """Hold out one run at a time, and none of its neighbours. That shows a wrong run best."""
    first, *others = emulator.layers
    runs = emulator.training_runs
    found = [in_closed_form(first, runs, np.arange(len(emulator.theta))[None])]
    found += [predicted_weights(layer, emulator.theta) for layer in others]
    prediction = prediction_from_weights(emulator, found, runs.noise)
    return _on_runs("leave-one-out", emulator, *_mean_and_std(prediction))


def _worst_misses(found: Validation, usual: Validation, limit: Any) -> Float[np.ndarray, " n"]:
    """Each run's largest miss, divided by `limit`.

    An output counts only if its error exceeds the worst error of the median run in `usual`.
    """
    errors, misses, typical = (
        abs(a).reshape(len(a), -1) for a in (found.error, found.misses / limit, usual.error)
    )
    return np.where(errors > np.median(typical.max(1)), np.nan_to_num(misses), 0).max(1)


def _mean_and_std(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(prediction.mean, float), np.asarray(prediction.std, float)


def _of_new_fit(method: str, emulator: Emulator, mean: np.ndarray, std: np.ndarray) -> Validation:
    """Score another fit's predictions of the training runs. The runs' noise widens `std`."""
    if (noise := emulator.training_runs.noise) is not None:
        std = np.hypot(std, noise * mean if emulator.transform == "log" else noise)
    return _on_runs(method, emulator, mean, std)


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
    noise: Any = 0.0,
) -> Validation:
    """Score the predictions `mean`, with error bars `bars`, against `truth`.

    The spread of the `known` runs sets the scale of errors that are not relative. `log` says that
    the model's errors are normal in the logarithm. `noise` is the standard deviation of `truth`.
    """
    std = np.hypot(bars, noise)
    spread = known.std(axis=0)
    largest = abs(known).max(axis=0)
    varies = (spread > _CONSTANT * largest) | (len(known) == 1)
    clear_of_zero = (np.sign(known[0]) * known).min(axis=0) > _CLEAR_OF_ZERO * largest
    relative = log or bool(clear_of_zero.all() and truth.all())
    # A constant output has no spread, so its errors are measured against its size, or 1.
    size = truth if relative else np.where(spread * varies > 0, spread, abs(known[0]).clip(1))
    error = (mean - truth) / size
    difference = mean * np.log(mean / truth) if log else mean - truth
    misses = np.divide(difference, std, out=np.full_like(mean, np.nan), where=varies & (std > 0))
    variation = np.mean((spread / abs(known.mean(axis=0) if relative else size)) ** 2)
    unexplained = np.sqrt(np.mean(error**2) / variation) if (spread * varies).any() else 0.0
    rms_bar = float(np.sqrt(np.mean((bars / size) ** 2)))
    return Validation(method, theta, error, misses, relative, float(unexplained), rms_bar)
