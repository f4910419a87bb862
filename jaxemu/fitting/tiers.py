"""The outputs in tiers, each with a layer of its own, so that poor outputs cannot spoil good ones.

A component mixes its outputs, and so hands the noise and the gaps of one to all the others. Most
suites are a single tier. Otherwise the fullest and cleanest outputs come first, and are fitted just
as they would be alone. Each later tier is fitted to the runs that hold it, and it draws on the
layers before it by `cokriging`.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.basis import Basis, standardise
from jaxemu.core.space import Space
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import Runs
from jaxemu.fitting import baseline as baselines
from jaxemu.fitting import cokriging, gaps, pilot
from jaxemu.fitting.cokriging import Cokriged, Difference
from jaxemu.fitting.default import SEARCH_RUNS
from jaxemu.fitting.estimate import TINY, FitOptions
from jaxemu.fitting.training import LayerFit, fit_layer, rms
from jaxemu.gp.network import Network
from jaxemu.gp.uncertainty import chosen_runs

# These are settings, with no derivation.
SCATTER_SHARE = 0.25  # outputs are noisy if this much of their squared error remains at the runs
LEAST_SCATTER = 0.003  # in a large design, as a share of the outputs' spread
CLEAN_RATIO = 3.0  # the rms error of all the outputs is at least this many times a clean one's
SPOILING = 1.4  # clean outputs get a tier if the noisy ones raise their errors by this factor
MOST_SPLITS = 2  # in a row
SEPARATE_OUTPUTS = 24  # up to so many outputs may be fitted one by one
LEAST_MIXTURE = 1e-3  # unless they have no gaps, and some mixture has less of their variance
SEPARATE_SHARE = 0.5  # they are if that leaves less than this share of the squared error
TRIAL_RUNS = 256  # the most on which that is tried


class _Task(NamedTuple):
    """What all the tiers of a fit share."""

    space: Space
    baseline: tuple[Layer, ...]
    derived: Network | None
    options: FitOptions
    show: bool


class _Tier(NamedTuple):
    """Some outputs, with their gaps filled. The two forms differ in the noise of the guesses."""

    shared: Difference  # for a basis of principal components
    separate: Difference  # for a component to each output

    def columns(self, chosen: Bool[np.ndarray, " wanted"]) -> "_Tier":
        wanted = self.shared.wanted.copy()
        wanted[self.shared.wanted] = chosen
        values = self.shared.values[:, chosen]
        noises = (None if own.noise is None else own.noise[:, chosen] for own in self)
        return _Tier(*(Difference(self.shared.theta, values, noise, wanted) for noise in noises))


class _Stack(NamedTuple):
    """The layers so far."""

    layers: tuple[Layer, ...]
    fits: tuple[LayerFit, ...]
    # Each output's rms error on held-out runs, and at the runs themselves
    error: Float[np.ndarray, " m"]
    scatter: Float[np.ndarray, " m"]
    is_adjusted: bool = False  # by co-kriging


def fit_layers(
    space: Space,
    theta: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, "n m"],
    noise: Float[np.ndarray, "n m"] | None,
    baseline: tuple[Layer, ...],
    derived: Network | None,
    options: FitOptions,
    show: bool,
) -> tuple[tuple[Layer, ...], Runs, dict[str, Any]]:
    """The layers for the flat, transformed `y`, their runs, and entries for the model's `info`.

    The first tier's layer comes first, then the `baseline`, and then the other tiers' layers.
    """
    target = y - baselines.outputs(baseline, theta)
    task = _Task(space, baseline, derived, options, show)
    stack = _Stack(baseline, (), *np.zeros((2, y.shape[1])))
    present = ~np.isnan(y)
    earlier = np.zeros(y.shape[1], bool)
    for wanted in gaps.by_fullness(present):
        rows = present[:, wanted].any(1) | ~earlier.any()  # the first layer has every run
        own_noise = None if noise is None else noise[rows][:, wanted]
        unit = space.to_unit(theta[rows])
        filled = gaps.filled(unit, target[rows][:, wanted], own_noise, target[rows][:, earlier])
        shared = Difference(theta[rows], filled.values, filled.noise, wanted)
        tier = _Tier(shared, shared._replace(noise=filled.own_noise))
        # The paper's recipe has one basis, and so has a fit that is told its components.
        if options.one_basis or options.preset or options.components is not None:
            stack = _with_layer(task, stack, shared, separate=False)
        else:
            stack = _with_layers(task, stack, tier, MOST_SPLITS)
        earlier |= wanted

    first, *later = stack.fits
    further = tuple((own.runs.weights, own.runs.weight_noise) for own in later)
    vectors = tuple(np.asarray(layer.basis.vectors) for layer in baseline)
    kept = dataclasses.replace(
        first.runs, further=further or None, baseline_vectors=vectors, derived=derived
    )
    tiers = [{"outputs": len(own.layer.rest), "runs": len(own.runs.weights)} for own in stack.fits]
    return stack.layers, kept, first.record | {"tiers": tiers, "adjusted": stack.is_adjusted}


def _with_layer(task: _Task, stack: _Stack, tier: Difference, separate: bool) -> _Stack:
    """The stack with one more layer, for the outputs of the `tier`."""
    space, baseline, derived, options, show = task
    # Sampling would take long, and would add little to outputs that are poorly known anyway.
    options = options._replace(method="map") if stack.fits else options
    known = Cokriged(stack.layers, tier)
    if stack.layers and not options.preset:
        known = cokriging.cokriged(stack.layers, space, tier, options, separate)
    offered = [derived]
    if baseline and options.networks and not options.preset:
        offered.append(cokriging.as_features(baseline, space, known.difference, options))
    features = [own for own in offered if own is not None]
    theta, values, noise, wanted = known.difference
    form: dict[str, Any] = {
        "inflation": known.inflation,
        "features": features,
        "separate": separate,
    }
    own = fit_layer(space, theta, values, noise, options, show, refit=True, **form)

    layer = among_all(own.layer, wanted)
    layers = (*known.layers, layer) if stack.fits else (layer, *known.layers)
    error = stack.error.copy()
    error[wanted] = own.rms_error()
    scatter = stack.scatter.copy()
    scatter[wanted] = rms(baselines.outputs([own.layer], theta) - values)
    is_adjusted = stack.is_adjusted or known.layers is not stack.layers
    return _Stack(layers, (*stack.fits, own), error, scatter, is_adjusted)


def _with_layers(task: _Task, stack: _Stack, tier: _Tier, splits: int) -> _Stack:
    """`_with_layer`, but if noisy outputs spoil clean ones, with layers for each sort."""
    separate = _are_unrelated(task.space, tier, task.options)
    together = _with_layer(task, stack, tier.separate if separate else tier.shared, separate)
    if not splits:
        return together
    is_clean = _clean_outputs(task.space, together, tier.shared)
    if not is_clean.any():
        return together
    clean = tier.columns(is_clean)
    apart = _with_layers(task, stack, clean, splits - 1)
    wanted = clean.shared.wanted
    harm = together.error[wanted] / (apart.error[wanted] + TINY)
    if np.quantile(harm, 0.75) < SPOILING:
        return together
    return _with_layers(task, apart, tier.columns(~is_clean), splits - 1)


def _clean_outputs(space: Space, fitted: _Stack, tier: Difference) -> Bool[np.ndarray, " wanted"]:
    """The outputs of the `tier` that are clean while its others are noisy, if there are such."""
    layer = fitted.fits[-1].layer
    scale = layer.basis.scale
    scatter = (fitted.scatter[tier.wanted] / scale) ** 2
    error = (fitted.error[tier.wanted] / scale) ** 2
    varies = np.ptp(tier.values, axis=0) > 0
    is_noisy = scatter.sum() > SCATTER_SHARE * error.sum()
    if len(tier.theta) > SEARCH_RUNS:
        # Each further fit is slow, and what remains at many runs may be mere truncation. Noise is
        # larger than that, and no network can learn it.
        is_noisy &= scatter.mean() > LEAST_SCATTER**2 and layer.process.network is None
    if not is_noisy or varies.sum() < 2:
        return np.zeros_like(varies)
    # The fit has mixed the noise into the clean outputs, but a pilot takes each output alone.
    runs = tier.rows(chosen_runs(len(tier.theta), pilot.MOST_RUNS))
    alone = pilot.regress(space.to_unit(runs.theta), runs.values / scale).error ** 2
    is_small = [CLEAN_RATIO**2 * squares < squares[varies].mean() for squares in (scatter, alone)]
    is_clean = varies & np.any(is_small, axis=0)
    return is_clean & (is_clean != varies).any()


def _are_unrelated(space: Space, tier: _Tier, options: FitOptions) -> bool:
    """Whether a few outputs are predicted far better one by one than as principal components.

    Each may depend on parameters of its own, and a mixture of them then depends on all.
    """
    rows = chosen_runs(len(tier.shared.theta), TRIAL_RUNS)
    shared, separate = (own.rows(rows) for own in tier)
    if not 1 < shared.values.shape[1] <= min(SEPARATE_OUTPUTS, len(rows) - 1):
        return False
    standard = np.asarray(standardise(shared.values, each_output=True)[0])
    are_related = np.linalg.eigvalsh(standard.T @ standard)[0] < LEAST_MIXTURE * len(rows)
    has_guesses = shared.noise is not None and np.any(shared.noise != separate.noise)
    if are_related and not has_guesses:
        return False

    def error(runs: Difference, one_by_one: bool) -> float:
        trial = fit_layer(space, *runs[:3], options.for_trials, show=False, separate=one_by_one)
        scale = trial.layer.basis.scale
        # A guess in a gap must not count as if it were a run's value.
        trust = 1.0 if separate.noise is None else 1 / (1 + (separate.noise / scale) ** 2)
        return (trust * ((trial.held_out() - runs.values) / scale) ** 2).sum()

    return error(separate, one_by_one=True) < SEPARATE_SHARE * error(shared, one_by_one=False)


def among_all(layer: Layer, wanted: Bool[np.ndarray, " m"]) -> Layer:
    """The layer of the `wanted` outputs as one of all the outputs, which is zero in the others."""
    if wanted.all():
        return layer

    def widened(array: Any, otherwise: float = 0.0) -> np.ndarray:
        result = np.full((*array.shape[:-1], len(wanted)), otherwise)
        result[..., wanted] = array
        return result

    # An infinite scale keeps the other outputs out of any projection on this basis.
    old = layer.basis
    basis = Basis(widened(old.mean), widened(old.scale, np.inf), widened(old.vectors))
    return dataclasses.replace(
        layer, basis=basis, tail=widened(layer.tail), rest=widened(layer.rest)
    )
