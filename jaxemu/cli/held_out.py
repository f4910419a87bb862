"""For `jaxemu validate --test`: runs read as the model's training runs were, and checked."""

import warnings
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from jaxemu.cli.axes import in_header
from jaxemu.cli.common import is_numbers, say
from jaxemu.cli.data import Form
from jaxemu.cli.layouts import FIRST_COLUMN
from jaxemu.cli.reading import Reader
from jaxemu.cli.runs import NAMES, Runs
from jaxemu.cli.selection import Record, Selection
from jaxemu.cli.sources import Part, Source, open_sources
from jaxemu.cli.units import spectrum_units
from jaxemu.core.space import Space
from jaxemu.cosmo.power.spectrum import PowerSpectrum
from jaxemu.tables.column_names import is_wavenumber
from jaxemu.tables.grids import difference, differing_run
from jaxemu.tables.ranges import Ranges
from jaxemu.tables.read import listing
from jaxemu.tables.text import parse_number

Groups = Sequence[Sequence[Part]]


def read_test_set(
    model: Any, sources: list[list[Source]], join: str | None, given: Selection, units: str | None
) -> tuple[tuple[Any, ...], Any]:
    """The runs and their noise, as `write_report` takes them. `given` has the command's options."""
    record = Record.of(model.info)
    trained = record.selection
    selection = given._replace(
        stored_as=given.stored_as or trained.stored_as,
        x_stored_as=given.x_stored_as or trained.x_stored_as,
        missing=given.missing or trained.missing,
    )
    # Ranges that are a design's extent leave some points of the same box just outside.
    space = model.space
    limits = space if record.has_own_ranges else _widened(space)
    form = Form.of(record.columns, selection)
    groups = open_sources(sources, Ranges(limits, record.fixed), form, join, space)
    runs, axes = _runs(model, groups, selection, units)
    if not (inside := space.contains(runs.theta)).all():
        outside = listing([str(number) for number in np.array(runs.numbers)[~inside]])
        if not inside.any():
            raise ValueError("Every test run lies outside the model's ranges.")
        warnings.warn(f"Left out, being outside the model's ranges: {outside}.", stacklevel=1)
        runs = runs.rows(inside)
    if gaps := runs.missing_values():
        say(f"In the test runs, {gaps}.")
    return (runs.theta, *axes, runs.stacked("y")), runs.stacked("noise")


def _widened(space: Space) -> Space:
    """A box three times as wide, about the same centre."""
    limits = space.limits.items()
    return Space({name: (2 * own.low - own.high, 2 * own.high - own.low) for name, own in limits})


@singledispatch
def _runs(
    model: Any, groups: Groups, selection: Selection, units: str | None
) -> tuple[Runs, tuple[np.ndarray, ...]]:
    """The test runs on the model's grid, and any axes that the report needs beside them."""
    if selection.k or selection.z or units:
        raise ValueError("--k, --z and --units need a power spectrum; this is not one.")
    record = Record.of(model.info)
    trained = record.selection
    record = record._replace(coordinates=record.coordinates or in_header(trained.outputs))
    found = (own.name for own in record.coordinates if own.axis == -1 and own.name != NAMES)
    if selection.coordinate is None and (name := trained.coordinate or next(found, None)):
        is_held = all(part.data.has(name) for group in groups for part in group)
        selection = selection._replace(coordinate=name if is_held or name == "none" else None)
    outputs = trained.outputs or [*(model.output_names or ())]
    reader = Reader(
        model.space,
        "plain",
        selection,
        "log" if model.is_logarithmic else None,
        lambda part: _outputs(part, selection, outputs),
    )
    runs = reader.read(groups, onto=model.x)
    if runs.x is None and record.is_resampled and model.x is not None:
        raise ValueError(
            f"The training runs had grids of their own, but {runs.source} gives none. "
            "Name it with --coordinate."
        )
    runs = runs.aligned(record.coordinates, "the training runs")
    _require_training_grid(runs, record)
    return runs, ()


@_runs.register
def _(
    pk: PowerSpectrum, groups: Groups, given: Selection, units: str | None
) -> tuple[Runs, tuple[np.ndarray, ...]]:
    record = Record.of(pk.info)
    trained = record.selection
    first = groups[0][0]
    z = trained.z if first.source.redshift is None else None
    selection = given._replace(
        k=given.k or _training_k(first, trained, record.is_resampled),
        z=given.z or z or "z",
        k_max=trained.k_max,
        coordinate=given.coordinate or trained.coordinate,
    )
    reader = Reader(
        pk.space, "power", selection, "log", lambda part: _outputs(part, given, trained.outputs)
    )
    if (stated := spectrum_units(reader, groups, units)) not in (None, pk.units):
        raise ValueError(
            f"The runs in {first.data.source} have k in {stated}, but the model was fitted in "
            f"{pk.units}. Convert their k and P."
        )
    runs = reader.read(groups)
    k = np.asarray(runs.x)
    low, high = pk.k_range
    if runs.is_resampled or record.is_resampled:  # own grids end wherever they happen to
        runs = runs.taken(np.flatnonzero((k >= low) & (k <= high)), -1)
    return runs, (np.asarray(runs.x), np.array(runs.axes[0].values))


def _training_k(test: Part, trained: Selection, had_own_grids: bool) -> str:
    """The fit's --k. A file of wavenumbers serves again only if all the runs shared them."""
    if trained.k is None or is_numbers(trained.k) or test.data.has(trained.k):
        return trained.k or "k"
    has_own = any(map(test.data.has, ("k", FIRST_COLUMN))) or any(
        map(is_wavenumber, test.data.names)
    )
    return "k" if had_own_grids or has_own else trained.k


def _outputs(test: Part, given: Selection, trained: list[str]) -> list[str]:
    """The test set's outputs. If they have the training runs' names, they come in that order."""
    data = test.data
    own = {name.casefold(): name for name in data.names} | {name: name for name in data.names}
    own |= {name: name for name in trained if name.startswith("col") and data.has(name)}
    same = [own.get(name, own.get(name.casefold())) for name in trained]
    as_before = [name for name in same if name is not None]
    # One of several files may hold only its share of the outputs.
    complete = bool(as_before) and (len(as_before) == len(trained) or bool(test.source.field))
    chosen = as_before if complete and not given.outputs else test.outputs(given)
    if complete and set(chosen) == set(as_before):
        return as_before
    # Names that are numbers, as in "run,0.1,0.2", are a grid, and are compared as one.
    are_grids = all(parse_number(name) is not None for name in (*trained, *chosen))
    if len(trained) > 1 and len(chosen) > 1 and not (are_grids or given.outputs):
        raise ValueError(
            f"The model was fitted to the columns {listing(trained, 8)}, but {data.source} has "
            f"{listing(chosen, 8)}. Name those that match with --output."
        )
    return chosen


def _require_training_grid(runs: Runs, record: Record) -> None:
    """For a model that has no x to bring the runs to: they must have the fit's grid already."""
    for trained in record.coordinates:
        if trained.name == NAMES:
            # Outputs of several kinds hold their coordinates in their names, as xi[r=1] does.
            ours, theirs = (
                sorted(name.partition("[")[2] for name in names)
                for names in (trained.values, runs.output_names or trained.values)
            )
            if ours != theirs and any(ours) and any(theirs):
                raise ValueError(f"{runs.source} is not on the training runs' grids.")
        elif trained.axis == -1 and runs.x is not None:
            x = np.array(trained.values)
            if differing_run([x, runs.x]) is not None:
                raise ValueError(
                    f"The runs in {runs.source} have other {trained.name} than the training runs: "
                    f"{difference(runs.x, x)}. Put all runs on one grid."
                )
