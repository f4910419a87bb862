"""The ranges and the design table that go with a set of runs."""

import warnings
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxemu.core.space import Space
from jaxemu.tables.ranges import Ranges, read_ranges
from jaxemu.tables.read import Table, listing

RANGES_COPY = "ranges.toml"  # in a campaign's folder, where `jaxemu run` leaves it


def find_ranges(source: str, path: Path | None) -> Ranges:
    """The ranges in the named file, or else those that came with the runs."""
    if path is not None or (Path(source) / RANGES_COPY).is_file():
        return read_ranges(path or Path(source) / RANGES_COPY)
    if not Path(source).exists() and "{" not in source:
        raise ValueError(f"No file or folder {source}.")
    if Path(source).is_file() and (table := Table(source)).listed and "bounds" in table:
        bounds = table["bounds"]
        if bounds.shape == (len(table.listed), 2):
            return Ranges(Space(dict(zip(table.listed, bounds.tolist(), strict=True))), {})
    raise ValueError(f"{source} does not say the parameters' ranges: pass --ranges FILE.toml.")


def design_table(path: Path, ranges: Ranges) -> Table:
    """A table that should hold nothing but parameters."""
    table, names = Table(path, ranges.space.names), ranges.space.names
    complete = all(name in table for name in names)  # a misspelt name has an error of its own
    if complete and (unused := table.others([*names, *ranges.fixed])):
        warnings.warn(f"Not in the ranges, so unused: {listing(unused)} of {path}.", stacklevel=1)
    return table


def parameters(table: Table, ranges: Ranges) -> Float[np.ndarray, "n d"]:
    """The table's design, checked against the ranges and the fixed values."""
    theta = table.design(ranges.space.names)
    for name, value in ranges.fixed.items():
        compared = name in table and not isinstance(value, str)
        if compared and not np.allclose(table[name], value, rtol=1e-6, atol=0):
            raise ValueError(f"{name} is fixed at {value}, but {table.path} has other values.")
    try:
        return ranges.space.stack(theta)
    except ValueError as error:
        raise ValueError(f"{table.path}: {error}") from None
