"""`jaxemu fit`"""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jaxemu
from jaxemu.cli.common import (
    DesignFile,
    FileUnits,
    Noise,
    Outputs,
    Overwrite,
    Redshifts,
    Seed,
    Wavenumbers,
    check_output,
    parse_pairs,
    save_model,
    say,
)

Kind = Literal["plain", "power", "covariance", "realizations"]


def main(
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="A campaign's folder, a table, or files such as 'pk_{run}.txt'."
        ),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file.")] = Path("model.npz"),
    ranges: Annotated[
        Path | None, typer.Option(help="The TOML ranges, unless they came with DATA.")
    ] = None,
    design: DesignFile = None,
    output: Outputs = None,
    kind: Annotated[
        Kind | None,
        typer.Option(help="The last two make a covariance.  [default: by the output's name]"),
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Emulate the logarithm.")] = False,
    noise: Noise = None,
    coordinate: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|none", help="The array that outputs are tabulated on.  [default: found]"
        ),
    ] = None,
    k: Wavenumbers = None,
    z: Redshifts = None,
    k_max: Annotated[float | None, typer.Option(help="Power: leave out higher k.")] = None,
    units: FileUnits = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="YOURS=STANDARD", help="Power: what a parameter is. Repeatable."),
    ] = None,
    baseline: Annotated[
        Literal["auto", "halofit", "halofit-no-wiggle", "none"] | None,
        typer.Option(help="Power: the formula to divide out.  [default: auto]"),
    ] = None,
    mean: Annotated[
        str | None, typer.Option(help="Realizations: the name of their true mean's array.")
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Covariance: raise tiny negative eigenvalues.")
    ] = False,
    method: Annotated[str, typer.Option(help="auto, hmc, or map, which is quicker.")] = "auto",
    preset: Annotated[str | None, typer.Option(help="paper: the published method.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Fit an emulator to finished runs.

    \b
    jaxemu fit runs
    jaxemu fit outputs.csv --design design.csv --ranges ranges.toml --log
    jaxemu fit 'pk_{run}.txt' --design design.csv --ranges ranges.toml --output P --k k --z 0
    """
    check_output(out, overwrite)

    from jaxemu.cli.data import find_ranges, read_data
    from jaxemu.cli.selection import Record, Selection
    from jaxemu.core.stored import Info
    from jaxemu.tables.read import listing

    space, fixed = given = find_ranges(data, ranges)
    runs = read_data(data, design, given)
    spare = [name for name in (noise, mean, k, z, coordinate) if name]
    names = runs.choose(output or [], spare)
    kind = kind or ("power" if k else _kind_by_name(names, runs.names))
    _require_kind(kind, ["power"], k=k, z=z, k_max=k_max, units=units, rename=rename)
    _require_kind(kind, ["power"], baseline=baseline)
    _require_kind(kind, ["plain", "power"], log=log, noise=noise)
    _require_kind(kind, ["covariance"], repair=repair)
    _require_kind(kind, ["realizations"], mean=mean)
    selection = Selection(names, k or "k", z or "z", k_max) if kind == "power" else Selection(names)
    grid = []
    if kind == "power":
        if coordinate != "none":
            _require_kind(kind, ["plain", "covariance", "realizations"], coordinate=coordinate)
            selection.require_one_grid(runs)
        own_units = selection.units(runs, units) or "1/Mpc"
        kind_said = f"power, with k in {own_units}"
    else:
        grid = runs.grid(names, coordinate, skipped_axes=int(kind == "realizations"))
        kind_said = kind
    record = Record(selection, coordinate, grid, fixed, runs.unused(given, names))

    say(f"Fitting {listing(names, 5) or 'the outputs'} of {len(runs.theta)} runs ({kind_said}).")
    options: dict[str, Any] = {"method": method, "preset": preset, "seed": seed}
    if kind in ("plain", "power"):
        options["noise"] = None if noise is None else selection.noise(runs, noise)
    model: Any
    if kind == "plain":
        model = jaxemu.fit(space, runs.theta, selection.of(runs), "log" if log else None, **options)
    elif kind == "power":
        options |= {"units": own_units, "fixed": fixed}
        # Unless h is varied or fixed, `jaxemu run --camb` takes it from the acoustic scale.
        if {"power", "linear", "h", "A_s"} <= set(runs.names) and "h" not in space.names:
            options["fixed"] = {"h": "cmb", **fixed}
        options["baseline"] = None if baseline == "none" else baseline or "auto"
        if names == ["power"] and "linear" in runs.names:
            options["linear"] = selection.of(runs, ["linear"])
        options["names"] = parse_pairs(rename or [], "--rename YOURS=STANDARD")
        _refuse_unstated(record.unused, space, options)
        spectra = selection.of(runs)
        model = jaxemu.cosmo.fit_power(space, runs.theta, *selection.axes(runs), spectra, **options)
    else:
        if kind == "covariance":
            options |= {"matrices": selection.of(runs), "repair": repair}
        else:
            options["realizations"] = runs.each_run(names, ragged=True)
            options["mean"] = runs.each_run(runs.choose([mean])) if mean else None
        model = jaxemu.fit_covariance(space, runs.theta, **options)

    info = Info(model.info, data=record.as_info(runs))
    save_model(dataclasses.replace(model, info=info), out, overwrite)
    say(f"Wrote {out}. Check it with: jaxemu validate {shlex.quote(str(out))}")


def _kind_by_name(outputs: list[str], arrays: list[str]) -> Kind:
    """An output that is called after a kind has that kind. A spectrum also needs k and z."""
    named: list[Kind] = ["covariance", "realizations"]
    if {"k", "z"} <= set(arrays):
        named.append("power")
    return next((kind for kind in named if outputs == [kind]), "plain")


def _require_kind(kind: Kind, kinds: list[Kind], **options: Any) -> None:
    """Refuse any of these options that was given, unless `kind` is one of the `kinds`."""
    for name, value in options.items():
        if kind not in kinds and value is not None and value is not False:
            option = name.replace("_", "-")
            raise ValueError(f"--{option} goes with --kind {' or '.join(kinds)}, not {kind}.")


def _refuse_unstated(
    unused: dict[str, Any], space: "jaxemu.Space", options: dict[str, Any]
) -> None:
    """Refuse a design with a w_0, w_a or neutrino mass that the model would silently ignore."""
    from jaxemu.cosmo.quantities import DEFAULTS, MEANINGS

    stated = [options["names"].get(name, name) for name in (*space.names, *options["fixed"])]
    assumed = set(DEFAULTS) - set(map(MEANINGS.get, stated))
    for name, value in unused.items():
        if (meaning := MEANINGS.get(name, "")) in assumed and value != DEFAULTS[meaning]:
            raise ValueError(
                f"The design gives {name}, but the ranges do not, so the model would take "
                f"{meaning} = {DEFAULTS[meaning]:g}. Give {name} a range or a fixed value."
            )
