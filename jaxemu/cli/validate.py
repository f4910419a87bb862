"""`jaxemu validate`"""

from pathlib import Path
from typing import Annotated

import typer

import jaxemu
from jaxemu.cli.common import (
    DesignFile,
    FileUnits,
    ModelName,
    Noise,
    Outputs,
    Overwrite,
    Redshifts,
    Wavenumbers,
    check_output,
    say,
)


def main(
    model: ModelName,
    out: Annotated[Path, typer.Option("--out", "-o", help="The report.")] = Path("report.html"),
    test: Annotated[
        str | None,
        typer.Option(
            metavar="DATA", help="Runs that the fit never saw, in any form that fit reads."
        ),
    ] = None,
    design: DesignFile = None,
    output: Outputs = None,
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
    if test is None and (design or output or k or z or units or noise):
        raise ValueError(
            "--design, --output, --k, --z, --units and --noise describe --test, which is missing."
        )

    from jaxemu.cli.held_out import read_test_set
    from jaxemu.cli.selection import Selection
    from jaxemu.report import write_report

    fitted = jaxemu.load(model)
    runs = scatter = None
    if test is not None:
        given = Selection(output or [], k, z)
        runs, scatter = read_test_set(fitted, test, design, given, units, noise)
    title = f"Report on {Path(model).name}"
    verdict = write_report(fitted, out, test=runs, test_noise=scatter, folds=folds, title=title)
    print(*verdict, sep="\n")
    say(f"Wrote {out}.")
    if strict and any(finding.status == "warning" for finding in verdict):
        raise typer.Exit(3)
