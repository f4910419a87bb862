"""Parameter ranges, which come in TOML.

    [parameters]
    omega_m = [0.12, 0.155]
    mass = { range = [1e12, 1e15], transform = "log", unit = "Msun" }

    [fixed]
    h = 0.7

A file with nothing fixed may leave out the line `[parameters]`.

Suites are also published with a plain table of limits, which has a row "low high" or "name low
high" for each parameter.
"""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxemu.core.space import Range, Space
from jaxemu.tables.read import Table, listing

_OPTIONS = {
    "transform": (str, int, float),
    "plus": (dict,),
    "alone": (list,),
    "unit": (str,),
    "hint": (str,),
}


class Ranges(NamedTuple):
    """The parameters that vary, and the values of those that do not."""

    space: Space
    fixed: dict[str, float | str]


def read_ranges(path: str | os.PathLike[str]) -> Ranges:
    """The space that a TOML file describes, and the values that it holds fixed."""
    if not Path(path).is_file():
        raise ValueError(f"No file {path}.")
    try:
        return _parse(tomllib.loads(Path(path).read_text("utf-8-sig")))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Parameter ranges come in TOML.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not TOML: {error}. Write name = [low, high].") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


class Limits(NamedTuple):
    """A plain table of limits. `names` is empty if its rows have none."""

    path: Path
    names: list[str]
    rows: list[list[float]]

    def ranges(self, names: Sequence[str]) -> Ranges:
        """The ranges of these parameters, which are in the order of the rows."""
        if len(names) != len(self.rows):
            raise ValueError(
                f"{self.path} has limits for {len(self.rows)} parameters, but the design has "
                f"{len(names)}: {listing(names)}. Name those that it is for with --parameters."
            )
        try:
            return _parse({"parameters": dict(zip(names, self.rows, strict=True))})
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None


def holds_limits(path: Path) -> bool:
    """Whether the file is a plain table, and not TOML, which has = in a line that is no comment."""
    if path.suffix == ".toml" or not path.is_file():
        return False
    return not any(b"=" in line.partition(b"#")[0] for line in path.read_bytes().splitlines())


def read_limits(path: Path) -> Limits:
    """The lower and the upper limit in each row of a table, after a name or not."""
    table = Table(path)
    if table.unnamed_columns in (2, 3):
        table.name_columns(["name", "low", "high"][-table.unnamed_columns :])
    numeric = table.others(())
    if len(numeric) != 2:
        raise ValueError(
            f"{path} must be TOML with lines name = [low, high], or a table with the lower and "
            "the upper limit of one parameter in each row."
        )
    names = table.words(table.word_columns[0]) if table.word_columns else []
    return Limits(path, names, table.design(numeric).tolist())


def _parse(document: dict[str, Any]) -> Ranges:
    fixed = document.pop("fixed", {})
    if "parameters" in document:
        parameters = document.pop("parameters")
        if document:
            raise ValueError(f"{', '.join(document)} must stand under [parameters] or [fixed].")
    else:
        parameters = document
    if not (isinstance(parameters, dict) and parameters and isinstance(fixed, dict)):
        raise ValueError("give each parameter as name = [low, high], under [parameters].")
    for name, value in fixed.items():
        if name in parameters:
            raise ValueError(f"{name} is both varied and fixed.")
        if not (_is_number(value) or (isinstance(value, str) and value.strip("+-.0123456789e "))):
            raise ValueError(
                f"the fixed value of {name} must be a word, or a number without quotes; "
                f"got {value!r}."
            )
    return Ranges(Space({name: _range(name, entry) for name, entry in parameters.items()}), fixed)


def _range(name: str, entry: Any) -> Range:
    options = dict(entry) if isinstance(entry, dict) else {"range": entry}
    limits = options.pop("range", None) or [
        options.pop(first) if first in options else options.pop(second, None)
        for first, second in (("low", "min"), ("high", "max"))
    ]
    if not (isinstance(limits, list) and len(limits) == 2 and all(map(_is_number, limits))):
        raise ValueError(
            f"{name} = {entry!r} is not a range. Write {name} = [low, high], or move a value that "
            "does not vary under [fixed]."
        )
    for key, value in options.items():
        if key not in _OPTIONS:
            raise ValueError(f"{name} has the unknown key {key!r}; known: {', '.join(_OPTIONS)}.")
        if not isinstance(value, _OPTIONS[key]):
            raise ValueError(f"{name} cannot have {key} = {value!r}.")
    try:
        return Range(*limits, **options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Parameter {name}: {error}.") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
