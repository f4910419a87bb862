"""The named arrays in a NumPy, HDF5, FITS or ECSV file, each read when it is asked for.

A value that the file marks as missing, by a mask, a null or a fill value, is NaN.
"""

import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Entry(NamedTuple):
    """An array in a file. `load` reads it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    unit: str = ""
    remarks: str = ""  # the metadata of the array and of its file, as lines of text


def entries(path: Path) -> list[Entry] | None:
    """The file's arrays, with each field of a record as its own; None if it is plain text."""
    with path.open("rb") as file:
        start = file.read(1024)
    readers = [
        (start.startswith(b"PK\x03\x04"), _npz),
        (start.startswith(b"\x93NUMPY"), _npy),
        (b"\x89HDF\r\n" in start, _hdf5),
        (start.startswith(b"SIMPLE  ="), _fits),
        (b"# %ECSV" in start[:12], _ecsv),
    ]
    for matches, reader in readers:
        if matches:
            with naming_failures(path):
                return _with_masks([field for entry in reader(path) for field in _fields(entry)])
    return None


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Turn any failure to read a file into a ValueError that names it."""
    try:
        yield
    except Exception as error:  # on damaged bytes, these libraries raise errors of every type
        raise ValueError(f"{path} cannot be read: {str(error) or type(error).__name__}") from error


def _fields(entry: Entry) -> Iterator[Entry]:
    """One entry for each field of a structured array, or else the entry itself."""
    if entry.dtype.names is None:
        yield entry
    for name in entry.dtype.names or ():
        dtype = entry.dtype[name]
        load = partial(lambda name: entry.load()[name], name)
        yield Entry(name, entry.shape + dtype.shape, dtype.base, load, remarks=entry.remarks)


def _with_masks(found: list[Entry]) -> list[Entry]:
    """Apply each array NAME.mask to NAME, which is how astropy stores a masked column."""

    def load(entry: Entry, mask: Entry) -> np.ndarray:
        return np.where(mask.load(), np.nan, entry.load())

    by_name = {entry.name: entry for entry in found}
    masks = {name: by_name[f"{name}.mask"] for name in by_name if f"{name}.mask" in by_name}
    applied = {mask.name for mask in masks.values()}
    return [
        entry._replace(dtype=np.dtype(float), load=partial(load, entry, masks[entry.name]))
        if entry.name in masks and entry.dtype.kind in "fiub"
        else entry
        for entry in found
        if entry.name not in applied
    ]


def _loaded(name: str, values: Any, unit: Any, remarks: str) -> Entry:
    """An entry for values that are already in memory. Masked ones become NaN."""
    array: np.ndarray = np.ma.asarray(values)
    if np.ma.is_masked(array) and array.dtype.kind in "fiu":
        array = np.ma.filled(array.astype(float), np.nan)
    plain = np.asarray(array)
    return Entry(name, plain.shape, plain.dtype, lambda: plain, str(unit or ""), remarks)


def _as_lines(metadata: Mapping[str, Any]) -> str:
    texts = {key: _text(value) for key, value in metadata.items()}
    return "".join(f"{key} = {text}\n" for key, text in texts.items() if text)


def _text(value: Any) -> str:
    """The words in an item of metadata, without its numbers."""
    if isinstance(value, Mapping):
        return _as_lines(value)
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
        return "\n".join(map(_text, value if isinstance(value, list) else value.ravel()))
    return os.fsdecode(value) if isinstance(value, str | bytes) else ""


def _npy(path: Path) -> Iterator[Entry]:
    array = np.load(path, mmap_mode="r")
    yield Entry("", array.shape, array.dtype, lambda: np.load(path))


def _npz(path: Path) -> Iterator[Entry]:
    def load(name: str) -> np.ndarray:
        with np.load(path) as arrays:
            return arrays[name]

    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        if not members:
            raise ValueError("it is a zip file with no NumPy arrays. Save a spreadsheet as CSV.")
        for member in members:
            with archive.open(member) as file:
                major, _ = np.lib.format.read_magic(file)
                header = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
                shape, _, dtype = header(file)
            name = member.removesuffix(".npy")
            yield Entry(name, shape, dtype, partial(load, name))


def _hdf5(path: Path) -> list[Entry]:
    import h5py

    def load(name: str, fills: list[Any]) -> np.ndarray:
        with h5py.File(path) as file:
            values = np.asarray(file[name][()])
        if not fills or values.dtype.kind not in "fiu":
            return values
        return np.where(np.isin(values, np.hstack(fills).astype(values.dtype)), np.nan, values)

    found: list[Entry] = []

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            attributes = {key.casefold(): value for key, value in node.attrs.items()}
            unit = _text(attributes.get("units", attributes.get("unit")))
            remarks = "".join(_as_lines(owner.attrs) for owner in (node, node.parent, node.file))
            # These two attributes are the convention of netCDF.
            fills = [
                attributes[key] for key in ("_fillvalue", "missing_value") if key in attributes
            ]
            own = partial(load, name, fills)
            found.append(Entry(os.fsdecode(name), node.shape, node.dtype, own, unit, remarks))

    with h5py.File(path) as file:
        file.visititems(visit)
    return found


def _fits(path: Path) -> Iterator[Entry]:
    from astropy.io import fits

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "File may have been truncated")
        try:
            with fits.open(path, memmap=False) as hdus:
                for hdu in hdus:
                    cards = [*hdus[0].header.items(), *hdu.header.items()]
                    remarks = "".join(_as_lines({key: value}) for key, value in cards)
                    if isinstance(hdu, fits.BinTableHDU | fits.TableHDU):
                        for column in hdu.columns:
                            yield _loaded(column.name, _masked(hdu, column), column.unit, remarks)
                    elif hdu.data is not None:
                        name = "" if hdu.name == "PRIMARY" else hdu.name
                        yield _loaded(name, hdu.data, hdu.header.get("BUNIT"), remarks)
        except UserWarning as warning:
            raise ValueError(warning) from None


def _masked(hdu: Any, column: Any) -> np.ndarray:
    """A FITS column without its nulls, which astropy gives as ordinary numbers."""
    stored = hdu.data.view(np.ndarray)[column.name]
    if stored.dtype.kind == "S":  # in an ASCII table
        null = np.isin(np.char.strip(stored), [b"", str(column.null or "").strip().encode()])
        values = hdu.data[column.name]
    elif column.null is not None and stored.dtype.kind in "iu":
        null = stored == column.null
        values = hdu.data[column.name]
        if values.dtype.kind == "u":  # astropy writes the null of these without their offset
            null = null.reshape(values.shape) | (values == column.null)
    else:
        return hdu.data[column.name]
    return np.ma.masked_array(values, null) if values.dtype.kind in "fiu" else values


def _ecsv(path: Path) -> Iterator[Entry]:
    from astropy.table import Table

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* did not parse as unit")  # its text is all we need
        table = Table.read(path.read_text("utf-8-sig").splitlines(), format="ascii.ecsv")
    for name, column in table.columns.items():
        remarks = _as_lines({name: column.info.description, **table.meta})
        yield _loaded(name, column, column.info.unit, remarks)
