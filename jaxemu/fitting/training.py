"""From checked runs to one fitted `Layer`.

The outputs are reduced to principal components. A search (`default` or `paper`) then finds the
hyperparameters. The processes are conditioned on the runs, perhaps about a `network`, and
`calibration` sizes their variance.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxemu._jax.precision import Float64
from jaxemu.basis import Basis, dual_vectors, principal_components, separate_outputs
from jaxemu.core.space import Space
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import Runs, held_out_weights
from jaxemu.fitting import default, error_map, network, paper
from jaxemu.fitting.calibration import calibrate
from jaxemu.fitting.conditioning import Conditioning, conditioned
from jaxemu.fitting.estimate import TINY, Estimate, FitOptions, Training
from jaxemu.fitting.grouping import worth_keeping
from jaxemu.gp.hold_outs import hold_outs
from jaxemu.gp.network import Network
from jaxemu.gp.uncertainty import EXACT_RUNS, Uncertainty

MAX_COMPONENTS = 96
TAIL_MODES = 24  # the dropped components whose correlations the truncation error keeps
SPREAD_DRAWS = 8  # the draws of the hyperparameters whose spread is part of the error
_MIN_SIGNAL = 0.05  # the fraction of a dropped component's variance that is never put down to noise


class LayerFit(NamedTuple):
    """A fitted layer, what it keeps of its runs, and entries for the model's `info`."""

    layer: Layer
    runs: Runs
    record: dict[str, Any]

    def rms_error(self) -> Float[np.ndarray, " m"]:
        """Each output's error on held-out runs, with the truncation error."""
        layer = self.layer
        missed = (held_out_weights(layer, None)[0] - self.runs.weights) @ layer.basis.vectors
        return np.hypot(rms(missed), layer.truncation)

    def held_out(self) -> Float[np.ndarray, "n m"]:
        """Each run's outputs as the other runs predict them."""
        basis = self.layer.basis
        return np.asarray(basis.mean + held_out_weights(self.layer, None)[0] @ basis.vectors)


def fit_layer(
    space: Space,
    theta: Float[np.ndarray, "n d"],
    target: Float[np.ndarray, "n m"],
    noise: Float[np.ndarray, "n m"] | None,
    options: FitOptions,
    show: bool,
    *,
    refit: bool = False,
    inflation: float = 1.0,
    exact_runs: int = EXACT_RUNS,
    features: Sequence[Network] = (),
    separate: bool = False,
) -> LayerFit:
    """Fit the flat, transformed outputs `target`. Needs float64.

    Args:
        noise: The standard deviation of their known noise.
        show: Show progress bars.
        refit: Repeat the search without each fold of the runs, so that the held-out errors are
            those of runs that the search never saw. A trial fit does without this.
        inflation: The factor on the held-out squared errors, where an earlier step has already
            used the runs.
        exact_runs: The most runs for which the layer keeps the exact variance.
        features: Sets of further inputs for the search to try.
        separate: Make each output a component of its own.
    """
    full, training = reduced(space, theta, target, noise, options, separate)
    count = len(full.vectors) if separate else _component_count(training, options)
    options = options._replace(components=count) if separate else options
    is_mapped = len(theta) > exact_runs and options.networks and not options.preset
    unit_probes = space.to_unit(probes_of(space))
    probes = error_map.points(space, training.unit) if is_mapped else unit_probes
    offered = training.leading(count)
    if options.preset == "paper":
        left_out = len(theta) * training.eigenvalues[count:].sum()
        data = paper.PaperData.of(offered, target.shape[1], left_out)
        estimate = paper.estimate(data, options.method == "hmc", options.seed, show)
        conditioning = conditioned(estimate, offered, probes, None)
        # The paper's truncation error is white noise of the precision lambda_P.
        tail = full.vectors[:0]
        rest = np.broadcast_to(full.scale, full.mean.shape) * estimate.record["lambda_P"] ** -0.5
    else:
        estimate = default.estimate(space, offered, options, show, refit, features)
        estimate, conditioning = _on_all_runs(estimate, offered, probes, options, show)
        # The truncation error is the dropped components, less the part of each that is known noise.
        count = sum(estimate.sizes)
        signal = np.clip(1 - training.noise[:, count:].clip(max=1).mean(0), _MIN_SIGNAL, 1)
        dropped = full.vectors[count:] * np.sqrt(signal)[:, None]
        tail = dropped[:TAIL_MODES]
        rest = np.hypot.reduce(dropped[TAIL_MODES:], initial=0.0)

    training = training.leading(count)
    process = conditioning.process
    x = estimate.inputs.on_host(training.unit)
    is_exact = len(process.x) == len(x)
    weight_noise = training.group_noise(estimate.sizes)
    draws = []
    if estimate.draws is not None and is_exact:
        picks = np.linspace(0, len(estimate.draws.nugget) - 1, SPREAD_DRAWS).astype(int)
        draws = [estimate.draws[i] for i in picks]
    uncertainty = Uncertainty.of(process, x, training.weights, weight_noise, draws, exact_runs)
    if is_mapped:
        found = error_map.learned(conditioning, training, estimate.inputs, probes, options.seed)
        uncertainty = uncertainty.with_learned(found.network)
        conditioning = conditioning._replace(held_out=found.held_out)
    scale, held_out = calibrate(
        estimate, conditioning, uncertainty, training, probes, inflation, options.preset is None
    )

    basis = Basis(full.mean, full.scale, full.vectors[:count])
    regression = Float64((estimate.inputs, process))
    calibrated = Float64(dataclasses.replace(uncertainty, scale=scale))
    design = None if is_exact else x
    layer = Layer(space, basis, tail, rest, regression, calibrated, held_out, design).restore()
    # The caller fills in the outputs and their noise, which may belong to several layers.
    runs = Runs(np.empty(0), None, training.weights, weight_noise, estimate.draws)
    chosen = {
        "components": count,
        "groups": estimate.sizes,
        "kernel": estimate.kernel if estimate.hyper.variance.any() else "none: the trend alone",
        "features": estimate.inputs.feature_count,
        "network": process.network is not None,
    }
    jitter = (estimate.hyper.white(len(theta)) - estimate.hyper.nugget).max()
    return LayerFit(layer, runs, estimate.record | {"chosen": chosen, "jitter": jitter})


def _on_all_runs(
    estimate: Estimate, offered: Training, probes: np.ndarray, options: FitOptions, show: bool
) -> tuple[Estimate, Conditioning]:
    """Condition the default search's kernels on the runs, and let a network compete as their mean.

    A network, or runs that the search did not see, can make more of the components worth keeping.
    """
    runs = len(offered.unit)
    training = offered.leading(sum(estimate.sizes))
    estimate = estimate.serving(training)
    wider = offered.leading(max(sum(estimate.sizes), network.MOST_COMPONENTS))
    ensemble = None
    if options.networks and runs >= network.FEWEST_RUNS and not offered.is_grid:
        ensemble = network.ensemble(estimate, wider, options.seed, show)
    if ensemble is None and runs <= default.SCORING_RUNS:
        return estimate, conditioned(estimate, training, probes, None)

    conditioning = conditioned(estimate.serving(wider), wider, probes, ensemble)
    count = len(training.eigenvalues)
    has_news = conditioning.process.network is not None or runs > default.SCORING_RUNS
    if has_news and options.components is None:
        count = worth_keeping(wider, conditioning.held_out)
    return estimate.serving(wider).serving(wider.leading(count)), conditioning.leading(count)


def reduced(
    space: Space,
    theta: np.ndarray,
    y: np.ndarray,
    noise: np.ndarray | None,
    options: FitOptions,
    separate: bool = False,
) -> tuple[Basis, Training]:
    """All the components of the flat outputs `y`, and the runs as weights of them."""
    analysis = separate_outputs if separate else principal_components
    full, weights = jax.device_get(analysis(y, each_output=options.scales_each_output))
    variance = np.zeros_like(weights)
    if noise is not None:
        variance = (noise / full.scale) ** 2 @ (dual_vectors(full) * full.scale[:, None]) ** 2
        variance = np.minimum(variance, 1e20)  # it diverges as an eigenvalue goes to zero
    unit = space.to_unit(theta)
    return full, Training(unit, weights, full.eigenvalues, variance, hold_outs(unit), separate)


def _component_count(training: Training, options: FitOptions) -> int:
    """How many components the search is offered. The default search may keep fewer."""
    eigenvalues = training.eigenvalues
    above_rounding = int((eigenvalues > 1e-24 * eigenvalues[0]).sum())
    rank = max(1, min(len(training.unit) - 1, above_rounding))
    if isinstance(options.components, float):
        return int(np.clip((eigenvalues > options.components * eigenvalues.sum()).sum(), 1, rank))
    if options.components is not None or options.preset == "paper":
        return min(options.components or paper.COMPONENTS, rank)
    if not training.noise.any():
        return min(rank, MAX_COMPONENTS)
    # Stop after the last component of which less than half the variance is noise.
    above_noise = np.flatnonzero(np.median(training.noise, axis=0)[:rank] < 0.5)
    return min(1 + int(above_noise.max(initial=0)), MAX_COMPONENTS)


def rms(values: Float[np.ndarray, "n m"]) -> Float[np.ndarray, " m"]:
    """The root mean square of each column, without squares that could overflow."""
    size = abs(values).max(0) + TINY
    return size * np.sqrt(((values / size) ** 2).mean(0))


def probes_of(space: Space) -> Float[np.ndarray, "probes d"]:
    """Random points over which to average something across the domain."""
    return space.sample(512, seed=2009)  # not a seed that a design is likely to have come from
