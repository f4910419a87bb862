"""The axes of one source's outputs: as typed, in a file of their own, or among its arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxemu.cli.common import is_numbers, parse_axis, say
from jaxemu.cli.layouts import FIRST_COLUMN, Data
from jaxemu.cli.selection import Selection, from_stored
from jaxemu.tables.column_names import (
    is_coordinate,
    is_redshift,
    is_wavenumber,
    without_logarithm,
)
from jaxemu.tables.grids import (
    Arrays,
    Coordinate,
    DifferentGridsError,
    counts_rows,
    difference,
    differing_run,
    is_even,
    is_grid,
    is_ordered,
    on_axes,
)
from jaxemu.tables.read import Table, listing
from jaxemu.tables.text import parse_number

_TYPING_ERROR = 1e-3  # the relative difference that typing few digits can make


class Grids(NamedTuple):
    """A coordinate in each run. Runs that share it hold the same array."""

    name: str
    arrays: Arrays

    def from_stored(self, stored_as: str | None) -> "Grids":
        """The coordinate itself, if the files hold its logarithm."""
        name = "x" if self.name in ("", FIRST_COLUMN) else self.name
        if stored_as in (None, "plain"):
            return Grids(name, self.arrays)
        arrays = [from_stored(own, stored_as) for own in self.arrays]
        return Grids(without_logarithm(name), arrays)


def plain_axes(
    data: Data, y: Arrays, selection: Selection, skipped_axes: int
) -> tuple[Grids | None, list[Coordinate]]:
    """The coordinate of the outputs' last axis, if they have one, and those of their others."""
    given = selection.coordinate
    shape = y[0].shape[skipped_axes:]
    if given == "none" or not shape:
        return None, []
    if given is not None and (is_numbers(given) or not data.has(given)):
        grids = given_axis(data, given, "--coordinate", selection.x_stored_as)
        if len(grids.arrays[0]) == shape[-1] or differing_run(grids.arrays) is not None:
            return grids, data.leading_coordinates(selection.outputs)
        if len({own.shape for own in y}) > 1 or len(grids.arrays[0]) != shape[-1] + 1:
            raise ValueError(
                f"--coordinate {given} has {len(grids.arrays[0])} values, but run {data.runs[0]} "
                f"of {data.source} has outputs of shape {shape}."
            )
        say("--coordinate has one value more than the outputs, so is taken for the edges of bins.")
        return None, on_axes({grids.name: grids.arrays[0]}, shape)
    try:
        found = data.grid(selection.outputs, given, skipped_axes) or in_header(selection.outputs)
    except DifferentGridsError as error:
        if skipped_axes or not _are_own_grids(error, y, is_named=given is not None):
            raise
        grids = Grids(error.name, error.arrays).from_stored(selection.x_stored_as)
        return grids, data.leading_coordinates(selection.outputs)
    for own in found:
        # A coordinate that was named belongs to the last axis, even if another has its length.
        is_last = own.axis == -1 or (given is not None and len(own.values) == shape[-1])
        if is_last and len(set(own.values)) == len(own.values):
            grids = Grids(own.name, [np.array(own.values)] * len(y))
            others = data.leading_coordinates(selection.outputs) if given else found
            return grids.from_stored(selection.x_stored_as), [o for o in others if o is not own]
    return None, found


def in_header(outputs: Sequence[str]) -> list[Coordinate]:
    """Names of columns that are numbers, as in "run,0.1,0.2", are a grid."""
    numbers = np.array([*map(parse_number, outputs)], dtype=float)
    is_one = len(numbers) > 1 and np.isfinite(numbers).all() and not counts_rows(numbers)
    return [Coordinate("x", -1, numbers.tolist())] if is_one else []


def _are_own_grids(error: DifferentGridsError, y: Arrays, is_named: bool) -> bool:
    """Whether an array that differs between the runs is surely the coordinate of the last axis.

    A first column with no telling name might be a further output, unless its steps are even or its
    length varies.
    """
    grids = error.arrays
    if any(grid.shape != values.shape[-1:] for grid, values in zip(grids, y, strict=True)):
        return False
    if is_named:
        return True
    if all(values.shape.count(values.shape[-1]) > 1 for values in y):
        return False
    if any(len(set(grid[grid > 0])) < np.count_nonzero(grid > 0) for grid in grids):
        return False
    is_ragged = len({len(grid) for grid in grids}) > 1
    is_one_curve = y[0].ndim == 1 and all(is_even(np.sort(own)) for own in grids)
    return is_coordinate(error.name) or is_ragged or is_one_curve


def given_axis(data: Data, given: str, option: str, stored_as: str | None = None) -> Grids:
    """The axis that an option gives: as numbers, as the name of an array, or as a file."""
    if is_numbers(given):
        values = np.ravel(parse_axis(given, option, logarithmic=option == "--k"))
        return Grids("x", [values] * len(data.runs))
    if data.has(given) or data.has_array(given):
        name = data.choose([given])[0] if data.has(given) else given
        grids = Grids(name, [np.ravel(own) for own in data.axis_of_each_run(given)])
    elif Path(given).is_file() or "{" in given:
        grids = _in_file(data, given)
    else:
        raise ValueError(
            f"For {option}: {given!r} is no file, and {data.source} has no such array. "
            f"It has {listing(data.names) or 'only a bare one'}."
        )
    return grids.from_stored(stored_as)


def _in_file(data: Data, path: str) -> Grids:
    """An axis in a file of its own: one for all the runs, or one for each, laid out like DATA."""
    if "{" not in path and (shared := _one_axis(Table(path))) is not None:
        return Grids(shared[0], [shared[1]] * len(data.runs))
    companion = data.companion(path)
    names = companion.choose([], has_grid=False)
    arrays = data.in_own_order(companion, companion.each_run(names))
    return Grids(names[0] if len(names) == 1 else "", [np.ravel(own) for own in arrays])


def _one_axis(table: Table) -> tuple[str, np.ndarray] | None:
    """The name and values of the one axis in a file, or None if it has one for each run."""
    if table.is_unnamed:
        return ("", values) if (values := table.whole()) is not None and values.ndim == 1 else None
    names = [name for name in table.others(()) if len(table.shape(name)) == 1]
    if len(names) > 1:
        names = [name for name in names if is_grid(name, table[name])]
        names = [] if len({name.rstrip("0123456789") for name in names}) < len(names) else names[:1]
    if not names:
        return None
    # A title above a single column reads as its name.
    return names[0] if is_coordinate(names[0]) else "", table[names[0]]


def power_axes(data: Data, y: Arrays, selection: Selection) -> tuple[Grids, Arrays]:
    """A power spectrum's wavenumbers and redshifts in each run."""
    header = in_header(selection.outputs)
    if header and not data.has(str(selection.k)) and selection.k == "k":
        k = Grids("k", [np.array(header[0].values)] * len(y)).from_stored(selection.x_stored_as)
    else:
        given = wavenumbers_of(data, selection)
        _require_unlogged(given, selection.x_stored_as, "--x-stored-as")
        k = given_axis(data, given, "--k", selection.x_stored_as)
    for name in selection.outputs:
        _require_unlogged(name, selection.stored_as, "--stored-as")
    if np.nanmin(k.arrays[0]) < 0 and is_ordered(k.arrays[0]):
        raise ValueError(
            f"The wavenumbers start at {np.nanmin(k.arrays[0]):.4g}. If they are logarithms, pass "
            "--x-stored-as log10 or ln, and for the spectra --stored-as."
        )
    redshifts = given_axis(data, str(selection.z), "--z").arrays
    z = redshifts[0]
    if is_numbers(str(selection.z)) or not data.has(str(selection.z)):
        _require_listed_z(data, selection, z, len(k.arrays[0]))
    if is_numbers(str(selection.k)) and selection.coordinate != "none":
        _require_listed_k(data, selection, k.arrays[0], len(z))
    return Grids("k", k.arrays), redshifts


def wavenumbers_of(data: Data, selection: Selection) -> str:
    """--k. Its default stands for any array that is called after wavenumbers, or a first column."""
    if selection.k != "k" or data.has("k"):
        return str(selection.k)
    others = (name for name in [*filter(is_wavenumber, data.names), FIRST_COLUMN] if data.has(name))
    return next(others, "k")


def _require_unlogged(name: str, stored_as: str | None, option: str) -> None:
    if stored_as is None and without_logarithm(name) != name and not Path(name).is_file():
        raise ValueError(f"{name} seems to be a logarithm. Pass {option} log10, ln or plain.")


def _require_listed_k(data: Data, selection: Selection, k: np.ndarray, redshifts: int) -> None:
    """Wavenumbers that were typed must be those that the files hold."""
    listed = {
        own.name: from_stored(np.array(own.values), selection.x_stored_as)
        for own in data.coordinates(selection.outputs)
        if is_wavenumber(own.name) or own.name == FIRST_COLUMN
    }
    require_listed("--k", [k, np.tile(k, redshifts)], listed, data.source)


def _require_listed_z(data: Data, selection: Selection, z: np.ndarray, wavenumbers: int) -> None:
    if selection.coordinate == "none":
        return
    names = [name for name in data.names if is_redshift(name) and name not in selection.outputs]
    listed = {name: data.shared(name) for name in names}
    if len(z) == 1:  # a column may repeat it
        listed = {name: np.unique(values) for name, values in listed.items()}
    require_listed("--z", [z, np.repeat(z, wavenumbers)], listed, data.source)


def require_listed(
    option: str, forms: list[np.ndarray], listed: dict[str, np.ndarray], source: str
) -> None:
    """If the files list an axis that was also typed, the two must agree.

    `forms` are the typed axis, and the same as a column of a long table of z, k and P.
    """
    offset = int(option == "--z")  # redshifts are compared as 1 + z
    pairs = [
        (name, form, values.ravel())
        for name, values in listed.items()
        for form in forms
        if values.size == form.size
    ]
    if pairs and all(differing_run([a + offset, b + offset], _TYPING_ERROR) for _, a, b in pairs):
        name, typed, values = pairs[0]
        raise ValueError(
            f"{option} differs from {name} in {source}: {difference(typed, values)}. "
            f"Leave {option} out, or name that array with it."
        )
