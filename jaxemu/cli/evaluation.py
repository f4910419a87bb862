"""For `jaxemu predict`: the points, what to compute at each, and the rows that result."""

import dataclasses
import itertools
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
from jaxemu.cli.selection import Record
from jaxemu.core.model import Model
from jaxemu.core.progress import progress as progress_bar
from jaxemu.cosmo.power.function import PowerFunction
from jaxemu.tables.read import Table, listing
from jaxemu.tables.write import Block, Headings

_NAMES = "output_names"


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
    model: Any, k: str | None, z: str | None, units: str | None, linear: bool, errors: bool
) -> Target:
    """What `jaxemu predict` computes for this model with these options."""
    if k or z or units or linear:
        raise ValueError("--k, --z, --units and --linear need a power spectrum; this is not one.")
    name, axes, places = _as_fitted(model, model.output_name)
    names = [name, "std"] if errors else [name]
    target = Target(model, names, axes, places, {}, Record.of(model.info).fixed)
    return dataclasses.replace(target, headings=_headings(target))


@target_of.register
def _of_spectrum(
    pk: PowerFunction, k: str | None, z: str | None, units: str | None, linear: bool, errors: bool
) -> Target:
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


def _as_fitted(model: Any, name: str) -> tuple[str, dict[str, np.ndarray], dict[int, str]]:
    """The output's name, and `Target`'s axes and places, as the files of the fit gave them."""
    if name != "output":  # a covariance's rows and columns are numbered
        return name, {}, {}
    record = Record.of(model.info)
    known: list[tuple[str, Any, list[Any]]] = list(record.coordinates)
    if len(outputs := record.selection.outputs) > 1:
        known.insert(0, (_NAMES, -len(model.shape), outputs))
    elif outputs not in ([], [""], ["0"], ["std"]):
        name = outputs[0]
    sizes: dict[int | None, int] = dict(enumerate(model.shape, -len(model.shape)))
    axes = {}
    places = {}
    for own, axis, values in known:
        # A model that was mapped to another shape has lost its coordinates.
        if sizes.pop(axis, None) == len(values) and own not in (name, "std"):
            axes[own or "x"] = np.array(values)
            places[axis] = own or "x"
    return name, axes, places


def _headings(target: Target) -> Headings:
    """Column names from the fit's files, such as mass and mass_std, or y[x=0.1]."""
    if not target.places:
        return {}
    outputs = target.axes[_NAMES].tolist() if _NAMES in target.axes else target.names[:1]
    steps = []
    for axis in range(int(_NAMES in target.axes) - len(target.model.shape), 0):
        if name := target.places.get(axis):
            steps.append([f"{name}={value:.9g}" for value in target.axes[name]])
        else:
            steps.append([str(index) for index in range(target.model.shape[axis])])
    places = [f"[{','.join(place)}]" if place else "" for place in itertools.product(*steps)]
    return {
        column: [output + ending + place for output in outputs for place in places]
        for column, ending in zip(target.names, ("", "_std"), strict=False)
    }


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
        names = [name for name in known if name in table] or list(known[:1])
        rows = table.shape(names[0])
        others = [name for name in table.others(known) if table.shape(name) == rows]
        # While a parameter is left to its default, any other column might be meant for it.
        complete = all(name in table or name in self.constants for name in known)
        passed_over = _passed_over(table, others, model, target) if complete else set()
        names += [name for name in others if name not in passed_over]
        label = next((name for name in table.labels(known) if name in table.names), None)
        names += [label] if label is not None and table.shape(label) == rows else []
        self.columns = dict(zip(names, table.columns(names), strict=True))
        self.count = len(self.columns[names[0]])
        if not self.count:
            raise ValueError(f"{table.path} holds no rows.")
        if label is not None and (numbers := self.columns.pop(label, None)) is not None:
            whole = (numbers % 1 == 0).all() and abs(numbers).max() < 2**53
            self.labels = {label or "row": numbers.astype(int) if whole else numbers}

    def pieces(self, target: Target) -> Iterator[tuple[int, np.ndarray]]:
        """The first row of each piece, and its parameters as the model takes them."""
        for start in range(0, self.count, CHECKED_ROWS):
            piece = {name: c[start : start + CHECKED_ROWS] for name, c in self.columns.items()}
            with counting_from(start):
                theta = target.model.stack(piece | self.constants)
            yield start, np.atleast_2d(theta)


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
            axes["name" if name == _NAMES else name] = target.axes[name]
        else:
            axes["index" + f"_{axis + count}" * (count > 1)] = np.arange(values.shape[axis])
    places = np.meshgrid(*axes.values(), indexing="ij")
    columns = zip([*axes, *target.names], [*places, *values], strict=True)
    return {name: column.ravel() for name, column in columns}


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
