"""`jaxemu validate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import jaxemu
from jaxemu.cli.common import (
    Coordinate,
    DesignFiles,
    FileUnits,
    Join,
    Missing,
    ModelName,
    Noise,
    Outputs,
    Overwrite,
    Redshifts,
    StoredAs,
    Wavenumbers,
    XStoredAs,
    check_output,
    say,
)


def main(
    model: ModelName,
    out: Annotated[Path, typer.Option("--out", "-o", help="The report.")] = Path("report.html"),
    test: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DATA",
            help="Runs that the fit never saw, in any form that it reads. Repeatable.",
        ),
    ] = None,
    design: DesignFiles = None,
    join: Join = None,
    output: Outputs = None,
    stored_as: StoredAs = None,
    missing: Missing = None,
    coordinate: Coordinate = None,
    x_stored_as: XStoredAs = None,
    k: Wavenumbers = None,
    z: Redshifts = None,
    units: FileUnits = None,
    noise: Noise = None,
    folds: Annotated[
        int | None, typer.Option(min=2, help="Also validate by this many new fits.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 3 if the verdict holds a warning.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Check a model on held-out runs, and write an HTML report.

    \b
    jaxemu validate model.npz
    jaxemu validate model.npz --test test_runs --folds 5
    """
    check_output(out, overwrite)
    described = (
        design,
        join,
        output,
        stored_as,
        missing,
        coordinate,
        x_stored_as,
        k,
        z,
        units,
        noise,
    )
    if not test and any(described):
        raise ValueError("Options such as --design and --noise describe --test, which is missing.")

    from jaxemu.cli.held_out import read_test_set
    from jaxemu.cli.selection import Selection
    from jaxemu.cli.sources import find_sources
    from jaxemu.report import write_report

    fitted = jaxemu.load(model)
    runs = scatter = None
    if test:
        given = Selection(
            output or [], k, z, None, coordinate, stored_as, x_stored_as, missing or ()
        )
        sources = find_sources(test, design or [], noise or [])
        runs, scatter = read_test_set(fitted, sources, join, given, units)
    title = f"Report on {Path(model).name}"
    verdict = write_report(
        fitted, out, test=runs, test_noise=scatter, folds=folds, layout=_layout(fitted), title=title
    )
    print(*verdict, sep="\n")
    say(f"Wrote {out}.")
    if strict and any(finding.status == "warning" for finding in verdict):
        raise typer.Exit(3)


def _layout(model: Any) -> Any:
    """The report's axes under the names in the fit's files, or None if the model knows them all."""
    from jaxemu.cli.runs import flat_names
    from jaxemu.cli.selection import Record
    from jaxemu.report import Layout

    record = Record.of(model.info)
    if not record.coordinates or record.selection.k or model.output_name != "output":
        return None
    layout = Layout.of(model)._replace(y_label=record.name or "output")
    if layout.is_apart:
        return layout
    leading = [
        own._replace(axis=own.axis + 1) for own in record.coordinates if own.axis and own.axis < -1
    ]
    if leading:
        slices = flat_names("", model.shape[:-1], leading)
        layout = layout._replace(
            slices=tuple(name.strip("[]") if name[0] == "[" else name for name in slices)
        )
    return layout if model.x is None else layout._replace(x_label=record.coordinates[0].name)
