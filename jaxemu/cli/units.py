"""Whether files say that their spectra are in 1/Mpc and Mpc^3, or in h/Mpc and (Mpc/h)^3."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxemu.cli.axes import wavenumbers_of
from jaxemu.cli.common import is_numbers
from jaxemu.cli.reading import Reader
from jaxemu.cli.sources import Part
from jaxemu.tables.column_names import is_wavenumber, name_and_unit
from jaxemu.tables.read import Table

_PER_MPC = r"(?:/ ?mpc|mpc ?-1|(?:per|inv) ?mpc)"
_H_PER_MPC = rf"(?<![a-z])(?:little)?h ?{_PER_MPC}"
_K_OVER_H = re.compile(r"(?:^|/)k(?: ?/ ?| over | ?)h(?![a-z])")
_H_BESIDE_MPC = re.compile(
    r"((?<![a-z])|^[kp]|little)h[^a-z]*(per |inv ?)?mpc|mpc[^a-z]*(over |per |little)?h(?![a-z])"
)
_K_IS_IN = re.compile(
    r"(?<![a-z])(?:k|k ?units?|wavenumbers?|units?)(?: (?:is|are|in|units|of)|[ :=,'\"])*"
    rf"(?P<unit>{_H_PER_MPC}|1? ?{_PER_MPC})"
)


def spectrum_units(
    reader: Reader, groups: Sequence[Sequence[Part]], given: str | None
) -> str | None:
    """The units that the files state for the spectra, or else those `given` with --units."""
    stated = {given: f"--units is {given}"} if given else {}
    mention = None
    parts = (part for group in groups for part in group)
    for units, place in (own for part in parts for own in _of_part(reader, part)):
        if units is None:
            mention = place
        else:
            stated.setdefault(units, place)
    if len(stated) > 1:
        raise ValueError(
            f"The units disagree: {', but '.join(stated.values())}. k and P must be in 1/Mpc and "
            "Mpc^3, or in h/Mpc and (Mpc/h)^3, and --units may be left out if the files state them."
        )
    if mention and not stated:
        raise ValueError(f"{mention} mentions h/Mpc, but not for which column. Pass --units.")
    return next(iter(stated), None)


def _of_part(reader: Reader, part: Part) -> Iterator[tuple[str | None, str]]:
    """The statements in a source's files, and in any file of its wavenumbers."""
    data = part.data
    k = part.source.filled(wavenumbers_of(data, reader.selection))
    wavenumbers = data.choose([k]) if data.has(k) else [*filter(is_wavenumber, data.names)][:1]
    yield from _statements([*data.tables()], data.source, wavenumbers, reader.choose(part))
    if not (data.has(k) or is_numbers(k)) and Path(k).is_file():
        table = Table(k)
        yield from _statements([table], k, [*filter(is_wavenumber, table.names)][:1], [])


def _statements(
    tables: Sequence[Table], origin: str, wavenumbers: Sequence[str], spectra: Sequence[str]
) -> Iterator[tuple[str | None, str]]:
    """Yield each statement of units, and where it is. None is a mention of h/Mpc for no column."""
    each: list[Table | None] = [*tables]
    for table in each or [None]:  # a campaign of a function has only its arrays' names
        source = origin if table is None else table.path
        k_is_stated = False
        for name in [*wavenumbers, *spectra]:
            unit = table.unit(name) if table is not None and name in table else ""
            place = f"{source} has the column {f'{name} {unit}'.strip()!r}"
            if units := _of_column(name, unit, place):
                k_is_stated |= name in wavenumbers
                yield units, place
        remarks = "" if table is None or k_is_stated else _plain(table.remarks)
        for match in _K_IS_IN.finditer(remarks):
            units = "h/Mpc" if "h" in match["unit"] else "1/Mpc"
            yield units, f"{source} says that k is in {units}"
        if re.search(rf"{_H_PER_MPC}|(?<![a-z])k/h(?![a-z])", remarks):
            yield None, str(source)


def _of_column(name: str, unit: str, place: str) -> str | None:
    """The units that a column's name or unit states, if any. `place` describes it in a message."""
    bare, attached = map(_plain, name_and_unit(name))
    unit = f"{attached} {_plain(unit)}"
    if re.search(r"(?<!m)pc", unit) or re.search(r"[^a-z]h?[kg]pc", bare):
        raise ValueError(f"{place}, but lengths must be in Mpc or Mpc/h. Convert it.")
    if _K_OVER_H.search(bare) or _H_BESIDE_MPC.search(bare) or _H_BESIDE_MPC.search(unit):
        return "h/Mpc"
    # A name that merely holds "mpc" says nothing: MF-Box's kfmpc is in h/Mpc.
    return "1/Mpc" if "mpc" in unit or re.search(rf"{_PER_MPC}|mpc ?3", bare) else None


def _plain(text: str) -> str:
    """Lower case, without brackets, LaTeX or the marks of powers and products."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"\\(mathrm|rm|text|,|;)|[][(){}$^*_~\\\N{MIDDLE DOT}]", " ", text)
    return re.sub(r"[ \t]+", " ", text).strip()
