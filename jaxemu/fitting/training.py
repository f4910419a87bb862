"""From checked runs to one fitted layer."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxemu._jax.precision import Float64
from jaxemu.basis import Basis, dual_vectors, principal_components
from jaxemu.core.space import Space
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import Runs
from jaxemu.fitting import calibration, default, paper
from jaxemu.fitting.estimate import Estimate, Training
from jaxemu.fitting.recipe import Recipe
from jaxemu.gp import GaussianProcess
from jaxemu.gp.hold_outs import held_out_of_groups, hold_outs, levels_of
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.process import spans
from jaxemu.gp.uncertainty import EXACT_RUNS, Uncertainty

MAX_COMPONENTS = 96
MAX_NOISY_COMPONENTS = 24  # with known noise each component needs a kernel of its own
TAIL_MODES = 24
SPREAD_DRAWS = 8
_PROBES = 512
_PROBE_SEED = 2009  # not one that a design is likely to have come from


def fit_layer(
    space: Space,
    theta: Float[np.ndarray, "n d"],
    target: Float[np.ndarray, "n m"],
    noise: Float[np.ndarray, "n m"] | None,
    recipe: Recipe,
    show: bool,
    *,
    refit: bool = False,
    optimism: float = 1.0,
    exact_runs: int = EXACT_RUNS,
) -> tuple[Layer, Runs, dict[str, Any]]:
    """Fit flat, transformed outputs whose known noise has the standard deviation `noise`.

    Args:
        refit: Search for the kernels again without each fold of the runs, so that the held-out
            errors are those of runs that the search never saw. A trial fit need not.
        optimism: How much earlier use of the runs has shrunk their squared held-out errors.
        exact_runs: The most runs whose exact variance the layer keeps.
    """
    full, whole = reduced(space, theta, target, noise, recipe)
    count = _candidates(whole.power, whole.noise, recipe)
    training = whole.leading(count)
    if recipe.preset == "paper":
        data = paper.Data.of(training, target.shape[1], len(theta) * whole.power[count:].sum())
        estimate = paper.estimate(data, recipe.method == "hmc", recipe.seed, show)
    else:
        estimate = default.estimate(training, _bend_priors(space, training), recipe, show, refit)
    layer, runs, record = _assemble(space, full, whole, estimate, recipe, exact_runs)
    return _calibrated(layer, runs, whole, estimate, recipe, optimism), runs, record


def reduced(
    space: Space, theta: np.ndarray, target: np.ndarray, noise: np.ndarray | None, recipe: Recipe
) -> tuple[Basis, Training]:
    """All the principal components of the runs, and the runs as weights of them."""
    full, weights = jax.device_get(principal_components(target, each_output=recipe.each_output))
    power = ((full.vectors / full.scale) ** 2).sum(1)
    weight_noise = np.zeros_like(weights)
    if noise is not None:
        weight_noise = (noise / full.scale) ** 2 @ (dual_vectors(full) * full.scale[:, None]) ** 2
    unit = space.to_unit(theta)
    return full, Training(unit, weights, power, np.minimum(weight_noise, 1e20), hold_outs(unit))


def _candidates(power: np.ndarray, noise: np.ndarray, recipe: Recipe) -> int:
    """How many components the processes are offered."""
    rank = max(1, min(len(noise) - 1, int((power > 1e-24 * power[0]).sum())))
    if isinstance(recipe.components, float):
        return int(np.clip((power > recipe.components * power.sum()).sum(), 1, rank))
    if recipe.components is not None or recipe.preset == "paper":
        return min(recipe.components or paper.COMPONENTS, rank)
    if not noise.any():
        return min(rank, MAX_COMPONENTS)
    above_noise = np.flatnonzero(np.median(noise, axis=0)[:rank] < 0.5)
    return min(1 + int(above_noise.max(initial=0)), MAX_NOISY_COMPONENTS)


def _bend_priors(space: Space, training: Training) -> default.Bends:
    """Inputs of one sign start logarithmic, or over a wide range whichever is nearer a plane."""
    free = np.array([limits.transform is None for limits in space.ranges])
    log = np.array([np.log(r.high / r.low) if r.excludes_zero else 0.0 for r in space.ranges])
    response, centre = training.weights * np.sqrt(training.power), log * free

    def misfit(bend: np.ndarray) -> float:
        x = InputMap.bending(bend).of_runs(training.unit)
        plane = np.c_[np.ones(len(x)), x]
        return ((plane @ np.linalg.lstsq(plane, response)[0] - response) ** 2).sum()

    for wide in np.flatnonzero(abs(centre) > 1):
        centre = min(centre, centre * (np.arange(len(centre)) != wide), key=misfit)
    # With a quadratic trend, a bend would pass through any four levels exactly.
    free &= np.array([levels_of(column).max() >= 4 for column in training.unit.T]) | (
        len(training.hold_outs) == 1
    )
    return default.Bends(centre, free * np.where(log == 0, 1.0, np.hypot(0.3, log / 2)))


def _assemble(
    space: Space, full: Basis, whole: Training, estimate: Estimate, recipe: Recipe, exact_runs: int
) -> tuple[Layer, Runs, dict[str, Any]]:
    count = sum(estimate.sizes)
    weights = whole.weights[:, :count]
    noise = np.array([whole.noise[:, span.start] for span in spans(estimate.sizes)])
    x = estimate.inputs.of_runs(whole.unit)
    process = GaussianProcess.of(estimate.kernel, estimate.hyper, estimate.sizes, x, weights, noise)
    draws = []
    if (posterior := estimate.draws) is not None:
        picks = np.linspace(0, len(posterior.nugget) - 1, SPREAD_DRAWS).astype(int)
        draws = [posterior[i] for i in picks]

    if recipe.preset == "paper":
        tail = full.vectors[:0]
        rest = np.broadcast_to(full.scale, full.mean.shape) * estimate.record["lambda_P"] ** -0.5
    else:
        signal = np.sqrt(np.clip(1 - whole.noise[:, count:].mean(0), 0.05, 1))
        left_out = full.vectors[count:] * signal[:, None]
        tail, rest = left_out[:TAIL_MODES], np.hypot.reduce(left_out[TAIL_MODES:], initial=0.0)
    layer = Layer(
        space,
        Basis(full.mean, full.scale, full.vectors[:count]),
        tail,
        rest,
        Float64((estimate.inputs, process)),
        Float64(Uncertainty.of(process, weights, noise, draws, exact_runs)),
    ).restore()
    record = estimate.record | {
        "chosen": {
            "components": count,
            "groups": estimate.sizes,
            "kernel": estimate.kernel if estimate.hyper.variance.any() else "none: the trend alone",
        },
        "jitter": (estimate.hyper.white(len(x)) - estimate.hyper.nugget).max(),
    }
    return layer, Runs(np.empty(0), None, weights, noise, posterior), record


def _calibrated(
    layer: Layer, runs: Runs, whole: Training, estimate: Estimate, recipe: Recipe, optimism: float
) -> Layer:
    """The layer with its held-out predictions, and with its variance scaled to their errors."""
    process, uncertainty = layer.process, layer.uncertainty.value
    weights, noise, ways = runs.weights, runs.weight_noise, whole.hold_outs
    found = held_out_of_groups(process, weights, noise, ways)
    for unseen, inputs, hyper in estimate.refits:
        other = dataclasses.replace(process, x=inputs.of_runs(whole.unit), hyper=hyper)
        found.mean[unseen] = held_out_of_groups(other, weights, noise, ways).mean[unseen]
    found = found._replace(mean=weights + np.sqrt(optimism) * (found.mean - weights))

    unit = layer.space.to_unit(probes_of(layer.space))
    probes = estimate.inputs.of_runs(unit)
    kept = exact = uncertainty.unscaled(process, probes)
    if len(uncertainty.anchors) < len(weights):
        exact = np.array([_exact_variance(process, i, runs, probes) for i in range(len(noise))])

    def for_components(of_groups: np.ndarray) -> np.ndarray:
        return np.repeat(of_groups.T, process.sizes, axis=-1)

    rival = None
    if (second := estimate.rival) is not None:
        x = second.inputs.of_runs(whole.unit)
        other = GaussianProcess.of(second.kernel, second.hyper, second.sizes, x, weights, noise)
        difference = other.mean(second.inputs.of_runs(unit)) - process.mean(probes)
        rival = calibration.Rival(held_out_of_groups(other, weights, noise, ways).mean, difference)
    scale, sampled = np.ones(weights.shape[1]), estimate.draws is not None
    if recipe.preset is None:
        scale = calibration.variance_scale(
            calibration.evidence(
                whole.unit,
                weights,
                for_components(noise),
                ways,
                found,
                for_components(exact),
                rival,
                sampled,
            )
        )

    mean, variance = found.hardest()
    std = np.sqrt(scale * np.maximum(variance - for_components(noise), 0))
    anchored = scale * for_components(exact / kept).mean(0)
    uncertainty = dataclasses.replace(uncertainty, scale=anchored)
    return dataclasses.replace(
        layer, uncertainty=Float64(uncertainty), held_out=np.array([mean, std])
    )


def probes_of(space: Space) -> Float[np.ndarray, "probes d"]:
    """Random points that stand for the whole domain."""
    return space.sample(_PROBES, _PROBE_SEED)


def _exact_variance(
    process: GaussianProcess, group: int, runs: Runs, points: np.ndarray
) -> Float[np.ndarray, " points"]:
    """One group's variance given all the runs. One factor at a time is all that memory holds."""
    one = dataclasses.replace(
        process, hyper=process.hyper[group : group + 1], alpha=process.alpha[:1]
    )
    noise = runs.weight_noise[group : group + 1]
    return Uncertainty.of(one, runs.weights, noise, (), len(process.x)).unscaled(one, points)[0]
