"""`jaxemu design`"""

from pathlib import Path
from typing import Annotated

import typer

import jaxemu
from jaxemu.cli.common import Overwrite, RangesFile, Seed, check_output, say


def main(
    ranges: RangesFile,
    runs: Annotated[int, typer.Option("--runs", "-n", help="How many runs, or how many more.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", help="A .csv, .txt, .ecsv, .fits, .h5 or .npz table.")
    ] = Path("design.csv"),
    kind: Annotated[
        str, typer.Option(help="hypercube, symmetric, orthogonal, array or sobol.")
    ] = "hypercube",
    criterion: Annotated[
        str, typer.Option(help="maximin, distance, projection, entropy, imse or none.")
    ] = "maximin",
    search: Annotated[str, typer.Option(help="anneal or columnwise.")] = "anneal",
    strength: Annotated[int, typer.Option(help="Of an orthogonal array: 2 or 3.")] = 2,
    restarts: Annotated[int, typer.Option(help="Searches, of which the best is kept.")] = 1,
    effort: Annotated[float, typer.Option(help="Multiplies the length of a search.")] = 1.0,
    augment: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Propose the runs that cut this model's error most."),
    ] = None,
    extend: Annotated[
        Path | None,
        typer.Option(
            metavar="DESIGN",
            help="With --augment: write this design first, so that its campaign can go on.",
        ),
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Choose the parameters of each simulation.

    \b
    jaxemu design ranges.toml --runs 37
    jaxemu design ranges.toml --runs 10 --augment model.npz --extend design.csv -o more.csv
    """
    check_output(out, overwrite)
    if extend and not augment:
        raise ValueError("--extend needs --augment MODEL, which chooses the new runs.")

    import numpy as np

    from jaxemu.tables.ranges import read_ranges
    from jaxemu.tables.read import read_design
    from jaxemu.tables.write import write_table, writer_for

    writer_for(out)
    space = read_ranges(ranges).space
    earlier = read_design(extend, space.names) if extend else np.empty((0, len(space.names)))
    if augment:
        model = jaxemu.load(augment)
        proposed = jaxemu.design.augment(model, runs, seed)
        theta = space.stack(dict(zip(model.space.names, proposed.T, strict=True)))
    else:
        theta = jaxemu.design.generate(
            space,
            runs,
            seed,
            kind=kind,
            criterion=None if criterion == "none" else criterion,
            search=search,
            strength=strength,
            restarts=restarts,
            effort=effort,
        )
    write_table(out, dict(zip(space.names, np.concatenate([earlier, theta]).T, strict=True)))
    after = f", after the {len(earlier)} of {extend}" if extend else ""
    say(f"Wrote {runs} runs of {len(space.names)} parameters to {out}{after}.")
