"""From opened sources to `Runs`, for a fit and for a test set alike.

Each source's outputs are read with their gaps, their noise and their axes, and in their own units.
The sources are then joined.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxemu.cli.axes import Grids, plain_axes, power_axes, require_listed, wavenumbers_of
from jaxemu.cli.common import Kind, is_numbers, parse_axis, say
from jaxemu.cli.layouts import Data
from jaxemu.cli.runs import NAMES, Runs, concatenated, flat_names, join_outputs, join_runs
from jaxemu.cli.selection import LN_OF_BASE, Selection, from_stored
from jaxemu.cli.sources import Part, Source
from jaxemu.core.space import Space
from jaxemu.emulator.runs import checked_noise
from jaxemu.tables.column_names import is_error, without_logarithm
from jaxemu.tables.grids import (
    Arrays,
    Coordinate,
    differing_run,
    is_grid,
    is_padding,
    same_in_each_run,
)
from jaxemu.tables.read import Table, listing
from jaxemu.tables.text import is_missing, parse_number

_USUAL_PLACEHOLDERS = (-99.0, -999.0, -9999.0, -99999.0, -1e30, -1e99)
_FLOAT32_ROUNDING = 1e-6
_UNCLEAR_NOISE = "{} could be the noise of each run or of each output. Give one for every value."


class Reader(NamedTuple):
    """What to read from each source. `choose` gives the names of a source's outputs."""

    space: Space
    kind: Kind
    selection: Selection
    transform: str | None
    choose: Callable[[Part], list[str]]
    mean: str | None = None

    def read(self, groups: Sequence[Sequence[Part]], onto: np.ndarray | None = None) -> Runs:
        """The runs of all the groups that have any value. `onto` is the grid to bring them to."""
        runs = join_runs([self._of_group(group) for group in groups])
        if len(groups) > 1:
            say(f"The {len(groups)} DATA are joined as more runs, {len(runs.theta)} in all.")
        if self.kind != "realizations":
            runs = runs.rectangular(self.transform, onto)
        elif runs.grids is not None and differing_run(runs.grids) is not None:
            raise ValueError(
                f"The mocks in {runs.source} have different {runs.x_name}. Put them on one grid, "
                "or pass --coordinate none if their bins are the same."
            )
        if self.kind == "power":
            runs = runs.taken(np.argsort(runs.axes[0].values), -2)
            runs = runs.taken(np.argsort(np.asarray(runs.x)), -1)
        runs = runs.rows(np.array([not np.isnan(values).all() for values in runs.arrays["y"]]))
        if not runs.numbers:
            raise ValueError(f"No run in {runs.source} has a value that can be used.")
        if runs.left_out:
            absent = listing([str(number) for number in runs.left_out])
            warnings.warn(f"Left out, with no outputs in {runs.source}: {absent}.", stacklevel=1)
        return runs

    def _of_group(self, parts: Sequence[Part]) -> Runs:
        """The outputs of sources that hold the same runs."""
        sources = [part.source for part in parts]
        redshifts = _redshift_of_each(sources, self.selection.z)
        suites = [self._of_part(part, z) for part, z in zip(parts, redshifts, strict=True)]
        if len(parts) == 1 and not sources[0].field:
            return suites[0]
        labels = listing([source.label for source in sources])
        say(f"Joined as more outputs of the same runs: {sources[0].field} = {labels}.")
        if self.kind == "power":
            joined = concatenated(suites, self.space, self.transform, axis=-2)
            if is_numbers(str(self.selection.z)) and sources[0].redshift is None:
                _require_growth(joined, labels)
            return joined
        if self.kind == "plain":
            return join_outputs(suites, sources, self.space, self.transform)
        if self.kind == "covariance":
            raise ValueError("Covariances in several files cannot be joined as more outputs.")
        # More outputs of a mock make a longer data vector.
        bins = [replace(own, grids=None, axes=[]) for own in suites]
        return concatenated(bins, self.space, self.transform, axis=-1)

    def _of_part(self, part: Part, z: str | None) -> Runs:
        source, data = part
        selection = self.selection._replace(
            outputs=self.choose(part),
            k=self.selection.k and source.filled(self.selection.k),
            z=z,
            coordinate=self.selection.coordinate and source.filled(self.selection.coordinate),
        )
        arrays = {"y": _values(data, selection.outputs, selection)}
        if source.noise is not None:
            arrays = _with_noise(data, arrays["y"], source.filled(source.noise), selection)
        if self.mean is not None:
            arrays["mean"] = _values(data, data.choose([self.mean]), selection)
        if self.kind == "power" and selection.outputs == ["power"] and "linear" in data.names:
            arrays["linear"] = _values(data, ["linear"], selection)

        names = selection.outputs
        if selection.stored_as in LN_OF_BASE:
            names = [*map(without_logarithm, names)]
        name = names[0] if len(names) == 1 and not data.is_unnamed(names[0]) else ""
        runs = Runs(data.source, data.theta, data.runs, list(data.left_out), arrays, name, [])
        if self.kind == "power":
            runs = _as_spectra(runs, data, selection)
        elif self.kind == "realizations":
            runs = _as_mocks(runs, data, selection)
        else:
            runs = _with_axes(runs, data, selection, names)
        _require_usable(runs, self.transform, selection)
        return runs


def _redshift_of_each(sources: Sequence[Source], given: str | None) -> list[str | None]:
    """The --z of each source: from its name, or else its share of the redshifts that were typed."""
    if given is None:
        return [None] * len(sources)
    named = [source.redshift for source in sources if source.redshift is not None]
    if not (named or (len(sources) > 1 and is_numbers(given))):
        return [source.filled(given) for source in sources]
    typed = np.ravel(parse_axis(given, "--z")) if is_numbers(given) else np.array(named)
    if len(typed) != len(sources):
        raise ValueError(f"--z has {len(typed)} redshifts, for {len(sources)} files.")
    if named:
        listed = {"the files' names": np.sort(named)}
        require_listed("--z", [np.sort(typed)], listed, sources[0].path)
    return [repr(float(z)) for z in named or typed]


def _require_growth(runs: Runs, labels: str) -> None:
    """Snapshots are numbered forward in time, so typed redshifts are easily in the wrong order."""
    z = np.array(runs.axes[0].values)
    power = np.ma.masked_invalid(np.log(runs.stacked("y")))[:, z.argsort()]
    if (np.ma.mean(np.ma.diff(power, axis=1), axis=(0, 2)) > 0).any():
        raise ValueError(
            f"The power rises with redshift, if --z follows the files in the order {labels}. Give "
            "it in that order. If it is right, put the redshifts in the files' names, as {z}."
        )


def _values(data: Data, names: Sequence[str], selection: Selection) -> Arrays:
    """Each run's values of these arrays, with NaN for those that are missing."""
    marks = [own for own in selection.missing if not is_missing(own)]  # NaN and none add nothing
    placeholders = [number for own in marks if (number := parse_number(own)) is not None]
    placeholders += [-np.inf] * selection.allows_minus_infinity
    masks = [data.each_run(data.choose([own])) for own in marks if parse_number(own) is None]

    def with_gaps(run: int, values: np.ndarray) -> np.ndarray:
        is_gap = np.zeros(np.shape(values), bool)
        for placeholder in placeholders:
            is_gap |= np.isclose(values, placeholder, rtol=_FLOAT32_ROUNDING, atol=0)
        for mask in masks:
            is_gap |= mask[run] != 0
        return np.where(is_gap, np.nan, np.asarray(values, float))

    stored = [with_gaps(run, values) for run, values in enumerate(data.each_run(names))]
    if "none" not in selection.missing:
        _refuse_placeholders(data.source, stored)
        unused = [name for name in data.names if "mask" in name.casefold() and name not in names]
        if unused and not masks:
            raise ValueError(
                f"{data.source} holds {unused[0]!r}. If that is true where a value is missing, "
                f"pass --missing {unused[0]}. If not, pass --missing none."
            )
    return [from_stored(values, selection.stored_as) for values in stored]


def _refuse_placeholders(source: str, values: Arrays) -> None:
    """A value such as -999, far below all the others, would be fitted as if it were data."""
    flat = np.concatenate([np.ravel(own) for own in values])
    flat = flat[np.isfinite(flat)]
    lowest = flat.min(initial=0)
    is_usual = np.isclose(lowest, _USUAL_PLACEHOLDERS, rtol=_FLOAT32_ROUNDING).any()
    if is_usual and flat[flat > lowest].min(initial=0) > lowest / 2:
        raise ValueError(
            f"{source} holds {lowest:g}, far below its other values. If that marks a missing "
            f"value, pass --missing {lowest:g}. If not, pass --missing none."
        )


def _with_noise(data: Data, y: Arrays, given: str, selection: Selection) -> dict[str, Arrays]:
    """The outputs, and the standard deviation of each. A value with infinite noise is missing."""
    noise: Arrays
    is_relative = given.endswith("%") and is_numbers(given[:-1])
    if is_numbers(given) or is_relative:
        number = parse_axis(given.removesuffix("%"), "--noise")
        noise = [number / 100 if is_relative else number] * len(y)
    elif data.has(given):
        names = data.choose([given])
        is_vector = len(names) == 1 and data.is_bare_vector(names[0])
        if is_vector and y[0].shape[-1:] == (data.design_rows,):
            raise ValueError(_UNCLEAR_NOISE.format(given))
        noise = (
            data.each_run(names) if data.is_for_each_run(names[0]) else data.axis_of_each_run(given)
        )
    elif Path(given).is_file() or "{" in given:
        noise = _noise_in_file(data, given, selection.outputs, y[0].shape)
    else:
        raise ValueError(
            f"--noise {given} is no number or file, and {data.source} has no such array. "
            f"It has {listing(data.names) or 'only a bare one'}."
        )
    values = []
    deviations = []
    for run, own, stated in zip(data.runs, y, noise, strict=True):
        try:
            as_one_run = np.asarray(stated)[None] if np.ndim(stated) else stated
            std = np.asarray(checked_noise(as_one_run, own[None], None))[0]
        except ValueError as error:
            reason = str(error).replace("run 0", f"run {run}")
            raise ValueError(f"With --noise {given}: {reason}") from None
        values.append(np.where(np.isinf(std), np.nan, own))
        if is_relative or selection.stored_as in LN_OF_BASE:
            std = std * abs(own) * (1.0 if is_relative else LN_OF_BASE[str(selection.stored_as)])
        deviations.append(np.where(np.isfinite(std), std, 0.0))
    return {"y": values, "noise": deviations}


def _noise_in_file(data: Data, path: str, outputs: Sequence[str], shape: tuple[int, ...]) -> Arrays:
    """Each run's noise, from a file that is laid out like DATA or that holds one run's for all."""
    if "{" not in path and (shared := _noise_of_all_runs(Table(path), shape)) is not None:
        if len(shared) != data.design_rows:
            return [shared] * len(data.runs)
        if shared.ndim == 1:
            raise ValueError(_UNCLEAR_NOISE.format(path))
    companion = data.companion(path)
    is_alike = all(name in companion.names for name in outputs) and outputs != [""]
    names = outputs if is_alike else companion.choose([])
    return data.in_own_order(companion, companion.each_run(names))


def _noise_of_all_runs(table: Table, shape: tuple[int, ...]) -> np.ndarray | None:
    """The file's array, if it has the shape of one run's outputs or of their last axis."""
    if table.is_unnamed:
        values = table.whole()
    else:
        names = table.others(())
        names = [*filter(is_error, names)] or [n for n in names if not is_grid(n, table[n])]
        values = table[names[0]] if len(names) == 1 and not table.labels(()) else None
    return values if values is not None and values.shape in (shape, shape[-1:]) else None


def _with_axes(runs: Runs, data: Data, selection: Selection, names: list[str]) -> Runs:
    """The runs with the coordinates and the names that their files give."""
    y = runs.arrays["y"]
    grids, axes = plain_axes(data, y, selection, skipped_axes=0)
    are_numbers = all(parse_number(name) is not None for name in names)
    if len(names) > 1 and not (are_numbers and grids):
        axes = [*axes, Coordinate(NAMES, -y[0].ndim, names)]
    runs = replace(runs, axes=axes)
    return runs if grids is None else _on_grids(runs, grids)


def _as_mocks(runs: Runs, data: Data, selection: Selection) -> Runs:
    """Each run as (realizations, bins). A single data vector is one realization."""
    y = runs.arrays["y"]
    if len(selection.outputs) > 1:  # the bins are columns
        y = [own.T for own in y]
    mocks = [np.atleast_2d(own) for own in y]
    runs = replace(runs, arrays={**runs.arrays, "y": mocks})
    if len(selection.outputs) > 1:
        return runs
    grids, axes = plain_axes(data, y, selection, skipped_axes=y[0].ndim - 1)
    runs = replace(runs, axes=axes)
    return runs if grids is None else _on_grids(runs, grids)


def _as_spectra(runs: Runs, data: Data, selection: Selection) -> Runs:
    """Each run as (nz, nk), up to `k_max`."""
    k, redshifts = power_axes(data, runs.arrays["y"], selection)
    # With a column for each wavenumber and a row for each redshift, the columns came first.
    are_rows = len(selection.outputs) > 1 and data.has(str(selection.z))
    are_rows &= not data.has(wavenumbers_of(data, selection))
    arrays: dict[str, list[np.ndarray]] = {key: [] for key in runs.arrays}
    grids = []
    slices = []
    for row, number in enumerate(runs.numbers):
        for key, each in runs.arrays.items():
            values = each[row].T if are_rows else each[row]
            try:
                own_k, own_z, table = _as_table(k.arrays[row], redshifts[row], values)
            except ValueError as error:
                raise ValueError(f"In {runs.source}, run {number}: {error}") from None
            kept = ~(own_k > (selection.k_max or np.inf))
            arrays[key].append(table[:, kept])
        grids.append(own_k[kept])
        slices.append(own_z)
    if not any(map(len, grids)):
        raise ValueError(f"--k-max {selection.k_max:g} leaves none of the k in {runs.source}.")
    z = same_in_each_run("z", slices, runs.numbers)
    runs = replace(runs, arrays=arrays, axes=[Coordinate("z", -2, z.tolist())])
    return _on_grids(runs, Grids("k", grids))


def _as_table(k: np.ndarray, z: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """One run's k, z and values (nz, nk), also from the long columns z, k and P."""
    if len(z) > 1 and np.ptp(z) == 0:  # a column repeats the one redshift
        z = z[:1]
    if values.shape in ((len(z), len(k)), (len(z) * len(k),)):
        return k, z, values.reshape(len(z), len(k))
    if not values.shape == k.shape == z.shape:
        raise ValueError(
            f"the spectra have shape {values.shape}, but {len(z)} redshifts and {len(k)} "
            f"wavenumbers need {(len(z), len(k))}."
        )
    z, rows, counts = np.unique(z, return_inverse=True, return_counts=True)
    k, columns = np.unique(k, return_inverse=True)
    if len(k) > counts.max():
        raise ValueError(
            "each redshift has its own k. Give each a file, as in 'pk_{run}_z{z}.txt'."
        )
    if len(set(zip(rows, columns, strict=True))) < len(values):
        raise ValueError("two rows have the same z and k.")
    table = np.full((len(z), len(k)), np.nan)
    table[rows, columns] = values
    return k, z, table


def _on_grids(runs: Runs, grids: Grids) -> Runs:
    """The runs with the coordinate of their last axis, without the points that only pad it."""
    for number, values, grid in zip(runs.numbers, runs.arrays["y"], grids.arrays, strict=True):
        if grid.shape != values.shape[-1:]:
            raise ValueError(
                f"In {runs.source}, run {number} has {values.shape[-1]} values for {len(grid)} "
                f"points of {grids.name}. Write nan for those that are missing."
            )
    if differing_run(grids.arrays) is None:
        return replace(runs, x_name=grids.name, grids=[grids.arrays[0]] * len(grids.arrays))
    kept = [~is_padding(grid) for grid in grids.arrays]
    arrays = {
        key: [values[..., own] for values, own in zip(each, kept, strict=True)]
        for key, each in runs.arrays.items()
    }
    points = [grid[own] for grid, own in zip(grids.arrays, kept, strict=True)]
    runs = replace(runs, arrays=arrays, x_name=grids.name, grids=points)
    return runs.rows(np.array([len(grid) > 0 for grid in points]))


def _require_usable(runs: Runs, transform: str | None, selection: Selection) -> None:
    """Refuse an infinite value, and under a logarithm one that is not positive, by its place."""
    for row, values in enumerate(runs.arrays["y"]):
        unusable = np.isinf(values) | ((values <= 0) & (transform == "log"))
        if not unusable.any():
            continue
        place = unusable.argmax()
        value = values.flat[place]
        grid = [] if runs.grids is None else [Coordinate(runs.x_name, -1, runs.grids[row].tolist())]
        name = flat_names(runs.name or "output", values.shape, grid + runs.axes)[place]
        rule = "Outputs must be finite." if np.isinf(value) else "It has no logarithm."
        advice = f"If it marks an empty bin or a missing value, pass --missing {value:g}."
        if selection.stored_as in LN_OF_BASE:
            advice = (
                f"Is it stored as {selection.stored_as}? If it is a placeholder, pass --missing."
            )
        elif -min(map(abs, _USUAL_PLACEHOLDERS)) < value < 0 and value % 1:
            advice = "If the file holds logarithms already, pass --stored-as log10 or ln."
        raise ValueError(
            f"In {runs.source}, run {runs.numbers[row]} has {name} = {value:g}. {rule} {advice}"
        )
