"""`Runs`: the outputs that a command has read, and how those of several files become one array."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxemu.cli.common import say
from jaxemu.cli.sources import Source, same_points
from jaxemu.core.space import Space
from jaxemu.fitting.suite import on_one_grid
from jaxemu.tables.grids import Arrays, Coordinate, difference, differing_run
from jaxemu.tables.read import listing

NAMES = "output_names"  # the "coordinate" of an axis that runs over named outputs


@dataclass(frozen=True)
class Runs:
    """Runs with their outputs in the outputs' own units, and NaN where a value is missing."""

    source: str
    theta: Float[np.ndarray, "n d"]
    numbers: list[int]  # by which messages and reports call the runs
    left_out: list[int]
    # Each run's outputs `y`, with any `noise`, `linear` spectrum or `mean` of its mocks
    arrays: Mapping[str, Arrays]
    name: str  # of the output, if it is one array that has a name
    axes: list[Coordinate]  # all that is known of the axes, apart from x
    x_name: str = ""
    grids: Arrays | None = None  # each run's x, the coordinate of the last axis
    is_resampled: bool = False

    @property
    def x(self) -> np.ndarray | None:
        """The first run's grid, which after `rectangular` is that of all."""
        return None if self.grids is None else self.grids[0]

    @property
    def coordinates(self) -> list[Coordinate]:
        last = [] if self.x is None else [Coordinate(self.x_name, -1, self.x.tolist())]
        return last + self.axes

    @property
    def output_names(self) -> list[Any] | None:
        """The name of each output, if they are named one by one."""
        if self.arrays["y"][0].ndim == 0:
            return [self.name] if self.name else None
        named = (own.values for own in self.axes if own.name == NAMES and own.axis == -1)
        return next(named, None) if self.arrays["y"][0].ndim == 1 else None

    def stacked(self, key: str) -> Any:
        """One of the `arrays` as (n, *shape), or None if it was not read."""
        return np.asarray(self.arrays[key], float) if key in self.arrays else None

    def missing_values(self) -> str:
        """How many values are missing, in words. It is empty if none is."""
        gaps = [int(np.isnan(values).sum()) for values in self.arrays["y"]]
        total = sum(values.size for values in self.arrays["y"])
        share = f"{sum(gaps):,} of {total:,} values ({100 * sum(gaps) / total:.3g}%)"
        return f"{share} are missing, in {np.count_nonzero(gaps)} runs" if any(gaps) else ""

    def rectangular(self, transform: str | None, onto: np.ndarray | None = None) -> "Runs":
        """The same runs on one grid: `onto`, or else the one that `jaxemu.fit` would choose."""
        if self.grids is None:
            return self._of_one_shape()
        if differing_run([*self.grids] if onto is None else [onto, *self.grids]) is None:
            return replace(self, grids=[self.grids[0]] * len(self.grids))._of_one_shape()
        count = len(self.grids)
        arrays: dict[str, Any] = dict(self.arrays)
        rising = None if onto is None else np.sort(onto)
        x, arrays["y"], noise = on_one_grid(
            count, self.grids, arrays["y"], arrays.get("noise"), transform, rising
        )
        if noise is not None:
            arrays["noise"] = noise
        if "linear" in arrays:
            arrays["linear"] = on_one_grid(count, self.grids, arrays["linear"], None, "log", x)[1]
        if onto is not None:
            order = np.searchsorted(x, onto)
            arrays = {key: np.asarray(values)[..., order] for key, values in arrays.items()}
            x = onto
        say(
            f"{self.source}: the runs are brought from their own {self.x_name} to one grid of "
            f"{len(x)} points, from {x.min():.4g} to {x.max():.4g}."
        )
        axes = [own for own in self.axes if own.axis not in (-1, None)]
        return replace(self, arrays=arrays, grids=[x] * count, axes=axes, is_resampled=True)

    def _of_one_shape(self) -> "Runs":
        shapes = [values.shape for values in self.arrays["y"]]
        if odd := [place for place, shape in enumerate(shapes) if shape != shapes[0]]:
            raise ValueError(
                f"In {self.source}, run {self.numbers[0]} has shape {shapes[0]}, but run "
                f"{self.numbers[odd[0]]} has {shapes[odd[0]]}. It is unclear which values are "
                "missing: write nan for them, or give each run's grid with --coordinate."
            )
        return self

    def rows(self, chosen: np.ndarray) -> "Runs":
        """The runs that a mask chooses. The others are left out."""
        kept = np.flatnonzero(chosen).tolist()
        return replace(
            self,
            theta=self.theta[kept],
            numbers=[self.numbers[row] for row in kept],
            left_out=sorted([*self.left_out, *(self.numbers[r] for r in np.flatnonzero(~chosen))]),
            arrays={key: [values[row] for row in kept] for key, values in self.arrays.items()},
            grids=None if self.grids is None else [self.grids[row] for row in kept],
        )

    def taken(self, places: Int[np.ndarray, " kept"], axis: int) -> "Runs":
        """Only these places along an axis of the outputs, in this order."""
        axes = [
            own._replace(values=[own.values[i] for i in places]) if own.axis == axis else own
            for own in self.axes
        ]
        arrays = {
            key: [values.take(places, axis) for values in each] for key, each in self.arrays.items()
        }
        if axis != -1 or self.grids is None:
            return replace(self, arrays=arrays, axes=axes)
        return replace(self, arrays=arrays, axes=axes, grids=[own[places] for own in self.grids])

    def aligned(self, axes: Sequence[Coordinate], other: str) -> "Runs":
        """The runs with their outputs in the order of the `axes` of the `other` runs.

        Raises ValueError if an axis that both know holds other things.
        """
        runs = self
        for theirs, ours in itertools.product(axes, self.axes):
            is_same_axis = ours.axis == theirs.axis and (ours.axis or ours.name == theirs.name)
            are_words = [isinstance(own.values[0], str) for own in (ours, theirs)]
            if not is_same_axis or are_words[0] != are_words[1] or ours.values == theirs.values:
                continue
            if not are_words[0]:
                values = [np.array(own.values) for own in (ours, theirs)]
                if differing_run(values) is not None:
                    raise ValueError(
                        f"The runs in {self.source} have other {theirs.name} than {other}: "
                        f"{difference(*values)}. Put all runs on one grid."
                    )
            elif ours.axis and set(ours.values) == set(theirs.values):
                runs = runs.taken(np.array([*map(ours.values.index, theirs.values)]), ours.axis)
        return runs


def join_runs(suites: Sequence[Runs]) -> Runs:
    """The runs of each, one after another. Numbers that are taken go on after the highest."""
    first, *others = suites
    for runs in others:
        if set(runs.arrays) != set(first.arrays) or (runs.grids is None) != (first.grids is None):
            raise ValueError(
                f"{first.source} and {runs.source} do not hold the same things: one has a "
                "coordinate or an array that the other lacks."
            )
        ours, theirs = (_names_of_outputs(own) for own in (first, runs))
        if ours and theirs and ours != theirs:
            raise ValueError(
                f"{first.source} and {runs.source} hold other runs, so they need the same outputs, "
                f"but only one has {listing(sorted(ours ^ theirs), 5)}."
            )
    suites = [first, *(runs.aligned(first.axes, f"those in {first.source}") for runs in others)]
    numbers: list[int] = []
    left_out: set[int] = set()
    for runs in suites:
        shift = max([*numbers, *left_out]) + 1 if set(numbers) & set(runs.numbers) else 0
        numbers += [number + shift for number in runs.numbers]
        left_out |= {number + shift for number in runs.left_out}
    grids = [grid for runs in suites for grid in runs.grids or ()]
    return replace(
        first,
        source=listing([runs.source for runs in suites], 3),
        theta=np.concatenate([runs.theta for runs in suites]),
        numbers=numbers,
        left_out=sorted(left_out - set(numbers)),
        arrays={key: [own for runs in suites for own in runs.arrays[key]] for key in first.arrays},
        grids=grids or None,
        is_resampled=any(runs.is_resampled for runs in suites),
    )


def _names_of_outputs(runs: Runs) -> set[str]:
    names = {str(name) for own in runs.axes if own.name == NAMES for name in own.values}
    return names or {runs.name} - {""}


def join_outputs(
    suites: Sequence[Runs], sources: Sequence[Source], space: Space, transform: str | None
) -> Runs:
    """The outputs of the same runs together. A run that a file lacks is missing there.

    Outputs of one form get a new first axis. Any others are put side by side, each with a name.
    """
    first = suites[0]
    is_one_form = all(_form(runs) == _form(first) for runs in suites)
    if not is_one_form:
        named = [
            _flattened(runs.rectangular(transform), source.label)
            for runs, source in zip(suites, sources, strict=True)
        ]
        return concatenated(_with_distinct_names(named, sources), space, transform, axis=-1)
    axis = -first.arrays["y"][0].ndim - 1
    are_numbers = all(source.number is not None for source in sources)
    are_names = len({runs.name for runs in suites} - {""}) == len(suites)
    slices = []
    for runs, source in zip(suites, sources, strict=True):
        if are_numbers:
            place = Coordinate(source.field, axis, [source.number])
        else:
            place = Coordinate(NAMES, axis, [runs.name if are_names else source.label])
        aligned = runs.aligned(first.axes, f"those in {first.source}")
        arrays = {key: [own[None] for own in each] for key, each in aligned.arrays.items()}
        slices.append(replace(aligned, arrays=arrays, axes=[place, *aligned.axes]))
    joined = concatenated(slices, space, transform, axis)
    if not (are_numbers and axis == -1):
        return replace(joined, name=first.name if are_numbers else "")
    place, *axes = joined.axes  # one number in each file makes a curve
    grids = [np.array(place.values)] * len(joined.theta)
    return replace(joined, axes=axes, x_name=place.name, grids=grids)


def _form(runs: Runs) -> tuple[Any, ...]:
    """What outputs must share to be stacked. With a coordinate, their lengths may differ."""
    shape = runs.arrays["y"][0].shape
    names = {name for own in runs.axes if own.name == NAMES for name in own.values}
    return (shape, names) if runs.grids is None else (shape[:-1], names, runs.x_name)


def concatenated(suites: Sequence[Runs], space: Space, transform: str | None, axis: int) -> Runs:
    """The outputs of the same runs, joined along an axis that each has a coordinate for."""
    first = suites[0]
    source = listing([runs.source for runs in suites], 3)
    if any(set(runs.arrays) != set(first.arrays) for runs in suites):
        raise ValueError(
            f"Only some of {source} have {listing(sorted(set(first.arrays) - {'y'}))}."
        )
    x = _common_x(suites, transform)
    suites = [runs.rectangular(transform, x) for runs in suites]
    theta, numbers, places = _all_runs(suites, space)
    arrays = {}
    for key in first.arrays:
        blocks = [runs.stacked(key) for runs in suites]
        filled = [np.full((len(theta), *block.shape[1:]), np.nan) for block in blocks]
        for whole, block, rows in zip(filled, blocks, places, strict=True):
            whole[rows] = block
        arrays[key] = list(np.concatenate(filled, axis))
    values = [v for runs in suites for own in runs.axes if own.axis == axis for v in own.values]
    return replace(
        suites[0],
        source=source,
        theta=theta,
        numbers=numbers,
        left_out=sorted({number for runs in suites for number in runs.left_out} - set(numbers)),
        arrays=arrays,
        axes=[own._replace(values=values) if own.axis == axis else own for own in suites[0].axes],
        grids=None if x is None else [x] * len(theta),
        is_resampled=any(runs.is_resampled for runs in suites),
    )


def _common_x(suites: Sequence[Runs], transform: str | None) -> np.ndarray | None:
    """The grid that `jaxemu.fit` would choose for all the runs of all the suites."""
    grids = [grid for runs in suites for grid in runs.grids or ()]
    if not grids or differing_run(grids) is None:
        return next(iter(grids), None)
    extremes = [max(grids, key=len), min(grids, key=np.min), max(grids, key=np.max)]
    return on_one_grid(3, extremes, [np.ones(len(grid)) for grid in extremes], None, transform)[0]


def _all_runs(suites: Sequence[Runs], space: Space) -> tuple[np.ndarray, list[int], list[Any]]:
    """The parameters and the number of every run, and the place among them of each suite's runs."""
    theta = suites[0].theta
    numbers = list(suites[0].numbers)
    places = []
    for runs in suites:
        # Runs with several seeds repeat their parameters, so their order or numbers come first.
        by_number = {number: row for row, number in enumerate(numbers)}
        rows = np.array([by_number.get(number, -1) for number in runs.numbers])
        if (rows < 0).any() or not np.array_equal(theta[rows], runs.theta):
            rows = same_points(space.to_unit(runs.theta), space.to_unit(theta))
        new = np.flatnonzero(rows < 0)
        if len(set(rows[rows >= 0])) < len(rows) - len(new):
            raise ValueError(
                f"{runs.source} has several runs at the same parameters, and it is unclear which "
                f"runs of {suites[0].source} they are. Number them alike, in a column called run."
            )
        rows[new] = len(theta) + np.arange(len(new))
        theta = np.concatenate([theta, runs.theta[new]])
        own = [runs.numbers[row] for row in new]
        shift = max(numbers) + 1 if set(own) & set(numbers) else 0
        numbers += [number + shift for number in own]
        places.append(rows)
    return theta, numbers, places


def _flattened(runs: Runs, label: str) -> Runs:
    """The outputs in one row, each named as in xi[r=0.5]."""
    names = flat_names(runs.name or label, runs.arrays["y"][0].shape, runs.coordinates)
    arrays = {key: [own.ravel() for own in each] for key, each in runs.arrays.items()}
    return replace(runs, arrays=arrays, name="", axes=[Coordinate(NAMES, -1, names)], grids=None)


def _with_distinct_names(suites: Sequence[Runs], sources: Sequence[Source]) -> Sequence[Runs]:
    """Put each file's label before the names of its outputs, if two files share a name."""
    names = [name for runs in suites for name in runs.axes[0].values]
    if len(set(names)) == len(names):
        return suites
    return [
        replace(
            runs, axes=[Coordinate(NAMES, -1, [f"{own.label}:{n}" for n in runs.axes[0].values])]
        )
        for runs, own in zip(suites, sources, strict=True)
    ]


def flat_names(
    name: str, shape: tuple[int, ...], coordinates: Sequence[Coordinate], ending: str = ""
) -> list[str]:
    """A name for each output, such as mass, y[x=0.1] or P[0,k=2]. `ending` precedes the bracket."""
    by_axis = {own.axis: own for own in coordinates}  # so names outweigh x, which comes first
    names = []
    for index in np.ndindex(shape):
        words = []
        steps = []
        for axis, place in enumerate(index, -len(shape)):
            if (own := by_axis.get(axis)) is None:
                steps.append(str(place))
            elif own.name == NAMES:
                words.append(own.values[place])
            else:
                steps.append(f"{own.name}={own.values[place]:.9g}")
        names.append((":".join(words) or name) + ending + (f"[{','.join(steps)}]" if steps else ""))
    return names
