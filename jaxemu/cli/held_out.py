"""For `jaxemu validate --test`: runs read as the model's training runs were, and checked."""

from functools import singledispatch
from pathlib import Path
from typing import Any

import numpy as np

from jaxemu.cli.data import Data, read_data
from jaxemu.cli.selection import Record, Selection
from jaxemu.cosmo.power.spectrum import PowerSpectrum
from jaxemu.tables.grids import difference, differing_run
from jaxemu.tables.ranges import Ranges
from jaxemu.tables.read import listing
from jaxemu.tables.text import parse_number


def read_test_set(
    model: Any, source: str, design: Path | None, given: Selection, units: Any, noise: str | None
) -> tuple[tuple[Any, ...], Any]:
    """The runs and their noise, as `write_report` takes them. `given` has --output, --k and --z."""
    record = Record.of(model.info)
    data = read_data(source, design, Ranges(model.space, record.fixed))
    given = given._replace(outputs=_outputs(data, given.outputs, record.selection.outputs))
    runs, selection = _runs(model, data, given, units)
    return runs, noise and selection.noise(data, noise)


@singledispatch
def _runs(model: Any, data: Data, given: Selection, units: str | None) -> tuple[Any, Selection]:
    """The test runs, and the selection with which they were read."""
    if given.k or given.z or units:
        raise ValueError("--k, --z and --units need a power spectrum; this is not one.")
    _require_training_grid(data, given.outputs, Record.of(model.info))
    return (data.theta, given.of(data)), given


@_runs.register
def _(pk: PowerSpectrum, data: Data, given: Selection, units: str | None) -> tuple[Any, Selection]:
    record = Record.of(pk.info)
    _, k, z, k_max = record.selection
    selection = Selection(given.outputs, given.k or k or "k", given.z or z or "z", k_max)
    if record.coordinate_option != "none":
        selection.require_one_grid(data)
    if (stated := selection.units(data, units)) not in (None, pk.units):
        raise ValueError(
            f"The runs in {data.source} have k in {stated}, but the model was fitted in "
            f"{pk.units}. Convert their k and P."
        )
    return (data.theta, *selection.axes(data), selection.of(data)), selection


def _outputs(data: Data, patterns: list[str], trained: list[str]) -> list[str]:
    """The test set's outputs. If they have the training runs' names, they come in that order."""
    own = {name.casefold(): name for name in data.names} | {name: name for name in data.names}
    same = [own.get(name, own.get(name.casefold())) for name in trained]
    as_before = [name for name in same if name is not None]
    complete = bool(trained) and len(as_before) == len(trained)
    chosen = as_before if complete and not patterns else data.choose(patterns)
    if complete and set(chosen) == set(as_before):
        return as_before
    if len(trained) < 2 or len(chosen) < 2:
        return chosen
    # Names that are numbers, as in "run,0.1,0.2", are a grid.
    ours, theirs = (
        np.array([*map(parse_number, names)], dtype=float) for names in (trained, chosen)
    )
    are_grids = np.isfinite(ours).all() and np.isfinite(theirs).all()
    mismatched = differing_run([ours, theirs]) is not None if are_grids else not patterns
    if mismatched:
        advice = "Put all runs on one grid" if are_grids else "Name those that match with --output"
        raise ValueError(
            f"The model was fitted to the columns {listing(trained, 8)}, but {data.source} has "
            f"{listing(chosen, 8)}. {advice}."
        )
    return chosen


def _require_training_grid(data: Data, outputs: list[str], record: Record) -> None:
    """Each coordinate of the fit must be the same in the test runs, if their files hold it."""
    if record.coordinate_option == "none":
        return
    all_named = record.coordinates and all(own.name in data.names for own in record.coordinates)
    found = [] if all_named else data.coordinates(outputs)
    by_axis = {own.axis: own for own in found if own.axis is not None}
    for trained in record.coordinates:
        if trained.name in data.names:
            values = np.ravel(data.shared(trained.name))
        elif trained.axis in by_axis:
            values = np.array(by_axis[trained.axis].values)
        else:
            continue
        if differing_run([np.array(trained.values), values]) is not None:
            raise ValueError(
                f"The runs in {data.source} have other {trained.name} than the training runs: "
                f"{difference(values, np.array(trained.values))}. Put all runs on one grid."
            )
