"""For `jaxemu fit --baseline`: models of cheaper runs, checked against the runs to be fitted."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np

import jaxemu
from jaxemu.cli.runs import NAMES, Runs
from jaxemu.cli.selection import Record
from jaxemu.cosmo.power.fit import BASELINES
from jaxemu.cosmo.power.spectrum import PowerSpectrum
from jaxemu.tables.grids import difference, differing_run
from jaxemu.tables.read import listing


def baseline_of(given: Sequence[str], runs: Runs, units: str | None) -> Any:
    """The `baseline` of `jaxemu.fit`, or of `fit_power` if there are `units`."""
    if formulae := [name for name in given if name in ("auto", "none", *BASELINES)]:
        if len(given) > 1:
            raise ValueError(f"--baseline {formulae[0]} stands alone. Only models can be several.")
        if units is None and formulae != ["none"]:
            raise ValueError(f"--baseline {formulae[0]} goes with --kind power.")
        return None if formulae == ["none"] else formulae[0]
    models = [_on_grid_of(jaxemu.load(name), name, runs, units) for name in given]
    if not models:
        return None if units is None else "auto"
    return models if len(models) > 1 else models[0]


@singledispatch
def _on_grid_of(model: Any, name: str, runs: Runs, units: str | None) -> Any:
    """The model as a baseline of these runs. The fit itself interpolates along the last axis."""
    known = {own.axis: own for own in Record.of(model.info).coordinates if own.axis is not None}
    for ours in runs.axes:
        theirs = known.get(ours.axis) if ours.axis is not None else None
        if theirs is None or theirs.values == ours.values:
            continue
        if NAMES not in (ours.name, theirs.name):
            values = [np.array(own.values) for own in (theirs, ours)]
            if differing_run(values) is not None:
                raise ValueError(
                    f"{name} has other {ours.name} than the runs: {difference(*values)}."
                )
        elif set(theirs.values) & set(ours.values):
            raise ValueError(
                f"{name} has the outputs {listing(theirs.values, 8)}, but the runs have "
                f"{listing(ours.values, 8)}. Choose the same, in that order, with --output."
            )
    return model


@_on_grid_of.register
def _(pk: PowerSpectrum, name: str, runs: Runs, units: str | None) -> Any:
    if units is None:
        raise ValueError(f"{name} is a power spectrum, so the runs need --kind power.")
    return pk
