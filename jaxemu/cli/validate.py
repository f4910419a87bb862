"""`jaxemu validate`"""

from pathlib import Path
from typing import Annotated

import typer

from jaxemu.cli.common import (
    DesignFile,
    FileUnits,
    ModelName,
    Outputs,
    Overwrite,
    Redshifts,
    Wavenumbers,
    check_output,
    say,
)


def validate(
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
    noise: Annotated[
        str | None,
        typer.Option(help="The test runs' standard deviation: a number or an array's name."),
    ] = None,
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
    from jaxemu.loading import load
    from jaxemu.report import write_report

    fitted = load(model)
    runs, scatter = None, None
    if test is not None:
        runs, scatter = read_test_set(fitted, test, design, output or [], k, z, units, noise)
    title = f"Report on {Path(model).name}"
    verdict = write_report(fitted, out, test=runs, test_noise=scatter, folds=folds, title=title)
    print(*verdict, sep="\n")
    say(f"Wrote {out}.")
    if strict and any(finding.status == "warning" for finding in verdict):
        raise typer.Exit(3)
