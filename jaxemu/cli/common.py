"""What the commands share: options, messages, and the rule against overwriting."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    import numpy as np

    from jaxemu.core.model import Fitted

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
RangesFile = Annotated[
    Path, typer.Argument(metavar="RANGES", help="TOML file with lines such as x = [0, 1].")
]
ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A model file, or mira-titan, mira-titan-cb, coyote, camb."
    ),
]
DesignFiles = Annotated[
    list[Path] | None,
    typer.Option(help="The runs' parameters, if not with their outputs. Once, or for each DATA."),
]
Join = Annotated[
    Literal["runs", "outputs"] | None,
    typer.Option(help="What each further DATA adds.  [default: told by the parameters]"),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The array or columns to use. Repeatable; * matches any."),
]
Units = Annotated[
    Literal["1/Mpc", "h/Mpc"] | None,
    typer.Option(help="Power: the units of k, and likewise of P.  [default: 1/Mpc]"),
]
FileUnits = Annotated[
    Literal["1/Mpc", "h/Mpc"] | None,
    typer.Option(help="Power: the units of k, and likewise of P, if the files do not state them."),
]
Noise = Annotated[
    list[str] | None,
    typer.Option(
        help="Standard deviations: a number, a percentage, an array's name or a file. "
        "Once, or for each DATA."
    ),
]
Coordinate = Annotated[
    str | None,
    typer.Option(
        "--coordinate",
        "--x",
        help="What the outputs are tabulated on: an array's name, a file, numbers, or none.  "
        "[default: found]",
    ),
]
Wavenumbers = Annotated[
    str | None, typer.Option("--k", help="Power: the wavenumbers, their array's name or a file.")
]
Redshifts = Annotated[
    str | None, typer.Option("--z", help="Power: the redshifts, their array's name or a file.")
]
StoredAs = Annotated[
    Literal["log10", "ln", "plain"] | None,
    typer.Option(help="The files hold this logarithm of the outputs."),
]
XStoredAs = Annotated[
    Literal["log10", "ln", "plain"] | None,
    typer.Option(help="The files hold this logarithm of the coordinate, or of k."),
]
Missing = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NUMBER|MASK|none",
        help="What marks a missing value, such as 0 or -999, besides NaN. Repeatable.",
    ),
]

Kind = Literal["plain", "power", "covariance", "realizations"]

_MOST_POINTS = 10**6


def say(message: str) -> None:
    """Messages go to standard error, which leaves standard output for tables."""
    print(message, file=sys.stderr)


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse a path that is taken or cannot be written. Call this before any slow work."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file to write.")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Choose another name, or pass --overwrite.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise ValueError(f"{path} cannot be written: {folder} is not a folder that you may write.")


def save_model(model: "Fitted", out: Path, overwrite: bool) -> None:
    """Save a finished fit; if `out` cannot take it after all, the error says where it is."""
    from jaxemu.core.atomic import save_or_rescue

    def save(path: Path) -> None:
        if path.exists() and not overwrite:
            raise FileExistsError("another file took its name during the fit")
        model.save(path)

    save_or_rescue(save, out)


def is_numbers(text: str) -> bool:
    """Whether an option holds numbers for `parse_axis`, and not a name."""
    return set(text) <= set("0123456789.,:+-eE") and any(map(str.isdigit, text))


def parse_axis(text: str, option: str, logarithmic: bool = False) -> "np.ndarray":
    """Numbers written as "0.5", as "0,0.5,1", or as "FIRST:LAST:COUNT"."""
    import numpy as np

    try:
        if ":" not in text:
            values = np.array(text.split(","), dtype=float)
            return values if "," in text else values[0]
        first, last, count = text.split(":")
        ends = float(first), float(last)
        if not 1 <= int(count) <= _MOST_POINTS or (logarithmic and min(ends) <= 0):
            raise ValueError
        return (np.geomspace if logarithmic else np.linspace)(*ends, int(count))
    except ValueError:
        raise ValueError(
            f"{option} takes numbers as 0.1,0.5,1 or as FIRST:LAST:COUNT, not {text!r}."
        ) from None


def parse_pairs(pairs: Sequence[str], form: str) -> dict[str, str]:
    """Arguments written as "left=right"."""
    parsed: dict[str, str] = {}
    for pair in pairs:
        left, _, right = pair.rpartition("=")
        if not (left and right):
            raise ValueError(f"Expected {form}, not {pair!r}.")
        if left in parsed:
            raise ValueError(f"{left} is given twice.")
        parsed[left] = right
    return parsed
