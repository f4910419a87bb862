"""`jaxemu predict`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

import jaxemu
from jaxemu.cli.common import ModelName, Overwrite, Units, check_output, say


def main(
    model: ModelName,
    values: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=VALUE]...", help="One point, or values for every row."),
    ] = None,
    table: Annotated[Path | None, typer.Option(help="Many points, one in each row.")] = None,
    x: Annotated[
        str | None,
        typer.Option("--x", help="Other points of the coordinate: a list, or FIRST:LAST:COUNT."),
    ] = None,
    k: Annotated[
        str | None, typer.Option("--k", help="Power: a list, or FIRST:LAST:COUNT in ln k.")
    ] = None,
    z: Annotated[
        str | None, typer.Option("--z", help="Power: a list, or FIRST:LAST:COUNT.")
    ] = None,
    units: Units = None,
    linear: Annotated[bool, typer.Option("--linear", help="Power: the linear spectrum.")] = False,
    errors: Annotated[bool, typer.Option("--errors", help="Add the error bars, as std.")] = False,
    float64: Annotated[bool, typer.Option("--float64", help="Use double precision.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", help="A .csv, .txt, .ecsv, .fits, .h5 or .npz.  [default: print CSV]"
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Evaluate a model at one point, or at each row of a table.

    One point gives a row for each output; a table gives a row for each point. Without --k and
    --z, a power spectrum is given at its own wavenumbers and its lowest redshift.

    \b
    jaxemu predict coyote omega_m=0.14 omega_b=0.022 n_s=0.96 sigma_8=0.8 --k 0.1,1 --z 0
    jaxemu predict model.npz a=1 b=2 --x 0.1:5:50
    jaxemu predict model.npz --table points.csv --errors --out predictions.h5
    """
    import jax

    from jaxemu.cli.evaluation import Points, at_each_row, at_one_point, target_of
    from jaxemu.tables.write import BlockTable, writer_for

    if out is not None:
        check_output(out, overwrite)
        writer_for(out)
    fitted = jaxemu.load(model)
    float64 |= fitted.needs_float64 or not fitted.fits_float32
    with jax.enable_x64(float64):
        target = target_of(fitted, x, k, z, units, linear, errors)
        points = Points(fitted, target, values or [], table)
        if table is None:
            rows = BlockTable([at_one_point(target, points)])
        else:
            blocks = at_each_row(target, points, progress=out is not None)
            rows = BlockTable(blocks, target.axes, target.headings)
        if out is None:
            sys.stdout.writelines(rows.text(","))
        else:
            rows.write(out)
            say(f"Wrote {out}.")
