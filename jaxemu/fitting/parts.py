"""Fitting models made of several parts, each with its own parameters, runs and alignment."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxemu.core.checks import unknown_name
from jaxemu.core.model import Model
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info
from jaxemu.emulator.alignment import Alignment, Axis, locate
from jaxemu.emulator.composite import Composite
from jaxemu.emulator.runs import checked_outputs
from jaxemu.emulator.surface import Surface
from jaxemu.fitting.fit import checked_design, fit
from jaxemu.numerics.spline import Spline

_WHAT_PARTS_ARE = (
    "Give a list of emulators, from `fit`, `fit_aligned` or `combine`. `jaxemu.from_function` can "
    "join any other models."
)


def combine(space: Space, parts: Sequence[Model]) -> Composite:
    """The sum of the `parts`, or their product if they have a log transform.

    The parts have one output shape and one transform. Each takes some of the parameters of `space`
    and has its own runs. So a part with few parameters needs few runs, and a cheap one can have
    many. Their errors are independent.
    """
    if not parts:
        raise ValueError(_WHAT_PARTS_ARE)
    surfaces: list[Surface] = []
    points: list[np.ndarray] = []
    for index, part in enumerate(parts):
        own_surfaces, own_points = _surfaces_of(part)
        _check_part(index, part, parts[0], _by_name(space, space.corners()))
        surfaces += own_surfaces
        points += own_points
    info = Info(parts=[part.info for part in parts])
    transform = _transform(parts[0])
    return Composite(tuple(surfaces), tuple(points), space, parts[0].shape, transform, info=info)


@singledispatch
def _surfaces_of(part: Any) -> tuple[Sequence[Surface], Sequence[np.ndarray]]:
    """A part as surfaces, and the points at which each is evaluated."""
    if not isinstance(part, Model) or part.engine is None:
        raise ValueError(_WHAT_PARTS_ARE)
    return [Surface.of([part.engine])], [np.zeros((1, 0))]


@_surfaces_of.register
def _(part: Composite) -> tuple[Sequence[Surface], Sequence[np.ndarray]]:
    return part.surfaces, part.points


def _transform(part: Model) -> str | None:
    return "log" if part.is_logarithmic else None


def _by_name(space: Space, theta: Float[np.ndarray, "n d"]) -> dict[str, np.ndarray]:
    return dict(zip(space.names, theta.T, strict=True))


def fit_aligned(
    space: Space,
    theta: Parameters,
    y: Float[ArrayLike, "n *rows m"],
    x: Float[ArrayLike, " m"],
    transform: str | None = None,
    *,
    positions: Float[ArrayLike, " n"] | None = None,
    **options: Any,
) -> Composite:
    """`jaxemu.fit` for outputs with a peak or wiggles that slide along their last axis.

    The outputs are emulated in a coordinate that moves with the feature. The model predicts them
    at the points `x` again.

    Args:
        x: The increasing coordinate of that axis. For a feature that stretches, give its logarithm.
        positions: The feature's x in each run. By default cross-correlation finds it.
        options: Those of `fit`, except `noise` and `baseline`, which belong to the unmoved grid.
    """
    theta = checked_design(space, theta)
    y = checked_outputs(y, transform)
    spline = Spline(x)
    if y.ndim < 2 or (len(y), y.shape[-1]) != (len(theta), len(spline.nodes)) or y.shape[-1] < 4:
        raise ValueError(
            f"The outputs must have shape ({len(theta)}, ..., {len(spline.nodes)}): one for each "
            f"run, with the four or more points of x last; got {y.shape}."
        )
    if unmoved := {"noise", "baseline"} & set(options):
        raise ValueError(f"fit_aligned takes no {' or '.join(sorted(unmoved))}.")
    curves = np.log(y) if transform == "log" else y
    alignment = Alignment.fit(space, theta, locate(x, curves) if positions is None else positions)
    shifts = alignment.shift(_by_name(space, np.vstack([theta, space.corners()])))
    if np.ptp(shifts) > np.ptp(spline.nodes):
        raise ValueError("The feature moves by more than the range of x, so it cannot be aligned.")
    axis = Axis(spline, alignment).covering(shifts)
    # Resample each run at the points where the aligned nodes fall in that run.
    runs = zip(spline.coefficients(curves), axis.nodes(_by_name(space, theta)), strict=True)
    aligned = np.array([coefficients @ spline.matrix(nodes).T for coefficients, nodes in runs])
    emulator = fit(space, theta, np.exp(aligned) if transform else aligned, transform, **options)
    surface = Surface.of([emulator], columns=axis)
    points = spline.nodes[None]
    return Composite((surface,), (points,), space, y.shape[1:], transform, info=emulator.info)


def _check_part(index: int, part: Any, first: Any, corners: dict[str, np.ndarray]) -> None:
    if (part.shape, _transform(part)) != (first.shape, _transform(first)):
        raise ValueError(
            f"Part {index} has shape {part.shape} and transform {_transform(part)!r}, but part 0 "
            f"has {first.shape} and {_transform(first)!r}."
        )
    if unknown := [name for name in part.space.names if name not in corners]:
        raise ValueError(f"Part {index}: {unknown_name(unknown[0], list(corners))}")
    try:
        part.space.stack({name: corners[name] for name in part.space.names})
    except ValueError as error:
        raise ValueError(f"Part {index} does not cover the domain: {error}") from None
