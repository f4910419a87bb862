"""For `jaxemu predict`: the points, what to compute at each, and the rows that result."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import singledispatch
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.batch import CHECKED_ROWS, counting_from, stream
from jaxemu.cli.common import parse_axis, parse_pairs
from jaxemu.cli.parameters import name_columns
from jaxemu.cli.runs import NAMES, flat_names
from jaxemu.cli.selection import Record
from jaxemu.core.model import Model
from jaxemu.core.progress import progress as progress_bar
from jaxemu.cosmo.power.function import PowerFunction
from jaxemu.emulator.coordinate import is_logarithmic_axis
from jaxemu.tables.grids import Coordinate
from jaxemu.tables.read import Table, listing
from jaxemu.tables.write import Block, Headings


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """What to compute at each point, and how to label it."""

    model: Model
    names: list[str]  # of the value and, if it is wanted, of its error
    axes: dict[str, np.ndarray]  # the known coordinates of the model's shape
    places: dict[int, str]  # the coordinate on each axis, counted from the last, which is -1
    headings: Headings
    held: Mapping[str, Any]  # values that every training run had, which the model does not check

    def __call__(self, theta: Float[Any, "n d"]) -> Float[Array, "n names *shape"]:
        if len(self.names) == 1:
            return self.model(theta)[:, None]
        prediction = self.model.predict(theta)
        return jnp.stack([prediction.mean, prediction.std], axis=1)


@singledispatch
def target_of(
    model: Any,
    x: str | None,
    k: str | None,
    z: str | None,
    units: str | None,
    linear: bool,
    errors: bool,
) -> Target:
    """What `jaxemu predict` computes for this model with these options."""
    if k or z or units or linear:
        raise ValueError("--k, --z, --units and --linear need a power spectrum; this is not one.")
    record = Record.of(model.info)
    name = model.output_name
    if name == "output" and record.name not in ("", "0", "std"):
        name = record.name
    coordinates = _coordinates(model, record, taken=(name, "std"))
    if x is not None:
        if model.x is None:
            raise ValueError(
                "This model has no coordinate. Give `jaxemu fit` one with --coordinate."
            )
        points = np.ravel(parse_axis(x, "--x", logarithmic=is_logarithmic_axis(model.x)))
        coordinates[-1] = coordinates[-1]._replace(values=points.tolist())
        model = model.at(points)
    names = [name, "std"] if errors else [name]
    axes = {own.name: np.array(own.values) for own in coordinates.values()}
    places = {axis: own.name for axis, own in coordinates.items()}
    if (labels := model.output_names) is not None and model.shape:
        axes[NAMES] = np.array(labels)
    headings = {}
    for column, ending in zip(names, ("", "_std"), strict=False):
        if labels is not None:
            headings[column] = [label + ending for label in labels]
        elif coordinates:
            headings[column] = flat_names(name, model.shape, [*coordinates.values()], ending)
    return Target(model, names, axes, places, headings, record.fixed)


@target_of.register
def _of_spectrum(
    pk: PowerFunction,
    x: str | None,
    k: str | None,
    z: str | None,
    units: str | None,
    linear: bool,
    errors: bool,
) -> Target:
    if x is not None:
        raise ValueError("A power spectrum takes its points as --k and --z, not --x.")
    units = units or "1/Mpc"
    if k is None and units != pk.units:
        raise ValueError(f"This model's own k is in {pk.units}. Give --k, or those --units.")
    own_k, own_z = pk.own_grid
    axes = {
        "z": own_z[0] if z is None else parse_axis(z, "--z"),
        "k": own_k if k is None else parse_axis(k, "--k", logarithmic=True),
    }
    model = pk.at(axes["k"], axes["z"], units, linear)
    name = "linear" if linear else model.output_name
    return Target(model, [name, "std"] if errors else [name], axes, {-2: "z", -1: "k"}, {}, {})


def _coordinates(model: Any, record: Record, taken: Sequence[str]) -> dict[int, Coordinate]:
    """The coordinate of each axis that has one, from the model or from the files of its fit."""
    if model.output_name != "output":  # a covariance's rows and columns are numbered
        return {}
    known = [own._replace(name=own.name or "x") for own in record.coordinates]
    if len(outputs := record.selection.outputs) > 1:
        known.append(Coordinate(NAMES, -len(model.shape), outputs))
    sizes: dict[int | None, int] = dict(enumerate(model.shape, -len(model.shape)))
    found: dict[int, Coordinate] = {}
    for own in known:
        # A model that was mapped to another shape has lost its coordinates.
        fits = own.axis is not None and sizes.get(own.axis) == len(own.values)
        if fits and own.name not in taken:
            found.setdefault(own.axis or 0, own)
    if model.x is not None:
        named = (own.name for own in known if own.axis == -1 and own.name not in (NAMES, *taken))
        found[-1] = Coordinate(next(named, "x" if "x" not in taken else "at"), -1, model.x.tolist())
    return dict(sorted(found.items()))


class Points:
    """Columns from a table, and values from the command line that hold in every row."""

    def __init__(self, model: Any, target: Target, pairs: Sequence[str], path: Path | None) -> None:
        self.constants = {n: _number(n, v) for n, v in parse_pairs(pairs, "NAME=VALUE").items()}
        self.columns: dict[str, np.ndarray] = {}
        self.labels: dict[str, np.ndarray] = {}
        self.count = 1
        if path is not None:
            self._read(Table(path, model.space.names), model, target)
        elif not self.constants:
            raise ValueError(f"Give NAME=VALUE for {', '.join(model.space.names)}, or a --table.")
        if twice := [name for name in self.columns if name in self.constants]:
            raise ValueError(f"{twice[0]} is both in {path} and on the command line.")

    def _read(self, table: Table, model: Any, target: Target) -> None:
        """Read the parameters. Unknown columns are kept, for the model to convert or refuse."""
        known = model.space.names
        if table.unnamed_columns and not any(name in table for name in known):
            self._name_columns(table, known, Record.of(model.info))
        names = [name for name in known if name in table] or list(known[:1])
        rows = table.shape(names[0])
        others = [name for name in table.others(known) if table.shape(name) == rows]
        # While a parameter is left to its default, any other column might be meant for it.
        complete = all(name in table or name in self.constants for name in known)
        passed_over = _passed_over(table, others, model, target) if complete else set()
        names += [name for name in others if name not in passed_over]
        self.columns = dict(zip(names, table.columns(names), strict=True))
        self.count = len(self.columns[names[0]])
        if not self.count:
            raise ValueError(f"{table.path} holds no rows.")
        for label in [name for name in table.labels(known) if table.shape(name) == rows][:1]:
            self.labels = {label or "row": _labels(table, label)}

    def _name_columns(self, table: Table, known: Sequence[str], record: Record) -> None:
        """Without a header, a table is read as the fit's design was, or in the model's order."""
        if len(record.columns) == table.unnamed_columns:
            table.name_columns(record.columns)
            return
        order = [name for name in record.columns if name in known] or [*record.order] or [*known]
        if not record.columns and order != [*known]:
            raise ValueError(
                f"{table.path} has no header, and may be in the design's order, {listing(order)}, "
                f"or in the model's, {listing(known)}. Add a header."
            )
        order = [name for name in order if name not in self.constants]
        name_columns(table, order)
        warnings.warn(f"{table.path} has no header, so is read as {listing(order)}.", stacklevel=1)

    def pieces(self, target: Target) -> Iterator[tuple[int, np.ndarray]]:
        """The first row of each piece, and its parameters as the model takes them."""
        for start in range(0, self.count, CHECKED_ROWS):
            piece = {name: c[start : start + CHECKED_ROWS] for name, c in self.columns.items()}
            with counting_from(start):
                theta = target.model.stack(piece | self.constants)
            yield start, np.atleast_2d(theta)


def _labels(table: Table, column: str) -> np.ndarray:
    """A column that numbers or names the points, to stand beside their predictions."""
    if column in table.word_columns:
        return np.array(table.words(column))
    numbers = table[column]
    whole = (numbers % 1 == 0).all() and abs(numbers).max() < 2**53
    return numbers.astype(int) if whole else numbers


def _passed_over(table: Table, others: list[str], model: Any, target: Target) -> set[str]:
    """The columns that stood beside the parameters in the fit, and play no part in the model."""
    record = Record.of(model.info)
    values = {**record.unused, **target.held}
    own = set(others) - set(table.others([*values, *record.selection.outputs]))
    for name, value in values.items():
        if table.contradicts(name, value):
            raise ValueError(
                f"Every training run had {name} = {value}, but {table.path} has other values."
            )
    if unused := [name for name in others if name in own and name in record.unused]:
        warnings.warn(f"Unused, as in the fit: {listing(unused)} of {table.path}.", stacklevel=1)
    return own


def at_one_point(target: Target, points: Points) -> Block:
    """A table with one row for each output, beside its coordinates."""
    ((_, theta),) = points.pieces(target)
    (values,) = np.asarray(target(theta))
    count = max(values.ndim - 1, len(target.places))  # a single k or z is no axis of the values
    axes = {}
    for axis in range(-count, 0):
        if name := target.places.get(axis):
            axes[name] = target.axes[name]
        else:
            axes["index" + f"_{axis + count}" * (count > 1)] = np.arange(values.shape[axis])
    columns = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    if NAMES in target.axes and NAMES not in axes:  # each output has a name, in place of an index
        places = {name: own for name, own in columns.items() if name in target.axes}
        columns = {NAMES: target.axes[NAMES]} | places
    columns |= zip(target.names, values, strict=True)
    return {"name" if name == NAMES else name: own.ravel() for name, own in columns.items()}


def at_each_row(target: Target, points: Points, progress: bool) -> Iterator[Block]:
    """One row for each point, with its parameters. Every point is checked before the first."""
    for _ in points.pieces(target):
        pass  # making a piece checks it
    given = points.labels | points.columns
    names = [f"{name}_predicted" if name in given else name for name in target.names]
    with progress_bar("Predicting", points.count, progress) as advance:
        for start, theta in points.pieces(target):
            for block in stream(target, theta, progress=False):
                rows = slice(start, start + len(block))
                results = dict(zip(names, block.swapaxes(0, 1), strict=True))
                yield {name: column[rows] for name, column in given.items()} | results
                start = rows.stop
                advance(len(block))


def _number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{name} = {text!r} is not a number.") from None
