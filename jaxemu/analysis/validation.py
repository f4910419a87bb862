"""How well an emulator predicts runs that it has not seen, and whether its error bars hold."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxemu.analysis import gaps
from jaxemu.analysis.scores import Validation, compare, flat
from jaxemu.core.checks import require_integer
from jaxemu.core.model import Fitted, Model, require_engine, require_model
from jaxemu.core.prediction import Prediction
from jaxemu.core.progress import progress as progress_bar
from jaxemu.core.space import Parameters
from jaxemu.core.stored import nodes_in
from jaxemu.emulator.emulator import Emulator, prediction_from_weights
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import (
    checked_outputs,
    in_closed_form,
    predicted_weights,
    runs_at,
    unseen_weights,
)
from jaxemu.fitting.fit import MIN_RUNS, fit_on_rows
from jaxemu.fitting.suite import checked_suite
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
_MOST_REFITTED = 1000  # runs; above this the stored held-out errors decide alone,
_MOST_REFITTED_VALUES = 10_000_000  # and so they do above this many values
_FEWEST_UNFITTED = 100  # in at least this many runs
_SOUND_SHARE = 0.9  # the share of the runs that set the scale of those errors
_SOUND_MISS = 1.645  # and the miss within which that share of normal errors lies
# A wrong run also pulls on the predictions of others. A miss may be such an echo of a worse one
_ECHO_SIZE = 0.1  # if it is under this share of the worst,
_ECHO_REACH = 0.05  # or if its run is among this share of the runs nearest to the worse one

_PROBED_VALUES = 10_000_000  # the most outputs, over all points, that `over_domain` predicts
_FEWEST_PROBES = 32  # but it uses at least this many points
_DROWNED = 10.0  # a value sets no scale if its noise is this many times its output's usual noise


class Expectation(NamedTuple):
    """The error that a model expects over its whole domain. The fields are a `Validation`'s."""

    rms: float
    relative: bool
    unexplained: float


def over_domain(model: Model) -> Expectation:
    """The rms of the model's error bars over its domain, including where there are no runs.

    Outputs that the model leaves empty do not count.
    """
    count = _PROBED_VALUES // math.prod(require_model(model).shape)
    points = probes_of(model.space)[: max(count, _FEWEST_PROBES)]
    prediction = model.predict(points)
    mean, std = _mean_and_std(prediction)
    known = _training_outputs(model, mean)
    # Score a prediction that is wrong by one error bar everywhere.
    found = compare("", points, mean, mean + std, std, known, prediction.relative)
    return Expectation(found.rms, found.relative, found.unexplained)


def leave_one_out(emulator: Fitted) -> Validation:
    """Predict each training run from the others; see `Emulator.leave_one_out`.

    It needs no new fit. It measures the error only where the runs are. It is not an independent
    check of the error bars, because the fit scaled them to these same errors.
    """
    engine = require_engine(emulator, "Leave-one-out")
    # The scores keep the model's own error apart from the runs' noise.
    quiet = dataclasses.replace(engine, runs=dataclasses.replace(engine.training_runs, noise=None))
    return _with_noise("leave-one-out", engine, *_mean_and_std(quiet.leave_one_out()))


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
    mean, std = np.full((2, *y.shape), np.nan)
    with progress_bar("Fitting folds", len(groups), progress) as advance:
        for group in groups:
            others = np.random.default_rng(seed).permutation(np.flatnonzero(~group))
            # Drop one more run if that makes the fits equal in size, so that they compile once.
            fitted = fit_on_rows(emulator, np.sort(others[: max(fewest, len(others) - 1)]), "map")
            own_mean, own_std = _mean_and_std(_unseen(fitted, emulator.theta))
            # On a grid a run can be in several groups. Keep its least certain prediction.
            is_first = np.isnan(std) & ~np.isnan(own_std)
            harder = group & flat(is_first | (own_std >= std)).any(1)
            mean[harder] = own_mean[harder]
            std[harder] = own_std[harder]
            advance(1)
    return _with_noise(f"{folds}-fold", emulator, mean, std)


def on_test_set(
    model: Model, theta: Parameters, y: Any, noise: ArrayLike | None = 0.0
) -> Validation:
    """Predict runs that played no part in the fit.

    Training runs among them are left out, and a set that is mostly training runs is refused.
    If a baseline has a run at a test's parameters, that run is held out of the baseline.

    Args:
        model: Any Model. For a power spectrum, give `pk.at(k, z)` on the runs' grid.
        theta: The parameters of the test runs, (n, d) or a mapping of columns.
        y: Their outputs, (n, *model.shape), or named columns in any order. NaN and masked values
            are missing, and are not scored.
        noise: The standard deviations of those outputs, given as to `fit`.
    """
    rows = np.atleast_2d(np.asarray(require_model(model).stack(theta), dtype=float))
    if rows.ndim != 2 or not len(rows):
        raise ValueError(f"A test set has one row for each run; got shape {rows.shape}.")
    prediction = model.predict(rows) if model.engine is None else _unseen(model.engine, rows)
    log = prediction.relative
    truth, scatter = _test_outputs(model, len(rows), y, noise, log)
    known = _training_outputs(model, truth)
    mean, std = _mean_and_std(prediction)
    lost = np.isnan(flat(mean))
    if (failed := (lost & ~lost.all(0)).any(1)).any():
        raise ValueError(
            f"The model predicts NaN for test run {failed.argmax()}, in outputs that it predicts "
            "for other runs."
        )
    new = _new_runs(model, rows)
    if scatter is not None:
        # As in `fit`, the noise of a logarithmic model is a fraction of each run's own value.
        scatter = (scatter * mean / truth if log else scatter)[new]
    found = compare("test set", rows[new], truth[new], mean[new], std[new], known, log, scatter)
    found = dataclasses.replace(found, dropped=int((~new).sum()))
    return _labelled(found, model, np.flatnonzero(new))


def _test_outputs(
    model: Model, runs: int, y: Any, noise: Any, log: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The test runs' outputs and their noise, read as by `fit` and put in the model's order."""
    # Numbers stand in for the parameters, since a test set may repeat a run.
    _, truth, scatter, _, given = checked_suite(
        np.arange(runs)[:, None], y, noise, None, None, None
    )
    if given is not None and model.output_names is not None:
        column = {name: i for i, name in enumerate(given)}
        if absent := [name for name in model.output_names if name not in column]:
            raise ValueError(
                f"The test runs have no output named {absent[0]!r}; their first is {given[0]!r}. "
                "An output that they lack can be a column of NaN."
            )
        order = np.reshape([column[name] for name in model.output_names], model.shape)
        truth = truth[:, order]
        scatter = None if scatter is None else scatter[:, order]
    shape = (runs, *model.shape)
    return checked_outputs(truth, "log" if log else None, shape, missing=True), scatter


def _training_outputs(model: Model, otherwise: np.ndarray) -> np.ndarray:
    """The outputs whose spread is the scale of errors, with NaN for those drowned by noise."""
    engine = model.engine
    if engine is None or engine.runs is None:
        return otherwise
    if (noise := engine.runs.noise) is None:
        return engine.y
    noise = np.where(np.isnan(engine.y), np.nan, noise)
    unusual = noise > _DROWNED * gaps.quantiles(noise, [0.5])
    transformed = np.log(engine.y) if engine.is_logarithmic else engine.y
    drowned = unusual & (noise > gaps.spread(np.where(unusual, np.nan, transformed)))
    return np.where(drowned, np.nan, engine.y)


def given_rows(emulator: Emulator) -> Int[np.ndarray, " n"]:
    """The row of each training run in the arrays given to `fit`, which drops empty runs."""
    empty = list(emulator.info.get("empty_runs") or ())
    return np.setdiff1d(np.arange(len(emulator.theta) + len(empty)), empty)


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
    own = {0} if emulator.runs is None else emulator.runs.of_layers().keys()
    layers = list(enumerate(emulator.layers))
    if all((runs_at(layer, theta) == NEVER).all() for i, layer in layers if i not in own):
        return emulator.predict(theta)
    found = [
        (predicted_weights if i in own else unseen_weights)(layer, theta) for i, layer in layers
    ]
    return prediction_from_weights(emulator, found)


def suspect_runs(emulator: Emulator) -> Int[np.ndarray, " suspects"]:
    """The indices of the training runs that the other runs contradict, worst first.

    Leave-one-out alone can miss a wrong run, because the fit widens its error bars to cover it.
    So the runs with the largest misses, up to a tenth of all, are left out of one new fit.
    A run is suspect if that fit misses it by 20 error bars, and leave-one-out has an error of the
    same sign and at least half the size.

    A correct run in a corner of the design can also be missed by 20 error bars, since no other run
    is near it. So without that confirmation from leave-one-out, the limit is 50.

    Past 1,000 runs, or ten million values in 100 runs or more, nothing is fitted again. A run is
    then suspect if its held-out error is 20 error bars, once those are scaled to the nine tenths
    of the runs that they cover best.

    The indices are those of `emulator.theta`, which lacks any run that had no values.
    """
    emulator = require_engine(emulator, "The search for wrong runs")
    n = len(emulator.theta)
    if n > _MOST_REFITTED or (n >= _FEWEST_UNFITTED and emulator.y.size > _MOST_REFITTED_VALUES):
        return _outliers(leave_one_out(emulator), emulator.space.to_unit(emulator.theta))
    left_out = _plain_leave_one_out(emulator)
    # Declared noise is no part of the usual error, or noisy outputs would hide a wrong clean one.
    is_noisy = emulator.training_runs.noise is not None
    misses = _worst_misses(left_out, leave_one_out(emulator) if is_noisy else left_out, 1.0)
    if n < FEWEST_TO_SUSPECT or (n > _MANY_RUNS and misses.max() < _QUIET_MISS):
        return np.zeros(0, dtype=int)
    doubted = np.argsort(-misses)[: np.clip(n // _RUNS_PER_DOUBT, 1, _MOST_DOUBTED)]
    refitted = fit_on_rows(emulator, np.setdiff1d(range(n), doubted), "map")
    again = _with_noise("test set", emulator, *_mean_and_std(refitted.predict(emulator.theta)))
    confirmed = left_out.error * np.sign(again.error) > abs(again.error) / 2
    limits = np.where(confirmed, _WRONG_MISS, _WRONG_UNCONFIRMED_MISS)
    usual = leave_one_out(refitted) if is_noisy else _plain_leave_one_out(refitted)
    misses = _worst_misses(again, usual, limits)[doubted]
    return doubted[np.argsort(-misses)][: (misses > 1).sum()]


def _outliers(found: Validation, unit: Float[np.ndarray, "n d"]) -> Int[np.ndarray, " suspects"]:
    """The runs that stand far out among many held-out errors, worst first."""
    # Wrong runs have widened the error bars, but they cannot move a quantile.
    (usual,) = gaps.quantiles(abs(found.misses), [_SOUND_SHARE]) / _SOUND_MISS
    misses = _worst_misses(found, found, _WRONG_MISS * np.where(usual > 0, usual, 1.0))
    limit = max(1, _ECHO_SIZE * misses.max())
    suspects: list[int] = []
    while misses.max() > limit and len(suspects) < _MOST_DOUBTED:
        suspects.append(int(misses.argmax()))
        distance = np.linalg.norm(unit - unit[suspects[-1]], axis=1)
        misses[distance <= np.quantile(distance, _ECHO_REACH)] = 0
    return np.array(suspects, dtype=int)


def _plain_leave_one_out(emulator: Emulator) -> Validation:
    """Hold out one run at a time, and none of its neighbours. That shows a wrong run best."""
    runs = emulator.training_runs
    found = [predicted_weights(layer, emulator.theta) for layer in emulator.layers]
    for index, fitted in runs.of_layers().items():
        layer = emulator.layers[index]
        singly = in_closed_form(layer, fitted, np.arange(len(fitted[0]))[None])
        # A later tier may hold only some of the runs.
        row = np.arange(len(emulator.theta))
        row = row if len(row) == len(fitted[0]) else runs_at(layer, emulator.theta)
        found[index][:, row != NEVER] = singly[:, row[row != NEVER]]
    prediction = prediction_from_weights(emulator, found, runs.noise)
    return _on_runs("leave-one-out", emulator, *_mean_and_std(prediction))


def _worst_misses(found: Validation, usual: Validation, limit: Any) -> Float[np.ndarray, " n"]:
    """Each run's largest miss, divided by `limit`.

    An output counts only if its error exceeds the worst error of the median run in `usual`.
    """
    typical = gaps.quantiles(gaps.largest(flat(usual.own_error), 1), [0.5])
    counts = flat(abs(found.error)) > typical  # never where a value is missing
    return np.where(counts, np.nan_to_num(flat(abs(found.misses) / limit)), 0).max(1)


def _mean_and_std(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(prediction.mean, float), np.asarray(prediction.std, float)


def _with_noise(method: str, emulator: Emulator, mean: np.ndarray, std: np.ndarray) -> Validation:
    """Score predictions of the training runs, whose error bars `std` lack the runs' noise."""
    noise = emulator.training_runs.noise
    if noise is not None and emulator.is_logarithmic:
        noise = noise * mean
    return _on_runs(method, emulator, mean, std, noise)


def _on_runs(
    method: str, emulator: Emulator, mean: np.ndarray, std: np.ndarray, noise: Any = None
) -> Validation:
    """A validation on the training runs."""
    y = emulator.y
    known = _training_outputs(emulator, y)
    found = compare(method, emulator.theta, y, mean, std, known, emulator.is_logarithmic, noise)
    return _labelled(found, emulator, given_rows(emulator))


def _labelled(found: Validation, model: Model, rows: np.ndarray) -> Validation:
    return dataclasses.replace(found, rows=rows, x=model.x, output_names=model.output_names)
