"""`jaxemu run`"""

import importlib
import importlib.util
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import jaxemu
from jaxemu.cli.common import RangesFile, parse_axis, say

_K = "0.001:5:200"
_Z = "0:2:11"


def main(
    ranges: RangesFile,
    design: Annotated[Path, typer.Argument(metavar="DESIGN", help="A table, one row a run.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", help="The campaign's folder; one that exists is resumed.")
    ] = Path("runs"),
    function: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:NAME", help="A function from a dict to an array or a dict."),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            metavar="TEMPLATE",
            help="A program. It may use each {parameter}, {output}, {run}, {params} and {work}.",
        ),
    ] = None,
    camb: Annotated[
        str | None,
        typer.Option(metavar="halofit|hmcode", help="Matter power spectra from CAMB."),
    ] = None,
    k: Annotated[
        str | None,
        typer.Option(
            "--k", help=f"For CAMB, in 1/Mpc: a list, or FIRST:LAST:COUNT in ln k.  [default: {_K}]"
        ),
    ] = None,
    z: Annotated[
        str | None,
        typer.Option("--z", help=f"For CAMB: a list, or FIRST:LAST:COUNT.  [default: {_Z}]"),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Local processes.  [default: one for each core]")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")
    ] = None,
    export: Annotated[
        bool, typer.Option("--export", help="Only write a job array for --command.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop a run that takes longer; it counts as failed."),
    ] = None,
    retry: Annotated[bool, typer.Option(help="Try again the runs that failed before.")] = True,
    accept_change: Annotated[
        bool,
        typer.Option(
            "--accept-change", help="Keep the finished runs although the simulator has changed."
        ),
    ] = False,
) -> None:
    """Run a simulator on each row of a design; repeat to resume.

    \b
    jaxemu run ranges.toml design.csv --camb halofit
    jaxemu run ranges.toml design.csv --function simulate.py:spectrum --workers 8
    jaxemu run ranges.toml design.csv --command "./nbody --mass {mass} --out {output}"
    """
    if [function, command, camb].count(None) != 2:
        raise ValueError("Choose one simulator: --function, --command or --camb.")
    if export and command is None:
        raise ValueError("--export writes a job array for a --command.")
    if export and timeout is not None:
        raise ValueError("A job array takes its time limit from the batch system, not --timeout.")
    if camb is None and (k or z):
        raise ValueError("--k and --z go with --camb.")

    from jaxemu.campaign.command import Command
    from jaxemu.campaign.driver import Execution, open_campaign
    from jaxemu.cli.parameters import RANGES_COPY, checked_design, design_table, warn_of_unused
    from jaxemu.core.atomic import atomic_write
    from jaxemu.tables.ranges import read_ranges

    space, fixed = given = read_ranges(ranges)
    table = design_table(design, given)
    theta = checked_design(table, given)
    warn_of_unused(table, given)
    simulator: Any
    if command is not None:
        simulator = Command(command, space.names, fixed)
    elif function is not None:
        simulator = _with_fixed(_load_function(function, by_value=bool(scheduler)), fixed)
    else:
        if importlib.util.find_spec("camb") is None:
            raise ValueError("--camb needs CAMB: pip install 'jaxemu[camb]'.")
        axes = parse_axis(k or _K, "--k", logarithmic=True), parse_axis(z or _Z, "--z")
        simulator = jaxemu.cosmo.CambSimulator(*axes, recipe=cast(Any, camb), fixed=fixed)
        simulator.complete(dict(zip(space.names, theta[0].tolist(), strict=True)))  # checks names

    execution = None if export else Execution(simulator, workers, scheduler, timeout)
    # The campaign keeps a copy of the ranges, for `jaxemu fit` and for a resume to check.
    copy = out / RANGES_COPY
    before = read_ranges(copy) if copy.exists() else given
    if before.fixed != fixed:
        raise ValueError(
            f"The runs in {out} were made with {before.fixed} fixed, not {fixed}. "
            "Choose another folder."
        )
    with open_campaign(simulator, space, theta, out, retry or export, accept_change) as opened:
        if not copy.exists():
            with atomic_write(copy) as file:
                file.write(ranges.read_bytes())
        if before.space.limits != space.limits:
            say(f"Warning: {copy} has the earlier ranges. Give the new ones to fit with --ranges.")
        if execution is None:
            jobs = opened.export(simulator)
            submit = f"Submit with: sbatch --array={jobs.indices} {shlex.quote(str(jobs.script))}"
            say(submit if jobs.runs else "Every run has finished.")
            return
        try:
            opened.run(execution, progress=True)
        except KeyboardInterrupt:
            say(f"The finished runs are in {out}. Repeat the command to resume.")
            raise
    results = jaxemu.campaign.collect(out)
    if not len(results.runs):
        raise ValueError(f"No run finished. Their errors are in {out / 'failed'}.")
    errors = f" The others' errors are in {out / 'failed'}." if results.failed else ""
    say(f"{len(results.runs)} finished runs are in {out}.{errors}")


def _load_function(where: str, by_value: bool) -> Callable[..., Any]:
    """Import the function that --function names. `by_value` sends its module to Dask's workers."""
    source, _, name = where.rpartition(":")
    if not source:
        raise ValueError(f"--function takes FILE.py:NAME or MODULE:NAME, not {where!r}.")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise ValueError(f"No file {source}.")
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        module = importlib.import_module(Path(source).stem if is_file else source)
    except Exception as error:
        raise ValueError(f"Importing {source} raised {type(error).__name__}: {error}") from error
    if not callable(getattr(module, name, None)):
        raise ValueError(f"{getattr(module, '__file__', source)} has no function {name!r}.")
    if by_value and is_file:
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)  # a cluster's workers cannot import it
    return getattr(module, name)


def _with_fixed(function: Callable[..., Any], fixed: Mapping[str, Any]) -> Callable[..., Any]:
    return (lambda params: function({**fixed, **params})) if fixed else function
