"""`jaxemu fit`"""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxemu
from jaxemu.cli.common import (
    Coordinate,
    DesignFiles,
    FileUnits,
    Join,
    Kind,
    Missing,
    Noise,
    Outputs,
    Overwrite,
    Redshifts,
    Seed,
    StoredAs,
    Wavenumbers,
    XStoredAs,
    check_output,
    is_numbers,
    parse_pairs,
    save_model,
    say,
)

if TYPE_CHECKING:
    from jaxemu.cli.reading import Reader
    from jaxemu.cli.runs import Runs
    from jaxemu.cli.selection import Record
    from jaxemu.cli.sources import Part
    from jaxemu.tables.ranges import Ranges


def main(
    data: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA...",
            help="A campaign's folder, a table, or files such as 'pk_{run}.txt' or 'pk_z{z}.txt'.",
        ),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file.")] = Path("model.npz"),
    ranges: Annotated[
        Path | None,
        typer.Option(help="TOML, or a table of limits.  [default: DATA's own, or the design's]"),
    ] = None,
    design: DesignFiles = None,
    parameters: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,NAME", help="The parameters' columns; without a header, in their order."
        ),
    ] = None,
    join: Join = None,
    output: Outputs = None,
    kind: Annotated[
        Kind | None,
        typer.Option(help="The last two make a covariance.  [default: by the output's name]"),
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Emulate the logarithm.")] = False,
    stored_as: StoredAs = None,
    missing: Missing = None,
    noise: Noise = None,
    coordinate: Coordinate = None,
    x_stored_as: XStoredAs = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL",
            help="A model of cheaper runs. Repeatable. Power: or auto (the default), halofit, "
            "halofit-no-wiggle or none.",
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
    mean: Annotated[
        str | None, typer.Option(help="Realizations: the name of their true mean's array.")
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Covariance: raise tiny negative eigenvalues.")
    ] = False,
    method: Annotated[str, typer.Option(help="auto, hmc, or map, which is quicker.")] = "auto",
    networks: Annotated[
        bool, typer.Option(help="Let networks compete. Without them it is quicker.")
    ] = True,
    preset: Annotated[str | None, typer.Option(help="paper: the published method.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Fit an emulator to finished runs.

    \b
    jaxemu fit runs
    jaxemu fit counts.csv --design design.csv --log --missing 0
    jaxemu fit 'pk_{run}_z{z}.txt' --design design.csv --ranges ranges.toml --output P --k k
    jaxemu fit fine.csv --design fine_design.csv --log --baseline coarse.npz
    """
    check_output(out, overwrite)

    from jaxemu.cli.baselines import baseline_of
    from jaxemu.cli.data import Form
    from jaxemu.cli.parameters import extent_of_design, stated_ranges
    from jaxemu.cli.reading import Reader
    from jaxemu.cli.selection import LN_OF_BASE, Selection
    from jaxemu.cli.sources import find_sources, open_sources
    from jaxemu.cli.units import spectrum_units
    from jaxemu.core.stored import Info

    columns = [name.strip() for name in parameters.split(",")] if parameters else []
    sources = find_sources(data, design or [], noise or [])
    origins = [(source.path, source.design) for each in sources for source in each]
    stated = stated_ranges(origins, ranges and Path(sources[0][0].filled(str(ranges))), columns)
    space, fixed = given = stated or extent_of_design(origins, columns)
    selection = Selection(
        output or [], k, z, k_max, coordinate, stored_as, x_stored_as, missing or ()
    )
    groups = open_sources(sources, given, Form.of(columns, selection), join, space)

    first = groups[0][0]
    kind = kind or (
        "power" if k else _kind_by_name(first.outputs(selection, mean), first.data.names)
    )
    _require_kind(kind, ["power"], k=k, z=z, k_max=k_max, units=units, rename=rename)
    _require_kind(kind, ["plain", "power"], noise=noise, baseline=baseline)
    _require_kind(kind, ["plain", "power", "realizations"], log=log)
    _require_kind(kind, ["covariance"], repair=repair)
    _require_kind(kind, ["realizations"], mean=mean)
    if log and mean:
        raise ValueError(
            "--mean is that of the mocks, and --log would need that of their logarithm."
        )
    if coordinate != "none":
        _require_kind(kind, ["plain", "covariance", "realizations"], coordinate=coordinate)
    if kind == "realizations" and len(groups) < len(sources) and join is None:
        raise ValueError(
            "These files have the same parameters. Pass --join runs if they hold more mocks, or "
            "--join outputs if they hold more bins of the same mocks."
        )
    if kind == "power":
        selection = selection._replace(k=k or "k", z=z or "z")
    is_logarithmic = log or kind == "power" or (kind == "plain" and stored_as in LN_OF_BASE)
    transform = "log" if is_logarithmic else None
    reader = Reader(space, kind, selection, transform, lambda p: p.outputs(selection, mean), mean)
    own_units = (spectrum_units(reader, groups, units) or "1/Mpc") if kind == "power" else None
    runs = reader.read(groups)
    record = _record(reader, groups, given, runs)._replace(has_own_ranges=stated is not None)

    options: dict[str, Any] = {"method": method, "preset": preset, "seed": seed}
    if kind in ("plain", "power"):
        options["noise"] = runs.stacked("noise")
        options["networks"] = networks
        options["baseline"] = baseline_of(baseline or [], runs, own_units)
    if kind == "power":
        options |= {"units": own_units, "fixed": fixed, "linear": runs.stacked("linear")}
        # Unless h is varied or fixed, `jaxemu run --camb` takes it from the acoustic scale.
        if {"power", "linear", "h", "A_s"} <= set(first.data.names) and "h" not in space.names:
            options["fixed"] = {"h": "cmb", **fixed}
        options["names"] = parse_pairs(rename or [], "--rename YOURS=STANDARD")
        _refuse_unstated(record.unused, space, options)
    if kind == "covariance":
        options["repair"] = repair

    _announce(kind, runs, record.selection.outputs, own_units)
    model = _fit(reader, runs, options)
    info = Info(model.info, data=record.as_info(runs.numbers, runs.left_out))
    save_model(dataclasses.replace(model, info=info), out, overwrite)
    say(f"Wrote {out}. Check it with: jaxemu validate {shlex.quote(str(out))}")


def _announce(kind: Kind, runs: "Runs", outputs: list[str], units: str | None) -> None:
    """Say how the files were understood, before the slow work."""
    from jaxemu.tables.read import listing

    fitted = listing([name for name in outputs if not is_numbers(name)], 5) or "the outputs"
    details = f", with k in {units}" if units else f", on {runs.x_name}" * (runs.x is not None)
    say(f"Fitting {fitted} of {len(runs.theta)} runs ({kind}{details}).")
    if gaps := runs.missing_values():
        say(f"{gaps}.")


def _fit(reader: "Reader", runs: "Runs", options: dict[str, Any]) -> Any:
    """The model of the reader's kind."""
    import numpy as np

    space = reader.space
    if reader.kind == "realizations":
        mocks = list(runs.arrays["y"])
        mean = runs.stacked("mean")
        if reader.transform == "log":
            mocks = [np.log(own) for own in mocks]
        return jaxemu.fit_covariance(space, runs.theta, realizations=mocks, mean=mean, **options)
    y = runs.stacked("y")
    if reader.kind == "covariance":
        return jaxemu.fit_covariance(space, runs.theta, y, **options)
    if reader.kind == "power":
        z = np.array(runs.axes[0].values)
        return jaxemu.cosmo.fit_power(space, runs.theta, np.asarray(runs.x), z, y, **options)
    options |= {"x": runs.x, "output_names": runs.output_names}
    return jaxemu.fit(space, runs.theta, y, reader.transform, **options)


def _record(
    reader: "Reader", groups: list[list["Part"]], ranges: "Ranges", runs: "Runs"
) -> "Record":
    """What `validate` and `predict` need to know of the files."""
    from jaxemu.cli.parameters import warn_of_unused
    from jaxemu.cli.selection import Record

    outputs = list(dict.fromkeys(name for part in groups[0] for name in reader.choose(part)))
    for pattern in reader.selection.outputs:
        if not any(part.data.has(pattern) for part in groups[0]):
            raise ValueError(f"None of the files has {pattern!r}.")
    unused: dict[str, float | None] = {}
    for group in groups:
        data = group[0].data
        if data.design is not None and group[0].source.design is not None:
            warn_of_unused(data.design, ranges)
        for name, value in data.unused(ranges, outputs).items():
            unused[name] = value if unused.get(name, value) == value else None
    design = groups[0][0].data.design
    order = design.in_own_order(ranges.space.names) if design else []
    return Record(
        reader.selection._replace(outputs=outputs),
        runs.coordinates,
        ranges.fixed,
        unused,
        name=runs.name,
        columns=design.given_names if design else [],
        order=order if order != [*ranges.space.names] else [],
        is_resampled=runs.is_resampled,
    )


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
