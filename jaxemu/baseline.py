"""Baselines: what is already known of the outputs, so that the runs need teach only the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemu.emulator import Emulator
from jaxemu.gp.recipe import Recipe
from jaxemu.layer import Layer
from jaxemu.runs import Runs, checked_outputs, flat_transformed, held_out_error
from jaxemu.space import Space
from jaxemu.training import fit_layer

Baseline = Emulator | Callable[[Float[np.ndarray, "n d"]], Any]

FREE_RUNS = (128, 192, 256, 384, 512, 768, 1024)
ERROR_SHARE = 0.4  # of the difference's error; in quadrature it adds 8%


def emulator_layers(
    baseline: Emulator, space: Space, shape: tuple[int, ...], transform: str | None
) -> tuple[Layer, ...]:
    """The layers of an emulator, if it can stand under one of this space, shape and transform."""
    for what, theirs, ours in (
        ("parameters", baseline.space.names, space.names),
        ("output shape", baseline.shape, shape),
        ("transform", baseline.transform, transform),
    ):
        if theirs != ours:
            raise ValueError(
                f"The baseline emulator has the {what} {theirs}, but this fit has {ours}. Wrap it "
                "in a function that converts, and pass that."
            )
    try:
        baseline.space.stack(space.corners())
    except ValueError as error:
        raise ValueError(f"The baseline emulator does not cover the domain: {error}") from None
    return baseline.layers


def evaluate(
    function: Callable[..., Any], theta: np.ndarray, shape: tuple[int, ...], transform: str | None
) -> Float[np.ndarray, "n m"]:
    """The flat, transformed values of a function of an array (n, d), or of one row (d,)."""
    try:
        values = np.asarray(function(theta.copy()))
    except (TypeError, ValueError, IndexError):
        values = np.empty(0)
    try:
        if values.shape != (len(theta), *shape):
            values = np.array([function(row) for row in theta.copy()])
        return flat_transformed(checked_outputs(values, transform, (len(theta), *shape)), transform)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"The baseline must map an array of parameters (..., {theta.shape[1]}) to outputs of "
            f"shape (..., *{shape}) throughout the domain. {error}"
        ) from error


def _squared_error(layer: Layer, runs: Runs) -> Float[np.ndarray, " m"]:
    missed = (held_out_error(layer, runs)[0] - runs.weights) @ layer.basis.vectors
    return (missed**2).mean(0) + (layer.tail**2).sum(0) + layer.rest**2


def function_layer(
    values: Callable[[np.ndarray], np.ndarray],
    theta: np.ndarray,
    difference: tuple[Layer, Runs],
    recipe: Recipe,
    show: bool,
) -> tuple[Layer, dict[str, Any]]:
    """Emulate a function on ever more free runs, until it adds little to the difference's error.

    The real design is among those runs, so the sum of the two layers passes through its outputs.
    """
    space, weight = difference[0].space, difference[0].basis.scale ** -2.0
    allowed = ERROR_SHARE**2 * np.mean(_squared_error(*difference) * weight)
    recipe = recipe._replace(method="map", preset=None, components=None, kernel=None)
    sizes = [size for size in FREE_RUNS if size >= len(theta) + 64] or [len(theta)]
    points = _filled(space, theta, sizes[-1], recipe.seed)
    known, size = values(points[: sizes[0]]), sizes[0]
    while True:
        layer, runs, _ = fit_layer(space, points[:size], known, None, recipe, show)
        ratio = np.sqrt(np.mean(_squared_error(layer, runs) * weight) / (allowed + 1e-300))
        if ratio <= 1 or size == sizes[-1]:
            return layer, {"runs": size, "error_share": ratio * ERROR_SHARE}
        # The error of a smooth function falls at least as fast as 1 / runs.
        size = next((s for s in sizes if s >= size * ratio**0.7), sizes[-1])
        known = np.r_[known, values(points[len(known) : size])]


def _filled(space: Space, theta: np.ndarray, total: int, seed: int) -> np.ndarray:
    """`theta`, and then one point after another wherever the largest gap is."""
    rng = np.random.default_rng(seed)
    # Candidates crowd a little towards the faces, where an interpolant is weakest.
    candidates = rng.beta(0.8, 0.8, (4 * total, len(space.names)))
    gap, chosen = np.full(len(candidates), np.inf), list(space.to_unit(theta))
    for index in range(total):
        if index >= len(chosen):
            chosen.append(candidates[gap.argmax()])
        gap = np.minimum(gap, ((candidates - chosen[index]) ** 2).sum(1))
    return np.r_[theta, space.from_unit(np.array(chosen))[len(theta) :]]
